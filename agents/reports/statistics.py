"""Scores over seeds: the interquartile mean (Agarwal et al., 2021), with an interval that assumes no distribution."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

METRICS = ("eval_return_mean", "success_once", "success_at_end", "auc")
# Where runs either learn or fail, fewer seeds too often show only one of the two, and no interval can tell.
SEEDS_FOR_INTERVAL = 8
_DRAWS = 4000


def interquartile_mean(scores: np.ndarray) -> Any:
    """Along the last axis, the mean without the lowest and the highest quarter, rounded down."""
    from scipy import stats  # slow to import

    return stats.trim_mean(scores, 0.25, axis=-1)


def interval(scores: np.ndarray) -> tuple[Any, Any]:
    """A 95% interval for the interquartile mean of the last axis. It is NaN for too few seeds, or if they all tie.

    This is the Bayesian bootstrap with one more seed, which ties with the worst for the lower end and with the best
    for the upper. For scores of 0 or 1, that gives Clopper and Pearson's bounds.
    """
    count, ordered = scores.shape[-1], np.sort(scores)
    if count < SEEDS_FOR_INTERVAL:
        return np.full(scores.shape[:-1], math.nan), np.full(scores.shape[:-1], math.nan)
    worst, best = ordered[..., :1], ordered[..., -1:]
    # The chance that no seed lies in the worst quarter is taken out of the 5% first.
    tail = max(0.005, (0.05 - 0.75**count) / 2)
    low = np.quantile(np.concatenate([worst, ordered], axis=-1) @ _middle_shares(count + 1), tail, axis=-1)
    high = np.quantile(np.concatenate([ordered, best], axis=-1) @ _middle_shares(count + 1), 1 - tail, axis=-1)
    has_spread = worst[..., 0] < best[..., 0]
    return np.where(has_spread, low, math.nan), np.where(has_spread, high, math.nan)


@functools.lru_cache(maxsize=8)
def _middle_shares(count: int) -> np.ndarray:
    """`[count, draws]`: each ordered score's share of the middle half, under random weights."""
    weights = np.random.default_rng(0).dirichlet(np.ones(count), _DRAWS)
    return 2 * np.diff(np.clip(weights.cumsum(axis=1), 0.25, 0.75), prepend=0.25).T


def estimate(scores: np.ndarray) -> dict[str, Any]:
    """A table's cells for `[conditions, seeds]` scores. One that is not finite has diverged, and is left out.

    Several conditions get no interval: they share their seeds, and their scale comes from the scores themselves.
    """
    finite = scores[np.isfinite(scores)]
    cells = dict.fromkeys(("iqm", "low", "high", "min", "max"), math.nan)
    if finite.size:
        cells |= {"iqm": float(interquartile_mean(finite)), "min": float(finite.min()), "max": float(finite.max())}
    if len(scores) == 1:
        cells["low"], cells["high"] = map(float, interval(finite))
    return cells | {"seeds": scores.shape[1], "diverged": scores.size - finite.size}


def resampled(log: Mapping[str, Any], name: str, last: int, points: int = 100) -> tuple[np.ndarray, np.ndarray]:
    """An episode metric at evenly spaced env steps up to `last`. Before the first episode's end it is NaN."""
    grid, ended = np.linspace(0, last, points + 1)[1:], np.asarray(log["episodes"]) > 0
    steps, values, weights = (np.asarray(log[key], float)[ended] for key in ("env_steps", name, "episodes"))
    bins = np.searchsorted(grid, steps)
    counts, x, y = (np.bincount(bins, weights * column) for column in (1, steps, values))
    if not (has_data := counts > 0).any():
        return grid, grid * math.nan
    return grid, np.interp(grid, x[has_data] / counts[has_data], y[has_data] / counts[has_data], left=math.nan)


def area_under_curve(log: Mapping[str, Any]) -> float:
    """The mean training return over all env steps. The first episodes stand for the steps before their end."""
    _, values = resampled(log, "episode_return", log["env_steps"][-1])
    return float(np.nan_to_num(values, nan=values[np.isfinite(values).argmax()]).mean())
