"""The space of a search that was given none: the ranges that the agent declares, around the settings that it has."""

import math
from collections.abc import Container, Mapping
from typing import Any

from ..agent import Agent
from ..settings import Setting, settings_of
from .space import ENV_PREFIX, Point, Range, Space, points_of


def is_left_open(space: Space, samples: int | None) -> bool:
    """It names at most lists of the env's options."""
    if not isinstance(space, Mapping) or any(isinstance(values, Range) for values in space.values()):
        return False
    others = {name for name in space if not str(name).startswith(ENV_PREFIX)}
    if others and others <= {"env", "agent"} and (samples or "agent" not in others):
        raise ValueError(
            f"The agent's own ranges lie around one preset, so they cannot serve several values of {min(others)}. "
            "Sweep each by itself, or give a range, as in --vary learning_rate=log:1e-4..1e-2."
        )
    return not others


def points_around(
    agent: Agent, fixed: Container[str], conditions: Any, samples: int, sampler: str, seed: int, num_seeds: int
) -> tuple[list[Point], tuple[int, ...]]:
    """As `points_of`. In each condition, the first of the `samples` is the agent's own settings."""
    declared = {name: one for name, one in settings_of(type(agent)).items() if one.search and name not in fixed}
    ranges = {name: found for name, one in declared.items() if (found := range_of(one, getattr(agent, name)))}
    if not ranges:
        raise ValueError(
            f"samples is {samples}, but there is no range to draw from. Give one, as in --vary "
            "learning_rate=log:1e-4..1e-2, or declare it in the agent, as in setting(3e-4, search=10)."
        )
    points, shape = points_of({**conditions, **ranges}, samples, sampler, seed, num_seeds)
    own = {name: float(getattr(agent, name)) for name in ranges}
    drawn = [point | {name: value_of(declared[name], point[name]) for name in ranges} for point in points]
    return [point | own if number % samples == 0 else point for number, point in enumerate(drawn)], shape


def range_of(one: Setting, value: Any) -> Range | None:
    """Of the setting, or for a discount of its distance from 1. No factor moves 0 or infinity."""
    is_complement = one.perturb == "complement"
    size = 0.0 if value is None else 1 - float(value) if is_complement else float(value)
    least, most = (1 - one.high, 1 - one.low) if is_complement else (one.low, one.high)
    search: Any = one.search
    if isinstance(search, tuple):
        ends = [1 - end if is_complement else end for end in search] + [size] * (0 < size < math.inf)
    else:
        ends = [size / search, size * search]
    low, high = max(least, min(ends)), min(most, max(ends))
    return Range(low, high, log=True) if 0 < low < high < math.inf else None


def value_of(one: Setting, size: float) -> float:
    """With three digits, since it will be read and typed."""
    size = float(f"{size:.3g}")
    return min(max(round(1 - size, 12) if one.perturb == "complement" else size, one.low), one.high)
