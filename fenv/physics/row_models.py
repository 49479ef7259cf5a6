"""The model of each row of a `mujoco.batch.Batch`."""

import os
from collections.abc import Collection
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import Batch

from .parameters import TERRAIN, UNSET_LENGTH, value_at, with_limits_on
from .refusals import SIMPLE_BODY_CURE, raise_if_refused
from .terrain_batch import TerrainBatch

Arrays = dict[str, np.ndarray]
_SMALL = 4096  # numbers, up to which bytes compare faster than arrays


class RowModels:
    """A batch that remembers its rows' parameters, since deriving constants costs half a step."""

    def __init__(self, mj: Any, size: int, paths: Collection[str]):
        self._mj = mj
        mj = with_limits_on(mj, paths)
        threads = min(size, _usable_cpus())
        has_terrain = any(path in paths for path in TERRAIN)
        self.batch = TerrainBatch(mj, size, threads, paths) if has_terrain else Batch(mj, size, threads)
        self._params: Arrays = {}  # as last given, so with one row where all rows share it
        self._not_finite: Arrays = {}
        self._written: set[str] = set()

    def mismatches(self, params: Arrays) -> int:
        """How many numbers differ from those that this workspace last ran with."""
        return sum(int(np.count_nonzero(params[name] != known)) for name, known in self._params.items())

    def set(self, params: Arrays) -> np.ndarray:
        """Give the rows their parameters. Returns which rows' parameters are finite."""
        changed = {path: rows for path, values in params.items() if (rows := self._update(path, values)) is not None}
        finite = np.ones(self.batch.nsim, bool)
        for rows in self._not_finite.values():
            finite &= ~rows
        self._written.update(changed)
        if changed and (stale := np.any(list(changed.values()), axis=0) & finite).any():
            self._write(stale)
        return finite

    def _update(self, path: str, values: np.ndarray) -> np.ndarray | None:
        """Remember `values`. Returns the rows that they change, if there are any."""
        if path not in self._params:
            self._params[path] = value_at(self._mj, path)[None].astype(values.dtype)
        known = self._params[path]
        if values.size <= _SMALL and values.tobytes() == known.tobytes():
            return None
        differs = values != known
        rows = differs.reshape(len(differs), -1).any(axis=1)
        if not rows.any():
            return None
        if len(known) == len(values):
            known[rows] = fresh = values[rows]
        else:
            self._params[path] = fresh = values.copy()
        if path in self._not_finite or not np.isfinite(fresh).all():
            raise_if_refused(self._mj, path, values)
            self._not_finite[path] = ~np.isfinite(values).reshape(len(values), -1).all(axis=1)
        return np.broadcast_to(rows, self.batch.nsim)

    def _write(self, rows: np.ndarray) -> None:
        batch = self.batch
        for path in self._written:  # all of them, since `set_const` overwrites those that it derives
            known, default = self._params[path], value_at(self._mj, path)
            given = known[rows] if len(known) > 1 else known
            if given.dtype != default.dtype:  # a number that still has its rounded value keeps its float64 one
                given = np.where(given == default.astype(given.dtype), default, given)
            batch.expand(path)[rows] = given
        if self._written == {"hfield_data"}:  # no constant follows from it
            return
        try:
            batch.set_const(rows)
        except (RuntimeError, mujoco.FatalError) as error:
            raise ValueError(
                f"MuJoCo refuses these parameters: {error}. A simple body's frames cannot move. {SIMPLE_BODY_CURE}"
            ) from None
        if "tendon_lengthspring" in self._written:
            self._rest_unset_springs(rows)

    def _rest_unset_springs(self, rows: np.ndarray) -> None:
        """MuJoCo's compiler derives these lengths, and `set_const` does not."""
        batch, lengths = self.batch, self.batch.bind("ten_length")
        batch.reset(rows)
        batch.bind("qpos")[rows] = batch.expand("qpos_spring")[rows]
        batch.forward(rows, int(mujoco.mjtStage.mjSTAGE_POS))
        springs = batch.expand("tendon_lengthspring")
        np.copyto(springs, lengths[..., None], where=rows[:, None, None] & (springs == UNSET_LENGTH))


def _usable_cpus() -> int:
    """MuJoCo would count all of the host's, also under taskset or in a container."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
