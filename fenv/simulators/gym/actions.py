"""Actions in the form that an env's own space accepts."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from ...bridge.introspection import for_each_part, parts


def action_converter(space: Any) -> Callable[[Any], Any]:
    """A function that gives a batch of actions the dtypes that sampling `space` would give."""
    if (nested := parts(space)) is not None:
        return for_each_part(space, {key: action_converter(part) for key, part in nested.items()})
    dtype = np.dtype(space.dtype)
    bounds = (space.low, space.high) if dtype.kind == "f" and dtype.itemsize > 4 else ()
    with np.errstate(over="ignore"):
        rounded = [(bound, bound.astype(np.float32)) for bound in bounds]
    inexact = [(bound, as_float32) for bound, as_float32 in rounded if (bound != as_float32).any()]

    def convert(batch: np.ndarray) -> np.ndarray:
        actions = batch.astype(dtype)
        for bound, as_float32 in inexact:  # float32's 0.4 lies above float64's, and so outside the space
            np.copyto(actions, bound, where=batch == as_float32)
        return actions

    return convert


def split_actions(batch: Any) -> Sequence[Any]:
    """Each env's action."""
    if isinstance(batch, dict):
        return [dict(zip(batch, row)) for row in split_actions(tuple(batch.values()))]
    if isinstance(batch, tuple):
        return list(zip(*map(split_actions, batch)))
    # Discrete actions go as Python ints: comparing a NumPy integer with an enum takes microseconds.
    return batch.tolist() if batch.ndim == 1 and batch.dtype.kind == "i" else list(batch)
