"""What `doctor` tries, each in a process of its own: simulators crash, clash, and keep what memory they take."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from .. import spaces
from ..bridge import Simulator, from_simulator
from ..bridge.callback.main_thread import run
from ..env import Env
from ..policy import as_policy
from ..registry import make
from ..rollouts import rollout
from .placement import describe_devices, platform_of

_IDS = {
    "gymnasium": "gymnasium/CartPole-v1",
    "gym": "gym/CartPole-v1",
    "envpool": "envpool/CartPole-v1",
    "mani_skill": "maniskill/PushCube-v1",
    "isaacgymenvs": "isaacgym/Cartpole",
}


class _Echo(Simulator):
    """Observes its last action. It tries the bridge where no simulator is installed."""

    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs: int):
        self.num_envs = num_envs

    def reset_rows(self, mask: np.ndarray, seeds: np.ndarray) -> Any:
        return np.zeros((self.num_envs, 1))

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        never = np.zeros(self.num_envs, bool)
        return action, np.zeros(self.num_envs), never, never, {}


def jax_devices() -> str:
    return ", ".join(f"{platform_of(device)}:{device.id} ({device.device_kind})" for device in jax.local_devices())


def torch_devices() -> str:
    import torch

    return "cpu" + "".join(f", cuda:{n} ({torch.cuda.get_device_name(n)})" for n in range(torch.cuda.device_count()))


def vulkan() -> str:
    from ..simulators import vulkan

    vulkan.require_device()
    lines = vulkan.import_sapien().render.get_device_summary().splitlines()
    return ", ".join(line.partition(":")[2].strip() for line in lines if line.startswith("GPU")) or "found"


def round_trip(package: str, python: str | None) -> str:
    """Play two short episodes inside jit, and check where they end."""
    with _make(package, python) as env:
        policy = as_policy(lambda key, obs: env.action_space.sample(key))
        play = jax.jit(rollout, static_argnames="num_steps")
        steps = jax.device_get(run(play, env, policy, jax.random.key(0), num_steps=6))
    if not (steps.done.sum(axis=0) >= 2).all() or steps.done[0].any():
        raise RuntimeError(f"With a limit of 3 steps, episodes ended on steps {np.argwhere(steps.done)[:, 0] + 1}.")
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((steps.obs, steps.final_obs, steps.reward))):
        raise RuntimeError("An observation or a reward was NaN or infinite.")
    return describe_devices(env)


def _make(package: str, python: str | None) -> Env:
    options: dict[str, Any] = {"num_envs": 2, "max_episode_steps": 3, "python": python}
    if package == "numpy":
        return from_simulator(_Echo, **options)
    if package != "isaaclab":
        return make(_IDS[package], **options)
    import isaaclab.app

    task = "Isaac-Cartpole" if hasattr(isaaclab.app, "launch_simulation") else "Isaac-Cartpole-v0"
    robot = Path(__file__).parents[1] / "bridge" / "cartpole.usda"
    return make(f"isaaclab/{task}", cfg={"scene.ground": None, "scene.robot.spawn.usd_path": str(robot)}, **options)


def main(name: str, *arguments: Any) -> None:
    """Print the outcome after a mark, since simulators print as they please."""
    try:
        outcome = f"works {globals()[name](*arguments)}"
    except Exception as error:
        # XLA puts its own frames first, and the cause last.
        outcome = "fails " + f"{type(error).__name__}: {error}".strip().splitlines()[-1]
    print(f"\nfenv's probe {outcome}", flush=True)
