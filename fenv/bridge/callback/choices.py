"""Refusing a discrete observation outside its space, whose one-hot encoding would be all zeros."""

import functools
import sys
from typing import Any

import jax
import numpy as np

from ...spaces import MultiDiscrete, Space
from ..arrays import is_tensor
from ..streams import Readback


class ChoiceCheck:
    """Only what a policy acts on is checked: envs often end on an observation that is beyond their space."""

    def __init__(self, space: Space, readback: Readback):
        self._readback = readback
        self._parts = {
            place: ("obs" + jax.tree_util.keystr(path), part)
            for place, (path, part) in enumerate(jax.tree.leaves_with_path(space.tree()))
            if isinstance(part, MultiDiscrete)
        }

    def __call__(self, obs: Any) -> None:
        for place in self._parts:
            if is_tensor(batch := jax.tree.leaves(obs)[place]):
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
