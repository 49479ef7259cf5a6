"""`fenv compare`."""

import dataclasses
from pathlib import Path

import tyro

from ..comparison import compare
from ..reports.statistics import SEEDS_FOR_INTERVAL
from ..reports.tables import as_table
from .flags import Imports, imported


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compare:
    folders: tyro.conf.Positional[tuple[Path, ...]]  # Runs, RUN@STEP, sweeps, or folders that hold them.
    out: Path  # A new or empty folder for the curves and the table.
    metric: str = "eval_return_mean"  # The score. Also success_once, success_at_end, or auc (the area under the curve).
    modules: Imports = ()  # A module that registers your env, to score a run that was stopped. May be repeated.

    def run(self) -> None:
        if not self.folders:
            raise ValueError("Give the runs or sweeps to compare.")
        imported(self.modules)
        print(as_table(rows := compare(self.folders, self.out.expanduser(), self.metric)))
        if any(row["seeds"] - row["diverged"] < SEEDS_FOR_INTERVAL for row in rows):
            print(f"A 95% interval needs {SEEDS_FOR_INTERVAL} seeds.")
        print(f"The curves and this table are in {self.out}")
