"""What a sweep found, worked out from the arrays that its waves left. A live sweep and a stored one are read alike."""

import dataclasses
import functools
import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fenv

from ..statistics import area_under_curve
from ..storage import checkpoints, runs
from ..storage.checkpoints import Arrays, Checkpoint
from ..storage.folders import check_free
from ..storage.metrics import MetricsLogger, rows_of
from ..storage.policies import policy_in
from ..training.scoring import summarize
from .plan import Plan
from .ranking import Row, rank, rank_across
from .space import Point, choice_of, condition_of
from .tables import as_table


class SweepResult:
    """Printing it gives the ranked tables. Members are numbered in the order of `scores.ravel()`.

    Attributes:
        scores: One per member: an axis for each list, one for the draws, and one for the seeds. NaN if it diverged.
        points: The settings behind `scores.reshape(len(points), -1)`.
        ranking: The rows of results.csv: the points of each condition, best first.
        overall: The rows of overall.csv: the choices of settings over all conditions, best first.
        best: The settings of the first of those. None, as is `policy`, if every member diverged.
        members: The rows of members.csv.
        curves: For each member, its metrics and `env_steps`, with one value per update.
        lineage: With population-based training, the rows of lineage.csv.
        confirmation: With `confirm_seeds`, the sweep of the winner and the default on fresh seeds.
        folder: Where all this was written, if anywhere.
    """

    scores: np.ndarray
    points: list[Point]
    ranking: list[Row]
    best: Point | None
    curves: list[dict[str, np.ndarray]]
    lineage: list[Row]
    folder: Path | None
    confirmation: "SweepResult | None" = None

    def __init__(self, plan: Plan, waves: list[Arrays], folder: Path | None, live_policy: Callable | None = None):
        self.folder, self._plan, self._live_policy = folder, plan, live_policy
        places = {number: (waves[i], row) for i, numbers in enumerate(plan.waves) for row, number in enumerate(numbers)}
        self._places = [places[number] for number in range(len(places))]
        self.curves = [self._part(member, "log.") for member in range(len(places))]
        self._seconds = [curve.pop("seconds") for curve in self.curves]
        self.members = [self._row(member) for member in range(len(places))]
        self.lineage = self._lineage()

        # PBT parts a point's seeds, so each member is then a point of its own.
        shape = (len(places), 1) if plan.pbt_every else (*plan.shape, len(plan.seeds))
        self.scores = np.array([row["score"] for row in self.members]).reshape(shape)
        self.points = [self._point(member) for member in range(0, len(places), shape[-1])]
        by_point = self.scores.reshape(len(self.points), -1)
        self.ranking, self.overall = rank(self.points, by_point), rank_across(self.points, by_point)
        # The winner's policy is that of the first condition in which it has a score.
        self.best = choice_of(self.points[self.overall[0]["point"]]) if np.isfinite(by_point).any() else None
        won = [
            i for i, point in enumerate(self.points) if choice_of(point) == self.best and np.isfinite(by_point[i]).any()
        ]
        self.best_member = won[0] * shape[-1] + int(np.nanargmax(by_point[won[0]])) if won else None

    @functools.cached_property
    def policy(self) -> fenv.Policy | None:
        """That of the best seed at the `best` settings."""
        return None if self.best_member is None else self.policy_of(self.best_member)

    def policy_of(self, member: int, deterministic: bool = True, **code: Any) -> fenv.Policy:
        """One member's policy. For a stored sweep, `code` is as in `load_policy`."""
        run, checkpoint = self.run_of(member), self._checkpoint(member)
        if self._live_policy:
            return self._live_policy(member, self._point(member), checkpoint, deterministic)
        return policy_in(run, checkpoint, deterministic, code.pop("agent", None), code)

    def run_of(self, member: int) -> runs.Run:
        if member not in range(len(self.members)):
            raise ValueError(f"member is {member!r}, but this sweep has members 0 to {len(self.members) - 1}.")
        return self._plan.run_of(member, self._point(member))

    def save_run(self, member: int, out: str | os.PathLike) -> Path:
        """Write one member as an ordinary run folder, which can be evaluated, exported or trained further."""
        run, folder = self.run_of(member), Path(out).expanduser()
        check_free(folder)
        shutil.rmtree(draft := folder.with_name(f"{folder.name}.draft"), ignore_errors=True)
        draft.mkdir(parents=True)
        runs.write_config(draft, run)
        last = (rows := rows_of(self.curves[member] | {"seconds": self._seconds[member]}))[-1]
        checkpoints.save(draft / runs.CHECKPOINTS, last["env_steps"], self._checkpoint(member).arrays)
        (logger := MetricsLogger(draft)).add(rows)
        logger.close(run.env_id)
        summary = {"env_id": run.env_id, "env_steps": last["env_steps"], **self._evaluation(member)}
        runs.write_summary(draft, summary | {"seconds": round(last["seconds"], 1)})
        return draft.replace(folder)

    def __repr__(self) -> str:
        parts = [as_table(self.ranking)]
        if condition_of(self.points[0]) and choice_of(self.points[0]):
            parts.append(f"Over all conditions, with scores relative to each one's:\n{as_table(self.overall)}")
        if self.confirmation:
            parts.append(f"The winner and the default, on fresh seeds:\n{as_table(self.confirmation.ranking)}")
        return "\n\n".join(parts)

    def _part(self, member: int, prefix: str) -> Arrays:
        """One member's share of the arrays under `prefix`. The log's first axis is the updates'."""
        (arrays, row), is_log = self._places[member], prefix == "log."
        own = {name.removeprefix(prefix): values for name, values in arrays.items() if name.startswith(prefix)}
        return {name: (x[:, row] if x.ndim > 1 else x) if is_log else x[row, ...] for name, x in own.items()}

    def _checkpoint(self, member: int) -> Checkpoint:
        prefixes = {"state.": "population.state.", "policy.": "policy."}
        arrays = {new + name: x for new, old in prefixes.items() for name, x in self._part(member, old).items()}
        return Checkpoint(Path(self.folder or "", "waves"), arrays)

    def _point(self, member: int) -> Point:
        point, curve = self._plan.points[member // len(self._plan.seeds)], self.curves[member]
        return {name: _short(curve[f"setting/{name}"][-1]) for name in point} if self._plan.pbt_every else point

    def _evaluation(self, member: int) -> dict[str, Any]:
        if self._part(member, "population.diverged")[""]:
            return {}
        episodes = self._part(member, "evaluation.")
        fields: Any = [episodes.get(one.name) for one in dataclasses.fields(fenv.Evaluation)]
        return summarize(fenv.Evaluation(*fields)) | ({"eval_stochastic": True} if self._plan.stochastic else {})

    def _row(self, member: int) -> Row:
        scores, seeds = self._evaluation(member), self._plan.seeds
        scores |= {"auc": area_under_curve(self.curves[member])} if scores and self._plan.metric == "auc" else {}
        score = scores.get(self._plan.metric, math.nan)
        return {"member": member, **self._point(member), "seed": seeds[member % len(seeds)], "score": score, **scores}

    def _lineage(self) -> list[Row]:
        """A row for each time that a member took over another's weights, with the settings that it went on with."""
        rows = [
            {"env_steps": int(curve["env_steps"][update]), "member": member, "parent": int(curve["parent"][update])}
            | {name: _short(curve[f"setting/{name}"][update]) for name in self._plan.points[0]}
            for member, curve in enumerate(self.curves if self._plan.pbt_every else ())
            for update in np.flatnonzero(curve["parent"] != member)
        ]
        return sorted(rows, key=lambda row: row["env_steps"])


def _short(value: Any) -> float:
    return float(f"{value:.6g}")


def load_sweep(folder: str | os.PathLike) -> SweepResult:
    """A finished sweep's tables, curves and policies. It needs no env, and runs no code from the folder."""
    if not (plan := Plan.read(folder := Path(folder).expanduser())):
        raise FileNotFoundError(f"{folder} has no sweep.json. Give a folder that `fenv sweep` wrote.")
    waves = []
    for index, members in enumerate(plan.waves):
        run = plan.run_of(members[0])
        stored = runs.newest_checkpoint(folder / "waves" / str(index), run.observation_space)
        if not (stored and "evaluation.returns" in stored.arrays):
            raise FileNotFoundError(f"{folder} is unfinished. Repeat its command with --resume.")
        updates = np.arange(1, len(stored.arrays["log.seconds"]) + 1, dtype=np.int64)
        waves.append({"log.env_steps": updates * (stored.env_steps // len(updates))} | stored.arrays)
    result = SweepResult(plan, waves, folder)
    if (folder / "confirmation" / "results.csv").exists():
        result.confirmation = load_sweep(folder / "confirmation")
    return result
