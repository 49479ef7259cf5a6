"""The learning curve."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np


def plot_learning_curve(rows: Sequence[Mapping[str, Any]], title: str, path: Path) -> None:
    """Draw the return of training episodes, and their success where the task reports it."""
    from matplotlib.figure import Figure  # slow to import; without pyplot it needs no display
    from matplotlib.ticker import EngFormatter

    panels = {"episode return": ["episode_return"]}
    if "success_once" in rows[0]:
        panels["success rate"] = ["success_once", "success_at_end"]
    ended = [row for row in rows if row["episodes"]]
    steps, weights = (np.array([row[name] for row in ended]) for name in ("env_steps", "episodes"))

    figure = Figure(figsize=(6 * len(panels), 4), dpi=120, layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (label, names) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        axes.set(xlabel="env steps", ylabel=label, xlim=(0, rows[-1]["env_steps"]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        if not ended:
            axes.text(0.5, 0.5, "No episode has ended yet", ha="center", transform=axes.transAxes)
            continue
        for index, name in enumerate(names):
            values = np.array([row[name] for row in ended])
            axes.plot(steps, values, ".", color=f"C{index}", alpha=0.3, markersize=4, clip_on=False)
            axes.plot(steps, _smooth(values, weights), color=f"C{index}", label=name.replace("_", " "))
        if len(names) > 1:
            axes.set_ylim(-0.02, 1.02)
            axes.legend(frameon=False)
    figure.savefig(path)


def _smooth(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A centred mean over about a twentieth of the run, in which every episode counts equally."""
    window = np.ones(2 * (len(values) // 40) + 1)
    return np.convolve(values * weights, window, "same") / np.convolve(weights, window, "same")
