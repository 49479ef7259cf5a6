"""Scores over seeds, as Agarwal et al. (2021) recommend: the interquartile mean, with a bootstrap interval."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

METRICS = ("eval_return_mean", "success_once", "success_at_end", "auc")
ENOUGH_SEEDS = 5
_RESAMPLES, _CURVE_POINTS = 2000, 100


def interquartile_mean(scores: np.ndarray) -> Any:
    """Along the last axis, the mean without the lowest and the highest quarter, rounded down."""
    cut = scores.shape[-1] // 4
    return np.sort(scores)[..., cut : scores.shape[-1] - cut].mean(axis=-1)


def interval(*strata: np.ndarray) -> tuple[Any, Any, Any]:
    """The interquartile mean over the last axis of all strata, and its 95% percentile-bootstrap interval.

    Runs are redrawn within each stratum. With no more than one run in any, there is no interval.
    """
    rng, center = np.random.default_rng(0), interquartile_mean(np.concatenate(strata, axis=-1))
    if max(one.shape[-1] for one in strata) < 2:
        return center, center * math.nan, center * math.nan
    draws = [one[..., rng.integers(one.shape[-1], size=(_RESAMPLES, one.shape[-1]))] for one in strata]
    low, high = np.percentile(interquartile_mean(np.concatenate(draws, axis=-1)), [2.5, 97.5], axis=-1)
    return center, low, high


def estimate(strata: Sequence[np.ndarray]) -> dict[str, Any]:
    """A table's cells for these scores. One that is not finite has diverged, and is counted and left out."""
    finite = [one[np.isfinite(one)] for one in strata if np.isfinite(one).any()]
    cells = dict(zip(("iqm", "low", "high"), map(float, interval(*finite) if finite else [math.nan] * 3), strict=True))
    return cells | {"seeds": max(map(len, strata)), "diverged": sum(map(len, strata)) - sum(map(len, finite))}


def resampled(log: Mapping[str, Any], name: str, last: int) -> tuple[np.ndarray, np.ndarray]:
    """An episode metric at 100 evenly spaced env steps up to `last`. Before the first episode's end it is NaN."""
    grid, ended = np.linspace(0, last, _CURVE_POINTS + 1)[1:], np.asarray(log["episodes"]) > 0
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
