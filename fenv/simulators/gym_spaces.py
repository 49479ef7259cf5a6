"""Translating Gymnasium's spaces, values and info dicts."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from gymnasium import spaces as gym_spaces

from .. import spaces
from ..bridge.arrays import narrow_dtype
from ..bridge.instances import Notice
from ..checks import suggest
from ..spaces import Space
from ..wrappers.episodes import as_names


def _convert(space: Any, name: str, dropped: list[str]) -> Space | None:
    """The fenv space for `space`, less the parts that are not fixed-size numbers, which `dropped` names."""
    match space:
        case gym_spaces.Box():
            return spaces.Box(space.low, space.high, space.shape, space.dtype)
        case gym_spaces.Discrete():
            return spaces.Discrete(int(space.n), int(space.start))
        case gym_spaces.MultiDiscrete():
            return spaces.MultiDiscrete(space.nvec, space.start)
        case gym_spaces.MultiBinary():
            return spaces.MultiDiscrete(np.full(space.shape, 2))
        case gym_spaces.Dict() | gym_spaces.Tuple():
            parts = {key: _convert(part, f"{name}[{key!r}]", dropped) for key, part in _parts(space)}
            kept = {key: part for key, part in parts.items() if part is not None}
            if not kept:
                return None
            return spaces.Dict(kept) if isinstance(space, gym_spaces.Dict) else spaces.Tuple(kept.values())
    dropped.append(f"{name} ({type(space).__module__.partition('.')[0]} {type(space).__name__})")
    return None


def _parts(space: Any) -> Any:
    return space.spaces.items() if isinstance(space, gym_spaces.Dict) else enumerate(space.spaces)


def observation_space(space: Any, *, notify: bool = True) -> Space:
    dropped: list[str] = []
    converted = _convert(space, "obs", dropped)
    if converted is None:
        raise ValueError(
            f"The observation space {space} holds no arrays. Use Gymnasium's Box, Discrete, MultiDiscrete "
            "or MultiBinary, alone or in a Dict or Tuple."
        )
    if dropped and notify:
        warnings.warn(f"Dropped {', '.join(dropped)}: JAX takes only fixed-size arrays.", Notice, stacklevel=2)
    return converted


def action_space(space: Any) -> Space:
    dropped: list[str] = []
    converted = _convert(space, "action", dropped)
    if converted is None or dropped:
        raise ValueError(
            f"JAX cannot produce {', '.join(dropped) or space}. Use Gymnasium's Box, Discrete, MultiDiscrete "
            "or MultiBinary, alone or in a Dict or Tuple."
        )
    return converted


def observation_reader(space: Any) -> Callable[[Any], Any]:
    """A function that leaves the dropped parts out of an observation, or of a batch of them."""
    if not isinstance(space, gym_spaces.Dict | gym_spaces.Tuple):
        return lambda obs: obs
    readers = {key: observation_reader(part) for key, part in _parts(space) if _convert(part, "", [])}
    if isinstance(space, gym_spaces.Dict):
        return lambda obs: {key: read(obs[key]) for key, read in readers.items()}
    return lambda obs: tuple(read(obs[place]) for place, read in readers.items())


def to_actions(space: Any, batch: Any) -> Any:
    """A batch of actions, in the dtypes that sampling `space` would give."""
    if isinstance(batch, np.ndarray):
        return batch.astype(space.dtype)
    parts = {key: to_actions(part, batch[key]) for key, part in _parts(space)}
    return parts if isinstance(space, gym_spaces.Dict) else tuple(parts.values())


class ChosenInfo:
    """The `info` keys that the user asked for, each with the value that stands in when a step omits it.

    Args:
        info_keys: Names, whose shapes are read off one trial step, or a dict from names to stand-ins.
        trial_info: Takes that step, and returns one env's `info`.
    """

    def __init__(self, info_keys: Any, trial_info: Callable[[], Mapping[str, Any]]):
        if not isinstance(info_keys, Mapping):
            names = as_names(info_keys)
            seen = trial_info() if names else {}
            info_keys = {name: _zero_like(name, seen) for name in names}
        self.defaults = {name: _as_numbers(name, value) for name, value in info_keys.items()}
        # Gymnasium's goal envs spell it otherwise than `evaluate` does.
        self._needs_alias = "is_success" in self.defaults and "success" not in self.defaults
        self.space = spaces.Dict({name: spaces.unbounded_like(value) for name, value in self.pick({}).items()})

    def pick(self, info: Mapping[str, Any]) -> dict[str, Any]:
        chosen = {name: info.get(name, default) for name, default in self.defaults.items()}
        if self._needs_alias:
            chosen["success"] = np.asarray(chosen["is_success"], bool)
        return chosen


def _zero_like(name: str, info: Mapping[str, Any]) -> Any:
    if name not in info:
        raise ValueError(
            f"info_keys names {name!r}, but a step's info has {list(info)}.{suggest(name, map(str, info))} For a "
            f"key that only some steps have, give the value of the others: info_keys={{{name!r}: 0.0}}."
        )
    # A Python int says little: envs write 0 on one step and 0.5 on the next.
    return jax.tree.map(np.zeros_like, 0.0 if type(info[name]) is int else _as_numbers(name, info[name]))


def _as_numbers(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_numbers(f"{name}/{key}", part) for key, part in value.items()}
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"info[{name!r}] is {value!r}, but only numbers and arrays can reach JAX.")
    return array.astype(narrow_dtype(array.dtype))
