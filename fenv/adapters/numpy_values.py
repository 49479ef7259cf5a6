"""Gymnasium's spaces, and the NumPy values in them, for the trainers that use those."""

from typing import Any

import jax
import numpy as np
from gymnasium import spaces as gym_spaces

from .. import spaces
from .batch import success_at_end


def gymnasium_space(space: spaces.Space) -> Any:
    match space:
        case spaces.Box():
            return gym_spaces.Box(np.array(space.low), np.array(space.high), space.shape, space.dtype)
        case spaces.Discrete():
            return gym_spaces.Discrete(space.n, start=space.start)
        case spaces.MultiDiscrete():
            return gym_spaces.MultiDiscrete(space.nvec, start=space.start)
        case spaces.Dict():
            return gym_spaces.Dict({key: gymnasium_space(part) for key, part in space.spaces.items()})
        case spaces.Tuple():
            return gym_spaces.Tuple(map(gymnasium_space, space.spaces))
    raise TypeError(f"Gymnasium has no space like {space!r}. Use those of fenv.spaces.")


def copy_as(space: Any, batch: Any, row: Any = ...) -> Any:
    """A writable copy of a batch or a row, in the dtypes of a Gymnasium space. A view would be of JAX's memory."""
    if isinstance(space, gym_spaces.Dict):
        return {key: copy_as(part, batch[key], row) for key, part in space.items()}
    if isinstance(space, gym_spaces.Tuple):
        return tuple(copy_as(part, values, row) for part, values in zip(space, batch, strict=True))
    copy = np.array(np.asarray(batch)[row], space.dtype)
    return copy[()] if isinstance(space, gym_spaces.Discrete) else copy  # a scalar Box holds arrays, and not numbers


def copy_info(info: dict[str, Any]) -> dict[str, Any]:
    """A writable copy, with success under the name that Gymnasium's goal envs and SB3's logger use."""
    info = jax.tree.map(np.array, info)
    success = success_at_end(info)
    return info if success is None else {"is_success": success} | info


def row_of(batch: Any, row: int) -> Any:
    """One env's values, sharing no memory with the batch."""
    return jax.tree.map(lambda leaf: leaf[row].copy(), batch)
