"""Rows of scores as text, as CSV and as a picture."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from ..storage.files import csv_text, replace_file
from ..storage.metrics import Log, Row, rows_of
from .plots import new_figure, save_figure
from .statistics import resampled

_ROWS_PRINTED, _ROWS_DRAWN = 20, 60


def label(value: Any) -> str:
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:.6g}"
    return " ".join(map(str, value)) or "()" if isinstance(value, tuple | list) else str(value)


def caption(value: Any) -> str:
    """As `label`, but layer sizes read as they do in a paper."""
    is_sizes = isinstance(value, tuple | list) and all(isinstance(size, int) for size in value)
    return label(value).replace(" ", "x") if is_sizes else label(value)


def curve_rows(log: Log) -> list[Row]:
    """One seed's episode metrics, as the plots resample them."""
    columns = {}
    for name in log.keys() & {"episode_return", "success_once", "success_at_end"}:
        steps, columns[name] = resampled(log, name, log["env_steps"][-1])
        columns["env_steps"] = steps.round().astype(int)
    return rows_of(columns)


def write_table(path: Path, rows: list[Row], columns: list[str] | None = None) -> None:
    columns = columns or list(dict.fromkeys(name for row in rows for name in row))
    cells = ({name: label(value) if isinstance(value, tuple) else value for name, value in row.items()} for row in rows)
    replace_file(path, csv_text(columns, cells))


def as_table(rows: list[Row]) -> str:
    """The first rows, without the columns that are empty or only repeat a single seed's score."""
    hidden = {name for name in rows[0] if all(label(row[name]) == "-" for row in rows)} - {"iqm"}
    if all(row["min"] == row["max"] for row in rows):
        hidden |= {"min", "max"}
    cells = [{name: label(value) for name, value in row.items() if name not in hidden} for row in rows[:_ROWS_PRINTED]]
    table = tabulate(cells, "keys", "plain", stralign="right", disable_numparse=True)
    return table + f"\nand {len(rows) - _ROWS_PRINTED} more" * (len(rows) > _ROWS_PRINTED)


def plot_table(rows: list[Row], metric: str, path: Path) -> None:
    """A comparison's first rows as a picture, without the columns that are empty."""
    shown = rows[:_ROWS_DRAWN]
    largest = max(np.nan_to_num(abs(row["iqm"])) for row in shown)
    score = f"{{:,.{max(0, 4 - len(str(int(largest))))}f}}"  # about four digits

    def column(pattern: str, *names: str) -> list[str]:
        texts = ["-" if label(row[names[0]]) == "-" else pattern.format(*map(row.get, names)) for row in shown]
        return [text.replace("$", r"\$") for text in texts]

    columns = {
        "Task": column("{}", "task"),
        "Settings": column("{}", "group"),
        "Env steps": column("{:,}", "env_steps"),
        f"IQM of {metric}": column(score, "iqm"),
        "95% interval": column(f"[{score}, {score}]", "low", "high"),
        "Worst to best seed": column(f"{score} to {score}", "min", "max"),
        "Seeds": column("{}", "seeds"),
        "Diverged": column("{}", "diverged"),
    }
    filled = [[name, *cells] for name, cells in columns.items() if set(cells) != {"-"}]
    figure = new_figure(figsize=(1, 0.28 * len(filled[0])), dpi=200)
    axes = figure.add_axes((0, 0, 1, 1), frame_on=False, xticks=[], yticks=[])
    table = axes.table(np.transpose(filled), cellLoc="left", loc="center", edges="horizontal")
    table.auto_set_font_size(False)
    table.auto_set_column_width(range(len(filled)))
    table.scale(1, 1.6)
    axes.set_xlabel(f"and {len(rows) - len(shown)} more" * (len(rows) > len(shown)))
    save_figure(figure, path, bbox_inches="tight")
