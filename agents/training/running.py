"""A run in progress: what happens between its chunks."""

import contextlib
import dataclasses
import inspect
import json
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import fenv

from ..agent import without_envs
from ..reports.plots import plot_learning_curve
from ..storage import checkpoints, history, resuming, runs
from ..storage.config import description_of
from ..storage.metrics import Log, MetricsLogger, Row, log_of, rows_of, without_missing
from ..storage.tracking import TrackedRun
from ..waiting import saying
from .best import BestPolicy
from .curriculum import Curriculum
from .loop import Loop, announce, progress_bar
from .programs import Population
from .scoring import score
from .setup import Setup
from .videos import record_policy

_PERIODIC = ("keep_every", "eval_every", "record_every")
_WARNINGS = {
    "nonfinite_steps": "NaN or infinite values are being left out",
    "nonfinite_gradients": "Gradient steps with NaN or infinite values are being left out",
    "outliers": "Some rewards or observations are over 1,000 times the usual size",
}


class StopTraining(Exception):
    """Raise this in `fit`'s callback or curriculum to end the run early. It is saved and evaluated as usual."""


class RunLoop(Loop):
    def __init__(self, setup: Setup, folder: Path, population: Population):
        super().__init__(setup.trainer, setup.run.reporting["checkpoint_seconds"])
        self.run = setup.run
        self.folder = folder
        self.population = population
        self._evaluator = setup.evaluator
        self._recorder = setup.recorder
        self._reporting: Any = self.run.reporting
        self._curriculum: Curriculum | None = None
        self._warned: set[str] = set()
        self._best = BestPolicy(folder, self.run)
        self._scores: dict[int, Row] = {}  # of the policy after so many updates, at the current level
        self.start_at(int(self.state.update_count), 0)

    @property
    def state(self) -> Any:
        return self.population.state

    @property
    def policy(self) -> fenv.Policy:
        return self.trainer.agent.policy(self.trainer.gathered(without_envs(self.state)))

    def follow(self, curriculum: Callable, checkpoint: checkpoints.Checkpoint | None) -> None:
        """From the level that the run had reached."""
        self._curriculum = Curriculum.of(curriculum, self.run, self.trainer.agent, self.trainer.env, self.folder)
        if checkpoint:
            env = self._curriculum.resume(checkpoint)
            self.trainer = dataclasses.replace(self.trainer, env=env)
            self.run = self.run._replace(env_description=description_of(env))
            if not env.is_pure:  # so that no episode starts at level 0
                self.population = self.trainer.restart(self.population)

    def finish(self, callback: Callable[..., object] | None, tracked: TrackedRun, progress: bool) -> Row:
        """Train to the end, and return the final evaluation."""
        self.is_shown = progress and self.trainer.is_primary
        self._callback = callback if self.trainer.is_primary else None
        self._tracked = tracked
        self._gives_policy = any(self.trainer.max_over_processes(_takes_policy(self._callback)))
        self._announce(self.is_shown)
        with contextlib.ExitStack() as stack:
            self._logger = stack.enter_context(self._writing()) if self.trainer.is_primary else None
            rows = self._logger.rows if self._logger else []
            self.start_at(self.done, rows[-1]["seconds"] if rows else 0)
            if not self.done:  # so that a folder with results and no checkpoint can only be one that lost it
                self.saved_at = -math.inf
            self._bar = stack.enter_context(progress_bar(self.total * self.batch, self.env_steps, self.is_shown))
            self.train()
        return self._evaluate()

    def _announce(self, is_shown: bool) -> None:
        line = f"Resuming {self.folder} at step {self.env_steps:,}" if self.done else f"Training into {self.folder}"
        if self.done >= self.total:
            line += ". It has no steps left."
        if self.run.env_options:
            line += f"\nEnv options: {json.dumps(self.run.env_options)}"
        announce(line, self.run, self.trainer.env, jax.eval_shape(self.trainer.agent.policy, self.state), is_shown)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[MetricsLogger]:
        checkpoints.set_aside_after(self.folder / runs.CHECKPOINTS, self.env_steps)
        history.set_aside_after(self.folder, self.env_steps)
        if self.done < self.total:
            (self.folder / runs.SUMMARY).unlink(missing_ok=True)  # it would describe an earlier policy
        logger = MetricsLogger(self.folder, self.env_steps, self.run.reporting["tensorboard"])
        try:
            yield logger
        finally:
            logger.close()
            if logger.rows:
                plot_learning_curve(log_of(logger.rows), self.run.env_id or self.folder.name, self.folder)

    def score_before_training(self) -> Row:
        self._scores = {self.done: self._score(self.policy)}
        if not self.trainer.env.is_pure:  # it may have been played in
            self.population = self.trainer.restart(self.population)
        return self._scores[self.done]

    def next_pause(self) -> int:
        pauses = [self._next_due(name) for name in _PERIODIC]
        pauses += [self._curriculum.next_call(self.done)] if self._curriculum else []
        return self.done + 1 if self._gives_policy else min(pauses)  # so that the policy is that of the callback's row

    def _next_due(self, name: str) -> int:
        """The first update to reach the next multiple of `eval_every` or the like, or else the last."""
        every = self._reporting[name] or self.total * self.batch
        return min(self.total, -(-(self.env_steps // every + 1) * every // self.batch))

    def check(self, population: Population, log: Log) -> None:
        done = self.done + len(log["episodes"])
        if population.diverged:
            if self.trainer.is_primary:  # so that a comparison counts it
                runs.write_config(self.folder, self.run._replace(diverged=True))
            cause = "gradients. Try a lower --learning-rate"
            if (log["nonfinite_steps"] == self.batch).any():
                cause = "steps of the env. Try fenv.check_env on it"
            raise FloatingPointError(f"By step {done * self.batch:,}, training met only NaN or infinite {cause}.")
        self._due = {name for name in _PERIODIC if self._reporting[name] and done == self._next_due(name)}

    def report(self, log: Log) -> None:
        rows, env, video = rows_of(log), self.trainer.env, None
        self._show(log)
        try:
            if "keep_every" in self._due:
                self._keep()
            if "eval_every" in self._due:
                with self._interruptible():
                    rows[-1] |= {f"eval_{name.removeprefix('eval_')}": x for name, x in self._evaluate().items()}
            if "record_every" in self._due:
                video = self._record(self.policy)
            if self._curriculum:
                is_due = self.done % self._curriculum.every == 0 and self.done < self.total
                if is_due and env.device is not None:  # it may change a simulator in place, and then stop the run
                    self._forget_scores()
                if (changed := self._curriculum.follow(env, rows, is_due)) is not env:
                    self.trainer = dataclasses.replace(self.trainer, env=changed)
                    self._forget_scores()
        except StopTraining:
            self.is_stopped = True
        finally:
            self._write(rows, video)

    def _write(self, rows: list[Row], video: Path | None) -> None:
        if self._logger:
            self._logger.add(rows)
        self._tracked.add(rows, video)
        policy = {"policy": self.policy} if self._gives_policy else {}
        try:
            for row in rows if self._callback else ():
                self._callback(without_missing(row), **policy)  # type: ignore[misc]
        except StopTraining:
            self.is_stopped = True

    def _keep(self) -> None:
        state = self.trainer.gathered(without_envs(self.state))
        if self.trainer.is_primary:
            arrays = runs.checkpoint_arrays(self.trainer.agent, state)
            checkpoints.save(self.folder / runs.HISTORY, self.env_steps, arrays, keep=None)

    def _record(self, policy: fenv.Policy) -> Path | None:
        if self._recorder is None:
            return None
        path = self.folder / runs.VIDEOS / f"{self.env_steps}.mp4"
        try:
            with self._interruptible(), saying(f"Recording {path}", self.is_shown):
                return record_policy(self._recorder.env_for(self.trainer.env), policy, self.run.seed, path)
        except Exception as error:
            warnings.warn(f"Training goes on without {path}: {error}", stacklevel=1)
            return None

    def _interruptible(self) -> contextlib.AbstractContextManager[None]:
        """Several processes must all stop at the same update."""
        return contextlib.nullcontext() if self.trainer.is_distributed else self.signals.immediate()

    def _forget_scores(self) -> None:
        """They are of the level before, so the next evaluation scores the best policy again."""
        if self._evaluator.env is None or self._evaluator.env.unwrapped is self.trainer.env.unwrapped:
            self._best.mean = None
            self._scores = {}

    def save(self) -> None:
        state = resuming.storable(self.state, self.trainer.env.is_pure)
        # A buffer that is all in this process is saved from its devices, a slice at a time.
        buffer = self.trainer.gathered(state.buffer) if self.trainer.is_distributed else state.buffer
        state = self.trainer.gathered(state.replace(buffer=None)).replace(buffer=buffer)
        if self.trainer.is_primary:
            arrays = runs.checkpoint_arrays(self.trainer.agent, state)
            if self._curriculum:
                arrays |= self._curriculum.arrays(self.trainer.env)
                self.run = self.run._replace(env_description=description_of(self.trainer.env))
                runs.write_config(self.folder, self.run)
            checkpoints.save(self.folder / runs.CHECKPOINTS, self.env_steps, arrays)

    def save_on_error(self) -> None:
        # Saving takes every process, and after an error in one the others cannot be counted on.
        if not self.trainer.is_distributed:
            super().save_on_error()
        if self.saved and self.trainer.is_primary and not isinstance(sys.exception(), OSError):
            kept = f"{self.folder} holds {self.saved * self.batch:,} steps"
            print(f"Stopped. {kept}; go on with --resume, or resume=True.", file=sys.stderr)

    def _score(self, policy: fenv.Policy) -> Row:
        env = self._evaluator.env_for(self.trainer.env)
        with saying("Evaluating", self.is_shown):
            return score(env, policy, self.run.seed, self._reporting["eval_episodes"])

    def _evaluate(self) -> Row:
        state = self.trainer.gathered(without_envs(self.state))
        policy = self.trainer.agent.policy(state)
        self._scores = {self.done: (scores := self._scores.get(self.done) or self._score(policy))}
        if self.trainer.is_primary and self._best.mean is None:
            self._best.rescore(policy, self._score)
        if self._reporting["eval_every"] and self._best.is_beaten_by(mean := scores["eval_return_mean"]):
            self._best.save(self.env_steps, runs.checkpoint_arrays(self.trainer.agent, state), mean)
        return scores

    def _show(self, log: Log) -> None:
        if episodes := log["episodes"].sum():
            labels = {"return": "episode_return", "success": "success_once"}
            means = {
                key: np.nansum(log[name] * log["episodes"]) / episodes for key, name in labels.items() if name in log
            }
            self._bar.set_postfix({key: f"{mean:.2f}" for key, mean in means.items()}, refresh=False)
        self._bar.update(int(log["env_steps"][-1]) - self._bar.n)
        for name in (_WARNINGS.keys() & log.keys()) - self._warned:
            if log[name].any() and self.trainer.is_primary:
                self._warned.add(name)
                warnings.warn(f"{_WARNINGS[name]}. See {name} in metrics.csv.", stacklevel=1)


def _takes_policy(callback: Callable | None) -> bool:
    with contextlib.suppress(TypeError, ValueError, KeyError):  # None, or a built-in without a signature
        return inspect.signature(callback).parameters["policy"].default in (inspect.Parameter.empty, None)  # type: ignore[arg-type]
    return False
