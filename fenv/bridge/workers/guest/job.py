"""Driving a simulator for a parent that keeps the episode contract. Only plain data goes through the channel."""

from __future__ import annotations

import importlib
import json
import os
import sys
from typing import Any

COMMANDS = ("reset", "reset_rows", "step", "step_rows", "render", "stagger")
STEP_RESULTS = ("obs", "reward", "terminated", "truncated", "info")


class Json:
    """Pickles of arrays do not travel between versions of NumPy. Here an array or a tensor arrives as an array."""

    @staticmethod
    def dumps(value: Any) -> bytes:
        def plain(part: Any) -> Any:
            if isinstance(part, os.PathLike):
                return os.fspath(part)
            if not hasattr(part, "tolist"):
                raise TypeError(f"Only numbers, text, arrays, lists and dicts can go to another Python, not {part!r}.")
            return {"fenv.array": part.tolist()} if part.ndim else part.tolist()

        return json.dumps(value, default=plain).encode()

    @staticmethod
    def loads(message: bytes) -> Any:
        def with_arrays(part: dict[str, Any]) -> Any:
            return importlib.import_module("numpy").array(part["fenv.array"]) if "fenv.array" in part else part

        return json.loads(message, object_hook=with_arrays)


class Job:
    def start(self, message: bytes) -> dict[str, Any]:
        entry, keywords, num_envs, folder = Json.loads(message)
        if folder:
            sys.modules[__package__].__path__.append(folder)
        module, _, name = entry.partition(":")
        if not module.startswith(__package__) or ":" in keywords.get("env_id", ""):
            sys.path.append("")  # the user has named a module, which may lie in the current folder
        try:
            self._values = importlib.import_module(".values", __package__)
            self._simulator = simulator = getattr(importlib.import_module(module), name)(num_envs, **keywords)
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(f"{error}. Install it for {sys.executable}, or change python=.") from None
        self._device = getattr(simulator, "torch_device", None)
        spaces, dropped = self._values.describe_simulator(simulator)
        self._read = self._values.reader(simulator.observation_space)
        limit = getattr(simulator, "max_episode_steps", None)
        return {
            "spaces": spaces,
            "notices": [*self._values.dropped_notice(dropped), *getattr(simulator, "notices", ())],
            "last_info": tuple(getattr(simulator, "last_info", ())),
            "sparse_info": tuple(getattr(simulator, "sparse_info", ())),
            "max_episode_steps": limit and int(limit),
            "render_fps": float(getattr(simulator, "render_fps", 30)),
            "torch_device": self._device and str(self._device),
            "has_curriculum": bool(getattr(simulator, "has_curriculum", False)),
            "staggers": hasattr(simulator, "stagger"),
        }

    def attach(self, shared: dict[str, Any], _first_row: int) -> None:
        self._inputs, self._outputs = shared["inputs"], shared["outputs"]
        if hasattr(self._simulator, "busy"):
            self._simulator.busy = shared["busy"]

    def run(self, command: int) -> Any:
        name, inputs, simulator, values = COMMANDS[command], self._inputs, self._simulator, self._values
        if name == "render":
            if not hasattr(simulator, "render"):
                raise NotImplementedError(f"{type(simulator).__name__} cannot be drawn: it has no render method.")
            frames = values.to_numpy(simulator.render())
            return frames.shape, frames.dtype.name, frames.tobytes()
        if name == "stagger":
            simulator.stagger(inputs["fractions"].copy())
            return None
        mask = inputs["mask"].copy()
        if not mask.any():
            return None
        if name.startswith("reset"):
            seeds = inputs["seeds"].copy()
            starts_over = name == "reset" and hasattr(simulator, "reset")
            results = [simulator.reset(seeds) if starts_over else simulator.reset_rows(mask, seeds)]
        else:
            action = values.own_copy(inputs["action"], self._device)
            values.synchronize(self._device)
            skips = name == "step_rows" and hasattr(simulator, "step_rows")
            results = simulator.step_rows(mask, action) if skips else simulator.step(action)
        values.synchronize(self._device)
        for key, result in zip(STEP_RESULTS, (self._read(results[0]), *results[1:])):
            values.write(self._outputs[key], result, key)
        return None

    def reach(self, message: bytes) -> bytes:
        tasks, simulator = importlib.import_module(".tasks", __package__), self._simulator
        request = Json.loads(message)
        if request[0] == "describe":
            return Json.dumps([simulator.describe() if hasattr(simulator, "describe") else {}])
        copies = simulator.task_copies() if hasattr(simulator, "task_copies") else [simulator]
        if request[0] == "identify":
            facts = getattr(simulator, "_identify", lambda: {"layers": [type(copies[0]).__name__]})()
            return Json.dumps([{**facts, **importlib.import_module(".own_code", __package__).identify(copies[0])}])
        return Json.dumps(tasks.reach(copies, *request))

    def close(self) -> None:
        if hasattr(self._simulator, "close"):
            self._simulator.close()
