"""Training curves over several seeds, for sweeps and comparisons."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..statistics import SEEDS_FOR_INTERVAL, interquartile_mean, interval, resampled
from ..storage.plots import COLORS, count_steps, panels, save_figure

Logs = Sequence[Mapping[str, Any]]  # one for each seed
_MAX_PANELS = 12


def curve_rows(log: Mapping[str, Any]) -> list[dict[str, Any]]:
    """One seed's episode metrics, as the figures with bands resample them."""
    names = [name for name in ("episode_return", "success_once", "success_at_end") if name in log]
    columns = [resampled(log, name, log["env_steps"][-1]) for name in names]
    rows = zip(columns[0][0].round().astype(int).tolist(), *(values.tolist() for _, values in columns), strict=True)
    return [dict(zip(("env_steps", *names), row, strict=True)) for row in rows]


def plot_bands(logs: Mapping[tuple[str, str], Logs], name: str, path: Path, title: str = "") -> None:
    """The seeds' `logs` by panel and curve, as interquartile means. Curves after the eighth are grey."""
    tasks = list(dict.fromkeys(task for task, _ in logs))
    colors = dict(zip(dict.fromkeys(group for _, group in logs), COLORS, strict=False))
    figure, all_axes = panels(title, min(len(tasks), _MAX_PANELS), width=6 if len(tasks) == 1 else 4, dpi=200)
    axes_of, lines = dict(zip(tasks, all_axes, strict=False)), {}
    for (task, group), seeds in logs.items():
        if seeds and task in axes_of:
            lines[group] = _draw(axes_of[task], seeds, name, colors.get(group))
    for task, axes in axes_of.items():
        ends = [log["env_steps"][-1] for key, seeds in logs.items() for log in seeds if key[0] == task]
        count_steps(axes, max(ends, default=1))
        axes.set_title(task, fontsize=10, parse_math=False)
        axes.set_ylabel(name.replace("_", " "))

    note = _note(sorted({len(seeds) for seeds in logs.values() if seeds}) or [1])
    note += f". The first {_MAX_PANELS} of {len(tasks)} conditions" * (len(tasks) > _MAX_PANELS)
    named = {group.replace("$", r"\$"): line for group, line in lines.items() if group in colors}
    columns = max(1, min(4, int(14 * figure.get_figwidth() / (10 + max(map(len, named), default=0)))))
    figure.set_figheight(figure.get_figheight() + 0.25 * (1 + len(named) / columns))
    figure.legend(
        named.values(), list(named), title=note, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
    )
    save_figure(figure, path)


def _draw(axes: Any, seeds: Logs, name: str, color: str | None) -> Any:
    """One curve, with its band. Where the seeds are too few for an interval, each is drawn instead."""
    last = min(log["env_steps"][-1] for log in seeds)
    grids, curves = zip(*(resampled(log, name, last) for log in seeds), strict=True)
    values = np.stack(curves, axis=-1)
    has_all = np.isfinite(values).all(axis=-1)  # once every seed has ended an episode
    center = np.where(has_all, interquartile_mean(np.nan_to_num(values)), np.nan)
    if color is None:
        return axes.plot(grids[0], center, color="0.8", linewidth=0.8, zorder=1)[0]
    if len(seeds) >= SEEDS_FOR_INTERVAL:
        axes.fill_between(grids[0], *interval(values), has_all, color=color, alpha=0.2, linewidth=0)
    elif len(seeds) > 1:
        axes.plot(grids[0], values, color=color, alpha=0.35, linewidth=0.5)
    return axes.plot(grids[0], center, color=color, linewidth=1.5, zorder=3)[0]


def _note(counts: list[int]) -> str:
    fewest, most = counts[0], counts[-1]
    if most == 1:
        return "One seed"
    note = f"IQM of {fewest} seeds" if fewest == most else f"IQM of {fewest} to {most} seeds"
    note += ". Bands: 95% intervals" * (most >= SEEDS_FOR_INTERVAL)
    return note + ". Thin lines: single seeds" * any(1 < count < SEEDS_FOR_INTERVAL for count in counts)
