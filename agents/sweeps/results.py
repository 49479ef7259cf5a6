"""What a sweep found: scores, their ranking, and the table of it."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import fenv

from ..agent import Agent
from .space import Point

_RESAMPLES = 2000
_ROWS_SHOWN = 20


class Outcome(NamedTuple):
    """One member's run. `point` and `agent` are as they ended, which PBT may have changed."""

    point: Point
    seed: int
    agent: Agent
    state: Any
    metrics: dict[str, np.ndarray]
    scores: dict[str, Any]
    score: float


@dataclasses.dataclass(frozen=True, repr=False)
class SweepResult:
    """Printing it gives the ranked table.

    Attributes:
        scores: One per member: an axis for each list, one for the draws, and one for the seeds. NaN if it diverged.
        points: The settings behind `scores.reshape(len(points), -1)`.
        ranking: The rows of results.csv, best first.
        best: The settings of the first row. None, as is `policy`, if every member diverged.
        policy: That of the best seed at those settings.
        curves: For each member, in the order of `scores.ravel()`, its metrics and `env_steps`, one value per update.
        lineage: With population-based training, the rows of lineage.csv.
        folder: Where all this was written, if anywhere.
    """

    scores: np.ndarray
    points: list[Point]
    ranking: list[dict[str, Any]]
    best: Point | None
    policy: fenv.Policy | None
    curves: list[dict[str, np.ndarray]]
    lineage: list[dict[str, Any]]
    folder: Path | None

    def __repr__(self) -> str:
        shown = self.ranking[:_ROWS_SHOWN]
        cells = [list(shown[0]), *([label(value) for value in row.values()] for row in shown)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in cells]
        return "\n".join(lines + [f"and {len(self.ranking) - len(shown)} more"] * (len(shown) < len(self.ranking)))


def label(value: Any) -> str:
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:.6g}"
    return " ".join(map(str, value)) or "()" if isinstance(value, tuple) else str(value)


def interquartile_mean(scores: np.ndarray) -> Any:
    """Along the last axis, the mean without the lowest and the highest quarter, rounded down."""
    cut = scores.shape[-1] // 4
    return np.sort(scores)[..., cut : scores.shape[-1] - cut].mean(axis=-1)


def _estimate(scores: np.ndarray) -> dict[str, float]:
    """With a 95% percentile-bootstrap interval, where there are at least two seeds."""
    low = high = math.nan
    if len(scores) > 1:
        resampled = np.random.default_rng(0).choice(scores, (_RESAMPLES, len(scores)))
        low, high = np.percentile(interquartile_mean(resampled), [2.5, 97.5]).tolist()
    return {"iqm": float(interquartile_mean(scores)) if len(scores) else math.nan, "low": low, "high": high}


def rank(points: Sequence[Point], scores: np.ndarray) -> list[dict[str, Any]]:
    """`scores` is `[points, seeds]`. A point with fewer diverged seeds goes first, whatever the others scored."""
    rows = []
    for number, (point, row) in enumerate(zip(points, scores, strict=True)):
        finite = row[np.isfinite(row)]
        rows.append(
            {"point": number, **point, **_estimate(finite), "seeds": len(row), "diverged": len(row) - len(finite)}
        )
    rows.sort(key=lambda row: (row["diverged"], -np.nan_to_num(row["iqm"])))
    return [{"rank": place, **row} for place, row in enumerate(rows, 1)]


def lineage_of(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    """A row for each time that a member took over another's weights, with the settings that it went on with."""
    rows = [
        {"env_steps": int(outcome.metrics["env_steps"][update]), "member": number, "parent": int(parents[update])}
        | {name: float(f"{outcome.metrics[f'setting/{name}'][update]:.6g}") for name in outcome.point}
        for number, outcome in enumerate(outcomes)
        if (parents := outcome.metrics.get("parent")) is not None
        for update in np.flatnonzero(parents != number)
    ]
    return sorted(rows, key=lambda row: row["env_steps"])


def result_of(
    outcomes: list[Outcome], shape: tuple[int, ...], folder: Path | None
) -> tuple[SweepResult, Outcome | None]:
    """With the best member, if any has a score."""
    scores, num_seeds = np.array([outcome.score for outcome in outcomes]).reshape(-1, shape[-1]), shape[-1]
    points = [outcome.point for outcome in outcomes[::num_seeds]]
    first = (ranking := rank(points, scores))[0]["point"]
    winner = outcomes[first * num_seeds + int(np.nanargmax(scores[first]))] if np.isfinite(scores).any() else None
    policy = winner and jax.device_put(winner.agent.policy(winner.state))
    curves = [{name: values for name, values in one.metrics.items() if name != "seconds"} for one in outcomes]
    best, lineage = winner and winner.point, lineage_of(outcomes)
    return SweepResult(scores.reshape(shape), points, ranking, best, policy, curves, lineage, folder), winner
