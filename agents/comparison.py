"""`fenv compare`: runs and sweeps side by side, grouped by their settings."""

import collections
import json
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .statistics import ENOUGH_SEEDS, METRICS, area_under_curve, estimate
from .storage import folders, metrics, plots, runs
from .storage.files import read_json
from .sweeps.folders import write_table
from .sweeps.results import load_sweep
from .sweeps.space import label


class _Entry(NamedTuple):
    """One trained seed. Its `scores` are empty if it diverged."""

    source: str
    run: runs.Run
    scores: dict[str, Any]
    log: dict[str, Any]

    @property
    def task(self) -> dict[str, Any]:
        options = self.run.evaluation_options(self.run.env_options)
        built = {} if self.run.env_id else {"built by hand": self.run.metadata.get("env_fingerprint")}
        return {name: value for name, value in options.items() if name != "action_mask"} | built

    @property
    def settings(self) -> dict[str, Any]:
        trained_in = {
            f"env.{name}": value
            for name, value in self.run.env_options.items()
            if self.task.get(name) != value and name != "action_mask"
        }
        return self.run.settings | trained_in | {"init_from": self.run.metadata.get("init_from", {}).get("run")}


def _entries(folder: Path, may_be_parent: bool = True) -> Iterator[_Entry]:
    if (folder / "sweep.json").is_file():
        result = load_sweep(folder)
        for row, log in zip(result.members, result.curves, strict=True):
            scores = row if "eval_episodes" in row else {}
            yield _Entry(f"member {row['member']} of {folder}", result.run_of(row["member"]), scores, log)
    elif runs.exists(folder):
        run, rows = runs.read(folder), metrics.read_rows(folder)
        if not ((has_diverged := run.metadata.get("diverged")) or (rows and (folder / "summary.json").is_file())):
            raise ValueError(f"{folder} is unfinished, or has lost its summary or metrics. Finish it with --resume.")
        log = {name: np.array([row[name] for row in rows]) for name in (rows[0] if rows else ())}
        yield _Entry(str(folder), run, {} if has_diverged else read_json(folder / "summary.json", dict), log)
    elif may_be_parent and (
        children := sorted({path.parent for path in folder.glob("*/*.json") if path.stem in ("config", "sweep")})
    ):
        yield from (entry for child in children for entry in _entries(child, False))
    else:
        raise FileNotFoundError(f"{folder} is no run or sweep, and holds none. Give folders that fenv wrote.")


def _differing(own: dict[str, Any], others: list[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(
        name for other in others for name in other if any(other[name] != one.get(name) for one in others)
    )
    return [f"{name}={label(own.get(name, 'default'))}" for name in names]


def _groups(entries: list[_Entry]) -> dict[tuple[str, str], list[_Entry]]:
    """By the task's name and the settings' name. Each says only what tells it from the others."""
    by_facts = collections.defaultdict(list)
    for entry in entries:
        facts = entry.run.env_id, entry.task, entry.run.agent, entry.settings
        by_facts[json.dumps(facts, sort_keys=True)].append(entry)
    groups, firsts = {}, [group[0] for group in by_facts.values()]
    for first, group in zip(firsts, by_facts.values(), strict=True):
        for seed, count in collections.Counter(entry.run.seed for entry in group).items():
            if count > 1:
                twins = " and ".join([entry.source for entry in group if entry.run.seed == seed][:2])
                raise ValueError(f"{twins} have the same settings and seed, so they are one sample. Leave one out.")
        same_env = [other for other in firsts if other.run.env_id == first.run.env_id]
        peers = [other.settings for other in same_env if other.run.agent == first.run.agent]
        task = ", ".join([first.run.env_id or "an env", *_differing(first.task, [other.task for other in same_env])])
        groups[task, ", ".join([first.run.agent, *_differing(first.settings, peers)])] = group
    return groups


def _score(entry: _Entry, metric: str) -> float:
    if not entry.scores:
        return math.nan
    if metric != "auc" and metric not in entry.scores:
        raise ValueError(f"{entry.source} has no {metric}. Compare by eval_return_mean.")
    score = area_under_curve(entry.log) if metric == "auc" else entry.scores[metric]
    return math.nan if score is None else score


def compare(sources: Sequence[Path], out: Path, metric: str) -> list[dict[str, Any]]:
    """Write curves and a table into `out`, and return the table's rows."""
    if metric not in METRICS:
        raise ValueError(f"metric is {metric!r}, but must be one of {METRICS}.")
    folders.check_free(out)
    groups = _groups([entry for source in sources for entry in _entries(source.expanduser())])
    per_env = collections.Counter(group[0].run.env_id for group in groups.values())
    if len(per_env) > 1 and min(per_env.values()) == 1:
        raise ValueError(
            f"These folders are of different envs, {list(per_env)}, whose returns cannot be compared. "
            "Give one env's folders, or at least two kinds of run for each."
        )
    rows = [
        {"task": task, "group": name, **estimate([np.array([_score(entry, metric) for entry in group])])}
        | {"env_steps": max((int(entry.log["env_steps"][-1]) for entry in group if entry.log), default=0)}
        for (task, name), group in groups.items()
    ]
    tasks = list(dict.fromkeys(row["task"] for row in rows))
    rows.sort(key=lambda row: (tasks.index(row["task"]), row["diverged"], -np.nan_to_num(row["iqm"])))
    if few := [row for row in rows if row["seeds"] - row["diverged"] < ENOUGH_SEEDS]:
        warnings.warn(
            f"{len(few)} of {len(rows)} groups have fewer than {ENOUGH_SEEDS} scores, so their intervals are too "
            "narrow to trust. Train more seeds.",
            stacklevel=1,
        )

    out.mkdir(parents=True, exist_ok=True)
    logs = {key: [entry.log for entry in group if entry.scores] for key, group in groups.items()}
    seeds = [
        ({"task": task, "group": name, "seed": one.run.seed}, one.log)
        for (task, name), group in groups.items()
        for one in group
    ]
    write_table(out / "table.csv", rows)
    write_table(out / "curves.csv", [who | row for who, log in seeds if log for row in plots.curve_rows(log)])
    plots.plot_bands(logs, "success_once" if metric.startswith("success") else "episode_return", out / "curves.png")
    plots.plot_table(rows, metric, out / "table.png")
    return rows
