"""The model of each row of a `mujoco.batch.Batch`."""

from collections.abc import Collection
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import Batch

from .parameters import UNSET_LENGTH, value_at, with_limits_on

Arrays = dict[str, np.ndarray]


class RowModels:
    """A batch that remembers its rows' parameters, since deriving constants costs half a step."""

    def __init__(self, mj: Any, size: int, paths: Collection[str]):
        self._mj = mj
        self.batch = Batch(with_limits_on(mj, paths), size, nthread=int(size == 1))
        self._params: Arrays = {}
        self._written: set[str] = set()
        self._last_seen: dict[str, bytes] = {}

    def mismatches(self, params: Arrays) -> int:
        """How many numbers differ from those that this workspace last ran with."""
        return sum(int(np.sum(params[name] != known)) for name, known in self._params.items())

    def set(self, params: Arrays) -> np.ndarray:
        """Give the rows their parameters. Returns which rows' parameters are finite."""
        batch = self.batch
        changed = np.zeros(batch.nsim, bool)
        finite = ~changed
        for path, values in params.items():
            if self._last_seen.get(path) == (seen := values.tobytes()):
                continue
            if path not in self._params:
                default = value_at(self._mj, path)
                self._params[path] = np.repeat(default[None], batch.nsim, axis=0).astype(values.dtype)
            is_finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
            differs = (values != self._params[path]).reshape(batch.nsim, -1).any(axis=1)
            if (rows := differs & is_finite).any():
                self._params[path][rows] = np.broadcast_to(values, self._params[path].shape)[rows]
                self._written.add(path)
            self._last_seen[path] = seen if is_finite.all() else b""
            changed |= rows
            finite &= is_finite
        if changed.any():
            for path in self._written:  # all of them, since `set_const` overwrites those that it derives
                given, default = self._params[path][changed], value_at(self._mj, path)
                batch.expand(path)[changed] = np.where(given == default.astype(given.dtype), default, given)
            try:
                batch.set_const(changed)
            except RuntimeError as error:
                raise ValueError(
                    f"MuJoCo refuses these parameters: {error}. To move a simple body's centre of mass, give it "
                    'simple="false" in the MJCF.'
                ) from None
            if "tendon_lengthspring" in self._written:
                self._rest_unset_springs(changed)
        return finite

    def _rest_unset_springs(self, rows: np.ndarray) -> None:
        """MuJoCo's compiler derives these lengths, and `set_const` does not."""
        batch, lengths = self.batch, self.batch.bind("ten_length")
        batch.reset(rows)
        batch.bind("qpos")[rows] = batch.expand("qpos_spring")[rows]
        batch.forward(rows, int(mujoco.mjtStage.mjSTAGE_POS))
        springs = batch.expand("tendon_lengthspring")
        np.copyto(springs, lengths[..., None], where=rows[:, None, None] & (springs == UNSET_LENGTH))
