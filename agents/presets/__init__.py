"""What `fenv train` starts from: the settings that a task's authors tuned, or fenv's own, or a guess."""

from typing import Any

import jax

import fenv
from fenv.simulators import trainer_config

from . import maniskill
from .base import Preset, read_table, scaled_for_cpu, with_num_envs
from .conversions import CONVERSIONS

__all__ = ["Preset", "preset_for", "with_num_envs"]

_OWN = read_table("own.toml")
_MAX_CPU_ENVS = {"rsl_rl": 512, "rl_games": 512, "Brax": 256}
_WIDE_BATCHES = ("isaaclab/", "isaacgym/", "playground/", "brax/")


def preset_for(env_id: str, device: str | None = None, env_options: dict | None = None, agent: str = "ppo") -> Preset:
    """The preset of `env_id` on "cpu" or "cuda": by default, wherever `fenv.make(env_id, **env_options)` would run."""
    if device is not None and (device := str(device).partition(":")[0]) not in ("cpu", "cuda"):
        raise ValueError(f"device is {device!r}, but must be 'cpu', 'cuda' or None.")
    options = env_options or {}
    if env_id.startswith("maniskill/"):
        return maniskill.preset(agent, env_id.partition("/")[2], device, options)
    if agent == "sac":
        return _sac(env_id, device, options)
    return _ppo(env_id, device, options)


def _ppo(env_id: str, device: str | None, options: dict[str, Any]) -> Preset:
    if env_id in _OWN["mjx"] and (device or _device(env_id, options)) == "cuda":
        settings = _OWN["tuned"][env_id] | _OWN["mjx"][env_id]
        source = f"fenv's own settings for {env_id}, with an untried batch for a GPU"
        return with_num_envs(Preset(settings, {}, source), options.get("num_envs"))
    found = trainer_config(env_id, **options)
    on_cpu = found is not None and (device or found.device) == "cpu"
    if found is None or (on_cpu and env_id in _OWN["tuned"]):
        return _own(env_id)
    preset = CONVERSIONS[found.library](found.config, found.num_envs, f"the {found.library} config of {env_id}")
    preset = scaled_for_cpu(preset, _MAX_CPU_ENVS[found.library]) if on_cpu else preset
    return with_num_envs(preset, options.get("num_envs"))


def _sac(env_id: str, device: str | None, options: dict[str, Any]) -> Preset:
    if env_id.startswith(_WIDE_BATCHES) and (device or _device(env_id, options)) == "cuda":
        return Preset(dict(_OWN["sac"]), {}, "a guess for an accelerator")
    return Preset({}, {}, "a guess: the defaults of SAC")


def _device(env_id: str, options: dict[str, Any]) -> str:
    """Where the physics would run."""
    device = str(options.get("sim_device") or jax.default_backend())
    if device != "cpu" and env_id.startswith("mujoco/"):  # MuJoCo's own engine stays on the CPU, wherever JAX is
        return "cuda" if fenv.make(env_id, **options).get_attr("engine") == ("mjx",) else "cpu"
    return "cpu" if device == "cpu" else "cuda"


def _own(env_id: str) -> Preset:
    """The id's own settings, or its prefix's guess, or those of the native env of that name, or the general guess."""
    prefix, _, name = env_id.rpartition("/")
    known, borrows = _OWN["tuned"] | _OWN["guesses"], _OWN["borrows"]
    key = next(key for key in (env_id, f"{prefix}/", name, "") if key in known or key in borrows)
    if key in _OWN["tuned"]:
        return Preset(dict(known[key]), {}, f"fenv's own settings for {key}, tuned on a CPU")
    return Preset(dict(known[borrows.get(key, key)]), {}, f"a guess, since fenv knows no tuned settings for {env_id}")
