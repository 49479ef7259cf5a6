"""Copying between NumPy arrays and torch tensors, without leaving a device that both ends are on."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np


def is_tensor(array: Any) -> bool:
    return type(array) is not np.ndarray and "torch" in sys.modules and sys.modules["torch"].is_tensor(array)


def to_numpy(array: Any) -> np.ndarray:
    return array.detach().cpu().numpy() if is_tensor(array) else np.asarray(array)


def narrow_dtype(dtype: Any) -> np.dtype:
    """What JAX holds such values in when x64 is off."""
    dtype = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    return np.dtype(f"{dtype.kind}4") if dtype.itemsize > 4 else dtype


def own_copy(array: Any, torch_device: str | None) -> Any:
    """A copy for a simulator to keep. XLA reuses the original's memory."""
    if torch_device is None:
        return np.array(array)
    import torch

    return (array if is_tensor(array) else torch.from_numpy(np.array(array))).to(torch_device, copy=True)


def write(target: Any, value: Any, name: str, rows: np.ndarray | None = None, add: bool = False) -> None:
    """Copy `value` into the nested arrays of `target`, or add it. `rows` is a mask of the rows to write."""
    if isinstance(target, dict):
        if target and not (isinstance(value, Mapping) and target.keys() <= value.keys()):
            given = f"has keys {list(value)}" if isinstance(value, Mapping) else "is not a dict"
            raise ValueError(f"The simulator's {name} {given}, but its space declares {list(target)}.")
        for key, part in target.items():
            write(part, value[key], f"{name}[{key!r}]", rows, add)
    elif isinstance(target, tuple):
        for place, (part, value_part) in enumerate(zip(target, value, strict=True)):
            write(part, value_part, f"{name}[{place}]", rows, add)
    else:
        value = conform(target, value, name)
        if rows is None:
            target[...] = value
        else:
            target[rows] = target[rows] + value[rows] if add else value[rows]


def conform(target: Any, value: Any, name: str) -> Any:
    """`value` as the kind of array that `target` is. A wrong shape is refused rather than broadcast."""
    if is_tensor(target):
        value = sys.modules["torch"].as_tensor(value).detach().to(target.device, target.dtype)
    else:
        value = to_numpy(value)
        if value.dtype != target.dtype:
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
    if dtype.kind in "iu" and (narrow != value).any():
        raise ValueError(
            f"The simulator's {name} holds {value[narrow != value].flat[0]}, which does not fit {dtype}. "
            "Declare it as a float, or scale it."
        )
    return narrow
