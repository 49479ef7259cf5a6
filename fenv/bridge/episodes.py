"""The episode contract, kept once for every simulator: time limit, frame skip, same-step reset, rewind."""

import dataclasses
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np

from ..spaces import Dict, Space
from ..wrappers.episodes import with_repeats
from ..wrappers.info import LAST_SUCCESS, summed_entries
from . import devices, streams, validation
from .arrays import as_rgb, device_of, is_tensor, own_copy, to_numpy, write
from .simulator import Simulator
from .spec import NOT_STAGGERED, Operation, Spec, allocate, narrow, shapes, space_of_rows


@dataclasses.dataclass(frozen=True)
class EpisodeOptions:
    max_episode_steps: int | None
    frame_skip: int
    sum_info: tuple[str, ...]
    last_info: tuple[str, ...]
    rewind: bool
    reset_nonfinite: bool


class Host(Protocol):
    """Where the envs live: `Episodes` in this process, or a `Pool` of workers with one each."""

    spec: Spec
    devices: tuple[str | None, ...]
    needs_main_thread: bool
    names_stream: bool
    is_borrowed: bool  # whether the user built what it steps, and may go on using that
    task_ids: frozenset[int]  # of the objects in this process that it steps
    readback: streams.Readback

    def run(self, operation: Operation, inputs: dict[str, Any], outputs: dict[str, Any]) -> Any:
        """Fill every array of `outputs`. Rendering returns its frames instead."""

    def reach(self, *request: Any) -> list[Any]:
        """Each task's answer to the arguments of `Simulator._reach`."""

    def close(self) -> None: ...


class Episodes:
    """Drives a simulator, writing straight into the arrays it is handed, on whichever device they are.

    Step counts and seeds are kept on that device too. A simulator step reads from it once, and copies nothing to it.
    """

    def __init__(self, simulator: Simulator, options: EpisodeOptions):
        self.simulator = simulator
        self.needs_main_thread = simulator.needs_main_thread
        self.is_borrowed, self.task_ids = simulator._is_borrowed, _task_ids(simulator)
        self._options = options
        self._limit = options.max_episode_steps or simulator.max_episode_steps
        self.devices = tuple(map(devices.pinned, (simulator.torch_device, simulator.render_device)))
        gpus = [str(gpu) for gpu in dict.fromkeys(self.devices) if devices.is_cuda(gpu)]
        self.names_stream = _names_stream(simulator, self.devices[0], gpus)
        self.readback = streams.Readback()
        self._call = streams.fence([] if self.names_stream else gpus)
        self._copy = functools.partial(own_copy, torch_device=self.devices[0])
        self._device = None
        self._elapsed: Any = np.zeros(simulator.num_envs, np.int32)
        self._seeds: Any = np.zeros(simulator.num_envs, np.int64)
        # One step, and the limit. NumPy takes twice as long over Python's numbers.
        self._counts: Any = np.array(1, np.int32), np.array(min(self._limit or 0, 2**31 - 1), np.int32)
        observation_space = narrow(simulator.observation_space)
        self._healthy = validation.healthy_limits(observation_space) if options.reset_nonfinite else {}
        info = simulator.info_space.spaces
        self._adds_last_success = options.frame_skip > 1 and "success" in info
        self.spec = Spec(
            num_envs=simulator.num_envs,
            observation_space=observation_space,
            action_space=narrow(simulator.action_space),
            info_space=narrow(Dict(info | {LAST_SUCCESS: info["success"]} if self._adds_last_success else info)),
            snapshot_space=self._on_own_stream(self._snapshot_space) if options.rewind else None,
            torch_device=self.devices[0],
            render_fps=simulator.render_fps / options.frame_skip,
            sparse_info=tuple(simulator.sparse_info),
            device="cuda" if devices.is_cuda(simulator.physics_device or self.devices[0]) else "cpu",
            has_time_limit=self._limit is not None or simulator._can_stagger(),
            max_episode_steps=self._limit,
            has_curriculum=bool(simulator.has_curriculum),
        )
        self._merge_info = _info_mergers(shapes(self.spec.info_space), simulator, options)
        if options.rewind:
            self._check_rewind()

    def run(self, operation: Operation, inputs: dict[str, Any], outputs: dict[str, Any]) -> Any:
        return self._on_own_stream(self._run, operation, inputs, outputs)

    def reach(self, *request: Any) -> list[Any]:
        results = self._on_own_stream(self._call, self.simulator._reach, *request)
        if request[0] == "describe" and isinstance(results[0], dict):
            return [with_repeats(results[0], self._options.frame_skip)]
        if request[0] == "identify":
            return [results[0] | {"frame_skip": self._options.frame_skip}]
        return results

    def close(self) -> None:
        self.simulator.close()

    def _on_own_stream(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if not self.names_stream:
            return method(*arguments)
        import torch

        with streams.on_stream(self.simulator.cuda_stream, outer=torch.cuda.default_stream(self.devices[0])):
            return method(*arguments)

    def _run(self, operation: Operation, inputs: dict[str, Any], outputs: dict[str, Any]) -> Any:
        if operation != "render":
            self._move_to(device_of(inputs["seed"] if operation == "reset" else outputs["reward"]))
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

    def _move_to(self, device: Any) -> None:
        """Keep the bridge's own arrays where the outputs are: in NumPy, or in tensors on `device`."""
        if device != self._device:
            arrays = jax.tree.map(to_numpy, (self._elapsed, self._seeds, self._counts, self._healthy))
            self._elapsed, self._seeds, self._counts, self._healthy = own_copy(arrays, device and str(device))
            self._device = device

    def _reset(self, seeds: np.ndarray, time_used: np.ndarray, out: dict[str, Any]) -> None:
        write(self._seeds, seeds, "seed")
        self._elapsed[:] = 0
        write(out["obs"], self._call(self.simulator.reset, seeds.astype(np.int32)), "observation")
        validation.excuse_missing(out["obs"], self._healthy)
        if (time_used != NOT_STAGGERED).any():
            fractions = time_used.astype(np.float64).clip(0)
            write(self._elapsed, (fractions * (self._limit or 0)).astype(np.int32), "step count")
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
            write(out["obs"], self._restart(done, host_done.astype(bool), seeds), "observation", done)

    def _restart(self, done: Any, mask: np.ndarray, seeds: Any) -> Any:
        """Begin the next episode of the envs that ended, and return the observations."""
        if self._device is None:
            self._seeds[mask], self._elapsed[mask] = _next_seeds(self._seeds[mask]), 0
            return self._call(self.simulator.reset_rows, mask, self._seeds.astype(np.int32))
        seeds = np.where(mask, _next_seeds(seeds.astype(np.int64)), seeds).astype(np.int32)
        self._elapsed *= ~done
        write(self._seeds, _next_seeds(self._seeds), "seed", done)
        return self._call(self.simulator.reset_rows_on_device, self._copy(done), mask, seeds)

    def _record(self, result: tuple, out: dict[str, Any], rows: Any) -> Any:
        """Write a first simulator step, or fold a later one into `rows`. Returns which envs have ended."""
        obs, reward, terminated, truncated, info = result
        write(out["final_obs"], obs, "observation", rows)
        write(out["reward"], reward, "reward", rows, operator.add)
        write(out["terminated"], terminated, "terminated", rows)
        write(out["truncated"], truncated, "truncated", rows)
        if self._adds_last_success:
            info = {**info, LAST_SUCCESS: info["success"]}
        if out["info"]:
            write(out["info"], info, "info", rows, self._merge_info)
        if self._limit is not None:
            one, limit = self._counts
            self._elapsed += one if rows is None else rows
            out["truncated"] |= self._elapsed >= limit
        if self._options.reset_nonfinite and not validation.is_plainly_healthy(out["reward"], out["final_obs"]):
            out["truncated"] |= validation.unhealthy_rows(out["reward"], out["final_obs"], self._healthy)
        if "raw_reward" in out["info"] and "game_over" in out["info"]:  # the reset after a truncation starts a new game
            out["info"]["game_over"] |= out["truncated"] & ~out["terminated"]
        return out["terminated"] | out["truncated"]

    def _snapshot(self) -> dict[str, Any]:
        return {"simulator": self._call(self.simulator.snapshot), "elapsed": self._elapsed, "seed": self._seeds}

    def _restore(self, snapshot: dict[str, Any]) -> None:
        write(self._elapsed, snapshot["elapsed"], "step count")
        write(self._seeds, snapshot["seed"], "seed")
        self._call(self.simulator.restore, self._copy(snapshot["simulator"]))

    def _snapshot_space(self) -> Space:
        self._call(self.simulator.reset, self._seeds.astype(np.int32))
        try:
            return space_of_rows(self._snapshot())
        except NotImplementedError as reason:
            raise ValueError(f"rewind=True is not available: {reason}. Leave rewind out.") from None

    def _check_rewind(self) -> None:
        """Refuse a simulator whose snapshots visibly miss something, by replaying one step."""

        def call(operation: Operation, **inputs: Any) -> dict[str, Any]:
            outputs = allocate(self.spec.outputs(operation), self.spec.num_envs)
            self.run(operation, inputs | {"time_used": np.full(self.spec.num_envs, NOT_STAGGERED)}, outputs)
            return outputs

        seeds = np.arange(self.spec.num_envs, dtype=np.int64)
        action = jax.tree.map(lambda part: _busy_action(part, len(seeds)), self.spec.action_space.tree())
        start = call("reset", seed=seeds)["snapshot"]
        first = call("step", snapshot=start, action=action)
        call("step", snapshot=call("reset", seed=_next_seeds(seeds))["snapshot"], action=action)
        again = call("step", snapshot=start, action=action)
        for (path, one), other in zip(jax.tree.leaves_with_path(first), jax.tree.leaves(again), strict=True):
            is_image = one.dtype.kind in "iu" and one.ndim >= 4  # renderers need not repeat to the pixel
            if not is_image and not np.allclose(one, other, atol=1e-3, equal_nan=True):
                raise ValueError(
                    f"rewind=True is not available: a replayed step gave another {jax.tree_util.keystr(path)}, "
                    "so this task keeps state outside its snapshots. Leave rewind out."
                )


def _task_ids(simulator: Simulator) -> frozenset[int]:
    try:
        return frozenset(id(getattr(task, "unwrapped", task)) for task in simulator.task_copies())
    except NotImplementedError:
        return frozenset([id(simulator)])


def _info_mergers(info: dict[str, Any], simulator: Simulator, options: EpisodeOptions) -> dict[str, Any]:
    """For each entry of `info`, what `write` merges a later step of a frame skip with."""
    declared = (info.keys() & simulator.last_info) - set(options.sum_info)
    is_summed = summed_entries(info, options.sum_info, (*options.last_info, *declared))

    def merger(key: str, adds: bool) -> Any:
        if key in simulator.sparse_info:
            return functools.partial(_merge_sparse, adds)
        return operator.add if adds else None

    return {key: jax.tree.map(functools.partial(merger, key), part) for key, part in is_summed.items()}


def _merge_sparse(adds: bool, old: Any, new: Any) -> Any:
    """NaN is a step with nothing to report, and hides no other step's value."""
    library = sys.modules["torch"] if is_tensor(old) else np
    merged = library.where(library.isnan(old), new, old + new) if adds else new
    return library.where(library.isnan(new), old, merged)


def _names_stream(simulator: Simulator, torch_device: str | None, gpus: list[str]) -> bool:
    if simulator.cuda_stream is None:
        return False
    if gpus != [torch_device] or devices.pinned(str(simulator.cuda_stream.device)) != torch_device:
        raise ValueError(
            f"The simulator's cuda_stream is on {simulator.cuda_stream.device}, its torch_device is {torch_device}, "
            f"and its render_device is {simulator.render_device}. One stream orders only one GPU: put them all on "
            "the same, or leave cuda_stream as None."
        )
    return True


def _busy_action(space: Any, num_envs: int) -> np.ndarray:
    """A valid action that is not the idle one."""
    return np.repeat(np.clip(1, space.low, space.high).astype(space.dtype)[None], num_envs, axis=0)


def _next_seeds(seeds: Any) -> Any:
    """Each env's next episode's seed, in int64: a congruential generator that visits all 2**31 values."""
    return (seeds * 1103515245 + 12345) % 2**31


def start_episodes(factory: Any, num_envs: int, options: EpisodeOptions) -> Episodes:
    """Build a simulator and its driver. Nothing stays open if either fails."""
    simulator = factory(num_envs)
    if not isinstance(simulator, Simulator):
        raise TypeError(f"The factory returned {simulator!r}, but must return a fenv.bridge.Simulator.")
    try:
        if simulator.num_envs != num_envs:
            raise ValueError(f"The simulator has {simulator.num_envs} envs, but num_envs is {num_envs}.")
        return Episodes(simulator, options)
    except BaseException:
        simulator.close()
        raise
