"""Copying between NumPy arrays and torch tensors, without leaving a device that both ends are on."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

_NESTED, _INTEGERS, _INT32 = (dict, tuple), (int, np.int64), np.dtype(np.int32)


def is_tensor(array: Any) -> bool:
    return type(array) is not np.ndarray and "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def to_numpy(array: Any) -> np.ndarray:
    if type(array) is np.ndarray:
        return array
    if not is_tensor(array):
        return np.asarray(array)
    try:
        return array.numpy(force=True)
    except TypeError:  # bfloat16, which NumPy lacks
        return array.float().numpy(force=True)


def nonfinite_rows(array: Any) -> Any:
    finite = array.isfinite() if is_tensor(array) else np.isfinite(array)
    return ~finite.reshape(len(finite), -1).all(1)


def narrow_dtype(dtype: Any) -> np.dtype:
    """What JAX holds such values in when x64 is off."""
    dtype = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    return np.dtype(f"{dtype.kind}4") if dtype.itemsize > 4 else dtype


def own_copy(array: Any, torch_device: str | None) -> Any:
    """A copy of nested arrays for a simulator to keep. XLA reuses the originals' memory."""
    if isinstance(array, _NESTED):
        return jax.tree.map(lambda leaf: own_copy(leaf, torch_device), array)
    if torch_device is None:
        return np.array(array)
    if is_tensor(array):
        return array.to(torch_device, copy=True)
    import torch

    tensor = torch.from_numpy(np.array(array))
    return tensor if torch_device == "cpu" else tensor.to(torch_device)


def write(target: Any, value: Any, name: str, rows: np.ndarray | None = None, add: bool = False) -> None:
    """Copy `value` into the nested arrays of `target`, or add it. `rows` is a mask of the rows to write."""
    if rows is None and type(target) is np.ndarray:
        # The usual cases, told apart cheaply: this runs for every env on every step.
        if type(value) in _INTEGERS and target.dtype is _INT32 and not target.ndim and -(2**31) <= value < 2**31:
            target[...] = value
            return
        array = value if type(value) is np.ndarray else to_numpy(value)
        same_kind = target.dtype is array.dtype or target.dtype.kind == array.dtype.kind == "f"
        target[...] = array if same_kind and target.shape == array.shape else _conform(target, value, name)
    elif isinstance(target, dict):
        for key, part in target.items():
            try:
                value_part = value[key]
            except (LookupError, TypeError):
                given = f"has keys {list(value)}" if isinstance(value, Mapping) else "is not a dict"
                raise ValueError(f"The simulator's {name} {given}, but its space declares {key!r}.") from None
            write(part, value_part, f"{name}[{key!r}]", rows, add)
    elif isinstance(target, tuple):
        for place, (part, value_part) in enumerate(zip(target, value, strict=True)):
            write(part, value_part, f"{name}[{place}]", rows, add)
    else:
        value = _conform(target, value, name)
        if rows is None:
            target[...] = value
        else:
            target[rows] = target[rows] + value[rows] if add else value[rows]


def _conform(target: Any, value: Any, name: str) -> Any:
    """`value` as the kind of array that `target` is. A wrong shape is refused rather than broadcast."""
    if is_tensor(target):
        value = sys.modules["torch"].as_tensor(value).detach().to(target.device, target.dtype)
    else:
        was_tensor, value = is_tensor(value), to_numpy(value)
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
    if value.dtype.kind not in "biuf":
        raise TypeError(f"The simulator's {name} is {value!r}, but must be numbers.")
    narrow = value.astype(dtype)
    if dtype.kind in "biu" and (narrow != value).any():
        raise ValueError(
            f"The simulator's {name} holds {value[narrow != value].flat[0]}, which does not fit {dtype}. "
            "Declare it as a float, or scale it."
        )
    return narrow
