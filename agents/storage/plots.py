"""The learning curve, and what all plots share."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..statistics import interval, resampled
from .files import replace_file

_MAX_POINTS, _MAX_PANELS = 2000, 12
# Okabe and Ito's colours, which the colour-blind can tell apart.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#B8A800")
_EVALUATED = {"episode return": "eval_return_mean", "success rate": "eval_success_once"}


def panels(title: str, count: int, width: float = 6, dpi: int = 120) -> tuple[Any, list[Any]]:
    """A figure with `count` plots, three to a row."""
    from matplotlib.figure import Figure  # slow to import; without pyplot it needs no display

    rows, columns = -(-count // 3), min(count, 3)
    figure = Figure(figsize=(width * columns, min(4, 0.8 * width) * rows), dpi=dpi, layout="constrained")
    figure.suptitle(title, parse_math=False)
    all_axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axes in all_axes:
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, all_axes


def count_steps(axes: Any, last: int) -> None:
    from matplotlib.ticker import EngFormatter

    axes.set(xlabel="env steps", xlim=(0, last))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def plot_learning_curve(rows: Sequence[Mapping[str, Any]], title: str, path: Path) -> None:
    """Draw the return of training episodes, and their success where the task reports it."""
    shown = {"episode return": ["episode_return"]}
    if "success_once" in rows[0]:
        shown["success rate"] = ["success_once", "success_at_end"]
    ended = [row for row in rows if row["episodes"]]
    steps, weights = (np.array([row[name] for row in ended]) for name in ("env_steps", "episodes"))

    figure, all_axes = panels(title, len(shown))
    for axes, (label, names) in zip(all_axes, shown.items(), strict=True):
        axes.set_ylabel(label)
        count_steps(axes, rows[-1]["env_steps"])
        if not ended:
            axes.text(0.5, 0.5, "No episode has ended yet", ha="center", transform=axes.transAxes)
            continue
        for index, name in enumerate(names):
            x, values, smoothed = curve(steps, np.array([row[name] for row in ended]), weights)
            axes.plot(x, values, ".", color=f"C{index}", alpha=0.3, markersize=4, clip_on=False)
            axes.plot(x, smoothed, color=f"C{index}", label=name.replace("_", " "))
        if evaluated := [row for row in rows if np.isfinite(row.get(_EVALUATED[label], np.nan))]:
            points = [row["env_steps"] for row in evaluated], [row[_EVALUATED[label]] for row in evaluated]
            axes.plot(*points, "o", color="black", markersize=4, label="evaluation", clip_on=False)
        if len(names) > 1:
            axes.set_ylim(-0.02, 1.02)
        if len(names) > 1 or evaluated:
            axes.legend(frameon=False)
    save_figure(figure, path)


def save_figure(figure: Any, path: Path) -> None:
    figure.savefig(picture := io.BytesIO(), format="png")
    replace_file(path, picture.getvalue())


def curve(steps: np.ndarray, values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """At most 2,000 steps, the weighted means there, and centred means over about a twentieth of the run."""
    starts = np.arange(0, len(steps), -(-len(steps) // _MAX_POINTS))
    totals, weights = np.add.reduceat(values * weights, starts), np.add.reduceat(weights, starts)
    window = np.ones(2 * (len(starts) // 40) + 1)
    smoothed = np.convolve(totals, window, "same") / np.convolve(weights, window, "same")
    return np.maximum.reduceat(steps, starts), totals / weights, smoothed


def curve_rows(log: Mapping[str, Any]) -> list[dict[str, Any]]:
    """One seed's episode metrics, as the figures with bands resample them."""
    names = [name for name in ("episode_return", "success_once", "success_at_end") if name in log]
    columns = [resampled(log, name, log["env_steps"][-1]) for name in names]
    rows = zip(columns[0][0].round().astype(int).tolist(), *(values.tolist() for _, values in columns), strict=True)
    return [dict(zip(("env_steps", *names), row, strict=True)) for row in rows]


def plot_bands(logs: Mapping[tuple[str, str], Sequence[Any]], name: str, path: Path, title: str = "") -> None:
    """The seeds' `logs` by panel and curve, as interquartile means with 95% bands. Curves after the eighth are grey."""
    tasks, curves = (list(dict.fromkeys(key[index] for key in logs)) for index in range(2))
    figure, all_axes = panels(title, min(len(tasks), _MAX_PANELS), width=6 if len(tasks) == 1 else 4, dpi=200)
    lines = {}
    for (task, group), seeds in logs.items():
        if not seeds or (place := tasks.index(task)) >= _MAX_PANELS:
            continue
        last, index = min(log["env_steps"][-1] for log in seeds), curves.index(group)
        grids, values = zip(*(resampled(log, name, last) for log in seeds), strict=True)
        center, low, high = interval(np.stack(values, axis=-1))
        center[np.isnan(values).any(axis=0)] = np.nan  # until every seed has ended an episode
        if index < len(COLORS):
            (lines[group],) = all_axes[place].plot(grids[0], center, color=COLORS[index], linewidth=1.5)
            all_axes[place].fill_between(
                grids[0], low, high, np.isfinite(center), color=COLORS[index], alpha=0.2, linewidth=0
            )
        else:
            all_axes[place].plot(grids[0], center, color="0.8", linewidth=0.8, zorder=1)
    for axes, task in zip(all_axes, tasks, strict=False):
        ends = [log["env_steps"][-1] for key, seeds in logs.items() for log in seeds if key[0] == task]
        count_steps(axes, max(ends, default=1))
        axes.set_title(task, fontsize=10, parse_math=False)
        axes.set_ylabel(name.replace("_", " "))
    counts = sorted({len(seeds) for seeds in logs.values()})
    seeds_text = f"{counts[0]}" if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    note = f"Interquartile mean of {seeds_text} seeds, with 95% bootstrap intervals" if counts[-1] > 1 else "One seed"
    note += f". The first {_MAX_PANELS} of {len(tasks)} conditions" * (len(tasks) > _MAX_PANELS)
    labels = [group.replace("$", r"\$") for group in lines]
    columns = max(1, min(4, int(14 * figure.get_figwidth() / (10 + max(map(len, labels), default=0)))))
    figure.set_figheight(figure.get_figheight() + 0.25 * (1 + len(labels) / columns))
    figure.legend(
        lines.values(), labels, title=note, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
    )
    save_figure(figure, path)


def plot_table(rows: Sequence[Mapping[str, Any]], metric: str, path: Path) -> None:
    """A comparison's table as a picture, ruled as in a paper."""
    from matplotlib.figure import Figure

    def cells(row: Mapping[str, Any]) -> list[str]:
        score, low, high = (
            "-" if np.isnan(row[name]) else f"{row[name]:,.{max(0, 3 - digits)}f}" for name in ("iqm", "low", "high")
        )
        spread = f"[{low}, {high}]" if low != "-" else "-"
        return [
            row["task"],
            row["group"],
            f"{row['env_steps']:,}",
            score,
            spread,
            str(row["seeds"]),
            str(row["diverged"]),
        ]

    digits = len(str(int(max(np.nan_to_num(abs(row["iqm"])) for row in rows)))) - 1
    table = [
        ["Task", "Settings", "Env steps", f"IQM of {metric}", "95% interval", "Seeds", "Diverged"],
        *map(cells, rows),
    ]
    edges = np.cumsum([0, *(3 + max(map(len, column)) for column in zip(*table, strict=True))])
    figure = Figure(figsize=(0.075 * edges[-1] + 0.2, 0.28 * len(table) + 0.2), dpi=200)
    axes = figure.add_axes(
        (0.01, 0.02, 0.98, 0.96), xlim=(0, edges[-1]), ylim=(len(table), 0), frame_on=False, xticks=[], yticks=[]
    )
    for line, row in enumerate(table):
        is_new_task = line < 2 or row[0] != table[line - 1][0]
        for column, text in enumerate([row[0] * is_new_task, *row[1:]]):
            x, side = (edges[column] + 1, "left") if column < 2 else (edges[column + 1] - 1, "right")
            axes.text(x, line + 0.55, text, ha=side, va="center", fontsize=9, parse_math=False)
        if is_new_task:
            axes.axhline(line, color="black", linewidth=1 if line < 2 else 0.3, clip_on=False)
    axes.axhline(len(table), color="black", linewidth=1, clip_on=False)
    save_figure(figure, path)
