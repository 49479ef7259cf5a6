"""From a search space to its points, and the two parts of a point: its choice of settings, and its condition."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import fenv

from ..agent import Agent
from ..checks import check_choice, check_count
from ..grouping import group_by
from ..registry import name_of

MAX_MEMBERS = 2**16
ENV_PREFIX = "env."
SAMPLERS = ("sobol", "random")

Point = dict[str, Any]
Space = Mapping[str, Any] | Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Range:
    """Values to draw between `low` and `high`: evenly, or with `log`, evenly in their logarithm."""

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        least = 0 if self.log else -math.inf
        are_numbers = all(isinstance(end, int | float | np.number) for end in (self.low, self.high))
        if not (are_numbers and least < self.low < self.high < math.inf):
            raise ValueError(f"{self} needs finite numbers with {'0 < ' if self.log else ''}low < high.")

    def at(self, share: float) -> float:
        value = self.low * (self.high / self.low) ** share if self.log else self.low + (self.high - self.low) * share
        return float(np.clip(float(f"{value:.6g}"), self.low, self.high))  # a table then shows the very value


def points_of(
    space: Space, samples: int | None, sampler: str, seed: int, num_seeds: int = 1
) -> tuple[list[Point], tuple[int, ...]]:
    """The points, and the shape that they fill: an axis for each list, then one for the draws from all ranges."""
    if not isinstance(space, Mapping):
        points = _listed(space)
        _check_size(len(points) * num_seeds)
        return points, (len(points),)
    ranges = {name: values for name, values in space.items() if isinstance(values, Range)}
    grid = {name: _as_list(name, values) for name, values in space.items() if name not in ranges}
    if bool(ranges) != (samples is not None):
        advice = f"Say how many to draw for {list(ranges)}" if ranges else "With no range to draw from, leave it out"
        raise ValueError(f"samples is {samples}. {advice}.")
    counts = [check_count("samples", samples, most=MAX_MEMBERS)] if ranges else []
    shape = (*map(len, grid.values()), *counts)
    _check_size(math.prod(shape) * num_seeds)
    draws = _draws(ranges, counts[0], sampler, seed) if ranges else [{}]
    points = [
        dict(zip(grid, values, strict=True)) | draw for values in itertools.product(*grid.values()) for draw in draws
    ]
    return [{name: point[name] for name in space} for point in points], shape


def _check_size(members: int) -> None:
    if members > MAX_MEMBERS:
        raise ValueError(f"This sweep has {members:,} members, and the limit is {MAX_MEMBERS:,}. Draw from ranges.")


def _listed(points: Any) -> list[Point]:
    if not (isinstance(points, Sequence) and points and all(isinstance(point, Mapping) for point in points)):
        raise TypeError(f"A search space is a dict of lists and ranges, or a list of dicts, but got {points!r}.")
    if any(point.keys() != points[0].keys() for point in points):
        raise ValueError(f"Every point must give the same settings, as the first does: {list(points[0])}.")
    return [{name: _plain(value) for name, value in point.items()} for point in points]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = value.tolist()
    return tuple(value) if isinstance(value, list) else value


def _as_list(name: str, values: Any) -> list[Any]:
    if not isinstance(values := _plain(values), tuple | range) or not values:
        raise TypeError(f"{name} is swept over {values!r}, but needs a list of values or a Range.")
    _check_size(len(values))
    return [_plain(value) for value in values]


def _draws(ranges: dict[str, Range], count: int, sampler: str, seed: int) -> list[Point]:
    check_choice("sampler", sampler, SAMPLERS)
    if sampler == "random":
        shares = np.random.default_rng(seed).random((count, len(ranges)))
    else:
        from scipy.stats import qmc  # slow to import

        with warnings.catch_warnings(action="ignore", category=UserWarning):  # it prefers powers of 2
            shares = qmc.Sobol(len(ranges), seed=seed).random(count)

    return [{name: ranges[name].at(share) for name, share in zip(ranges, row, strict=True)} for row in shares]


def env_settings(point: Point) -> dict[str, Any]:
    return {name.removeprefix(ENV_PREFIX): value for name, value in point.items() if name.startswith(ENV_PREFIX)}


def condition_of(point: Point) -> Point:
    return {name: value for name, value in point.items() if name == "env" or str(name).startswith(ENV_PREFIX)}


def choice_of(point: Point) -> Point:
    return {name: value for name, value in point.items() if name not in condition_of(point)}


def identity_of(point: Point) -> str:
    """Equal for equal points. An agent or an env equals only itself."""
    return repr(sorted((name, id(x) if isinstance(x, Agent | fenv.Env) else x) for name, x in point.items()))


def key_of(point: Point, *names: str) -> str:
    """Equal for points that agree in these names."""
    return identity_of({name: point.get(name) for name in names})


def condition_key(point: Point, *more: str) -> str:
    return key_of(point, *condition_of(point), *more)


def choice_key(point: Point) -> str:
    return identity_of(choice_of(point))


def numbers_by(key: Callable[[Point], Any], points: Sequence[Point]) -> list[list[int]]:
    """The numbers of the points that have the same `key`."""
    return group_by(range(len(points)), lambda number: key(points[number]))


def named(points: list[Point]) -> list[Point]:
    """With names in place of agents and envs. A second of the same name gets a number."""
    names: dict[int, str] = {}

    def name(value: Any) -> Any:
        if isinstance(value, Agent | fenv.Env | type) and id(value) not in names:
            kind = value if isinstance(value, type) else type(value)
            word = type(value.unwrapped).__name__ if isinstance(value, fenv.Env) else name_of(kind)
            count = sum(other.partition(" ")[0] == word for other in names.values())
            names[id(value)] = f"{word} #{count + 1}" if count else word
        return names.get(id(value), value)

    return [{key: name(value) for key, value in point.items()} for point in points]
