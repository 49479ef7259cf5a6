"""`fenv compare`: runs and sweeps side by side, grouped by their settings."""

import collections
import dataclasses
import functools
import json
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .registry import BUILT_IN, built_in
from .settings import settings_of, to_json
from .statistics import METRICS, area_under_curve, estimate
from .storage import folders, metrics, runs
from .storage.config import RunConfig
from .storage.files import read_json
from .storage.identity import EDITED, Differences
from .sweeps.curves import curve_rows, plot_bands
from .sweeps.plan import Plan
from .sweeps.results import load_sweep
from .sweeps.space import caption, condition_of
from .sweeps.tables import plot_table, write_table

Facts = dict[str, Any]
Item = TypeVar("Item")
# A mask shows in the agent's settings. The others change no score, and older runs have them spelt out.
_NO_PART_OF_A_TASK = dict.fromkeys(("action_mask", "reset_nonfinite", "sum_info"))


@dataclasses.dataclass(frozen=True)
class _Entry:
    """One trained seed. Its `scores` are empty if it diverged."""

    source: str
    run: RunConfig
    scores: dict[str, Any]
    log: dict[str, Any]
    is_sampled: bool

    @functools.cached_property
    def task(self) -> Facts:
        """The words that made the env in which it was scored."""
        run, eval_id = self.run, self.run.reporting.get("eval_env")
        facts = {"evaluated in": eval_id if eval_id != run.env_id else None}
        return _comparable(run.evaluation_options(run.env_options) | facts | _NO_PART_OF_A_TASK)

    @functools.cached_property
    def values(self) -> Facts:
        """That env's fields, as far as they can be hashed. Of a hand-built one, old formats know the spaces."""
        run = self.run
        values = (run.eval_identity or run.env_identity).values
        if not (values or run.env_id):
            return {"spaces": f"{run.observation_space} {run.action_space}"}
        return _comparable({name: value for name, value in values.items() if not isinstance(value, dict)})

    @property
    def env_name(self) -> str:
        return self.run.env_id or self.run.env_identity.values.get("task", "an env")

    @functools.cached_property
    def settings(self) -> Facts:
        """Those that it ended with, and any that it had before. One that is newer than the run has its default."""
        run, options = self.run, _comparable(self.run.env_options | _NO_PART_OF_A_TASK)
        declared = settings_of(built_in(run.agent)) if run.agent in BUILT_IN else {}
        former = {
            f"{name} at first" if name == "total_steps" else f"{name} until step {change['env_steps']}": value
            or str(value)
            for change in reversed(run.changes)
            for name, value in change["former"].items()
            if change["env_steps"]
        }
        return _comparable(
            {name: to_json(one.default) for name, one in declared.items()}
            | run.settings
            | {f"env.{name}": value for name, value in options.items() if self.task.get(name) != value}
            | former
            | {"sampled actions": self.is_sampled or None}
        )

    @property
    def sources(self) -> Facts:
        """Names for what else it learnt from. They only label it: a folder may move, or hold other weights."""
        run = self.run
        facts = {name: record.get("run", "a policy") for name, record in run.teachers.items()}
        facts |= {"init_from": run.init_from.get("run")} if run.init_from else {}
        return facts | ({"curriculum": run.curriculum.get("name") or True} if run.curriculum else {})


class _Group(NamedTuple):
    facts: Facts
    entries: list[_Entry]


def _comparable(facts: Facts) -> Facts:
    """With one spelling for each value: 5.0 is 5, and None is left out."""
    plain = json.loads(json.dumps(facts), parse_float=lambda x: int(float(x)) if float(x).is_integer() else float(x))
    return {name: value for name, value in plain.items() if value is not None}


def _entries(folder: Path, may_be_parent: bool = True) -> Iterator[_Entry]:
    if plan := Plan.read(folder):
        if plan.pbt_every:
            raise ValueError(f"The members of {folder} copied each other, so they are no seeds. Give {folder}/best.")
        result, seen = load_sweep(folder), set[str]()
        for row, log in zip(result.members, result.curves, strict=True):
            run, scores = result.run_of(row["member"]), row if "eval_episodes" in row else {}
            entry = _Entry(f"member {row['member']} of {folder}", run, scores, log, plan.stochastic)
            # An agent may lack a setting that was varied, and so be trained twice with the same.
            key = _key(row.get("agent"), condition_of(row), entry.settings, run.seed)
            if key not in seen:
                seen.add(key)
                yield entry
    elif runs.exists(folder):
        run, rows = runs.read(folder), metrics.read_rows(folder)
        if not ((has_diverged := run.diverged) or (rows and (folder / "summary.json").is_file())):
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


def _key(*facts: Any) -> str:
    return json.dumps(facts, sort_keys=True)


def _by(key: Callable[[Item], Any], items: Sequence[Item]) -> list[list[Item]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[_key(key(item))].append(item)
    return list(groups.values())


def _varying(rows: Sequence[Facts], or_missing: bool) -> list[str]:
    """The names that have several values."""
    values = collections.defaultdict[str, list[str]](list)
    for row in rows:
        for name, value in row.items():
            values[name].append(_key(value))
    return [name for name, own in values.items() if len(set(own)) > 1 or (or_missing and len(own) < len(rows))]


def _split(entries: list[_Entry], facts: Facts, differences: Callable[..., Differences]) -> Iterator[_Group]:
    """Entries that have the same `facts`, by what they really were. This compares pairs, so it comes last."""
    parts: list[list[_Entry]] = []
    # A run of an old format differs in nothing that it did not record, so it must not stand for a part.
    for entry in sorted(entries, key=lambda entry: not entry.run.env_identity.setup):
        if part := next((part for part in parts if not differences(entry.run, part[0].run)), None):
            part.append(entry)
        else:
            parts.append([entry])
    for number, part in enumerate(parts):
        changed = differences(part[0].run, parts[0 if number else -1][0].run)
        own = {name: f"version {number + 1}" if pair == EDITED else pair[0] for name, pair in changed.items()}
        yield _Group(facts | _comparable(own), part)


def _tasks(entries: list[_Entry]) -> Iterator[_Group]:
    for same_words in _by(lambda entry: entry.task, entries):
        names = _varying([entry.values for entry in same_words], or_missing=False)
        for same in _by(lambda entry, names=names: [entry.values.get(name) for name in names], same_words):  # type: ignore[misc]
            values = {name: value for name, value in same[0].values.items() if name in names}
            yield from _split(same, same[0].task | values, RunConfig.task_differences)


def _learners(entries: list[_Entry]) -> Iterator[_Group]:
    for same in _by(lambda entry: [entry.run.agent, entry.settings], entries):
        for facts, part in _split(same, same[0].settings, RunConfig.training_differences):
            yield _Group(facts | part[0].sources, part)


def _labels(groups: list[_Group], head: Callable[[_Entry], str]) -> list[str]:
    """Each says only what tells it from the others with its `head`."""
    peers = _by(lambda group: head(group.entries[0]), groups)
    shown = {head(own[0].entries[0]): _varying([group.facts for group in own], or_missing=True) for own in peers}

    def label(facts: Facts, first: str) -> str:
        return ", ".join([first, *(f"{name}={caption(facts[name])}" for name in shown[first] if name in facts)])

    return [label(facts, head(entries[0])) for facts, entries in groups]


def _distinct(labels: Sequence[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Two may differ beyond the digits that are shown, or in what has no name."""
    seen = collections.Counter[tuple[str, str]]()
    for scope, label in labels:
        seen[scope, label] += 1
        yield scope, label if seen[scope, label] == 1 else f"{label} #{seen[scope, label]}"


def _groups(entries: list[_Entry]) -> dict[tuple[str, str], list[_Entry]]:
    """By the task's name and the group's name."""
    tasks = [task for same_id in _by(lambda entry: entry.run.env_id, entries) for task in _tasks(same_id)]
    titles = _distinct([("", title) for title in _labels(tasks, lambda entry: entry.env_name)])
    found = [
        (title, group) for (_, title), task in zip(titles, tasks, strict=True) for group in _learners(task.entries)
    ]
    groups: dict[tuple[str, str], list[_Entry]] = {}
    for same_id in _by(lambda pair: pair[1].entries[0].run.env_id, found):
        own_titles, learners = [title for title, _ in same_id], [group for _, group in same_id]
        names = _distinct(list(zip(own_titles, _labels(learners, lambda entry: entry.run.agent), strict=True)))
        groups |= {name: group.entries for name, group in zip(names, learners, strict=True)}
    for group in groups.values():
        for first, second, *_ in (same for same in _by(lambda entry: entry.run.seed, group) if len(same) > 1):
            raise ValueError(
                f"{first.source} and {second.source} have the same settings and seed, so they are one sample. "
                "Leave one out."
            )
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
