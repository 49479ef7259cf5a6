"""`Result`: one trained seed, whether a run or a member of a sweep, and its form as a run folder."""

import math
import shutil
from pathlib import Path
from typing import Any, NamedTuple, Self

from ..storage import checkpoints, provenance, runs
from ..storage.config import RunConfig
from ..storage.files import without_nan, write_json
from ..storage.folders import check_free
from ..storage.metrics import Log, MetricsLogger, Row, log_of, read_rows, rows_of
from .plots import plot_learning_curve
from .statistics import area_under_curve


class Result(NamedTuple):
    """`source` names it in messages. `scores` are those of the final evaluation, and empty if it diverged."""

    source: str
    config: RunConfig
    log: Log
    scores: Row
    is_sampled: bool  # whether that evaluation sampled its actions
    stop: str = ""  # where its policy stands, if that is not at the run's end

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = runs.read(folder)
        log = log_of(read_rows(folder))
        scores = {} if config.diverged else runs.read_summary(folder)
        if not (config.diverged or (log and scores)):
            raise ValueError(f"{folder} has lost its metrics.")
        return cls(str(folder), config, log, scores, bool(scores.get("eval_stochastic")))

    def write(self, folder: Path, arrays: checkpoints.Arrays, sweep: Path | None) -> Path:
        """As a run folder with these as its checkpoint, and its sweep's provenance. It appears whole, or not at all."""
        check_free(folder)
        draft = folder.with_name(f"{folder.name}.draft")
        checkpoints.remove(draft)
        draft.mkdir(parents=True)
        env_steps = int(self.log["env_steps"][-1])
        runs.write_config(draft, self.config)
        if sweep and (sweep / provenance.FILE).is_file():
            shutil.copyfile(sweep / provenance.FILE, draft / provenance.FILE)
        checkpoints.save(draft / runs.CHECKPOINTS, env_steps, arrays)
        MetricsLogger(draft).add(rows_of(self.log))
        plot_learning_curve(self.log, self.config.env_id, draft)
        write_json(draft / runs.SUMMARY, summary_of(self.config, env_steps, self.scores, self.log["seconds"][-1]))
        return draft.replace(folder)

    @property
    def is_unscored(self) -> bool:
        return bool(self.stop) and "eval_return_mean" not in self.scores

    def score(self, metric: str) -> float:
        if not self.scores:
            return math.nan
        if metric == "auc":
            return area_under_curve(self.log)
        if self.is_unscored:
            return math.nan
        if metric not in self.scores:
            raise ValueError(f"{self.source} has no {metric}. Compare by eval_return_mean.")
        return math.nan if self.scores[metric] is None else self.scores[metric]


def summary_of(run: RunConfig, env_steps: int, scores: Row, seconds: float, stopped: bool = False) -> dict[str, Any]:
    """What summary.json holds."""
    scored = run.as_scored()
    is_by_hand = run.is_scored_apart and not run.names_eval_env
    return {
        "env_id": run.env_id,
        "env_steps": env_steps,
        **without_nan(scores),
        "eval_env_id": "" if is_by_hand else scored.env_id,
        "eval_env_options": {} if is_by_hand else scored.env_options,
        "stopped_early": stopped,
        "seconds": round(seconds, 1),
    }
