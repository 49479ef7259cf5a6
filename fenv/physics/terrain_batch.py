"""A `mujoco.batch.Batch` whose rows have their own height fields.

A batch shares its assets among its rows, unless each row has a model of its own. A copy of a model would hold every
mesh and texture again. So a row's model is only a copy of the C struct, in which the pointers to what may differ are
aimed at that row's arrays.
"""

import copy
import ctypes
import itertools
from collections.abc import Collection
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import Batch
from mujoco.introspect import structs

from .parameters import value_at

_FIELDS = [field.name for field in structs.STRUCTS["mjModel"].fields]
_WORDS = _FIELDS[_FIELDS.index("buffer") :]  # the struct ends with these: its pointers, and a 64-bit signature


class TerrainBatch(Batch):
    """`expand` takes the given `paths`, which may include `hfield_data` and `hfield_size`. It keeps and edits `mj`."""

    def __init__(self, mj: Any, size: int, threads: int, paths: Collection[str]):
        # The bodies' bounding volumes share an array with the meshes', so no row can have its own. Without them,
        # MuJoCo tests the bounds of each geom, and finds the same contacts.
        mj.body_bvhadr[:], mj.body_bvhnum[:] = -1, 0
        super().__init__(mj, size, threads)
        derived = set(mujoco.MjModel._setconst_outputs) - {"bvh_aabb"}
        self._rows = {path: np.repeat(value_at(mj, path)[None], size, 0) for path in {*paths, *derived, "qpos_spring"}}
        self._options = [path for path in paths if path.startswith("opt.")]
        self._scratch = mujoco.MjData(mj)
        self.set_models(_aimed_at(mj, size, {path: x for path, x in self._rows.items() if path not in self._options}))

    def expand(self, name: str) -> np.ndarray:
        return self._rows[name]

    def set_const(self, ids: np.ndarray) -> None:
        """`ids` is a mask."""
        models = self.models
        for row in np.flatnonzero(ids):
            for path in self._options:  # these lie within the struct
                setattr(models[row].opt, path.removeprefix("opt."), self._rows[path][row])
            mujoco.mj_setConst(models[row], self._scratch)


def _aimed_at(mj: Any, size: int, arrays: dict[str, np.ndarray]) -> list[Any]:
    """A model for each row of `arrays`, for MuJoCo's C functions alone: its arrays in Python are an empty model's."""
    start = _first_pointer(mj)
    rows = np.tile(_words(mj, start + len(_WORDS)), (size, 1))
    for name, values in arrays.items():
        if values.size:
            place = start + _WORDS.index(name)
            if rows[0, place] != getattr(mj, name).ctypes.data:
                raise RuntimeError(f"MuJoCo {mujoco.__version__} lays out {name} in a way that fenv does not know.")
            rows[:, place] = values.ctypes.data + values[0].nbytes * np.arange(size)
    empty = mujoco.MjModel.from_xml_string("<mujoco/>")
    models = [copy.copy(empty) for _ in range(size)]
    for model, row in zip(models, rows, strict=True):
        words = _words(model, len(row))
        row[start] = words[start]  # each frees its own buffer in the end
        words[:] = row
    return models


def _first_pointer(mj: Any) -> int:
    """Where `buffer` lies in the struct, in words."""
    found = next(n for n in itertools.count() if _words(mj, n + 1)[n] == mj.hfield_data.ctypes.data)
    return found - _WORDS.index("hfield_data")


def _words(mj: Any, count: int) -> np.ndarray:
    return np.asarray((ctypes.c_uint64 * count).from_address(mj._address))
