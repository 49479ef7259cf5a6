"""The trainer configs that Isaac Lab, IsaacGymEnvs and MuJoCo Playground ship with their tasks."""

import dataclasses
import importlib
from typing import Any

import jax

_PLAYGROUND_GROUPS = ("dm_control_suite", "locomotion", "manipulation")


@dataclasses.dataclass(frozen=True)
class TrainerConfig:
    """The PPO settings that a task's authors tuned, in their trainer's own terms.

    Attributes:
        library: "rsl_rl", "rl_games" or "Brax".
        config: That library's config, as nested dicts.
        num_envs: The batch that it was tuned for.
        device: Where `fenv.make` would run the task: "cpu" or "cuda".
    """

    library: str
    config: dict[str, Any]
    num_envs: int
    device: str


def trainer_config(env_id: str, /, **env_options: Any) -> TrainerConfig | None:
    """The config that ships with an isaaclab/, isaacgym/ or playground/ task, or None if the id has none.

    It takes the keywords of `fenv.make`, and builds no env.
    """
    prefix, _, task = env_id.partition("/")
    if prefix in ("isaaclab", "isaacgym"):
        return importlib.import_module(f".{prefix}", __package__).trainer_config(task, **env_options)
    return _playground_config(task) if prefix == "playground" else None


def _playground_config(task: str) -> TrainerConfig | None:
    if task not in importlib.import_module("..suites.playground", __package__).ids():
        return None
    playground = importlib.import_module("mujoco_playground")
    group = next(name for name in _PLAYGROUND_GROUPS if task in getattr(playground, name).ALL_ENVS)
    try:
        config = importlib.import_module(f"mujoco_playground.config.{group}_params").brax_ppo_config(task)
    except ValueError:  # it has no config for this task
        return None
    return TrainerConfig("Brax", config.to_dict(), config.num_envs, "cpu" if jax.default_backend() == "cpu" else "cuda")
