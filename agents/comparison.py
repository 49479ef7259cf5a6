"""`fenv compare`: runs and sweeps side by side, grouped by their settings."""

import collections
import json
import math
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .registry import BUILT_IN, built_in
from .settings import settings_of, to_json
from .statistics import METRICS, area_under_curve, estimate
from .storage import folders, metrics, runs
from .storage.files import read_json
from .sweeps.curves import curve_rows, plot_bands
from .sweeps.plan import Plan
from .sweeps.results import load_sweep
from .sweeps.space import caption
from .sweeps.tables import plot_table, write_table


class _Entry(NamedTuple):
    """One trained seed. Its `scores` are empty if it diverged."""

    source: str
    run: runs.Run
    scores: dict[str, Any]
    log: dict[str, Any]
    is_sampled: bool

    @property
    def task(self) -> dict[str, Any]:
        """What the score was earned on."""
        facts = {
            "evaluated in": self.run.reporting.get("eval_env") if self._has_own_eval_env else None,
            "built by hand": self.run.metadata.get("env_fingerprint"),
            "action_mask": None,
        }
        return _comparable(self.run.evaluation_options(self.run.env_options) | facts)

    @property
    def settings(self) -> dict[str, Any]:
        """A setting that is newer than the run has its default."""
        declared = settings_of(built_in(self.run.agent)) if self.run.agent in BUILT_IN else {}
        options, metadata = _comparable(self.run.env_options | {"action_mask": None}), self.run.metadata
        return _comparable(
            {name: to_json(one.default) for name, one in declared.items()}
            | self.run.settings
            | {f"env.{name}": value for name, value in options.items() if self.task.get(name) != value}
            | (metadata.get("policies") or {"code": metadata.get("code_fingerprint")})
            | {"init_from": metadata.get("init_from", {}).get("run"), "sampled actions": self.is_sampled or None}
        )

    @property
    def _has_own_eval_env(self) -> bool:
        return self.run.reporting.get("eval_env") != self.run.env_id


def _comparable(facts: dict[str, Any]) -> dict[str, Any]:
    """With one spelling for each value: 5.0 is 5, and None is left out."""
    plain = json.loads(json.dumps(facts), parse_float=lambda x: int(float(x)) if float(x).is_integer() else float(x))
    return {name: value for name, value in plain.items() if value is not None}


def _entries(folder: Path, may_be_parent: bool = True) -> Iterator[_Entry]:
    if plan := Plan.read(folder):
        if plan.pbt_every:
            raise ValueError(f"The members of {folder} copied each other, so they are no seeds. Give {folder}/best.")
        result, entries = load_sweep(folder), dict[str, _Entry]()
        for row, log in zip(result.members, result.curves, strict=True):
            run, scores = result.run_of(row["member"]), row if "eval_episodes" in row else {}
            entry = _Entry(f"member {row['member']} of {folder}", run, scores, log, plan.stochastic)
            entries.setdefault(f"{_key(entry)} {run.seed}", entry)  # an agent may lack a setting that was varied
        yield from entries.values()
    elif runs.exists(folder):
        run, rows = runs.read(folder), metrics.read_rows(folder)
        if not ((has_diverged := run.metadata.get("diverged")) or (rows and (folder / "summary.json").is_file())):
            raise ValueError(f"{folder} is unfinished, or has lost its summary or metrics. Finish it with --resume.")
        log = {name: np.array([row[name] for row in rows]) for name in (rows[0] if rows else ())}
        scores = {} if has_diverged else read_json(folder / "summary.json", dict)
        yield _Entry(str(folder), run, scores, log, bool(scores.get("eval_stochastic")))
    elif may_be_parent and (
        children := sorted({path.parent for path in folder.glob("*/*.json") if path.stem in ("config", "sweep")})
    ):
        yield from (entry for child in children for entry in _entries(child, False))
    else:
        raise FileNotFoundError(f"{folder} is no run or sweep, and holds none. Give folders that fenv wrote.")


def _key(entry: _Entry) -> str:
    return json.dumps([entry.run.env_id, entry.task, entry.run.agent, entry.settings], sort_keys=True)


def _differing(own: dict[str, Any], others: list[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(
        name for other in others for name in other if any(other[name] != one.get(name) for one in others)
    )
    return [f"{name}={caption(own.get(name, 'default'))}" for name in names]


def _groups(entries: list[_Entry]) -> dict[tuple[str, str], list[_Entry]]:
    """By the task's name and the settings' name. Each says only what tells it from the others."""
    by_facts = collections.defaultdict(list)
    for entry in entries:
        by_facts[_key(entry)].append(entry)
    groups, firsts = dict[tuple[str, str], list[_Entry]](), [group[0] for group in by_facts.values()]
    for first, group in zip(firsts, by_facts.values(), strict=True):
        for seed, count in collections.Counter(entry.run.seed for entry in group).items():
            if count > 1:
                twins = " and ".join([entry.source for entry in group if entry.run.seed == seed][:2])
                raise ValueError(f"{twins} have the same settings and seed, so they are one sample. Leave one out.")
        same_env = [other for other in firsts if other.run.env_id == first.run.env_id]
        peers = [other.settings for other in same_env if other.run.agent == first.run.agent]
        task = ", ".join([first.run.env_id or "an env", *_differing(first.task, [other.task for other in same_env])])
        name = ", ".join([first.run.agent, *_differing(first.settings, peers)])
        while (task, name) in groups:  # they differ beyond the digits shown
            name += "'"
        groups[task, name] = group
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
        {"task": task, "group": name, **estimate(np.array([[_score(entry, metric) for entry in group]]))}
        | {"env_steps": max((int(entry.log["env_steps"][-1]) for entry in group if entry.log), default=0)}
        for (task, name), group in groups.items()
    ]
    tasks = list(dict.fromkeys(row["task"] for row in rows))
    rows.sort(key=lambda row: (tasks.index(row["task"]), row["diverged"], -np.nan_to_num(row["iqm"])))
    shutil.rmtree(draft := out / "comparison.draft", ignore_errors=True)
    try:  # so that a full disk or a kill leaves `out` free
        draft.mkdir(parents=True)
        _write(draft, rows, groups, metric)
        for path in list(draft.iterdir()):
            path.replace(out / path.name)
    except OSError as error:
        raise OSError(f"Cannot write {out}: {error.strerror or error}. Nothing was kept.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return rows


def _write(folder: Path, rows: list[dict[str, Any]], groups: dict[tuple[str, str], list[_Entry]], metric: str) -> None:
    ranked = {(row["task"], row["group"]): groups[row["task"], row["group"]] for row in rows}
    curves = [
        {"task": task, "group": name, "seed": entry.run.seed} | row
        for (task, name), group in groups.items()
        for entry in group
        for row in (curve_rows(entry.log) if entry.log else ())
    ]
    write_table(folder / "table.csv", rows)
    write_table(folder / "curves.csv", curves)
    logs = {key: [entry.log for entry in group if entry.scores] for key, group in ranked.items()}
    plot_bands(logs, "success_once" if metric.startswith("success") else "episode_return", folder / "curves.png")
    plot_table(rows, metric, folder / "table.png")
