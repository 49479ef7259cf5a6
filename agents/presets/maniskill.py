"""ManiSkill's PPO baselines, from baselines.sh and examples.sh in its examples/baselines/ppo."""

import importlib
import importlib.util
from typing import Any

from .base import Preset, sizes, with_num_envs

_LONG = {"gamma": 0.99, "gae_lambda": 0.95}
_WALK = {"gamma": 0.97, "entropy_coef": 0.001}

# Each row: tasks, millions of steps, envs, steps per update, and what differs from the script's defaults.
_Rows = list[tuple[str, int, int, int, dict[str, Any]]]
_STATE_BASELINES: _Rows = [
    ("PushCube PickCube PullCube PokeCube LiftPegUpright", 50, 4096, 4, {}),
    ("PickCubeSO100 PickCubeWidowXAI", 50, 4096, 8, {}),
    ("StackCube PickSingleYCB", 50, 4096, 16, {}),
    ("PushT", 50, 4096, 16, {"gamma": 0.99}),
    ("RollBall", 50, 4096, 16, {"gamma": 0.95}),
    ("PegInsertionSide", 75, 2048, 16, {"gamma": 0.97, "gae_lambda": 0.95}),
    ("AnymalC-Reach", 50, 4096, 16, _LONG),
    ("OpenCabinetDrawer", 50, 1024, 16, {}),
    ("TwoRobotPickCube", 50, 1024, 100, {}),
    ("UnitreeG1PlaceAppleInBowl", 50, 1024, 32, {}),
    ("UnitreeG1TransportBox", 100, 1024, 32, {}),
]
_STATE_EXAMPLES: _Rows = [
    ("TwoRobotStackCube", 40, 1024, 100, {}),
    (" ".join(f"TriFingerRotateCubeLevel{level}" for level in range(4)), 50, 128, 250, {}),
    ("TriFingerRotateCubeLevel4", 500, 1024, 250, {}),
    ("MS-CartpoleBalance", 4, 1024, 250, _LONG),
    ("MS-CartpoleSwingUp", 10, 1024, 250, _LONG),
    ("MS-AntWalk MS-AntRun", 20, 2048, 200, _WALK),
    ("MS-HumanoidWalk", 80, 2048, 200, _WALK),
    ("MS-HumanoidRun", 60, 2048, 200, _WALK),
    ("MS-HumanoidStand", 40, 2048, 200, {"gamma": 0.95}),
    ("AnymalC-Spin UnitreeGo2-Reach", 50, 1024, 200, _LONG),
    ("UnitreeH1Stand UnitreeG1Stand", 100, 1024, 100, _LONG),
]
_RGB_BASELINES: _Rows = [
    ("PushCube", 50, 256, 50, {"num_minibatches": 8}),
    ("PickCube PickSingleYCB", 50, 1024, 16, {}),
    ("PushT", 50, 1024, 16, {"gamma": 0.99}),
    ("AnymalC-Reach", 50, 1024, 16, _LONG),
]

_SHARED = {"gamma": 0.8, "gae_lambda": 0.9, "target_kl": 0.1, "initial_log_std": -0.5}
_SHARED |= {"anneal_learning_rate": False, "normalize_rewards": False, "bootstrap_terminations": True}
_MLP = {"hidden_sizes": (256, 256, 256), "normalize_observations": False}
_CNN = {"hidden_sizes": (512,), "activation": "relu", "share_encoder": True, "normalize_observations": False}
# Tuned on PushCube.
_CPU = sizes(250_000, 16, 50, epochs=8, minibatches=8, hidden_sizes=(128, 128))
# These follow from a task's horizon and rewards, whatever the batch and the observations.
_OF_THE_TASK = ("gamma", "gae_lambda", "entropy_coef")
_EVALUATION = "evaluation episodes that run on after success or failure"


def _by_task(rows: _Rows, **script: Any) -> dict[str, dict[str, Any]]:
    return {
        f"{task}-v1": sizes(millions * 10**6, envs, steps, epochs=8, minibatches=32) | _SHARED | script | own
        for tasks, millions, envs, steps, own in rows
        for task in tasks.split()
    }


_STATE = _by_task(_STATE_BASELINES, **_MLP, initial_log_std=0.0) | _by_task(_STATE_EXAMPLES, **_MLP)
_RGB = _by_task(_RGB_BASELINES, **_CNN, target_kl=0.2)


def default_device(options: dict[str, Any]) -> str:
    """Where `fenv.make` would put the physics."""
    chosen = options.get("sim_device") or options.get("sim_backend") or "auto"
    if chosen != "auto":
        return "cpu" if "cpu" in str(chosen) else "cuda"
    if options.get("num_workers") or options.get("num_envs") == 1 or not importlib.util.find_spec("torch"):
        return "cpu"
    return "cuda" if importlib.import_module("torch").cuda.is_available() else "cpu"


def preset(task: str, device: str | None, options: dict[str, Any]) -> Preset:
    options = options | dict(options.get("sim_kwargs", {}))
    own = {name: value for name, value in _STATE.get(task, {}).items() if name in _OF_THE_TASK}
    if (device or default_device(options)) == "cpu":
        return _on_cpu(task, own)
    sensors = set(str(options.get("obs_mode") or "state").split("+")) - {"state", "state_dict"}
    table, kind = (_RGB, "RGB") if sensors else (_STATE, "state")
    settings, source = table.get(task), f"ManiSkill's published PPO settings for {task} ({kind})"
    if settings is None:
        settings = table["PickSingleYCB-v1"] | own
        source = f"a guess, since ManiSkill publishes no {kind} settings for {task}: those of PickSingleYCB-v1"
        source += ", with the task's own discount" if own else ""
    if sensors - {"rgb"}:  # depth is in millimetres, and the baseline reads only colour
        settings, source = settings | {"normalize_observations": True}, f"{source}, with normalised observations"
    missing = (_EVALUATION, "the layer of 256 that the state passes before it joins the image")[: 1 + bool(sensors)]
    return with_num_envs(Preset(dict(settings), {}, source, missing), options.get("num_envs"))


def _on_cpu(task: str, own: dict[str, Any]) -> Preset:
    settings = _CPU | _SHARED | own
    if task == "PushCube-v1":
        # Episodes run on after success, so that holding the goal pays and success_at_end says something.
        return Preset(settings, {"ignore_terminations": True}, f"fenv's own settings for {task}, tuned on a CPU")
    if not own:
        return Preset(settings, {}, f"a guess, since ManiSkill publishes no settings for {task}: PushCube's for a CPU")
    source = f"ManiSkill's discount and entropy bonus for {task}, with a batch and a network scaled down for a CPU"
    return Preset(settings, {}, source, (_EVALUATION,))
