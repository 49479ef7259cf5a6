"""ManiSkill's published settings on CUDA, and a smaller batch with the task's discount on a CPU."""

import importlib
import importlib.util
from typing import Any

from .base import Preset, read_table, with_num_envs

_TABLE = read_table("maniskill.toml")
_PUBLISHED = {
    kind: {task: script["defaults"] | row for script in _TABLE[kind] for task, row in script["tasks"].items()}
    for kind in ("state", "RGB")
}
# These follow from a task's horizon and rewards, whatever the batch and the observations.
_TASK_SPECIFIC = ("gamma", "gae_lambda", "entropy_coef")
_FALLBACK = "PickSingleYCB-v1"
_EVALUATION = "evaluation episodes that run on after success or failure"
_SAC_TASKS = ("PushCube-v1", "PickCube-v1")
_SAC_RECIPE = "scalar critics, with an alpha that starts at 1 (distributional critics on scaled rewards here)"


def preset(agent: str, task: str, device: str | None, options: dict[str, Any]) -> Preset:
    """It never sets an env option that `options` has, by itself or in `sim_kwargs`."""
    options = options | dict(options.get("sim_kwargs") or {})
    sensors = set(str(options.get("obs_mode") or "state").split("+")) - {"state", "state_dict"}
    device = device or _default_device(options)
    found = _sac(task, device, sensors, options) if agent == "sac" else _ppo(task, device, sensors, options)
    is_absolute = (options.get("robot_uids") or task) in _TABLE["absolute_by_default"]
    wanted = ({"control_mode": "pd_joint_delta_pos"} if is_absolute else {}) | found.env_options
    return found._replace(env_options={name: value for name, value in wanted.items() if name not in options})


def _default_device(options: dict[str, Any]) -> str:
    """Where `fenv.make` would put the physics."""
    chosen = options.get("sim_device") or options.get("sim_backend") or "auto"
    if chosen != "auto":
        return "cpu" if "cpu" in str(chosen) else "cuda"
    if options.get("num_workers") or options.get("num_envs") == 1 or not importlib.util.find_spec("torch"):
        return "cpu"
    return "cuda" if importlib.import_module("torch").cuda.is_available() else "cpu"


def _sac(task: str, device: str, sensors: set[str], options: dict[str, Any]) -> Preset:
    settings = _TABLE["sac"][device] | (_TABLE["sac"]["cameras"] if device == "cuda" and sensors else {})
    source = "ManiSkill's published SAC settings"
    source += ", with smaller networks and batches for a CPU" if device == "cpu" else ""
    size = {"width": 64, "height": 64}
    pictures: dict[str, Any] = {"sensor_configs": size} if sensors else {}
    is_replaced = sensors and options.get("sensor_configs", size) != size
    missing = ("its sensor_configs of 64 x 64 (yours here)",) if is_replaced else ()
    if task not in _SAC_TASKS:
        source = f"a guess: {source}, which are for {_SAC_TASKS[0]}"
        return Preset(settings | {"bootstrap_terminations": False}, pictures, source, missing)
    env_options = {"ignore_terminations": True, "control_mode": "pd_ee_delta_pos"} | pictures
    return Preset(settings, env_options, source, (_SAC_RECIPE, *missing))


def _ppo(task: str, device: str, sensors: set[str], options: dict[str, Any]) -> Preset:
    state_row = _PUBLISHED["state"].get(task, {})
    base = _TABLE["shared"] | {name: state_row[name] for name in _TASK_SPECIFIC if name in state_row}
    if device == "cpu":
        return with_num_envs(_on_cpu(task, base | _TABLE["cpu"], bool(sensors)), options.get("num_envs"))
    kind = "RGB" if sensors else "state"
    settings = base | _PUBLISHED[kind].get(task, _PUBLISHED[kind][_FALLBACK])
    source = f"ManiSkill's published PPO settings for {task} ({kind})"
    if task not in _PUBLISHED[kind]:
        source = f"a guess, since ManiSkill publishes no {kind} settings for {task}: those of {_FALLBACK}"
        source += ", with the task's own discount" if state_row else ""
    if sensors - {"rgb"}:  # depth is in millimetres, and the baseline reads only colour
        settings["normalize_observations"], source = True, f"{source}, with normalised observations"
    missing = [_EVALUATION, *(["the layer of 256 between the state and the image features"] if sensors else [])]
    return with_num_envs(Preset(settings, {}, source, tuple(missing)), options.get("num_envs"))


def _on_cpu(task: str, settings: dict[str, Any], has_sensors: bool) -> Preset:
    # PushCube runs on after success, so that holding the goal pays and success_at_end is informative.
    env_options = {"ignore_terminations": True} if task == "PushCube-v1" else {}
    if env_options and not has_sensors:
        return Preset(settings, env_options, f"fenv's own settings for {task}, tuned on a CPU")
    if task not in _PUBLISHED["state"]:
        return Preset(settings, {}, f"a guess, since ManiSkill publishes no settings for {task}: PushCube's for a CPU")
    source = f"ManiSkill's discount and entropy bonus for {task}, with a guess at a batch and a network for a CPU"
    return Preset(settings, env_options, source, () if env_options else (_EVALUATION,))
