"""Training curves, of one run or over several seeds, and what all plots share."""

import io
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..storage.files import replace_file
from ..storage.metrics import Log
from .statistics import SEEDS_FOR_INTERVAL, interquartile_mean, interval, resampled

_MAX_DOTS = 2000
_SMOOTH_POINTS = 25
_WIDEST_LEGEND = 24  # inches
_MAX_PANELS, MAX_TERMS = 12, 58
# Okabe and Ito's colours, which the colour-blind can tell apart.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#B8A800")


def new_figure(**options: Any) -> Any:
    from matplotlib.figure import Figure  # slow to import; without pyplot it needs no display

    return Figure(**options)


def panels(title: str, count: int, width: float = 6, dpi: int = 120) -> tuple[Any, list[Any]]:
    """A figure with `count` plots, three to a row."""
    rows, columns = -(-count // 3), min(count, 3)
    figure = new_figure(figsize=(width * columns, min(4, 0.8 * width) * rows), dpi=dpi, layout="constrained")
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


def save_figure(figure: Any, path: Path, **options: Any) -> None:
    figure.savefig(picture := io.BytesIO(), format="png", **options)
    replace_file(path, picture.getvalue())


def plot_learning_curve(log: Log, title: str, folder: Path) -> None:
    """The return of training episodes, their success where the task reports it, and each term of its log."""
    terms = sorted(name for name in log if name.startswith("log/"))[:MAX_TERMS]
    firsts = 1 + ("success_once" in log)
    figure, all_axes = panels(title, firsts + len(terms), width=4 if terms else 6)
    _draw_run(all_axes[0], log, "episode return", ["episode_return"], "eval_return_mean")
    if "success_once" in log:
        _draw_run(all_axes[1], log, "success rate", ["success_once", "success_at_end"], "eval_success_once")
        all_axes[1].set_ylim(-0.02, 1.02)
    for axes, name in zip(all_axes[firsts:], terms, strict=True):
        _draw_run(axes, as_episodes(log, name), "mean per step", [name], f"eval_{name}")
        axes.set_title(name, fontsize=10, parse_math=False)
    save_figure(figure, folder / "learning_curve.png")


def as_episodes(log: Log, term: str) -> Log:
    """A term has a value in any update, and not only where episodes end. Each counts as one."""
    return log | {"episodes": np.isfinite(log[term]).astype(int)}


def _draw_run(axes: Any, log: Log, label: str, names: list[str], evaluation: str) -> None:
    steps, is_term = log["env_steps"], names[0].startswith("log/")
    axes.set_ylabel(label)
    count_steps(axes, steps[-1])
    ended = np.flatnonzero(log["episodes"])
    if not ended.size:
        axes.text(
            0.5, 0.5, "No value yet" if is_term else "No episode has ended yet", ha="center", transform=axes.transAxes
        )
        return
    dots = ended[:: 1 + len(ended) // _MAX_DOTS]
    for name, color in zip(names, COLORS, strict=False):
        axes.plot(steps[dots], log[name][dots], ".", color=color, alpha=0.3, markersize=4, clip_on=False)
        axes.plot(*resampled(log, name, steps[-1], _SMOOTH_POINTS), color=color, label=name.replace("_", " "))
    if evaluation in log:
        axes.plot(steps, log[evaluation], "o", color="black", markersize=4, label="evaluation", clip_on=False)
    if not is_term:
        axes.legend(frameon=False)


def plot_bands(
    logs: Mapping[tuple[str, str], Sequence[Log]],
    name: str,
    path: Path,
    title: str = "",
    most: int = _MAX_PANELS,
    stopped: Container[tuple[str, str]] = (),
) -> None:
    """The seeds' `logs` by panel and curve, as interquartile means. Curves after the eighth are grey."""
    tasks = list(dict.fromkeys(task for task, _ in logs))
    colors = dict(zip(dict.fromkeys(group for _, group in logs), COLORS, strict=False))
    figure, all_axes = panels(title, min(len(tasks), most), width=6 if len(tasks) == 1 else 4, dpi=200)
    lines: dict[str, Any] = {}
    for task, axes in zip(tasks, all_axes, strict=False):
        own = {group: seeds for (panel, group), seeds in logs.items() if panel == task and seeds}
        for group, seeds in own.items():
            line = _draw_seeds(axes, seeds, name, colors.get(group))
            line.set_linestyle("--" if (task, group) in stopped else "-")
            lines[group] = lines.get(group, line) if (task, group) in stopped else line
        count_steps(axes, max((log["env_steps"][-1] for seeds in own.values() for log in seeds), default=1))
        axes.set_title(task, fontsize=10, parse_math=False)
        axes.set_ylabel(name.replace("_", " "))

    note = _note({len(seeds) for seeds in logs.values() if seeds} or {1})
    note += ". Dashed: stopped" * bool(stopped)
    if len(tasks) > most:
        note += f". The first {most} of {len(tasks)} plots"
    named = {group.replace("$", r"\$"): line for group, line in lines.items() if group in colors}
    entry_inches = (10 + max(map(len, named), default=0)) / 14
    figure.set_figwidth(max(figure.get_figwidth(), min(entry_inches, _WIDEST_LEGEND)))
    columns = max(1, min(4, int(figure.get_figwidth() / entry_inches)))
    figure.set_figheight(figure.get_figheight() + 0.25 * (1 + len(named) / columns))
    figure.legend(
        named.values(), list(named), title=note, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
    )
    save_figure(figure, path)


def _draw_seeds(axes: Any, seeds: Sequence[Log], name: str, color: str | None) -> Any:
    """One curve, with its band. Where the seeds are too few for an interval, each is drawn instead."""
    last = min(log["env_steps"][-1] for log in seeds)
    (steps, *_), curves = zip(*(resampled(log, name, last) for log in seeds), strict=True)
    values = np.stack(curves, axis=-1)
    has_all = np.isfinite(values).all(axis=-1)  # once every seed has ended an episode
    center = np.where(has_all, interquartile_mean(np.nan_to_num(values)), np.nan)
    if color is None:
        return axes.plot(steps, center, color="0.8", linewidth=0.8, zorder=1)[0]
    if len(seeds) >= SEEDS_FOR_INTERVAL:
        axes.fill_between(steps, *interval(values), has_all, color=color, alpha=0.2, linewidth=0)
    elif len(seeds) > 1:
        axes.plot(steps, values, color=color, alpha=0.35, linewidth=0.5)
    return axes.plot(steps, center, color=color, linewidth=1.5, zorder=3)[0]


def _note(counts: set[int]) -> str:
    fewest, most = min(counts), max(counts)
    if most == 1:
        return "One seed"
    note = f"IQM of {fewest} seeds" if fewest == most else f"IQM of {fewest} to {most} seeds"
    note += ". Bands: 95% intervals" * (most >= SEEDS_FOR_INTERVAL)
    return note + ". Thin lines: single seeds" * any(1 < count < SEEDS_FOR_INTERVAL for count in counts)
