"""IsaacGymEnvs. Isaac Gym needs Python 3.8 and JAX a newer one, so it runs in a worker."""

import json
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...bridge import devices
from ...bridge.env import from_simulator, refuse_unknown
from ...bridge.workers.foreign import Recipe, find_python
from ...env import Env
from ..trainers import TrainerConfig


def make(
    name: str,
    /,
    cfg: Mapping[str, Any] | None = None,
    sim_device: str = "cuda:0",
    render_device: str | None = None,
    **options: Any,
) -> Env:
    advice = "A task's settings go in cfg={'env.<name>': ...}."
    refuse_unknown(options, "isaacgym/", ("cfg", "sim_device", "render_device"), advice)
    _interpreter(options.get("python"))
    if not isinstance(cfg or {}, Mapping):
        raise TypeError(f"cfg is {cfg!r}, but must be a dict of dotted paths, as in {{'env.envSpacing': 2.0}}.")
    keywords = {
        "task": name,
        "sim_device": devices.check_device("sim_device", sim_device),
        "render_device": render_device and devices.check_device("render_device", render_device),
        "limit": options.get("max_episode_steps"),
        "cfg": dict(cfg or {}),
    }
    devices.leave_memory_for(sim_device)
    return from_simulator(Recipe("fenv_guest.simulators.isaacgym.isaacgym_task:make", keywords), **options)


def trainer_config(
    name: str, /, python: Any = None, sim_device: str = "cuda:0", **_options: Any
) -> TrainerConfig | None:
    """The task's PPO config for rl_games, or None."""
    device = devices.check_device("sim_device", sim_device).partition(":")[0]
    with tempfile.NamedTemporaryFile("r") as file:
        command = [_interpreter(python), str(Path(__file__).with_name("isaacgym_config.py")), name, file.name]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if result.returncode:
            cause = result.stderr.strip().rpartition("\n")[2] or f"exit code {result.returncode}"
            error = ValueError(f"{command[0]} could not read the config of isaacgym/{name}: {cause}")
            error.add_note(result.stderr)
            raise error
        found = json.load(file)
    return TrainerConfig("rl_games", found["config"], found["num_envs"], device) if found else None


def _interpreter(python: Any) -> str:
    if not python:
        raise ValueError("Isaac Gym needs Python 3.8, which JAX has left. Pass python='<its environment>/bin/python'.")
    return find_python(python)
