"""Translating Gymnasium's spaces and values."""

import warnings
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from gymnasium import spaces as gym_spaces

from .. import spaces
from ..bridge.instances import Notice
from ..bridge.workers.guest.values import dropped_notice
from ..spaces import Space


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
    if notify:
        warn(dropped_notice(dropped))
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


def info_space(example: dict[str, Any]) -> spaces.Dict:
    return spaces.Dict({name: spaces.unbounded_like(jax.tree.map(np.asarray, part)) for name, part in example.items()})


def warn(notices: Iterable[str]) -> None:
    for notice in notices:
        warnings.warn(notice, Notice, stacklevel=2)
