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
    """Its methods import NumPy late, so that its absence is reported like any other error."""

    def start(self, message: bytes) -> dict[str, Any]:
        entry, keywords, num_envs = Json.loads(message)
        module, _, name = entry.partition(":")
        if not module.startswith("fenv_guest.") or ":" in keywords.get("env_id", ""):
            sys.path.append("")  # the user has named a module, which may lie in the current folder
        try:
            from ... import plain_spaces

            self._simulator = simulator = getattr(importlib.import_module(module), name)(num_envs, **keywords)
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(f"{error}. Install it for {sys.executable}, or change python=.") from None
        self._device = getattr(simulator, "torch_device", None)
        self._read = plain_spaces.reader(simulator.observation_space)
        notices = list(getattr(simulator, "notices", ()))
        spaces = {
            "obs": plain_spaces.of_observation(simulator.observation_space, notices),
            "action": plain_spaces.of_action(simulator.action_space),
            "info": plain_spaces.convert(getattr(simulator, "info_space", {}), "info", []) or plain_spaces.dict_of({}),
        }
        limit = getattr(simulator, "max_episode_steps", None)
        return {
            "spaces": spaces,
            "notices": notices,
            "last_info": tuple(getattr(simulator, "last_info", ())),
            "sparse_info": tuple(getattr(simulator, "sparse_info", ())),
            "max_episode_steps": limit and int(limit),
            "render_fps": float(getattr(simulator, "render_fps", 30)),
            "torch_device": self._device and str(self._device),
            "has_curriculum": bool(getattr(simulator, "has_curriculum", False)),
            "staggers": hasattr(simulator, "stagger"),
        }

    def attach(self, shared: dict[str, Any], first_row: int) -> None:
        self._inputs, self._outputs = shared["inputs"], shared["outputs"]
        if hasattr(self._simulator, "share_progress"):
            self._simulator.share_progress(first_row, shared["busy"])

    def run(self, command: int) -> Any:
        from ...arrays import own_copy, to_numpy, write

        name, inputs, simulator = COMMANDS[command], self._inputs, self._simulator
        if name == "render":
            if not hasattr(simulator, "render"):
                raise NotImplementedError(f"{type(simulator).__name__} cannot be drawn: it has no render method.")
            frames = to_numpy(simulator.render())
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
            action = own_copy(inputs["action"], self._device)
            self._synchronize()
            skips = name == "step_rows" and hasattr(simulator, "step_rows")
            results = simulator.step_rows(mask, action) if skips else simulator.step(action)
        self._synchronize()
        for key, result in zip(STEP_RESULTS, (self._read(results[0]), *results[1:])):
            write(self._outputs[key], result, key)
        return None

    def _synchronize(self) -> None:
        if str(self._device).startswith("cuda"):
            sys.modules["torch"].cuda.synchronize(self._device)

    def reach(self, message: bytes) -> bytes:
        from ...tasks import answer

        return Json.dumps(answer(self._simulator, *Json.loads(message)))

    def close(self) -> None:
        if hasattr(self._simulator, "close"):
            self._simulator.close()
