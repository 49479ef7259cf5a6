"""A simulator in workers under another Python, which has neither JAX nor fenv. Its side is in `guest`."""

import dataclasses
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ... import spaces
from .. import devices
from ..instances import notify
from ..simulator import Simulator
from ..spec import scalar, shapes
from .group import WorkerGroup
from .guest.job import COMMANDS, STEP_RESULTS, Json

# A file in the current folder must not pass for a package, and running by path keeps this interpreter's out of sight.
_BOOT = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; runpy.run_path(sys.argv.pop(1), None, '__main__')"
)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How the other Python builds the simulator. `entry` is "module:function", which gets `num_envs` and keywords."""

    entry: str
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def message(self, num_envs: int) -> bytes:
        return Json.dumps([self.entry, dict(self.keywords), num_envs])


def as_recipe(factory: Any) -> Recipe:
    if isinstance(factory, Recipe):
        return factory
    if not (isinstance(factory, str) and re.fullmatch(r"[\w.]+:\w+", factory)):
        raise TypeError(
            "No function can travel to another Python. python= works with gym/, gymnasium/ and isaacgym/ ids, and "
            "with from_simulator('module:factory', ...)."
        )
    return Recipe(factory)


def find_python(python: Any) -> str:
    """The interpreter at a path, in a virtual environment, or on PATH. Links are kept: they select the venv."""
    if isinstance(python, str | os.PathLike):
        given = os.path.expanduser(python)
        if found := shutil.which(os.path.join(given, "bin", "python") if os.path.isdir(given) else given):
            return os.path.abspath(found)
    raise ValueError(f"python is {python!r}, but must be a Python interpreter, or the folder of an environment.")


class ForeignSimulator(Simulator):
    def __init__(self, recipe: Recipe, python: str, num_workers: int, timeout: float | None, num_envs: int):
        self.num_envs, self._everyone = num_envs, np.ones(num_envs, bool)
        self._workers = WorkerGroup(num_envs, num_workers, timeout)
        try:
            self._start(recipe, python)
        except BaseException:
            self.close()
            raise

    def _start(self, recipe: Recipe, python: str) -> None:
        # As if its environment were active: Isaac Gym builds an extension with the ninja beside the interpreter.
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
        environment["PATH"] = os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)])
        command = [python, "-u", "-c", _BOOT, str(Path(__file__).parent / "guest" / "boot.py")]
        first, *others = self._workers.start(command, environment, recipe.message)
        if any(other["spaces"] != first["spaces"] for other in others):
            raise ValueError("Every env must have the same spaces and info, but the workers differ.")
        parts: dict[str, Any] = {name: spaces.from_json(space) for name, space in first["spaces"].items()}
        self.observation_space, self.action_space, self.info_space = parts["obs"], parts["action"], parts["info"]
        self.last_info, self.sparse_info = first["last_info"], first["sparse_info"]
        self.max_episode_steps, self.render_fps = first["max_episode_steps"], first["render_fps"]
        self.physics_device, self.has_curriculum = first["torch_device"], first["has_curriculum"]
        self._guest_staggers = first["staggers"]
        inputs = {"mask": scalar(np.bool_), "seeds": scalar(np.int32), "action": shapes(self.action_space)}
        inputs["fractions"] = scalar(np.float64)
        outputs = [shapes(self.observation_space), *map(scalar, (np.float32, bool, bool)), shapes(self.info_space)]
        self._workers.share(inputs, dict(zip(STEP_RESULTS, outputs, strict=True)))
        devices.leave_memory_for(first["torch_device"])
        notify(first["notices"])

    def _request(self, command: str, **inputs: Any) -> Any:
        self._workers.request(COMMANDS.index(command), inputs)
        return tuple(self._workers.shared["outputs"][name] for name in STEP_RESULTS)

    def reset(self, seeds: np.ndarray) -> Any:
        return self._request("reset", mask=self._everyone, seeds=seeds)[0]

    def reset_rows(self, mask: np.ndarray, seeds: np.ndarray) -> Any:
        return self._request("reset_rows", mask=mask, seeds=seeds)[0]

    def stagger(self, fractions: np.ndarray) -> None:
        if self._guest_staggers:
            self._request("stagger", fractions=fractions)

    def _can_stagger(self) -> bool:
        return self._guest_staggers

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        return self._request("step", mask=self._everyone, action=action)

    def step_rows(self, mask: np.ndarray, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        return self._request("step_rows", mask=mask, action=action)

    def render(self) -> np.ndarray:
        shares = self._workers.request(COMMANDS.index("render"), {})
        return np.concatenate([np.frombuffer(data, dtype).reshape(shape) for shape, dtype, data in shares])

    def _reach(self, *request: Any) -> list[Any]:
        return self._workers.reach(Json, *request)

    def close(self) -> None:
        self._workers.close()
