"""Where a run's metrics go: metrics.csv and TensorBoard."""

import csv
import math
from pathlib import Path
from typing import Any

import numpy as np

from ..checks import import_extra
from .files import csv_text, replace_file

Row = dict[str, Any]
Log = dict[str, np.ndarray]  # for each metric, a value for each update
OF_EPISODES = ("episode_return", "episode_length", "success_once", "success_at_end")
_FIRST_COLUMNS = ("env_steps", "seconds", "episodes", *OF_EPISODES)


def rows_of(log: Log) -> list[Row]:
    """A flag becomes 0 or 1."""
    names = [name for name in _FIRST_COLUMNS if name in log] + sorted(set(log) - set(_FIRST_COLUMNS))
    columns = [(log[name] + 0).tolist() for name in names]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def log_of(rows: list[Row]) -> Log:
    names = {name for row in rows for name in row}
    return {name: np.array([row.get(name, math.nan) for row in rows]) for name in names}


def without_missing(row: Row) -> Row:
    return {name: value for name, value in row.items() if not math.isnan(value)}


class MetricsLogger:
    """Opening one drops the rows after `env_steps`, which a resumed run will write again."""

    def __init__(self, folder: Path, env_steps: int = 0, tensorboard: bool = False):
        self._path = folder / "metrics.csv"
        self.rows = read_rows(folder, env_steps)
        self._columns = list(self.rows[0]) if self.rows else []
        if self._path.exists():
            self._rewrite()
        self._board: Any = None
        if tensorboard:
            writer = import_extra("tensorboardX", "tensorboard").SummaryWriter
            self._board = writer(str(folder.absolute() / "tensorboard"), purge_step=env_steps + 1, flush_secs=10)

    def add(self, rows: list[Row]) -> None:
        self.rows += rows
        if new := [name for name in rows[-1] if name not in self._columns]:
            self._columns += new
            self._rewrite()
        else:
            with self._path.open("a", newline="", encoding="utf-8") as file:
                file.write(csv_text(self._columns, rows, header=False))
        for row in map(without_missing, rows) if self._board else ():
            for name in row.keys() - {"env_steps"}:
                self._board.add_scalar(name, row[name], row["env_steps"])

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _rewrite(self) -> None:
        replace_file(self._path, csv_text(self._columns, self.rows) if self.rows else "")


def read_rows(folder: Path, up_to_step: float = math.inf) -> list[Row]:
    if not (path := folder / "metrics.csv").exists():
        return []
    # A kill may have left half a line.
    whole_lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")[:-1]
    try:
        rows = [{name: _number(cell) for name, cell in row.items()} for row in csv.DictReader(whole_lines)]
        rows = [row | {name: row[name] for name in ("env_steps", "seconds", "episodes")} for row in rows]
    except (KeyError, TypeError, ValueError, AttributeError, csv.Error) as error:
        raise ValueError(f"Cannot read {path} ({error}). Move it away to resume without the earlier rows.") from error
    return [row for row in rows if row["env_steps"] <= up_to_step]


def _number(cell: str) -> int | float:
    return int(cell) if cell.isdecimal() else float(cell or "nan")
