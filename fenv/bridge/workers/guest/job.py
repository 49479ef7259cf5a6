"""A worker's share of the batch."""

from __future__ import annotations

import functools
import importlib
import itertools
import json
import mmap
import os
import sys
import warnings
from typing import Any, NamedTuple

import numpy as np

from ...arrays import map_leaves
from ...episodes import EpisodeOptions, Episodes
from ...instances import Instances
from ...plain_spaces import Notice
from ...simulator import Simulator

# A step is one byte each way. A command names the operation, and whether it starts from a snapshot.
COMMANDS = list(itertools.product(("reset", "step", "render"), (False, True)))


class Json:
    """Pickles of arrays do not travel between versions of NumPy. Here an array or a tensor arrives as an array."""

    @staticmethod
    def dumps(value: Any) -> bytes:
        def plain(part: Any) -> Any:
            if isinstance(part, os.PathLike):
                return os.fspath(part)
            if not hasattr(part, "tolist"):
                raise TypeError(f"Only numbers, text, arrays, lists and dicts can go to another Python, not {part!r}")
            return {"fenv.array": part.tolist()} if part.ndim else part.tolist()

        return json.dumps(value, default=plain).encode()

    @staticmethod
    def loads(message: bytes) -> Any:
        return json.loads(
            message, object_hook=lambda part: np.array(part["fenv.array"]) if "fenv.array" in part else part
        )


class Recipe(NamedTuple):
    """How another Python builds the simulator. `entry` is "module:function", which gets `num_envs` and keywords."""

    entry: str
    keywords: dict[str, Any]


def _follow_recipe(entry: str, keywords: dict[str, Any], num_envs: int) -> Simulator:
    module, _, function = entry.partition(":")
    if not module.startswith("fenv_guest.") or ":" in keywords.get("env_id", ""):
        sys.path.append("")  # the user has named a module, which may lie in the current folder
    built = getattr(importlib.import_module(module), function)(num_envs, **keywords)
    if isinstance(built, Simulator):
        return built
    # The user's own cannot import the base class, so this gives it the defaults.
    members = {"num_envs": num_envs, "task_copies": lambda _: [built]}
    for name in (*vars(Simulator), *Simulator.__annotations__):
        if not name.startswith("_") and hasattr(built, name):
            members[name] = staticmethod(getattr(built, name))
    return type(type(built).__name__, (Simulator,), members)()


def map_arrays(layout: Any, descriptor: int, rows: slice) -> Any:
    """Some rows of the shared arrays. `layout` nests dicts and tuples around lists of shape, dtype and offset."""
    memory = mmap.mmap(descriptor, 0)

    def view(place: list[Any]) -> np.ndarray:
        shape, dtype, offset = place
        return np.ndarray(shape, dtype, memory, offset)[rows]

    return map_leaves(view, layout)


class Job:
    """The warnings of building the envs go to the pool, which shows each once."""

    def __init__(self, message: bytes, is_guest: bool):
        self._codec: Any = Json if is_guest else importlib.import_module("cloudpickle")
        factory, num_envs, options = self._codec.loads(message)
        if is_guest:
            factory = functools.partial(_follow_recipe, *factory)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Notice)
            self.episodes = Episodes(factory, num_envs, EpisodeOptions(*options))
        self.notices = [str(warning.message) for warning in caught]

    def attach(self, layout: Any, memory: int, rows: slice, plan: dict[str, Any]) -> None:
        self._shared = map_arrays(layout, memory, rows)
        self.episodes.prepare(**plan)
        if isinstance(self.episodes.simulator, Instances):
            self.episodes.simulator.share_progress(rows.start, self._shared["busy"])

    def run(self, command: int) -> Any:
        operation, restores = COMMANDS[command]
        inputs = self._shared["inputs"] if restores else {**self._shared["inputs"], "snapshot": {}}
        frames = self.episodes.run(operation, inputs, self._shared["outputs"])
        return None if frames is None else (frames.tobytes(), frames.dtype.name, frames.shape)

    def reach(self, message: bytes) -> bytes:
        request = self._codec.loads(message)
        results = self.episodes.reach(*request)
        try:
            return self._codec.dumps(results)
        except Exception as error:
            raise TypeError(f"The result of {request[1]} cannot leave its worker: {error}") from None
