"""Finding a task's preset in presets.toml, which explains its rows, or in the trainer config that the task ships."""

import copy
import fnmatch
import importlib.util
import tomllib
from pathlib import Path
from typing import Any

import jax

import fenv
from fenv.simulators import trainer_config

from .conversions import CONVERSIONS, Preset, scaled_for_cpu, with_num_envs

ROWS = tomllib.loads(Path(__file__).with_name("presets.toml").read_text(encoding="utf-8"))["preset"]
_MAX_CPU_ENVS = {"rsl_rl": 512, "rl_games": 512, "Brax": 256}


def preset_for(env_id: str, device: str | None = None, env_options: dict | None = None, agent: str = "ppo") -> Preset:
    """The preset of `env_id` on "cpu" or "cuda": by default, wherever `fenv.make(env_id, **env_options)` would run."""
    if device is not None and (device := str(device).partition(":")[0]) not in ("cpu", "cuda"):
        raise ValueError(f"device is {device!r}, but must be 'cpu', 'cuda' or None.")
    options = env_options or {}
    preset = _from_table(env_id, device, options, agent)
    shipped = agent == "ppo" and preset.source.startswith("a guess") and trainer_config(env_id, **options)
    if not shipped:
        return preset
    preset = CONVERSIONS[shipped.library](shipped.config, shipped.num_envs, f"the {shipped.library} config of {env_id}")
    if (device or shipped.device) == "cpu":
        preset = scaled_for_cpu(preset, _MAX_CPU_ENVS[shipped.library])
    return with_num_envs(preset, options.get("num_envs"))


def _from_table(env_id: str, device: str | None, options: dict[str, Any], agent: str) -> Preset:
    """It never sets an env option that `options` has, by itself or in `sim_kwargs`."""
    task = env_id.rpartition("/")[2]
    given = options | dict(options.get("sim_kwargs") or {})
    sensors = set(str(given.get("obs_mode") or "state").split("+")) - {"state", "state_dict"}
    facts = {"agent": agent, "cameras": bool(sensors), "beyond_rgb": bool(sensors - {"rgb"})}
    found: dict[str, Any] = {}
    for row in ROWS:
        key = next((key for key in row["ids"] if key == task or fnmatch.fnmatchcase(env_id, key)), None)
        is_for_others = "robots" in row and (given.get("robot_uids") or task) not in row["robots"]
        if key is None or is_for_others or any(row.get(name, fact) != fact for name, fact in facts.items()):
            continue
        # Finding the device may import torch or build the env, so it is done only where a row asks.
        if "device" in row and row["device"] != (device := device or _device(env_id, given)):
            continue
        before = found if row.get("adjusts") else {"settings": {}, "env_options": {}, "source": ""}
        found = before | row
        found["settings"] = before["settings"] | row.get("settings", {}) | row["ids"][key]
        found["env_options"] = before["env_options"] | row.get("env_options", {})
        found["source"] = row.get("source", "{source}").format(source=before["source"], id=env_id, task=task, key=key)

    wanted = copy.deepcopy(found["env_options"])
    replaced = [
        f"its {name} of {value} (yours here)" for name, value in wanted.items() if given.get(name, value) != value
    ]
    unset = {name: value for name, value in wanted.items() if name not in given}
    preset = Preset(found["settings"], unset, found["source"], (*found.get("not_carried_over", ()), *replaced))
    return with_num_envs(preset, options.get("num_envs")) if found.get("fit_minibatches") else preset


def _device(env_id: str, options: dict[str, Any]) -> str:
    """Where `fenv.make` would put the physics."""
    if (chosen := options.get("sim_device") or options.get("sim_backend") or "auto") != "auto":
        is_cuda = "cpu" not in str(chosen)
    elif env_id.startswith("maniskill/"):
        is_batch = not options.get("num_workers") and options.get("num_envs") != 1
        torch = is_batch and importlib.util.find_spec("torch") and importlib.import_module("torch")
        is_cuda = bool(torch and torch.cuda.is_available())
    else:
        is_cuda = jax.default_backend() != "cpu"
    if is_cuda and env_id.startswith("mujoco/"):  # MuJoCo's own engine stays on the CPU, wherever JAX is
        is_cuda = fenv.make(env_id, **options).get_attr("engine") == ("mjx",)
    return "cuda" if is_cuda else "cpu"
