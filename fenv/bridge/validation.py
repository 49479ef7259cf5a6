"""Checks of a simulator's observations against their space."""

import functools
import sys
import warnings
from typing import Any

import jax
import numpy as np

from ..spaces import Box, MultiDiscrete, Space
from .arrays import is_tensor
from .streams import Readback


class ChoiceCheck:
    """Warns, once for each discrete part, of a value outside its space. Its one-hot encoding would be all zeros."""

    def __init__(self, space: Space, readback: Readback):
        self._readback = readback
        self._parts = {
            place: ("obs" + jax.tree_util.keystr(path), part)
            for place, (path, part) in enumerate(jax.tree.leaves_with_path(space.tree()))
            if isinstance(part, MultiDiscrete)
        }

    def __call__(self, outputs: dict[str, Any]) -> None:
        if not self._parts:
            return
        for name in ("final_obs", "obs") if "final_obs" in outputs else ("obs",):
            leaves = jax.tree.leaves(outputs[name])
            for place in tuple(self._parts):
                if is_tensor(batch := leaves[place]):
                    extremes = sys.modules["torch"].stack(batch.aminmax(dim=0))
                    self._readback.request(extremes, functools.partial(self._check, place))
                else:
                    self._check(place, batch)

    def _check(self, place: int, batch: np.ndarray) -> None:
        if place not in self._parts:
            return
        name, part = self._parts[place]
        if np.count_nonzero(outside := (batch < part.low) | (batch > part.high)):
            del self._parts[place]
            warnings.warn(
                f"The simulator's {name} holds {batch[outside][0]}, which is outside its space, {part}. A policy "
                "cannot tell such values apart. Declare a space that holds them all.",
                RuntimeWarning,
                stacklevel=1,
            )


def finite_limits(space: Space) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """The limits that a healthy value of each float part keeps to, by its place among the parts.

    They rule out an infinity unless it is the part's own bound, as for a range sensor with nothing in sight.
    """
    return {
        place: (_limit(part.low, -1), _limit(part.high, 1))
        for place, part in enumerate(jax.tree.leaves(space.tree()))
        if isinstance(part, Box) and part.dtype.kind == "f"
    }


def _limit(bound: np.ndarray, sign: int) -> np.ndarray:
    return np.where(np.isinf(bound), bound, sign * np.finfo(bound.dtype).max).astype(bound.dtype)


def nonfinite_rows(reward: Any, obs: Any, limits: dict[int, tuple[Any, Any]]) -> Any:
    """Which envs gave a NaN, an infinite reward, or an infinite observation that `limits` rule out."""
    healthy, leaves = abs(reward) < np.inf, jax.tree.leaves(obs)
    for place, (low, high) in limits.items():
        healthy &= ((leaves[place] >= low) & (leaves[place] <= high)).reshape(len(reward), -1).all(1)
    return ~healthy
