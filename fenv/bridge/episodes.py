"""The episode contract, kept once for every simulator: time limit, frame skip, same-step reset, rewind.

It runs beside the simulator, in whichever process and Python that is, so it needs only NumPy.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import health, plain_spaces, streams
from .arrays import as_rgb, is_tensor, map_leaves, own_copy, to_numpy, write
from .simulator import Simulator, closed_on_error

# The `time_used` of a reset that is not staggered.
NOT_STAGGERED = -1.0


class EpisodeOptions(NamedTuple):
    max_episode_steps: int | None
    frame_skip: int
    sum_info: tuple[str, ...]
    last_info: tuple[str, ...]
    rewind: bool
    reset_nonfinite: bool


class Episodes:
    """Builds and drives a simulator, writing straight into the arrays it is handed, on whichever device they are.

    Step counts and seeds are kept on that device too. A simulator step reads from it once, and copies nothing to it.

    Attributes:
        facts: What `spec.agree` needs to know of the simulator. Pass the plan that it makes to `prepare`.
    """

    def __init__(self, factory: Callable[[int], Any], num_envs: int, options: EpisodeOptions):
        self.simulator = simulator = factory(num_envs)
        if not isinstance(simulator, Simulator):
            raise TypeError(f"The factory returned {simulator!r}, but must return a fenv.bridge.Simulator.")
        with closed_on_error(simulator):
            if simulator.num_envs != num_envs:
                raise ValueError(f"The simulator has {simulator.num_envs} envs, but num_envs is {num_envs}.")
            self._options = options
            self._limit = int(options.max_episode_steps or simulator.max_episode_steps or 0)
            self.devices = streams.pinned(simulator.torch_device), streams.pinned(simulator.render_device)
            gpus = [str(gpu) for gpu in dict.fromkeys(self.devices) if streams.is_cuda(gpu)]
            self.names_stream = _names_stream(simulator, self.devices[0], gpus)
            self.readback = streams.Readback()
            self._call = streams.fence([] if self.names_stream else gpus)
            self._copy = functools.partial(own_copy, torch_device=self.devices[0])
            self._read = plain_spaces.reader(simulator.observation_space)
            self._device = None
            self._elapsed: Any = np.zeros(num_envs, np.int32)
            self._seeds: Any = np.zeros(num_envs, np.int64)
            # One step, and the limit. NumPy takes twice as long over Python's numbers.
            self._counts: Any = np.array(1, np.int32), np.array(min(self._limit, 2**31 - 1), np.int32)
            self.facts = self._gather_facts()

    def _gather_facts(self) -> dict[str, Any]:
        simulator = self.simulator
        has_own_limit = getattr(simulator.stagger, "__func__", None) is not Simulator.stagger
        return {
            "observation_space": plain_spaces.of_observation(simulator.observation_space),
            "action_space": plain_spaces.of_action(simulator.action_space),
            "info_space": plain_spaces.convert(simulator.info_space) or plain_spaces.dict_of({}),
            "snapshot_space": self._on_own_stream(self._snapshot_space) if self._options.rewind else None,
            "torch_device": self.devices[0],
            "render_fps": float(simulator.render_fps) / self._options.frame_skip,
            "frame_skip": self._options.frame_skip,
            "last_info": tuple(simulator.last_info),
            "sparse_info": tuple(simulator.sparse_info),
            "device": "cuda" if streams.is_cuda(simulator.physics_device or self.devices[0]) else "cpu",
            "has_time_limit": bool(self._limit) or has_own_limit,
            "max_episode_steps": self._limit or None,
            "has_curriculum": bool(simulator.has_curriculum),
        }

    def prepare(self, limits: dict[int, tuple], is_summed: dict[str, Any], last_success: str | None) -> None:
        self._healthy = {
            place: (np.array(low, dtype), np.array(high, dtype), np.zeros(np.shape(low), bool))
            for place, (low, high, dtype) in limits.items()
        }
        self._merge_info = {
            key: map_leaves(functools.partial(_merger, key in self.simulator.sparse_info), part)
            for key, part in is_summed.items()
        }
        self._last_success = last_success

    def run(self, operation: str, inputs: dict[str, Any], outputs: dict[str, Any]) -> Any:
        return self._on_own_stream(self._run, operation, inputs, outputs)

    def reach(self, *request: Any) -> list[Any]:
        return self._on_own_stream(self._call, self.simulator._reach, *request)

    def close(self) -> None:
        self.simulator.close()

    def _on_own_stream(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if not self.names_stream:
            return method(*arguments)
        import torch

        with streams.on_stream(self.simulator.cuda_stream, outer=torch.cuda.default_stream(self.devices[0])):
            return method(*arguments)

    def _run(self, operation: str, inputs: dict[str, Any], outputs: dict[str, Any]) -> Any:
        if operation != "render":
            self._move_beside(inputs["seed"] if operation == "reset" else outputs["reward"])
        # Restoring only stale states would not be pure: a physics engine keeps contact caches that no
        # snapshot holds, so a restored step differs from one that simply went on.
        if inputs.get("snapshot"):
            self._restore(inputs["snapshot"])
        if operation == "render":
            return as_rgb(self._call(self.simulator.render))
        if operation == "reset":
            self._reset(to_numpy(inputs["seed"]), to_numpy(inputs["time_used"]), outputs)
        else:
            self._step(inputs["action"], outputs)
        if self._options.rewind:
            write(outputs["snapshot"], self._snapshot(), "snapshot")

    def _move_beside(self, array: Any) -> None:
        """Keep the bridge's own arrays where `array` is: in NumPy, or in tensors on its device."""
        device = array.device if is_tensor(array) else None
        if device != self._device:
            arrays = map_leaves(to_numpy, (self._elapsed, self._seeds, self._counts, self._healthy))
            self._elapsed, self._seeds, self._counts, self._healthy = own_copy(arrays, device and str(device))
            self._device = device

    def _reset(self, seeds: np.ndarray, time_used: np.ndarray, out: dict[str, Any]) -> None:
        write(self._seeds, seeds, "seed")
        self._elapsed[:] = 0
        write(out["obs"], self._read(self._call(self.simulator.reset, seeds.astype(np.int32))), "observation")
        health.excuse_missing(out["obs"], self._healthy)
        if (time_used != NOT_STAGGERED).any():
            fractions = time_used.astype(np.float64).clip(0)
            write(self._elapsed, (fractions * self._limit).astype(np.int32), "step count")
            self._call(self.simulator.stagger, fractions)

    def _step(self, action: Any, out: dict[str, Any]) -> None:
        # `done` is wherever the outputs are, and `host_done` is the same in NumPy.
        done = self._record(self._call(self.simulator.step, self._copy(action)), out, None)
        host_done, seeds = (done, None) if self._device is None else self.readback.read(done, self._seeds)
        for _ in range(self._options.frame_skip - 1):
            if host_done.all():
                break
            result = self._call(self.simulator.step_rows, host_done == 0, self._copy(action))
            done = self._record(result, out, ~done)
            (host_done,) = self.readback.read(done)
        write(out["obs"], out["final_obs"], "observation")
        if np.count_nonzero(host_done):
            write(out["obs"], self._read(self._restart(done, host_done.astype(bool), seeds)), "observation", done)

    def _restart(self, done: Any, mask: np.ndarray, seeds: Any) -> Any:
        """Begin the next episode of the envs that ended, and return the observations."""
        if self._device is None:
            self._seeds[mask] = next_seeds(self._seeds[mask])
            self._elapsed[mask] = 0
            return self._call(self.simulator.reset_rows, mask, self._seeds.astype(np.int32))
        seeds = np.where(mask, next_seeds(seeds.astype(np.int64)), seeds).astype(np.int32)
        self._elapsed *= ~done
        write(self._seeds, next_seeds(self._seeds), "seed", done)
        return self._call(self.simulator.reset_rows_on_device, self._copy(done), mask, seeds)

    def _record(self, result: tuple, out: dict[str, Any], rows: Any) -> Any:
        """Write a first simulator step, or fold a later one into `rows`. Returns which envs have ended."""
        obs, reward, terminated, truncated, info = result
        write(out["final_obs"], self._read(obs), "observation", rows)
        write(out["reward"], reward, "reward", rows, operator.add)
        write(out["terminated"], terminated, "terminated", rows)
        write(out["truncated"], truncated, "truncated", rows)
        if self._last_success:
            info = {**info, self._last_success: info["success"]}
        if out["info"]:
            write(out["info"], info, "info", rows, self._merge_info)
        if self._limit:
            one, limit = self._counts
            self._elapsed += one if rows is None else rows
            out["truncated"] |= self._elapsed >= limit
        if self._options.reset_nonfinite and not health.is_plainly_healthy(out["reward"], out["final_obs"]):
            out["truncated"] |= health.unhealthy_rows(out["reward"], out["final_obs"], self._healthy)
        if "raw_reward" in out["info"] and "game_over" in out["info"]:  # the reset after a truncation starts a new game
            out["info"]["game_over"] |= out["truncated"] & ~out["terminated"]
        return out["terminated"] | out["truncated"]

    def _snapshot(self) -> dict[str, Any]:
        return {"simulator": self._call(self.simulator.snapshot), "elapsed": self._elapsed, "seed": self._seeds}

    def _restore(self, snapshot: dict[str, Any]) -> None:
        write(self._elapsed, snapshot["elapsed"], "step count")
        write(self._seeds, snapshot["seed"], "seed")
        self._call(self.simulator.restore, self._copy(snapshot["simulator"]))

    def _snapshot_space(self) -> plain_spaces.PlainSpace:
        self._call(self.simulator.reset, self._seeds.astype(np.int32))
        try:
            return plain_spaces.of_rows(self._snapshot())
        except NotImplementedError as reason:
            raise ValueError(f"rewind=True is not available: {reason}. Leave rewind out.") from None


def _merger(is_sparse: bool, adds: bool) -> Any:
    """What `write` merges an entry of `info` with, on a later step of a frame skip."""
    if is_sparse:
        return functools.partial(_merge_sparse, adds)
    return operator.add if adds else None


def _merge_sparse(adds: bool, old: Any, new: Any) -> Any:
    """NaN is a step with nothing to report, and hides no other step's value."""
    library = sys.modules["torch"] if is_tensor(old) else np
    merged = library.where(library.isnan(old), new, old + new) if adds else new
    return library.where(library.isnan(new), old, merged)


def _names_stream(simulator: Simulator, torch_device: str | None, gpus: list[str]) -> bool:
    if simulator.cuda_stream is None:
        return False
    if gpus != [torch_device] or streams.pinned(str(simulator.cuda_stream.device)) != torch_device:
        raise ValueError(
            f"The simulator's cuda_stream is on {simulator.cuda_stream.device}, its torch_device is {torch_device}, "
            f"and its render_device is {simulator.render_device}. One stream orders only one GPU: put them all on "
            "the same, or leave cuda_stream as None."
        )
    return True


def next_seeds(seeds: Any) -> Any:
    """Each env's next episode's seed, in int64: a congruential generator that visits all 2**31 values."""
    return (seeds * 1103515245 + 12345) % 2**31
