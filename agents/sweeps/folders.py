"""The tables and figures in a sweep's folder."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from ..grouping import group_by
from ..reports.plots import COLORS, count_steps, panels, plot_bands, save_figure
from ..reports.tables import caption, curve_rows, write_table
from ..storage.files import replace_file, without_nan, write_json
from .config_file import CONFIG, as_config
from .results import POLICY_SCORES, SweepResult
from .space import Point, choice_of, condition_key, condition_of, numbers_by


def write_best(folder: Path, result: SweepResult) -> None:
    if result.policy_scores:
        write_json(folder / POLICY_SCORES, {"member": result.best_member} | without_nan(result.policy_scores))
    if result.best_member is not None and not (folder / "best").exists():  # it may have been trained further
        result.save_run(result.best_member, folder / "best")


def write_results(folder: Path, result: SweepResult, metric: str, title: str) -> None:
    names = ["member", *result.points[0], "seed"]
    members = zip(result.members, result.curves, strict=True)
    curves = [{name: member[name] for name in names} | row for member, log in members if log for row in curve_rows(log)]
    write_table(folder / "members.csv", result.members)
    write_table(folder / "curves.csv", curves)
    plot_curves(result, title, folder / "learning_curves.png")
    if result.points[0]:
        plot_scores(result, metric, title, folder / "scores.png")
    if (
        result.points[0]
        and result.best_member is not None
        and not (result.is_confirmation or "parent" in result.curves[0])
    ):
        replace_file(folder / CONFIG, as_config(result.run_of(result.best_member), result.best or {}))
    if condition_of(result.points[0]):
        write_table(folder / "overall.csv", result.overall)
    if "parent" in result.curves[0]:
        write_table(folder / "lineage.csv", result.lineage, ["env_steps", "member", "parent", *result.points[0]])
        if result.points[0]:
            plot_lineage(result, title, folder / "lineage.png")
    write_table(folder / "results.csv", result.ranking)


def _name(part: Point) -> str:
    words = (
        caption(value) if name in ("agent", "env") else f"{name.removeprefix('env.')}={caption(value)}"
        for name, value in part.items()
    )
    return ", ".join(words)


def _stopped(seeds: int) -> str:
    return f"stopped after {seeds} seed{'s' * (seeds > 1)}"


def _by_condition(result: SweepResult) -> bool:
    """Drawn conditions each have one point, and share a plot."""
    return len(set(map(condition_key, result.points))) < len(result.points)


def plot_curves(result: SweepResult, title: str, path: Path) -> None:
    """A plot for each condition, and a curve for each choice of settings. Of many, only the best are named."""
    num_seeds, logs = result.scores.shape[-1], dict[tuple[str, str], list[Any]]()
    ranks = {_name(choice_of(result.points[row["point"]])): row["rank"] for row in result.overall}
    rows = result.ranking
    stopped: set[tuple[str, str]] = set()
    is_halved = any(row["seeds"] < num_seeds for row in rows)
    for row in rows if is_halved else sorted(rows, key=lambda row: row["point"]):
        number, point = row["point"], result.points[row["point"]]
        key = (_name(condition_of(point)), _name(choice_of(point))) if _by_condition(result) else ("", _name(point))
        if row["seeds"] < num_seeds:  # a choice may get further in another condition
            key = key if key[0] else ("", f"{key[1]} ({_stopped(row['seeds'])})")
            stopped.add(key)
        members = range(number * num_seeds, (number + 1) * num_seeds)
        seeds = [result.curves[i] for i in members if np.isfinite(result.scores.flat[i])]
        logs.setdefault(key, seeds)  # a point that is listed twice has the same seeds, which must not count twice
    names = [name for _, name in logs]
    order = sorted(logs, key=lambda key: ranks.get(key[1], math.inf)) if len(set(names)) > len(COLORS) else logs
    plot_bands({key: logs[key] for key in order}, "episode_return", path, title, stopped=stopped)


def plot_scores(result: SweepResult, metric: str, title: str, path: Path) -> None:
    """The score against each setting: a dot for each seed, and each point's interquartile mean and interval.

    Each condition has its own colour, and points that share a place stand side by side.
    """
    rows = sorted(result.ranking, key=lambda row: row["point"])
    scores = result.scores.reshape(len(rows), -1)
    conditions = numbers_by(condition_key, result.points)
    is_coloured = _by_condition(result) and 1 < len(conditions) <= len(COLORS)
    names = list(choice_of(result.points[0]) if is_coloured else result.points[0])
    iqm, low, high = (np.array([row[name] for row in rows]) for name in ("iqm", "low", "high"))
    stops = sorted({row["seeds"] for row in rows} - {scores.shape[1]})
    figure, all_axes = panels(title, len(names) or 1, width=5)
    for axes, name in zip(all_axes, names, strict=False):
        x = _positions(axes, [row[name] for row in rows])
        axes.plot(np.repeat(x, scores.shape[1]), scores.ravel(), ".", color="0.7", label="a seed")
        for own, color in zip(conditions if is_coloured else [list(range(len(rows)))], COLORS, strict=False):
            words = _name(condition_of(result.points[own[0]])) + ": " if is_coloured else ""
            axes.vlines(x[own], low[own], high[own], color=color, linewidth=1)
            words += "IQM, 95% interval" if np.isfinite(low[own]).any() else "IQM"
            axes.plot(x[own], iqm[own], "o", color=color, markersize=5, label=words.replace("$", r"\$"))
            for seeds, shape in zip(stops, "os", strict=False):
                stopped = [number for number in own if rows[number]["seeds"] == seeds]
                at_stop = [rows[number]["iqm_at_stop"] for number in stopped]
                axes.plot(x[stopped], at_stop, shape, color=color, fillstyle="none")
        for seeds, shape in zip(stops, "os", strict=False):
            axes.plot([], [], shape, color="0.4", fillstyle="none", label=_stopped(seeds))
        if fresh := result.fresh_rows:
            won, *figures = ([row[column] for row in fresh] for column in ("point", "iqm", "low", "high"))
            axes.vlines(x[won], *figures[1:], color="black", linewidth=5, alpha=0.2)
            axes.plot(x[won], figures[0], "*", color="black", markersize=9, label="the winner, on fresh seeds")
        if (diverged := np.array([row["diverged"] > 0 for row in rows])).any():
            foot = axes.get_xaxis_transform()
            axes.plot(x[diverged], np.full(diverged.sum(), 0.02), "x", color="C3", transform=foot, label="diverged")
        axes.set_xlabel(name, parse_math=False)
        axes.set_ylabel(metric)
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    save_figure(figure, path)


def _is_logarithmic(values: Any) -> bool:
    return bool(np.min(values) > 0 and np.max(values) >= 20 * np.min(values))


def _positions(axes: Any, values: list[Any]) -> np.ndarray:
    """Numbers keep their own axis, if a linear or a log one parts them. Anything else is a row of categories."""
    distinct = list(dict.fromkeys(values))
    if all(isinstance(value, int | float) and not isinstance(value, bool) for value in values):
        distinct.sort()
        if np.isfinite(values).all() and (len(distinct) > 8 or _is_logarithmic(values)):
            axes.set_xscale("log" if _is_logarithmic(values) else "linear")
            if len(distinct) > 8 and distinct[0] == 0 and _is_logarithmic(distinct[1:]):  # a preset may turn a term off
                axes.set_xscale("symlog", linthresh=10 ** math.floor(math.log10(distinct[1])))
            if _is_logarithmic(values) and distinct[-1] < 100 * distinct[0]:  # it may hold only one power of ten
                ticks = np.outer(10.0 ** np.arange(-12, 13), [1, 3]).ravel()
                ticks = ticks[(distinct[0] <= ticks) & (ticks <= distinct[-1])]
                axes.set_xticks(ticks, list(map(caption, ticks)))
            axes.tick_params("x", which="minor", labelbottom=False)
            return np.array(values, float)
    axes.set_xticks(range(len(distinct)), list(map(caption, distinct)), parse_math=False)
    axes.set_xlim(-0.5, len(distinct) - 0.5)
    positions = np.zeros(len(values))
    for same in group_by(range(len(values)), values.__getitem__):
        positions[same] = distinct.index(values[same[0]]) + np.linspace(-0.3, 0.3, 2 * len(same) + 1)[1::2]
    return positions


def plot_lineage(result: SweepResult, title: str, path: Path) -> None:
    """Each member's settings over time, with the schedule that led to the best one."""
    names, steps = list(result.points[0]), result.curves[0]["env_steps"]
    ancestors, member = np.zeros(len(steps), int), result.ranking[0]["point"]
    for update in reversed(range(len(steps))):
        ancestors[update], member = member, result.curves[member]["parent"][update]
    figure, all_axes = panels(title, len(names))
    for axes, name in zip(all_axes, names, strict=True):
        values = np.stack([one[f"setting/{name}"] for one in result.curves], axis=1)
        axes.step(steps, values, where="post", color="0.8", linewidth=0.8)
        axes.step(steps, values[np.arange(len(steps)), ancestors], where="post", label="the best member's ancestry")
        axes.set(ylabel=name, yscale="log" if _is_logarithmic(values) else "linear")
        count_steps(axes, steps[-1])
    all_axes[0].legend(frameon=False)
    save_figure(figure, path)
