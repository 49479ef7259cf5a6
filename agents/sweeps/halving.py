"""Successive halving over seeds: which points train on more of them.

No member stops midway. Where learning starts late, that loses the winner, as benchmarks/halving_replay.py shows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from ..storage.metrics import Log
from .plan import Plan
from .ranking import rank_across
from .space import choice_key, condition_key, numbers_by

SEEDS, SAMPLES = 5, 32  # by default
_LATE = 0.75, 0.95  # as shares of the steps


class Rung(NamedTuple):
    points: int
    seeds: int


def rungs(points: int, seeds: int) -> list[Rung]:
    """Of one condition. 32 points and 5 seeds give 32 on 1 seed, 4 on 3 seeds, and 2 on 5."""
    middle = Rung(min(points, max(3, math.ceil(points / 8))), max(2, math.ceil(seeds / 2)))
    last = Rung(min(points, max(2, math.ceil(points / 16))), seeds)
    return [Rung(points, 1), middle, last][: 2 + (last.seeds > middle.seeds)]


def check(plan: Plan) -> None:
    if plan.pbt_every:
        raise ValueError("halving drops points, and PBT lets them copy each other. Leave out halving or pbt_every.")
    if len(plan.seeds) < 2:
        raise ValueError(
            f"halving gives more seeds to the points that lead, but seeds is 1. Give more, such as {SEEDS}."
        )
    if (most := max(map(len, numbers_by(condition_key, plan.points)))) < 3:
        raise ValueError(
            f"halving needs at least 3 points in one condition, but has {most}. "
            "Vary the agent's settings, and give the env's as lists rather than ranges."
        )


def first_round(plan: Plan) -> list[int]:
    return [point * len(plan.seeds) for point in range(len(plan.points))]


def last_round(points: int, seeds: int) -> int:
    """Its members. All rounds share a program, so a wider wave than this would have empty places."""
    before, last = rungs(points, seeds)[-2:]
    return min(points, last.points * (last.seeds - before.seeds))


def wave_limit(points: int, seeds: int) -> int:
    """For a native env. A CPU pays for each empty place, and an accelerator hardly."""
    return max(jax.local_device_count(), last_round(points, seeds)) if jax.default_backend() == "cpu" else points


def standing(score: float, log: Log, metric: str) -> float:
    """One evaluation is noisy, so the late training episodes count as two more."""
    if metric == "auc" or not math.isfinite(score):
        return score
    share = log["env_steps"] / log["env_steps"][-1]
    late = (share > _LATE[0]) & (share <= _LATE[1]) & (log["episodes"] > 0)
    values = log["episode_return" if metric == "eval_return_mean" else metric][late]
    return (2 * np.average(values, weights=log["episodes"][late]) + score) / 3 if late.any() else score


def next_round(plan: Plan, standings: np.ndarray) -> list[int]:
    """The members to train next. `standings` is `[points, seeds]`."""
    counts = plan.seeds_trained()
    done = max(counts)

    def rung_of(points: int) -> Rung:
        return next(rung for rung in rungs(points, len(plan.seeds)) if rung.seeds > done)

    survivors: set[int] = set()
    conditions = numbers_by(condition_key, plan.points)
    for group in conditions:
        alive = [point for point in group if counts[point] == done]
        survivors.update(leaders(standings[alive, :done], alive)[: rung_of(len(group)).points])
    if len(conditions) > 1:  # so that the overall winner is one that finished in every condition
        choices = numbers_by(choice_key, plan.points)
        rows = rank_across(plan.points, standings[:, :done], counts)[: rung_of(len(choices)).points]
        leading = {row["point"] for row in rows}
        survivors.update(point for group in choices if group[0] in leading for point in group)
    places = range(done, rung_of(1).seeds)
    return [point * len(plan.seeds) + place for point in sorted(survivors) for place in places]


def leaders(standings: np.ndarray, points: Sequence[int]) -> list[int]:
    """Best first. As in the ranking, a diverged seed puts a point behind those with fewer."""
    order = np.lexsort((-np.nansum(standings, axis=1), np.isnan(standings).sum(axis=1)))
    return [points[place] for place in order]
