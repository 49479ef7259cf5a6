"""The learning curve, and what all plots share."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .files import replace_file

_MAX_POINTS = 2000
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
