"""`fenv compare`: runs and sweeps side by side, grouped by their settings."""

import collections
import itertools
import json
import tempfile
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .checks import check_choice
from .grouping import group_by
from .registry import BUILT_IN, built_in
from .reports.plots import MAX_TERMS, as_episodes, plot_bands
from .reports.results import Result
from .reports.statistics import METRICS, estimate
from .reports.tables import caption, curve_rows, plot_table, write_table
from .settings import default_settings
from .storage import folders, runs
from .storage.config import RunConfig, source_label
from .storage.history import RunAt
from .storage.identity import EDITED, Differences
from .storage.metrics import Row
from .sweeps.plan import Plan
from .sweeps.results import load_sweep
from .training.rescoring import STOPPED, result_at

Facts = dict[str, Any]
Groups = dict[tuple[str, str], list[Result]]  # by the task's name and the group's
# A mask shows in the agent's settings. The others change no score, and older runs have them spelt out.
_NO_PART_OF_A_TASK = dict.fromkeys(("action_mask", "reset_nonfinite", "sum_info"))


class _Group(NamedTuple):
    """Its label is its `head`, and those `facts` that tell it from the others with that head."""

    head: str
    facts: Facts
    results: list[Result]


def compare(sources: Sequence[Path], out: Path, metric: str) -> list[Row]:
    """Write curves and a table into `out`, and return the table's rows."""
    check_choice("metric", metric, METRICS)
    folders.check_free(out)
    groups = _groups([result for source in sources for result in read_results(source, metric != "auc")])
    if not groups:
        raise ValueError("None of these runs has trained yet.")
    per_env = collections.Counter(group[0].config.env_id for group in groups.values())
    if len(per_env) > 1 and min(per_env.values()) == 1:
        raise ValueError(
            f"These folders are of different envs, {list(per_env)}, whose returns cannot be compared. "
            "Give one env's folders, or at least two kinds of run for each."
        )
    rows = [{"task": task, "group": name} | _cells(group, metric) for (task, name), group in groups.items()]
    if not any(row["stopped_early"] for row in rows):
        rows = [{name: cell for name, cell in row.items() if name != "stopped_early"} for row in rows]
    tasks = list(dict.fromkeys(task for task, _ in groups))
    rows.sort(key=lambda row: (tasks.index(row["task"]), row["diverged"], -np.nan_to_num(row["iqm"], nan=-np.inf)))
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".draft", dir=out) as draft:  # so that a full disk or a kill leaves `out` free
            _write(Path(draft), rows, groups, metric)
            for path in list(Path(draft).iterdir()):
                path.replace(out / path.name)
    except OSError as error:
        raise OSError(f"Cannot write {out}: {error.strerror or error}. Nothing was kept.") from error
    return rows


def _cells(group: list[Result], metric: str) -> Row:
    cells = estimate(np.array([[one.score(metric) for one in group]]))
    return cells | {
        "diverged": cells["diverged"] - sum(one.is_unscored and metric != "auc" for one in group),
        "env_steps": max((int(one.log["env_steps"][-1]) for one in group if one.log), default=0),
        "stopped_early": sum(bool(one.scores.get("stopped_early")) for one in group),
    }


def read_results(source: Path, needs_scores: bool = True, may_be_parent: bool = True) -> list[Result]:
    """Of a run, of a sweep's members, or of a folder of those."""
    named = RunAt.parse(source)
    if runs.exists(folder := named.folder) or named.step is not None:
        return [result_at(named, needs_scores)]
    if plan := Plan.read(folder):
        if plan.pbt_every:
            raise ValueError(f"The members of {folder} copied each other, so they are no seeds. Give {folder}/best.")
        return load_sweep(folder).distinct_results()
    children = sorted({path.parent for path in folder.glob("*/*.json") if path.stem in ("config", "sweep")})
    if not (may_be_parent and children):
        raise FileNotFoundError(f"{folder} is no run or sweep, and holds none. Give folders that fenv wrote.")
    for child in [one for one in children if runs.exists(one) and not (one / "metrics.csv").exists()]:
        if not (runs.read(child).diverged or runs.read_summary(child) or (child / runs.CHECKPOINTS).exists()):
            warnings.warn(f"{child} has not trained yet, and is left out.", stacklevel=1)
            children.remove(child)
    return [result for child in children for result in read_results(child, needs_scores, False)]


def _write(folder: Path, rows: list[Row], groups: Groups, metric: str) -> None:
    curves = [
        {"task": task, "group": name, "seed": one.config.seed} | row
        for (task, name), group in groups.items()
        for one in group
        for row in curve_rows(one.log)
    ]
    write_table(folder / "table.csv", rows)
    write_table(folder / "curves.csv", curves)
    ranked = [(row["task"], row["group"]) for row in rows]
    logs = {key: [one.log for one in groups[key] if one.scores] for key in ranked}
    plot_bands(logs, "success_once" if metric.startswith("success") else "episode_return", folder / "curves.png")
    if terms := sorted({name for seeds in logs.values() for log in seeds for name in log if name.startswith("log/")}):
        has_tasks = len({task for task, _ in logs}) > 1
        curves_of = {
            (term, f"{task}: {name}" if has_tasks else name): [
                as_episodes(log, term) | {"mean_per_step": log[term]} for log in seeds if term in log
            ]
            for term in terms
            for (task, name), seeds in logs.items()
        }
        plot_bands(curves_of, "mean_per_step", folder / "terms.png", most=MAX_TERMS)
    plot_table(rows, metric, folder / "table.png")


def _groups(results: list[Result]) -> Groups:
    groups: Groups = {}
    agents_on: dict[str, dict[str, None]] = {}
    for same_id in group_by(results, lambda one: one.config.env_id):
        learners = []
        for title, task in _labelled(list(_tasks(same_id))):
            title = _unused(title, agents_on)
            agents_on[title] = {}
            learners += [(title, group) for group in _learners(task.results)]
        # Labelled together, so that a learner has one name in all of an env's conditions.
        for (title, _), (name, group) in zip(learners, _labelled([group for _, group in learners]), strict=True):
            name = _unused(name + _mark(group.results), agents_on[title])
            agents_on[title][name] = None
            groups[title, name] = _checked_seeds(group.results)
    return groups


def _mark(results: list[Result]) -> str:
    """A callback that stops a run is part of its method, so such seeds stay with the others."""
    stopped = sum(bool(one.scores.get("stopped_early")) for one in results)
    of_seeds = f"{stopped} of {len(results)} " * (stopped < len(results))
    mark = results[0].stop or f"{of_seeds}stopped early" * bool(stopped)
    if mark == STOPPED:
        first, last = (end(int(one.log["env_steps"][-1]) for one in results) for end in (min, max))
        mark += f" at step {last}" if first == last else f" at steps {first} to {last}"
    return mark and f" ({mark})"


def _checked_seeds(results: list[Result]) -> list[Result]:
    for same in group_by(results, lambda one: one.config.seed):
        if len(same) > 1:
            raise ValueError(
                f"{same[0].source} and {same[1].source} have the same settings and seed, so they are one sample. "
                "Leave one out."
            )
    return results


def _tasks(results: list[Result]) -> Iterator[_Group]:
    """By the envs that they were scored in."""
    for same_words in group_by(results, lambda one: _key(_task(one.config))):
        names = _varying([_values(one.config) for one in same_words], or_missing=False)
        for same in group_by(same_words, lambda one, names=names: _key([*map(_values(one.config).get, names)])):  # type: ignore[misc]
            run = same[0].config
            head = run.env_id or run.env_identity.values.get("task", "an env")
            values = {name: value for name, value in _values(run).items() if name in names}
            yield from _split(_Group(head, _task(run) | values, same), RunConfig.task_differences)


def _learners(results: list[Result]) -> Iterator[_Group]:
    for same in group_by(results, lambda one: _key([one.config.agent, _settings(one), one.stop])):
        for part in _split(_Group(same[0].config.agent, _settings(same[0]), same), RunConfig.training_differences):
            yield part._replace(facts=part.facts | _sources(part.results[0].config))


def _split(group: _Group, differences: Callable[..., Differences]) -> Iterator[_Group]:
    """Results that have the same facts, by what they really were. This compares pairs, so it comes last."""
    parts: list[list[Result]] = []
    # A run of an old format differs in nothing that it did not record, so it must not stand for a part.
    for one in sorted(group.results, key=lambda one: not one.config.env_identity.setup):
        if part := next((part for part in parts if not differences(one.config, part[0].config)), None):
            part.append(one)
        else:
            parts.append([one])
    for number, part in enumerate(parts):
        changed = differences(part[0].config, parts[0 if number else -1][0].config)
        own = {name: f"version {number + 1}" if pair == EDITED else pair[0] for name, pair in changed.items()}
        yield _Group(group.head, group.facts | _comparable(own), part)


def _task(run: RunConfig) -> Facts:
    """The words that made the env in which it was scored."""
    scored = run.as_scored()
    elsewhere = {"evaluated in": scored.env_id} if scored.env_id != run.env_id else {}
    return _comparable(scored.env_options | elsewhere | _NO_PART_OF_A_TASK)


def _values(run: RunConfig) -> Facts:
    """That env's fields, as far as they can be hashed. Of a hand-built one, old formats know the spaces."""
    values = (run.eval_identity or run.env_identity).values
    if not (values or run.env_id):
        return {"spaces": f"{run.observation_space} {run.action_space}"}
    return _comparable({name: value for name, value in values.items() if not isinstance(value, dict)})


def _settings(result: Result) -> Facts:
    """Those that it ended with, and any that it had before. One that is newer than the run has its default."""
    run = result.config
    facts = (default_settings(built_in(run.agent)) if run.agent in BUILT_IN else {}) | run.settings
    task = _task(run)
    options = _comparable(run.env_options | _NO_PART_OF_A_TASK)
    facts |= {f"env.{name}": value for name, value in options.items() if task.get(name) != value}
    for change in reversed(run.changes):
        for name, value in change["former"].items() if change["env_steps"] else ():
            when = "at first" if name == "total_steps" else f"until step {change['env_steps']}"
            facts[f"{name} {when}"] = value or str(value)
    return _comparable(facts | {"sampled actions": result.is_sampled or None})


def _sources(run: RunConfig) -> Facts:
    """Names for what else it learnt from. They only label it: a folder may move, or hold other weights."""
    return {name: source_label(source) for name, source in run.sources.items() if source}


def _comparable(facts: Facts) -> Facts:
    """With one spelling for each value: 5.0 is 5, and None is left out."""
    plain = json.loads(json.dumps(facts), parse_float=lambda x: int(float(x)) if float(x).is_integer() else float(x))
    return {name: value for name, value in plain.items() if value is not None}


def _key(facts: Any) -> str:
    return json.dumps(facts, sort_keys=True)


def _varying(rows: Sequence[Facts], or_missing: bool) -> list[str]:
    """The names that have several values."""
    values = collections.defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(_key(value))
    return [name for name, own in values.items() if len(set(own)) > 1 or (or_missing and len(own) < len(rows))]


def _labelled(groups: list[_Group]) -> Iterator[tuple[str, _Group]]:
    peers = group_by(groups, lambda group: group.head)
    shown = {own[0].head: _varying([group.facts for group in own], or_missing=True) for own in peers}
    for group in groups:
        words = [f"{name}={caption(group.facts[name])}" for name in shown[group.head] if name in group.facts]
        yield ", ".join([group.head, *words]), group


def _unused(label: str, taken: Container[str]) -> str:
    """Two may differ beyond the digits that are shown, or in what has no name."""
    numbered = (f"{label} #{number}" for number in itertools.count(2))
    return next(one for one in itertools.chain([label], numbered) if one not in taken)
