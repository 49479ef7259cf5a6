"""The loop that trains into a run folder: chunks of updates, with logs, evaluations and checkpoints between them."""

import contextlib
import dataclasses
import math
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tqdm import tqdm

import fenv

from ..ppo import TrainState
from ..storage import checkpoints, runs
from ..storage.logbook import Logbook, Row, rows_of
from .chunks import deferred_signals, next_count, progress_bar, raise_signal
from .scoring import score
from .trainer import Trainer

_STALLED_UPDATES = 10


@dataclasses.dataclass(frozen=True)
class Plan:
    """What happens between the chunks. `fit` explains each field."""

    seed: int
    eval_every: int | None
    eval_episodes: int
    eval_env: fenv.Env | None
    checkpoint_seconds: float
    tensorboard: bool
    callback: Callable[[Row], object] | None
    progress: bool


class Training:
    """A run in progress. However `finish` ends, the last whole chunk is saved."""

    def __init__(self, trainer: Trainer, plan: Plan, folder: Path, state: TrainState, env_steps: int):
        self.trainer, self.plan, self.folder, self.state = trainer, plan, folder, state
        self._batch = math.prod(trainer.ppo.batch_shape(trainer.env))
        self._total = trainer.ppo.num_updates(trainer.env)
        self._done = self._saved = env_steps // self._batch
        self._stalled, self._warned = 0, set[str]()
        self._log = Logbook(folder, env_steps, plan.tensorboard, plan.callback) if trainer.leads else None
        self._best = _best_score(folder) if self._log else math.inf
        self._origin = time.monotonic() - (self._log.rows[-1]["seconds"] if self._log and self._log.rows else 0)

    @property
    def env_steps(self) -> int:
        return self._done * self._batch

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    @property
    def policy(self) -> fenv.Policy:
        return self.trainer.gathered(self.trainer.ppo.policy(self.state))

    def finish(self, title: str) -> Row:
        """Train to the end, and return the final evaluation."""
        bar = progress_bar(self._total * self._batch, self.env_steps, self.plan.progress and self.trainer.leads)
        with deferred_signals() as signals, contextlib.ExitStack() as on_exit:
            if self._log:
                on_exit.callback(self._log.close, title)
            try:
                with bar:
                    self._run_chunks(bar, signals)
            except BaseException:
                self._save_what_can_be()
                raise
        return self._evaluate()

    def _run_chunks(self, bar: tqdm, signals: list[int]) -> None:
        count, saved_at = 1, time.monotonic()
        while self._done < self._total:
            count, before = min(count, self._next_pause() - self._done), self.seconds
            rows = self._advance(count)
            pace = next_count((self.seconds - before) / count)
            _show(bar, rows)
            self._report(rows)

            is_due = time.monotonic() - saved_at > self.plan.checkpoint_seconds or self._done == self._total
            count, must_save, stop = self.trainer.largest(pace, is_due, max(signals, default=0))
            if must_save or stop:
                self._save()
                self.trainer.largest(0)  # no process may leave before the checkpoint is whole
                saved_at = time.monotonic()
            raise_signal(stop)

    def _next_pause(self) -> int:
        """The update after which the next evaluation is due: the first to reach a multiple of `eval_every`."""
        if not (every := self.plan.eval_every):
            return self._total
        return min(self._total, -(-(self.env_steps // every + 1) * every // self._batch))

    def _advance(self, count: int) -> list[Row]:
        before, pause = self.seconds, self._next_pause()
        state, metrics = self.trainer.advance(self.state, count)
        steps = [(self._done + 1 + index) * self._batch for index in range(count)]
        rows = rows_of(metrics, steps, np.linspace(before, self.seconds, count + 1)[1:])
        self._watch_for_nan(rows)
        self.state, self._done = state, self._done + count
        self._evaluation_is_due = bool(self.plan.eval_every) and self._done == pause
        return rows

    def _report(self, rows: list[Row]) -> None:
        try:
            if self._evaluation_is_due:
                rows[-1] |= {f"eval_{name.removeprefix('eval_')}": value for name, value in self._evaluate().items()}
                if self.plan.eval_env is None and not self.trainer.env.is_pure and self._done < self._total:
                    self.state = self.trainer.restart(self.state)  # the evaluation has used the simulator
        finally:
            if self._log:
                self._log.add(rows)

    def _evaluate(self) -> Row:
        policy, plan = self.policy, self.plan
        scores = score(plan.eval_env or self.trainer.env, policy, plan.seed, plan.eval_episodes)
        if plan.eval_every and scores["eval_return_mean"] > self._best:
            self._best = scores["eval_return_mean"]
            arrays = checkpoints.to_arrays({"actor": policy, "score": np.array(self._best)})
            # A resumed run may beat its best at the very same step, and the old one stays until the new is whole.
            is_taken = (self.folder / runs.BEST / str(self.env_steps)).exists()
            checkpoints.save(self.folder / runs.BEST, self.env_steps + is_taken, arrays, keep=1)
        return scores

    def _save(self) -> None:
        if self._saved == self._done:
            return
        state = self.trainer.gathered(self.state if self.trainer.env.is_pure else runs.learnt(self.state))
        if self.trainer.leads:
            runs.save_checkpoint(self.folder, state, self.env_steps)
        self._saved = self._done

    def _save_what_can_be(self) -> None:
        # Saving takes every process, and after an error in one the others cannot be counted on.
        if self._done > self._saved and not self.trainer.is_distributed:
            with contextlib.suppress(OSError):  # the error that stopped training says more
                self._save()
        if self._saved and self.trainer.leads:
            kept = f"{self.folder} holds {self._saved * self._batch:,} steps"
            print(f"Stopped. {kept}; go on with --resume, or resume=True.", file=sys.stderr)

    def _watch_for_nan(self, rows: list[Row]) -> None:
        for row in rows:
            is_stalled = row["nonfinite_steps"] == self._batch or row["nonfinite_gradients"]
            self._stalled = self._stalled + 1 if is_stalled else 0
            if self._stalled >= min(_STALLED_UPDATES, self._total):
                cause = "gradients. Try a lower --learning-rate"
                cause = cause if row["nonfinite_gradients"] else "steps of the env. Try fenv.check_env on it"
                raise FloatingPointError(f"By step {row['env_steps']:,}, training met only NaN or infinite {cause}.")
        for name in {"nonfinite_steps", "nonfinite_gradients"} - self._warned:
            if any(row[name] for row in rows) and self.trainer.leads:
                self._warned.add(name)
                is_stuck = name == "nonfinite_steps" and not self.trainer.env.is_pure
                cure = " To restart such envs at once, make the env with reset_nonfinite=True." * is_stuck
                warnings.warn(
                    f"NaN or infinite values are being left out. See {name} in metrics.csv.{cure}", stacklevel=1
                )


def _best_score(folder: Path) -> float:
    try:
        best = checkpoints.newest(folder / runs.BEST)
    except ValueError as error:
        warnings.warn(f"{error} The next evaluation becomes the best.", stacklevel=1)
        checkpoints.set_aside_after(folder / runs.BEST, 0)
        return -math.inf
    return float(best.arrays["score"]) if best else -math.inf


def _show(bar: tqdm, rows: list[Row]) -> None:
    if ended := [row for row in rows if row["episodes"]]:
        labels = {"episode_return": "return", "success_once": "success"}
        episodes = sum(row["episodes"] for row in ended)
        means = {
            label: f"{sum(row[name] * row['episodes'] for row in ended) / episodes:.2f}"
            for name, label in labels.items()
            if name in ended[0]
        }
        bar.set_postfix(means, refresh=False)
    bar.update(rows[-1]["env_steps"] - bar.n)
