"""A sweep's folder. docs/sweeps.md describes the format; reading one never runs code from it."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple, Self

from ..agent import Agent
from ..settings import to_json
from ..storage import checkpoints, resuming, runs
from ..storage.files import csv_text, read_json, replace_file, write_json
from ..storage.metrics import MetricsLogger, rows_of
from .figures import plot_curves, plot_lineage, plot_scores
from .results import Outcome, SweepResult, label

FORMAT_VERSION = 2


class Plan(NamedTuple):
    """What sweep.json holds. The seed of `run` is the search's. Waves keep their sizes on any machine."""

    run: runs.Run
    points: list[dict[str, Any]]
    seeds: list[int]
    pbt_every: int | None
    metric: str
    eval_episodes: int
    wave_sizes: list[int]

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        def parse(plan: dict[str, Any]) -> Any:
            if (version := plan["sweep_format_version"]) not in range(1, FORMAT_VERSION + 1):
                raise ValueError(f"its format is {version!r}, and this fenv reads to {FORMAT_VERSION}. Upgrade fenv")
            plan |= {"run": runs.Run.from_config(plan["run"]), "wave_sizes": [int(size) for size in plan["wave_sizes"]]}
            return cls(*(plan[name] for name in cls._fields))

        return read_json(path, parse) if (path := folder / "sweep.json").is_file() else None

    def write(self, folder: Path) -> None:
        write_json(
            folder / "sweep.json", {"sweep_format_version": FORMAT_VERSION, **self._asdict(), "run": self.run.config()}
        )

    def differences(self, stored: "Plan", agent_class: type[Agent]) -> dict[str, tuple[Any, Any]]:
        own = {name: (getattr(stored, name), getattr(self, name)) for name in self._fields[1:-1]}
        own = {name: (old, new) for name, (old, new) in own.items() if old != new}
        return resuming.differences(stored.run, self.run, agent_class) | own


def stored_points(points: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{name: to_json(value) for name, value in point.items()} for point in points]


def _write_table(path: Path, rows: list[dict[str, Any]], columns: list[str] | None = None) -> None:
    columns = columns or list(dict.fromkeys(name for row in rows for name in row))
    cells = ({name: label(value) if isinstance(value, tuple) else value for name, value in row.items()} for row in rows)
    replace_file(path, csv_text(columns, cells))


def write_results(folder: Path, result: SweepResult, outcomes: list[Outcome], metric: str, title: str) -> None:
    _write_table(folder / "results.csv", result.ranking)
    members = [
        {"member": i, **one.point, "seed": one.seed, "score": one.score, **one.scores} for i, one in enumerate(outcomes)
    ]
    _write_table(folder / "members.csv", members)
    plot_curves(result, title, folder / "learning_curves.png")
    if result.points[0]:
        plot_scores(result, metric, title, folder / "scores.png")
    if "parent" in outcomes[0].metrics:
        _write_table(folder / "lineage.csv", result.lineage, ["env_steps", "member", "parent", *result.points[0]])
        if result.points[0]:
            plot_lineage(result, title, folder / "lineage.png")


def write_best(folder: Path, run: runs.Run, winner: Outcome) -> None:
    """As a normal run folder. One that is there already stays, since it may have been trained further."""
    if (best := folder / "best").exists():
        return
    shutil.rmtree(draft := folder / "best.draft", ignore_errors=True)
    draft.mkdir()
    runs.write_config(draft, run)
    last = (rows := rows_of(winner.metrics))[-1]
    checkpoints.save(draft / runs.CHECKPOINTS, last["env_steps"], runs.checkpoint_arrays(winner.agent, winner.state))
    logger = MetricsLogger(draft)
    logger.add(rows)
    logger.close(run.env_id)
    summary = {
        "env_id": run.env_id,
        "env_steps": last["env_steps"],
        **winner.scores,
        "seconds": round(last["seconds"], 1),
    }
    runs.write_summary(draft, summary)
    draft.rename(best)
