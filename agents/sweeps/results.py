"""What a sweep found, worked out from the arrays that its waves left. A live sweep and a stored one are read alike."""

import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fenv

from ..agent import Agent
from ..grouping import group_by
from ..reports.results import Result
from ..reports.statistics import area_under_curve, estimate
from ..reports.tables import as_table, label
from ..storage.checkpoints import Arrays, Checkpoint, under
from ..storage.config import RunConfig
from ..storage.files import read_json
from ..storage.metrics import Log, Row
from ..storage.policies import check_keywords, policy_in
from .halving import standing
from .plan import Plan, as_run, is_finished, member_log
from .ranking import rank, rank_across
from .space import Point, choice_key, choice_of, condition_key, condition_of
from .verdict import against_base

CONFIRMATION, POLICY_SCORES = "confirmation", "best.json"


class SweepResult:
    """Printing it gives the ranked tables. Members are numbered in the order of `scores.ravel()`.

    Attributes:
        scores: One per member: an axis for each list, one for the draws, and one for the seeds. NaN if it diverged,
            or if halving did not train it.
        points: The settings behind `scores.reshape(len(points), -1)`.
        ranking: The rows of results.csv: the points of each condition, best first. The winner's `iqm` chose it, and so
            is too high. Its `fresh_iqm` is not. Points that halving stopped come last, with only an `iqm_at_stop`.
        overall: The rows of overall.csv: the choices of settings that finished in all conditions, best first.
        best: The settings of the first of those. None, as is `policy`, if every member diverged.
        best_score: The figure to report for `best`: its IQM on seeds that did not choose it, in its first condition.
            With PBT, `policy`'s score on fresh episodes. NaN if there is none.
        policy_scores: `policy`'s evaluation on episodes that did not choose it, as in best/summary.json.
        members: The rows of members.csv.
        curves: For each member, its metrics and `env_steps`, with one value per update.
        lineage: With population-based training, the rows of lineage.csv.
        confirmation: The sweep of the winner on fresh seeds. With `confirm_seeds`, or without a space, the base
            settings are in it too.
        folder: Where all this was written, if anywhere.
    """

    policy_scores: dict[str, Any] | None = None
    confirmation: "SweepResult | None" = None
    is_confirmation = False

    def __init__(self, plan: Plan, waves: list[Arrays], folder: Path | None, live_policy: Callable | None = None):
        self.folder = folder
        self.waves = waves
        self._plan = plan
        self._live_policy = live_policy
        self._places = {
            number: (waves[i], row) for i, numbers in enumerate(plan.waves) for row, number in enumerate(numbers)
        }
        numbers = range(len(plan.points) * len(plan.seeds))
        self.curves = [self._curve(member) for member in numbers]
        self._seconds = [curve.pop("seconds", np.zeros(0)) for curve in self.curves]
        self.members = [self._row(member) for member in numbers]
        self.lineage = self._lineage()

        # PBT parts a point's seeds, so each member is then a point of its own.
        shape = (len(numbers), 1) if plan.pbt_every else (*plan.shape, len(plan.seeds))
        self.scores = np.array([row["score"] for row in self.members]).reshape(shape)
        self.points = [self._point(member) for member in numbers[:: shape[-1]]]
        by_point = self.scores.reshape(len(self.points), -1)
        counts = [1] * len(numbers) if plan.pbt_every else plan.seeds_trained()
        by_point = by_point[:, : max(counts)]  # while halving is under way, none has all
        # An IQM ties at the floor where few seeds learn, and at the ceiling where most do.
        ties = np.nansum(self.standings(), axis=1) if plan.halving else None
        self._ranking = rank(self.points, by_point, counts, ties)
        self.overall = rank_across(self.points, by_point, counts, ties)
        # The winner's policy is that of the first condition in which it has a score.
        self.best = choice_of(self.points[self.overall[0]["point"]]) if np.isfinite(by_point).any() else None
        won = [
            i for i, point in enumerate(self.points) if choice_of(point) == self.best and np.isfinite(by_point[i]).any()
        ]
        self.best_member = won[0] * shape[-1] + int(np.nanargmax(by_point[won[0]])) if won else None

    def standings(self) -> np.ndarray:
        """`[points, seeds]`: the figures by which halving chooses."""
        pairs = zip(self.scores.ravel(), self.curves, strict=True)
        return np.reshape([standing(score, log, self._plan.metric) for score, log in pairs], (len(self.points), -1))

    @property
    def ranking(self) -> list[Row]:
        fresh = {row["point"]: row["iqm"] for row in self.fresh_rows}
        rows = [row | ({"fresh_iqm": fresh.get(row["point"], math.nan)} if fresh else {}) for row in self._ranking]
        return [row | self._how_far(row) for row in rows] if self._plan.halving else rows

    def _how_far(self, row: Row) -> Row:
        steps = int(self.curves[row["point"] * len(self._plan.seeds)]["env_steps"][-1])
        return {"iqm_at_stop": row.get("iqm_at_stop", math.nan), "env_steps": row["seeds"] * steps}

    @property
    def fresh_rows(self) -> list[Row]:
        """The winner's rows, with scores that had no part in the choice. `point` is the search's."""
        if self.best_member is None:
            return []
        if self._plan.pbt_every:
            score = (self.policy_scores or {}).get(self._plan.metric)
            return [] if score is None else [{"point": self.best_member, **estimate(np.array([[score]], float))}]
        if not (again := self.confirmation):
            return []
        won = [row for row in again.ranking if choice_of(again.points[row["point"]]) == self.best]
        fresh = {condition_key(row): row for row in won}
        return [
            fresh[condition_key(point)] | {"point": number}
            for number, point in enumerate(self.points)
            if choice_of(point) == self.best and condition_key(point) in fresh
        ]

    @property
    def best_score(self) -> float:
        rows = self.fresh_rows if self._has_choice else self._ranking
        point = None if self.best_member is None else self.best_member // self.scores.shape[-1]
        return next((row["iqm"] for row in rows if row["point"] == point), math.nan)

    @property
    def _has_choice(self) -> bool:
        return len(set(map(choice_key, self.points))) > 1 or bool(self._plan.pbt_every)

    @functools.cached_property
    def policy(self) -> fenv.Policy | None:
        """That of the best seed at the `best` settings."""
        return None if self.best_member is None else self.policy_of(self.best_member)

    def policy_of(
        self, member: int, deterministic: bool = True, *, agent: type[Agent] | None = None, **code: Any
    ) -> fenv.Policy:
        """One member's policy. For a stored sweep, `agent` and `code` are as in `load_policy`."""
        run = self.run_of(member)
        checkpoint = Checkpoint(Path(self.folder or "", "waves"), as_run(*self._places[member]))
        if self._live_policy is None:
            return policy_in(run, checkpoint, deterministic, agent, code)
        check_keywords(run, code)
        return self._live_policy(member, self._point(member), checkpoint, deterministic)

    def run_of(self, member: int) -> RunConfig:
        if member not in range(len(self.members)):
            raise ValueError(f"member is {member!r}, but this sweep has members 0 to {len(self.members) - 1}.")
        if member not in self._places:
            raise ValueError(f"Halving stopped its point before member {member}. Take one that has a score.")
        return self._plan.run_of(member, self._point(member))._replace(changes=self._changes(member))

    def _changes(self, member: int) -> list[dict[str, Any]]:
        """With PBT, the settings that this member's weights were trained with before each time they were copied."""
        changes = []
        for copy in reversed(self.lineage):
            if copy["member"] == member:
                member = copy["parent"]
                update = np.searchsorted(self.curves[member]["env_steps"], copy["env_steps"])
                changes.append({"env_steps": copy["env_steps"], "former": self._evolved(member, update)})
        return changes[::-1]

    def save_run(self, member: int, out: str | os.PathLike) -> Path:
        """Write one member as an ordinary run folder, which can be evaluated, exported or trained further."""
        result = self._result(member)
        if member == self.best_member and self.policy_scores:
            result = result._replace(scores=self.policy_scores)
        return result.write(Path(out).expanduser(), as_run(*self._places[member]), self.folder)

    def distinct_results(self) -> list[Result]:
        """Of the points that have all their seeds. An agent may lack a varied setting, and so train twice alike."""
        seeds, counts = len(self._plan.seeds), self._plan.seeds_trained()
        results = {member: self._result(member) for member in sorted(self._places) if counts[member // seeds] == seeds}

        def key(member: int) -> str:
            return repr([condition_key(self.members[member], "agent", "seed"), results[member].config.settings])

        return [results[same[0]] for same in group_by(results, key)]

    def _result(self, member: int) -> Result:
        run = self.run_of(member)
        log = self.curves[member] | {"seconds": self._seconds[member]}
        return Result(f"member {member} of {self.folder}", run, log, self._evaluation(member), self._plan.stochastic)

    def __repr__(self) -> str:
        parts = [as_table(self.ranking)]
        if condition_of(self.points[0]) and choice_of(self.points[0]):
            parts.append(f"Over all conditions, with scores relative to each one's:\n{as_table(self.overall)}")
        if self._has_choice and self.best is not None and not self.is_confirmation:
            parts[0] = f"The search. These scores chose the winner, so its iqm here is too high:\n{parts[0]}"
            parts[0] += "\nPoints without a rank were stopped, after so many seeds." * self._plan.halving
            parts.append(self._verdict())
        return "\n\n".join(parts)

    def _verdict(self) -> str:
        settings = ", ".join(f"{name}={label(value)}" for name, value in (self.best or {}).items())
        winner = f"The winner is {settings or f'member {self.best_member}'}."
        if self.confirmation:
            rows = [{k: v for k, v in row.items() if k not in ("rank", "point")} for row in self.confirmation.ranking]
            base = "the preset" if self._plan.is_around_preset else "the base settings"
            again = self.confirmation
            lines = against_base(again.points, again.scores, base)
            if self._plan.is_around_preset and self.best == choice_of(self.points[0]):
                lines = ["The preset itself won, so keep it."]
            return "\n".join([f"{winner} Report its score on fresh seeds:", as_table(rows), *lines])
        if self._plan.pbt_every:
            winner += f" Members were replaced {len(self.lineage)} times."
        else:
            winner += " It was not trained again on fresh seeds, so these settings have no score to report."
        if not (scores := self.policy_scores):
            return winner
        name = self._plan.metric if self._plan.metric in scores else "eval_return_mean"
        return f"{winner}\nOn fresh episodes, the best policy's {name} is {label(scores[name])}."

    def _evolved(self, member: int, update: Any) -> Point:
        """With PBT, its settings after that update."""
        return {name: float(f"{self.curves[member][f'setting/{name}'][update]:.6g}") for name in self._plan.points[0]}

    def _point(self, member: int) -> Point:
        return self._evolved(member, -1) if self._plan.pbt_every else self._plan.points[member // len(self._plan.seeds)]

    def _curve(self, member: int) -> Log:
        wave, row = self._places.get(member, ({}, 0))
        return member_log(under("log.", wave), row)

    def _evaluation(self, member: int) -> Row:
        if member not in self._places:
            return {}
        wave, row = self._places[member]
        return {} if wave["population.diverged"][row] else self._plan.scores_in(wave, row)

    def _row(self, member: int) -> Row:
        scores, seeds = self._evaluation(member), self._plan.seeds
        scores |= {"auc": area_under_curve(self.curves[member])} if scores and self._plan.metric == "auc" else {}
        score = scores.get(self._plan.metric, math.nan)
        scores |= {"trained": member in self._places} if self._plan.halving else {}
        return {"member": member, **self._point(member), "seed": seeds[member % len(seeds)], "score": score, **scores}

    def _lineage(self) -> list[Row]:
        """A row for each time that a member took over another's weights, with the settings that it went on with."""
        rows = [
            {"env_steps": int(curve["env_steps"][update]), "member": member, "parent": int(curve["parent"][update])}
            | self._evolved(member, update)
            for member, curve in enumerate(self.curves if self._plan.pbt_every else ())
            for update in np.flatnonzero(curve["parent"] != member)
        ]
        return sorted(rows, key=lambda row: row["env_steps"])


def load_sweep(folder: str | os.PathLike) -> SweepResult:
    """A finished sweep's tables, curves and policies. It needs no env, and runs no code from the folder."""
    if not (plan := Plan.read(folder := Path(folder).expanduser())):
        raise FileNotFoundError(f"{folder} has no sweep.json. Give a folder that `fenv sweep` wrote.")
    waves = [plan.stored_wave(folder, index) for index in range(len(plan.waves))]
    if not (plan.has_every_round and all(wave and is_finished(wave) for wave in waves)):
        raise FileNotFoundError(f"{folder} is unfinished. Repeat its command with --resume.")
    result = SweepResult(plan, [wave.arrays for wave in waves if wave], folder)
    result.policy_scores = stored_policy_scores(folder, result.best_member)
    result.confirmation = stored_confirmation(folder)
    return result


def stored_confirmation(folder: Path) -> SweepResult | None:
    if not (folder / CONFIRMATION / "results.csv").exists():
        return None
    result = load_sweep(folder / CONFIRMATION)
    result.is_confirmation = True
    return result


def stored_policy_scores(folder: Path, member: int | None) -> dict[str, Any] | None:
    stored = read_json(path, dict) if (path := folder / POLICY_SCORES).is_file() else {}
    return stored if stored and stored.pop("member", None) == member else None
