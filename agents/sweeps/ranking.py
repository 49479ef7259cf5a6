"""Ranking a sweep's points: within each condition, and over all of them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..reports.statistics import estimate
from ..storage.metrics import Row
from .space import Point, choice_key, choice_of, condition_key, condition_of, numbers_by


def _ranked(rows: list[Row], ties: np.ndarray | None = None) -> list[Row]:
    """A row with fewer diverged seeds goes first, whatever the others scored. Among equals, the higher of `ties`."""
    rows = rows if ties is None else sorted(rows, key=lambda row: -ties[row["point"]])
    rows = sorted(rows, key=lambda row: (row["diverged"], -np.nan_to_num(row["iqm"])))
    return [{"rank": place, **row} for place, row in enumerate(rows, 1)]


def rank(points: Sequence[Point], scores: np.ndarray, counts: Sequence[int] = (), ties: Any = None) -> list[Row]:
    """A row for each point, ranked within its condition, which is never chosen.

    `scores` is `[points, seeds]`, of which each point has trained its first `counts`, or else all.
    """
    counts = counts or [scores.shape[1]] * len(points)
    rows = [{"point": n, **point, **estimate(scores[[n], : counts[n]])} for n, point in enumerate(points)]
    ranking = []
    for group in numbers_by(condition_key, points):
        ranking += _ranked([rows[number] for number in group if counts[number] == scores.shape[1]], ties)
        stopped = _ranked([rows[number] for number in group if counts[number] < scores.shape[1]])
        ranking += [_unranked(row) for row in sorted(stopped, key=lambda row: -row["seeds"])]
    return ranking


def _unranked(row: Row) -> Row:
    """A score on fewer seeds has a column of its own."""
    return row | dict.fromkeys(("rank", "iqm", "low", "high", "min", "max"), math.nan) | {"iqm_at_stop": row["iqm"]}


def rank_across(points: Sequence[Point], scores: np.ndarray, counts: Sequence[int] = (), ties: Any = None) -> list[Row]:
    """A row for each choice of settings that has the most seeds in every condition. `point` is its first.

    Stopped points still count for a condition's scale, or a few close finalists would span all of it.
    """
    conditions, choices = numbers_by(condition_key, points), numbers_by(choice_key, points)
    if len(conditions) > 1 and np.isfinite(scores).any():
        is_crossed = all(len({choice_key(points[i]) for i in group}) == len(choices) for group in conditions)
        envs = numbers_by(lambda point: point.get("env"), points)
        scores = _normalized(scores, conditions if is_crossed else envs) if is_crossed or len(envs) > 1 else scores
        scores = scores if is_crossed else _residuals(scores, points)
    finished = [group for group in choices if not counts or min(counts[number] for number in group) == max(counts)]
    rows = [{"point": group[0], **choice_of(points[group[0]]), **estimate(scores[group])} for group in finished]
    return _ranked(rows, ties)


def _normalized(scores: np.ndarray, conditions: list[list[int]]) -> np.ndarray:
    """In each condition, the worst member scores 0 and the best 1."""
    result = scores.copy()
    for group in conditions:
        low, high = np.fmin.reduce(scores[group], None), np.fmax.reduce(scores[group], None)
        result[group] = (scores[group] - low) / (high - low or 1)
    return result


def _residuals(scores: np.ndarray, points: Sequence[Point]) -> np.ndarray:
    """Where each choice met other conditions, a score counts by how far it is above their linear trend."""
    columns: list[Any] = [np.ones(len(points))]
    for name in condition_of(points[0]):
        values = [point[name] for point in points]
        is_numeric = all(isinstance(value, int | float) for value in values) and np.isfinite(values).all()
        columns += [values] if is_numeric else [[value == one for value in values] for one in dict.fromkeys(values)]
    inputs, finite = np.repeat(np.array(columns, float).T, scores.shape[1], axis=0), np.isfinite(scores.ravel())
    slopes = np.linalg.lstsq(inputs[finite], scores.ravel()[finite], rcond=None)[0]
    return scores - (inputs @ slopes).reshape(scores.shape)
