"""`fenv compare`."""

import dataclasses
from pathlib import Path

import tyro

from ..comparison import compare
from ..sweeps.results import as_table


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compare:
    folders: tyro.conf.Positional[tuple[Path, ...]]  # Runs, sweeps, or folders that hold them.
    out: Path  # A new or empty folder for the curves and the table.
    metric: str = "eval_return_mean"  # The score. Also success_once, success_at_end, or auc (the area under the curve).

    def run(self) -> None:
        if not self.folders:
            raise ValueError("Give the runs or sweeps to compare.")
        print(as_table(compare(self.folders, self.out.expanduser(), self.metric)))
        print(f"The curves and this table are in {self.out}")
