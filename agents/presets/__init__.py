"""What `fenv train` starts from: the settings that a task's authors tuned, or fenv's own, or a guess."""

import importlib
from typing import Any

import jax

import fenv
from fenv.simulators.isaacgym import trainer_config as isaacgym_config
from fenv.simulators.isaaclab import trainer_config as isaaclab_config

from . import conversions, maniskill
from .base import Preset, scaled_for_cpu, with_num_envs
from .tuned import GENERAL, GUESSES, TUNED

__all__ = ["Preset", "preset_for"]

_ISAAC = {"isaaclab": ("Isaac Lab's", isaaclab_config), "isaacgym": ("IsaacGymEnvs'", isaacgym_config)}
_ISAAC_CPU_ENVS, _PLAYGROUND_CPU_ENVS = 512, 256


def preset_for(env_id: str, device: str | None = None, env_options: dict[str, Any] | None = None) -> Preset:
    """The preset of `env_id` on "cpu" or "cuda": by default, wherever `fenv.make(env_id, **env_options)` would run."""
    if device is not None and (device := str(device).partition(":")[0]) not in ("cpu", "cuda"):
        raise ValueError(f"device is {device!r}, but must be 'cpu', 'cuda' or None.")
    simulator, _, task = env_id.partition("/")
    options = env_options or {}
    if simulator == "maniskill":
        return maniskill.preset(task, device, options)
    published = None
    if simulator in _ISAAC:
        published = _isaac(simulator, task, device, options)
    elif simulator == "playground":
        published = _playground(task, device or ("cpu" if jax.default_backend() == "cpu" else "cuda"))
    return with_num_envs(published, options.get("num_envs")) if published else _own(env_id)


def _own(env_id: str) -> Preset:
    """The id's own settings, or its prefix's guess, or those of its namesake, or the general guess."""
    prefix, _, name = env_id.rpartition("/")
    key = next((key for key in (env_id, f"{prefix}/", name) if key in TUNED | GUESSES), "")
    if key in TUNED:
        return Preset(dict(TUNED[key]), {}, f"fenv's own settings for {key}, tuned on a CPU")
    return Preset(dict(GUESSES.get(key, GENERAL)), {}, f"a guess, since fenv knows no tuned settings for {env_id}")


def _isaac(simulator: str, task: str, device: str | None, options: dict[str, Any]) -> Preset | None:
    owner, read = _ISAAC[simulator]
    found = read(task, **options)
    if found is None:
        return None
    convert = conversions.from_rsl_rl if found["library"] == "rsl_rl" else conversions.from_rl_games
    preset = convert(found["config"], found["num_envs"], f"{owner} {found['library']} config for {task}")
    return scaled_for_cpu(preset, _ISAAC_CPU_ENVS) if (device or found["device"]) == "cpu" else preset


def _playground(task: str, device: str) -> Preset | None:
    env_id = f"playground/{task}"
    if (device == "cpu" and env_id in TUNED) or env_id not in fenv.registered("playground/"):
        return None
    playground = importlib.import_module("mujoco_playground")
    group = next(
        name
        for name in ("dm_control_suite", "locomotion", "manipulation")
        if task in getattr(playground, name).ALL_ENVS
    )
    try:
        config = importlib.import_module(f"mujoco_playground.config.{group}_params").brax_ppo_config(task)
    except ValueError:  # how it says that it has none for this task
        return None
    preset = conversions.from_brax(config.to_dict(), f"MuJoCo Playground's Brax config for {task}")
    return scaled_for_cpu(preset, _PLAYGROUND_CPU_ENVS) if device == "cpu" else preset
