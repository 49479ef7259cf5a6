"""A sweep's folder. docs/sweeps.md describes the format; reading one never runs code from it."""

import json
import shutil
from pathlib import Path
from typing import Any

from ..storage import runs
from ..storage.files import csv_text, replace_file, write_json
from ..storage.logbook import Logbook, rows_of
from .figures import plot_curves, plot_lineage, plot_scores
from .results import Outcome, SweepResult, label
from .space import Point

PLAN = "sweep.json"
FORMAT_VERSION = 1


def shelf(folder: Path | None, wave: int) -> Path | None:
    return folder and folder / "waves" / str(wave)


def plan_of(run: runs.Run, points: list[Point], search: dict[str, Any], sizes: list[int]) -> dict[str, Any]:
    plan = {
        "sweep_format_version": FORMAT_VERSION,
        "run": runs.config_of(run),
        "points": [{name: runs.plain(value) for name, value in point.items()} for point in points],
        **{name: runs.plain(value) for name, value in search.items()},
        "wave_sizes": sizes,
    }
    return json.loads(json.dumps(plan))


def write_plan(folder: Path, plan: dict[str, Any]) -> None:
    runs.check_free(folder, PLAN)
    write_json(folder / PLAN, plan)


def read_plan(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / PLAN).is_file():
        return None
    try:
        plan = json.loads(path.read_bytes())
        if (version := plan["sweep_format_version"]) != FORMAT_VERSION:
            raise ValueError(
                f"its sweep_format_version is {version!r}, and this fenv reads {FORMAT_VERSION}. Upgrade fenv"
            )
        _facts(plan)
        return plan | {"wave_sizes": [int(size) for size in plan["wave_sizes"]]}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"Cannot read {path}: {f'it lacks {error}' if isinstance(error, KeyError) else error}."
        ) from error


def _facts(plan: dict[str, Any]) -> dict[str, Any]:
    run = runs.run_from(plan["run"])
    env = {name: getattr(run, name) for name in ("env_id", "env_options", "observation_space", "action_space")}
    own = {name: plan[name] for name in ("points", "seeds", "pbt_every", "metric", "eval_episodes")}
    return env | run.settings() | own | {"search_seed": run.seed}


def check_same(folder: Path, stored: dict[str, Any], plan: dict[str, Any]) -> list[int]:
    """The stored sizes of the waves, which hold even on a machine with another memory."""
    before, after = _facts(stored), _facts(plan)
    if changed := [name for name in before if before[name] != after[name]]:
        differences = "; ".join(
            f"{name} was {before[name]!r:.200}, and is now {after[name]!r:.200}" for name in changed
        )
        raise ValueError(f"Cannot resume {folder}: {differences}. Repeat the first command, or use a new folder.")
    return stored["wave_sizes"]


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
    env_steps = int(winner.env_steps[-1])
    runs.write_config(draft, run)
    runs.save_checkpoint(draft, winner.state, env_steps)
    log = Logbook(draft)
    log.add(rows_of(winner.metrics, winner.env_steps.tolist(), winner.seconds))
    log.close(run.env_id)
    seconds = round(float(winner.seconds[-1]), 1)
    runs.write_summary(draft, {"env_id": run.env_id, "env_steps": env_steps, **winner.scores, "seconds": seconds})
    draft.rename(best)
