"""Spaces as the plain data of `Space.to_json`, and values into and out of shared memory."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np


def box(shape: Any, dtype: Any = "float32", low: Any = -np.inf, high: Any = np.inf) -> dict[str, Any]:
    bounds = {"low": np.asarray(low, float).tolist(), "high": np.asarray(high, float).tolist()}
    return {"type": "Box", **bounds, "shape": [int(size) for size in shape], "dtype": np.dtype(dtype).name}


def describe(space: Any, name: str, dropped: list[str]) -> Any:
    """A space of any Gym or Gymnasium, known by its class's name. `dropped` gets the parts that JAX cannot hold."""
    if isinstance(space, dict):
        return space
    kinds = {cls.__name__ for cls in type(space).__mro__}
    if "Box" in kinds:
        return box(space.shape, space.dtype, space.low, space.high)
    if "Discrete" in kinds:
        return {"type": "Discrete", "n": int(space.n), "start": int(getattr(space, "start", 0))}
    if "MultiDiscrete" in kinds:
        return {
            "type": "MultiDiscrete",
            "nvec": space.nvec.tolist(),
            "start": np.asarray(getattr(space, "start", 0)).tolist(),
        }
    if "MultiBinary" in kinds:
        return {"type": "MultiDiscrete", "nvec": np.full(space.shape, 2).tolist(), "start": 0}
    if "Dict" in kinds:
        parts = {key: describe(part, f"{name}[{key!r}]", dropped) for key, part in space.spaces.items()}
        kept = {key: part for key, part in parts.items() if part}
        return {"type": "Dict", "spaces": kept} if kept else None
    if "Tuple" in kinds:
        places = [describe(part, f"{name}[{place}]", dropped) for place, part in enumerate(space.spaces)]
        return {"type": "Tuple", "spaces": [part for part in places if part]} if any(places) else None
    dropped.append(f"{name} ({type(space).__name__})")
    return None


def reader(space: Any) -> Any:
    """A function that leaves the dropped parts out of a value, or of a batch. None if it is dropped whole."""
    kinds = {cls.__name__ for cls in type(space).__mro__}
    if kinds.isdisjoint({"Dict", "Tuple"}):
        return None if kinds.isdisjoint({"dict", "Box", "Discrete", "MultiDiscrete", "MultiBinary"}) else lambda x: x
    parts = space.spaces.items() if "Dict" in kinds else enumerate(space.spaces)
    readers = {key: read for key, read in ((key, reader(part)) for key, part in parts) if read}
    if not readers:
        return None
    if "Dict" in kinds:
        return lambda value: {key: read(value[key]) for key, read in readers.items()}
    return lambda value: tuple(read(value[place]) for place, read in readers.items())


def describe_simulator(simulator: Any) -> tuple[dict[str, Any], list[str]]:
    """Its three spaces, and the parts of its observations that are left out."""
    dropped: list[str] = []
    action = describe(simulator.action_space, "action", dropped)
    obs = None if dropped else describe(simulator.observation_space, "obs", dropped)
    if obs is None:
        raise ValueError(
            f"JAX cannot hold {', '.join(dropped)}. Use Box, Discrete, MultiDiscrete or MultiBinary, alone or in a "
            "Dict or Tuple."
        )
    info = describe(getattr(simulator, "info_space", {}), "info", dropped)
    return {"obs": obs, "action": action, "info": info or {"type": "Dict", "spaces": {}}}, dropped


def dropped_notice(dropped: list[str]) -> list[str]:
    return [f"Dropped {', '.join(dropped)}: JAX takes only fixed-size arrays."] if dropped else []


def allocate(space: dict[str, Any], num_envs: int) -> Any:
    if space["type"] == "Dict":
        return {key: allocate(part, num_envs) for key, part in space["spaces"].items()}
    if space["type"] == "Tuple":
        return tuple(allocate(part, num_envs) for part in space["spaces"])
    shape = space["shape"] if space["type"] == "Box" else np.shape(space.get("nvec", 0))
    return np.zeros((num_envs, *shape), space.get("dtype", "int64"))


def map_leaves(function: Any, nested: Any) -> Any:
    if isinstance(nested, dict):
        return {key: map_leaves(function, part) for key, part in nested.items()}
    return tuple(map_leaves(function, part) for part in nested) if isinstance(nested, tuple) else function(nested)


def to_numpy(array: Any) -> np.ndarray:
    return array.detach().cpu().numpy() if hasattr(array, "detach") else np.asarray(array)


def own_copy(nested: Any, torch_device: Any) -> Any:
    if torch_device is None:
        return map_leaves(np.array, nested)
    return map_leaves(lambda leaf: sys.modules["torch"].tensor(leaf, device=torch_device), nested)


def synchronize(torch_device: Any) -> None:
    if str(torch_device).startswith("cuda"):
        sys.modules["torch"].cuda.synchronize(torch_device)


def write(target: Any, value: Any, name: str) -> None:
    """Copy `value` into the nested arrays of `target`. A wrong shape is refused rather than broadcast."""
    if isinstance(target, (dict, tuple)):
        for key in target if isinstance(target, dict) else range(len(target)):
            write(target[key], value[key], f"{name}[{key!r}]")
        return
    value = to_numpy(value)
    if value.shape != target.shape:
        if value.squeeze().shape != target.squeeze().shape:
            raise ValueError(f"The simulator's {name} has shape {value.shape}, but should have {target.shape}.")
        value = value.reshape(target.shape)
    target[...] = value
    if target.dtype != value.dtype and target.dtype.kind in "iu" and (target != value).any():
        raise ValueError(f"The simulator's {name} does not fit {target.dtype}. Declare it as a float, or scale it.")
