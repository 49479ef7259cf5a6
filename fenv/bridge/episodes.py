"""The episode contract, kept once for every simulator: time limit, frame skip, same-step reset, rewind."""

import dataclasses
import functools
from typing import Any, Protocol

import jax
import numpy as np

from ..spaces import Dict, Space
from ..wrappers.episodes import LAST_SUCCESS, check_info_names
from . import devices
from .arrays import nonfinite_rows, own_copy, to_numpy, write
from .simulator import Simulator
from .spec import Operation, Spec, allocate, narrow, space_of_rows


@dataclasses.dataclass(frozen=True)
class EpisodeOptions:
    max_episode_steps: int | None
    frame_skip: int
    last_info: tuple[str, ...]
    rewind: bool
    reset_nonfinite: bool


class Host(Protocol):
    """Where the envs live: `Episodes` in this process, or a `Pool` of workers with one each."""

    spec: Spec
    devices: tuple[str | None, ...]
    needs_main_thread: bool

    def run(self, operation: Operation, inputs: dict[str, Any], outputs: dict[str, Any]) -> Any:
        """Fill every array of `outputs`. Rendering returns its frames instead."""

    def close(self) -> None: ...


class Episodes:
    """Drives a simulator, writing straight into the arrays it is handed, on whichever device they are."""

    def __init__(self, simulator: Simulator, options: EpisodeOptions):
        self.simulator = simulator
        self.needs_main_thread = simulator.needs_main_thread
        self._options = options
        self._limit = options.max_episode_steps or simulator.max_episode_steps
        self._readings = {*options.last_info, *simulator.last_info, LAST_SUCCESS}
        self.devices = tuple(map(devices.pinned, (simulator.torch_device, simulator.render_device)))
        self._call = devices.fence(self.devices)
        self._copy = functools.partial(own_copy, torch_device=self.devices[0])
        self._elapsed = np.zeros(simulator.num_envs, np.int32)
        self._seeds = np.zeros(simulator.num_envs, np.int32)
        check_info_names("last_info", options.last_info, simulator.info_space.spaces)
        info = simulator.info_space.spaces
        self._adds_last_success = options.frame_skip > 1 and "success" in info
        self.spec = Spec(
            num_envs=simulator.num_envs,
            observation_space=narrow(simulator.observation_space),
            action_space=narrow(simulator.action_space),
            info_space=narrow(Dict(info | {LAST_SUCCESS: info["success"]} if self._adds_last_success else info)),
            snapshot_space=self._snapshot_space() if options.rewind else None,
            torch_device=self.devices[0],
            render_fps=simulator.render_fps / options.frame_skip,
            sparse_info=tuple(simulator.sparse_info),
        )
        if options.rewind:
            self._check_rewind()

    def run(self, operation: Operation, inputs: dict[str, Any], outputs: dict[str, Any]) -> Any:
        # Restoring only stale states would not be pure: a physics engine keeps contact caches that no
        # snapshot holds, so a restored step differs from one that simply went on.
        if inputs.get("snapshot"):
            self._restore(inputs["snapshot"])
        if operation == "render":
            return np.ascontiguousarray(to_numpy(self._call(self.simulator.render)))
        if operation == "reset":
            self._reset(inputs["seed"], outputs)
        else:
            self._step(inputs["action"], outputs)
        if self._options.rewind:
            write(outputs["snapshot"], self._snapshot(), "snapshot")

    def close(self) -> None:
        self.simulator.close()

    def _reset(self, seeds: Any, out: dict[str, Any]) -> None:
        self._seeds[:] = to_numpy(seeds)
        self._elapsed[:] = 0
        write(out["obs"], self._call(self.simulator.reset, self._seeds.copy()), "observation")

    def _step(self, action: Any, out: dict[str, Any]) -> None:
        done = self._record(self._call(self.simulator.step, self._copy(action)), out, None)
        for _ in range(self._options.frame_skip - 1):
            if done.all():
                break
            result = self._call(self.simulator.step_rows, ~done, self._copy(action))
            done = self._record(result, out, ~done)
        write(out["obs"], out["final_obs"], "observation")
        if np.count_nonzero(done):
            self._seeds[done] = _next_seeds(self._seeds[done])
            self._elapsed[done] = 0
            fresh = self._call(self.simulator.reset_rows, done.copy(), self._seeds.copy())
            write(out["obs"], fresh, "observation", done)

    def _record(self, result: tuple, out: dict[str, Any], rows: np.ndarray | None) -> np.ndarray:
        """Write a first simulator step, or fold a later one into `rows`. Returns which envs have ended."""
        obs, reward, terminated, truncated, info = result
        write(out["final_obs"], obs, "observation", rows)
        write(out["reward"], reward, "reward", rows, add=True)
        write(out["terminated"], terminated, "terminated", rows)
        write(out["truncated"], truncated, "truncated", rows)
        if self._adds_last_success:
            info = {**info, LAST_SUCCESS: info["success"]}
        for key, target in out["info"].items():
            write({key: target}, info, "info", rows, add=key not in self._readings)
        if self._limit is not None:
            self._elapsed += 1 if rows is None else rows
            if np.count_nonzero(timed_out := self._elapsed >= self._limit):
                out["truncated"][timed_out] = True
        if self._options.reset_nonfinite:
            for leaf in jax.tree.leaves((out["reward"], out["final_obs"])):
                out["truncated"] |= nonfinite_rows(leaf)
        return to_numpy(out["terminated"] | out["truncated"])

    def _snapshot(self) -> dict[str, Any]:
        return {"simulator": self._call(self.simulator.snapshot), "elapsed": self._elapsed, "seed": self._seeds}

    def _restore(self, snapshot: dict[str, Any]) -> None:
        self._elapsed[:] = to_numpy(snapshot["elapsed"])
        self._seeds[:] = to_numpy(snapshot["seed"])
        self._call(self.simulator.restore, self._copy(snapshot["simulator"]))

    def _snapshot_space(self) -> Space:
        self._call(self.simulator.reset, self._seeds.copy())
        try:
            return space_of_rows(self._snapshot())
        except NotImplementedError as reason:
            raise ValueError(f"rewind=True is not available: {reason}. Leave rewind out.") from None

    def _check_rewind(self) -> None:
        """Refuse a simulator whose snapshots visibly miss something, by replaying one step."""

        def call(operation: Operation, **inputs: Any) -> dict[str, Any]:
            outputs = allocate(self.spec.outputs(operation), self.spec.num_envs)
            self.run(operation, inputs, outputs)
            return outputs

        seeds = np.arange(self.spec.num_envs, dtype=np.int32)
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


def _busy_action(space: Any, num_envs: int) -> np.ndarray:
    """A valid action that is not the idle one."""
    return np.repeat(np.clip(1, space.low, space.high).astype(space.dtype)[None], num_envs, axis=0)


def _next_seeds(seeds: np.ndarray) -> np.ndarray:
    """Each env's next episode's seed: a congruential generator that visits all 2**31 values."""
    return ((seeds.astype(np.int64) * 1103515245 + 12345) % 2**31).astype(np.int32)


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
