"""The spaces of any Gym or Gymnasium, as the plain data that `fenv.spaces.from_json` reads."""

from __future__ import annotations

import warnings
from typing import Any, Callable, Dict, Mapping

import numpy as np

from .arrays import map_leaves, narrow_dtype
from .introspection import class_names, for_each_part, parts

PlainSpace = Dict[str, Any]
_ALLOWED = "Use Box, Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."


class Notice(UserWarning):
    """Something that the user should hear once, however many workers met it."""


def notify(text: str) -> None:
    warnings.warn(text, Notice, stacklevel=2)


def box(shape: Any, dtype: Any = "float32", low: Any = -np.inf, high: Any = np.inf) -> PlainSpace:
    bounds = {"low": _compact(low), "high": _compact(high)}
    return {"type": "Box", **bounds, "shape": [int(size) for size in shape], "dtype": np.dtype(dtype).name}


def _compact(bound: Any) -> Any:
    bound = np.asarray(bound, float)
    return bound.item(0) if bound.size and (bound == bound.item(0)).all() else bound.tolist()


def dict_of(spaces: dict[Any, PlainSpace]) -> PlainSpace:
    return {"type": "Dict", "spaces": spaces}


def of_rows(batch: Any) -> PlainSpace:
    """The widest space that holds the rows of some nested arrays or tensors."""
    if isinstance(batch, Mapping):
        return dict_of({key: of_rows(part) for key, part in batch.items()})
    if isinstance(batch, (tuple, list)):
        return {"type": "Tuple", "spaces": [of_rows(part) for part in batch]}
    return box(batch.shape[1:], narrow_dtype(batch.dtype))


def like(example: Any) -> PlainSpace:
    """The widest space for one env's values."""
    return of_rows(map_leaves(lambda value: np.asarray(value)[None], example))


def of_observation(space: Any) -> PlainSpace:
    """It leaves out the parts that are no arrays of a fixed size, with a notice."""
    dropped: list[str] = []
    converted = convert(space, "obs", dropped.append)
    if converted is None:
        raise ValueError(f"The observation space {space} holds no arrays. {_ALLOWED}")
    if dropped:
        notify(f"Dropped {', '.join(dropped)}: JAX takes only fixed-size arrays.")
    return converted


def of_action(space: Any) -> PlainSpace:
    dropped: list[str] = []
    converted = convert(space, "action", dropped.append)
    if converted is None or dropped:
        raise ValueError(f"JAX cannot produce {', '.join(dropped) or space}. {_ALLOWED}")
    return converted


def convert(space: Any, name: str = "", drop: Callable[[str], Any] = str) -> PlainSpace | None:
    """None if JAX can hold no part of the space. `drop` gets the names of such parts. fenv's own spaces pass."""
    kinds = class_names(space)
    if isinstance(space, dict) or hasattr(space, "to_json"):
        return space
    if "Box" in kinds:
        return box(space.shape, space.dtype, space.low, space.high)
    start = np.asarray(getattr(space, "start", 0)).tolist()
    if "Discrete" in kinds:
        return {"type": "Discrete", "n": int(space.n), "start": start}
    if "MultiDiscrete" in kinds:
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": start}
    if "MultiBinary" in kinds:
        return {"type": "MultiDiscrete", "nvec": np.full(space.shape, 2).tolist(), "start": 0}
    nested = parts(space)
    if nested is None:
        drop(f"{name} ({type(space).__name__})")
        return None
    converted = {key: convert(part, f"{name}[{key!r}]", drop) for key, part in nested.items()}
    kept = {key: part for key, part in converted.items() if part}
    if not kept:
        return None
    return dict_of(kept) if "Dict" in kinds else {"type": "Tuple", "spaces": list(kept.values())}


def reader(space: Any) -> Callable[[Any], Any]:
    """A function that leaves the dropped parts out of a value, or of a batch."""
    nested = parts(space)
    if nested is None or hasattr(space, "to_json"):
        return lambda value: value
    return for_each_part(space, {key: reader(part) for key, part in nested.items() if convert(part)})


def allocate(space: PlainSpace, num_envs: int) -> Any:
    """A batch of zeros, in the dtypes that JAX gets."""
    if space["type"] == "Dict":
        return {key: allocate(part, num_envs) for key, part in space["spaces"].items()}
    if space["type"] == "Tuple":
        return tuple(allocate(part, num_envs) for part in space["spaces"])
    shape = space["shape"] if space["type"] == "Box" else np.shape(space.get("nvec", 0))
    return np.zeros((num_envs, *shape), narrow_dtype(space.get("dtype", "int32")))
