"""Copying between NumPy arrays and torch tensors, without leaving a device that both ends are on."""

from __future__ import annotations

import contextlib
import numbers
import sys
from typing import Any, Callable, Dict, Iterator, Mapping, Tuple

import numpy as np

StepResult = Tuple[Any, Any, Any, Any, Dict[str, Any]]  # obs, reward, terminated, truncated, info
_NESTED = (dict, tuple)
_INTEGERS = (int, np.int64)
_INT32 = np.dtype(np.int32)


def map_leaves(function: Callable[[Any], Any], nested: Any) -> Any:
    """`jax.tree.map` for workers that have no JAX."""
    if isinstance(nested, dict):
        return {key: map_leaves(function, part) for key, part in nested.items()}
    return tuple(map_leaves(function, part) for part in nested) if isinstance(nested, tuple) else function(nested)


def leaves(nested: Any) -> list[Any]:
    """`jax.tree.leaves` likewise, for dicts whose keys are sorted."""
    if not isinstance(nested, _NESTED):
        return [nested]
    return [leaf for part in (nested.values() if isinstance(nested, dict) else nested) for leaf in leaves(part)]


def by_path(nested: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values in nested dicts, with their paths, such as "episode/length"."""
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from by_path(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def where_rows(rows: Any, if_true: Any, if_false: Any, axis: int = 0) -> Any:
    """`torch.where` for a mask of one axis. Indexing by a mask would wait for the GPU, to count its rows."""
    torch = sys.modules["torch"]
    mask = torch.as_tensor(rows, device=if_false.device).reshape(-1, *[1] * (if_false.ndim - axis - 1))
    return torch.where(mask, if_true, if_false)


def is_tensor(array: Any) -> bool:
    return type(array) is not np.ndarray and "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def to_numpy(array: Any) -> np.ndarray:
    if type(array) is np.ndarray:
        return array
    if not is_tensor(array):
        return np.asarray(array)
    try:
        # Isaac Gym's torch has neither `is_cpu` nor `force`.
        return (array.detach().cpu() if array.is_cuda or array.requires_grad else array).numpy()
    except (TypeError, RuntimeError):  # bfloat16, which NumPy lacks, a lazily negated view, or another device
        return array.detach().cpu().float().clone().numpy()


def narrow_dtype(dtype: Any) -> np.dtype:
    """What JAX holds such values in when x64 is off."""
    dtype = np.dtype(str(dtype).partition(".")[2] if type(dtype).__module__ == "torch" else dtype)
    return np.dtype(f"{dtype.kind}4") if dtype.itemsize > 4 else dtype


def own_copy(array: Any, torch_device: str | None) -> Any:
    """A copy of nested arrays for a simulator to keep. XLA reuses the originals' memory."""
    if isinstance(array, _NESTED):
        return map_leaves(lambda leaf: own_copy(leaf, torch_device), array)
    if torch_device is None:
        return np.array(array)
    if is_tensor(array):
        return array.to(torch_device, copy=True)
    import torch

    tensor = torch.from_numpy(np.array(array))
    return tensor if torch_device == "cpu" else tensor.to(torch_device)


def write(target: Any, value: Any, name: str, rows: Any = None, merge: Any = None) -> None:
    """Copy `value` into the nested arrays of `target`.

    `rows` is a mask of the rows to write. With it, `merge` may nest functions from the old and the new to what is kept.
    """
    if rows is None and type(target) is np.ndarray:
        # The usual cases, told apart cheaply: this runs for every env on every step.
        if type(array := value) is not np.ndarray:
            if type(value) in _INTEGERS and target.dtype is _INT32 and not target.ndim and -(2**31) <= value < 2**31:
                target[...] = value
                return
            array = to_numpy(value)
        same_kind = target.dtype is array.dtype or target.dtype.kind == array.dtype.kind == "f"
        target[...] = array if same_kind and target.shape == array.shape else _conform(target, value, name)
    elif isinstance(target, dict):
        for key, part in target.items():
            try:
                value_part = value[key]
            except (LookupError, TypeError):
                given = f"has keys {list(value)}" if isinstance(value, Mapping) else "is not a dict"
                raise ValueError(f"The simulator's {name} {given}, but its space declares {key!r}.") from None
            write(part, value_part, f"{name}[{key!r}]", rows, merge and merge[key])
    elif isinstance(target, tuple):
        if len(value) != len(target):
            raise ValueError(f"The simulator's {name} has {len(value)} parts, but its space declares {len(target)}.")
        for place, (part, value_part) in enumerate(zip(target, value)):
            write(part, value_part, f"{name}[{place}]", rows, merge and merge[place])
    else:
        value = _conform(target, value, name)
        if rows is None:
            target[...] = value
        elif is_tensor(target):
            target[...] = where_rows(rows, merge(target, value) if merge else value, target)
        else:
            target[rows] = merge(target[rows], value[rows]) if merge else value[rows]


def _conform(target: Any, value: Any, name: str) -> Any:
    """`value` as the kind of array that `target` is. A wrong shape is refused rather than broadcast."""
    if is_tensor(target):
        value = sys.modules["torch"].as_tensor(value).detach().to(target.device, target.dtype)
    else:
        was_tensor = is_tensor(value)
        value = to_numpy(value)
        if was_tensor and (value.dtype.kind == "f" or target.dtype.kind == "b"):
            value = value.astype(target.dtype)  # as torch does on a GPU
        elif value.dtype != target.dtype:
            value = _narrowed(value, target.dtype, name)
    if value.shape == target.shape:
        return value
    if [size for size in value.shape if size != 1] != [size for size in target.shape if size != 1]:
        raise ValueError(
            f"The simulator's {name} has shape {tuple(value.shape)}, but should have {tuple(target.shape)}."
        )
    return value.reshape(target.shape)


def _narrowed(value: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    if value.dtype == object:  # such as a row of a mixed table
        with contextlib.suppress(ValueError):  # ragged
            value = np.array(value.tolist())
        if all(isinstance(item, numbers.Number) for item in value.flat):  # Decimals and Fractions too
            value = value.astype(np.float64)
    if value.dtype.kind not in "biuf":
        raise TypeError(f"The simulator's {name} is {value!r}, but must be numbers.")
    narrow = value.astype(dtype)
    if dtype.kind in "biu" and (narrow != value).any():
        raise ValueError(
            f"The simulator's {name} holds {value[narrow != value].flat[0]}, which does not fit {dtype}. "
            "Declare it as a float, or scale it."
        )
    return narrow


def as_rgb(frames: Any) -> np.ndarray:
    """A batch of grey, RGB or RGBA frames as `[num_envs, height, width, 3]`."""
    frames = to_numpy(frames)
    with_channels = frames[..., None] if frames.ndim == 3 else frames
    if with_channels.ndim != 4 or with_channels.shape[-1] not in (1, 3, 4):
        raise ValueError(
            f"render gave each env a frame of shape {frames.shape[1:]}, but must give (height, width), or "
            "(height, width, channels) with 1, 3 or 4 channels."
        )
    return np.ascontiguousarray(np.broadcast_to(with_channels[..., :3], (*with_channels.shape[:3], 3)))
