"""Checks of a simulator's observations against their space."""

import functools
import sys
from typing import Any

import jax
import numpy as np

from ..spaces import Box, MultiDiscrete, Space
from .arrays import is_tensor
from .streams import Readback

_HUGE = 1e15  # from here on, training leaves a step out as it does an infinite one
Limits = dict[int, tuple[Any, ...]]


class ChoiceCheck:
    """Refuses a discrete value outside its space, whose one-hot encoding would be all zeros.

    Only what a policy acts on is checked: envs often end on an observation that is beyond their space.
    """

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
        leaves = jax.tree.leaves(outputs["obs"])
        for place in self._parts:
            if is_tensor(batch := leaves[place]):
                extremes = sys.modules["torch"].stack(batch.aminmax(dim=0))
                self._readback.request(extremes, functools.partial(self._check, place))
            else:
                self._check(place, batch)

    def _check(self, place: int, batch: np.ndarray) -> None:
        name, part = self._parts[place]
        if np.count_nonzero(outside := (batch < part.low) | (batch > part.high)):
            raise ValueError(
                f"The simulator's {name} holds {batch[outside][0]}, which is outside its space, {part}. A policy "
                "cannot tell such values apart. Declare a space that holds them all."
            )


def healthy_limits(space: Space) -> Limits:
    """For each float part, by its place among the parts: its least and greatest sane values, and where NaN is one.

    A huge or infinite value is sane only within the part's own bounds, as for a range sensor with nothing in sight.
    """

    def limits(part: Box) -> tuple[np.ndarray, ...]:
        huge = part.dtype.type(min(_HUGE, float(jax.numpy.finfo(part.dtype).max)))
        return np.minimum(part.low, -huge), np.maximum(part.high, huge), np.zeros(part.shape, bool)

    parts = enumerate(jax.tree.leaves(space.tree()))
    return {place: limits(part) for place, part in parts if isinstance(part, Box) and part.dtype.kind == "f"}


def excuse_missing(first_obs: Any, limits: Limits) -> None:
    """An entry that is NaN as every env starts marks a missing reading, which no restart would cure."""
    leaves = jax.tree.leaves(first_obs)
    for place, (_, _, is_excused) in limits.items():
        is_excused[...] = (leaves[place] != leaves[place]).all(0)


def is_plainly_healthy(reward: Any, obs: Any) -> bool:
    """A quick look that spares most steps `unhealthy_rows`. Tensors get none, since it would wait for the GPU."""
    if type(reward) is not np.ndarray or not float(np.vdot(reward, reward)) < _HUGE**2:
        return False
    if type(obs) is np.ndarray:
        return obs.dtype.kind != "f" or float(np.vdot(obs, obs)) < _HUGE**2
    return all(float(np.vdot(leaf, leaf)) < _HUGE**2 for leaf in jax.tree.leaves(obs) if leaf.dtype.kind == "f")


def unhealthy_rows(reward: Any, obs: Any, limits: Limits) -> Any:
    """Which envs have blown up: their reward is NaN or huge, or their observation is beyond `limits`."""
    healthy, leaves = abs(reward) < _HUGE, jax.tree.leaves(obs)
    for place, (low, high, is_excused) in limits.items():
        is_sane = ((leaves[place] >= low) & (leaves[place] <= high)) | is_excused
        healthy &= is_sane.reshape(len(reward), -1).all(1)
    return ~healthy
