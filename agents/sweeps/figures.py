"""A sweep's plots."""

from pathlib import Path
from typing import Any

import numpy as np

from ..storage.plots import count_steps, curve, panels, save_figure
from .results import SweepResult, label

_NAMED_CURVES = 6


def plot_curves(result: SweepResult, title: str, path: Path) -> None:
    """Each point's training return, pooled over its seeds. The best points are named."""
    figure, (axes,) = panels(title, 1, width=8)
    num_seeds = result.scores.shape[-1]
    for row in result.ranking:
        curves = result.curves[row["point"] * num_seeds :][:num_seeds]
        episodes = np.sum([one["episodes"] for one in curves], axis=0)
        totals = np.nansum([one["episode_return"] * one["episodes"] for one in curves], axis=0)
        if not (ended := episodes > 0).any():
            continue
        line = curve(curves[0]["env_steps"][ended], totals[ended] / episodes[ended], episodes[ended])[::2]
        if row["rank"] > _NAMED_CURVES:
            axes.plot(*line, color="0.8", linewidth=0.8, zorder=1)
        else:
            settings = "\n    ".join(f"{name} {label(value)}" for name, value in result.points[row["point"]].items())
            axes.plot(*line, label=f"{row['rank']}. {settings}".replace("$", r"\$"), zorder=2 + 1 / row["rank"])
    count_steps(axes, max(one["env_steps"][-1] for one in result.curves))
    axes.set_ylabel("episode return")
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside right center", frameon=False, fontsize=8)
    save_figure(figure, path)


def plot_scores(result: SweepResult, metric: str, title: str, path: Path) -> None:
    """The score against each setting: a dot for each seed, and each point's interquartile mean and interval."""
    names, rows = list(result.points[0]), sorted(result.ranking, key=lambda row: row["point"])
    scores = result.scores.reshape(len(rows), -1)
    iqm, low, high = (np.array([row[name] for row in rows]) for name in ("iqm", "low", "high"))
    figure, all_axes = panels(title, len(names), width=5)
    for axes, name in zip(all_axes, names, strict=True):
        x = _positions(axes, [row[name] for row in rows])
        axes.plot(np.repeat(x, scores.shape[1]), scores.ravel(), ".", color="0.7", label="a seed")
        axes.vlines(x, low, high, color="C0", linewidth=1)
        axes.plot(x, iqm, "o", color="C0", markersize=5, label="IQM, 95% interval")
        if (diverged := np.isnan(scores).any(axis=1)).any():
            at_the_foot = axes.get_xaxis_transform()
            axes.plot(
                x[diverged], np.full(diverged.sum(), 0.02), "x", color="C3", transform=at_the_foot, label="diverged"
            )
        axes.set_xlabel(name, parse_math=False)
        axes.set_ylabel(metric)
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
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
            return np.array(values, float)
    axes.set_xticks(range(len(distinct)), list(map(label, distinct)), parse_math=False)
    axes.set_xlim(-0.5, len(distinct) - 0.5)
    return np.array([distinct.index(value) for value in values], float)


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
