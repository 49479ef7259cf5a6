"""Rows of scores as text, as CSV and as a picture."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..storage.files import csv_text, replace_file
from ..storage.plots import save_figure
from .ranking import Row
from .space import label

_ROWS_PRINTED, _ROWS_DRAWN = 20, 60


def write_table(path: Path, rows: list[Row], columns: list[str] | None = None) -> None:
    columns = columns or list(dict.fromkeys(name for row in rows for name in row))
    cells = ({name: label(value) if isinstance(value, tuple) else value for name, value in row.items()} for row in rows)
    replace_file(path, csv_text(columns, cells))


def as_table(rows: list[Row]) -> str:
    """The first rows, without the columns that are empty or only repeat a single seed's score."""
    hidden = {name for name in rows[0] if all(label(row[name]) == "-" for row in rows)} - {"iqm"}
    hidden |= {"min", "max"} if all(row["min"] == row["max"] for row in rows) else set()
    names = [name for name in rows[0] if name not in hidden]
    cells = [names, *([label(row[name]) for name in names] for row in rows[:_ROWS_PRINTED])]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in cells]
    return "\n".join(lines + [f"and {len(rows) - _ROWS_PRINTED} more"] * (len(rows) > _ROWS_PRINTED))


def plot_table(rows: Sequence[Row], metric: str, path: Path) -> None:
    """A comparison's first rows as a picture, ruled as in a paper."""
    from matplotlib.figure import Figure  # slow to import

    table = _cells(rows[:_ROWS_DRAWN], metric)
    if len(rows) > _ROWS_DRAWN:
        table.append([f"and {len(rows) - _ROWS_DRAWN} more", *[""] * (len(table[0]) - 1)])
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


def _cells(rows: Sequence[Row], metric: str) -> list[list[str]]:
    """The header and the rows, without the columns that are empty."""
    largest = max(np.nan_to_num(abs(row["iqm"])) for row in rows)
    decimals = max(0, 4 - len(str(int(largest))))

    def text(pattern: str, *scores: float) -> str:
        return "-" if math.isnan(scores[0]) else pattern.format(*(f"{score:,.{decimals}f}" for score in scores))

    columns = {
        "Task": [row["task"] for row in rows],
        "Settings": [row["group"] for row in rows],
        "Env steps": [f"{row['env_steps']:,}" for row in rows],
        f"IQM of {metric}": [text("{}", row["iqm"]) for row in rows],
        "95% interval": [text("[{}, {}]", row["low"], row["high"]) for row in rows],
        "Worst to best seed": [text("{} to {}", row["min"], row["max"]) for row in rows],
        "Seeds": [str(row["seeds"]) for row in rows],
        "Diverged": [str(row["diverged"]) for row in rows],
    }
    filled = [[name, *cells] for name, cells in columns.items() if set(cells) != {"-"}]
    return [list(line) for line in zip(*filled, strict=True)]
