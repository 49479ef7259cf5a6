"""The loop of a run and of a sweep: chunks of about half a second, since nothing can interrupt a running XLA loop."""

import abc
import contextlib
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from ..agent import Agent, Metrics
from .signals import Signals, raise_signal

Log = dict[str, np.ndarray]  # a value for each update
MAX_STALLED_UPDATES = 10
_MAX_CHUNK, _CHUNK_SECONDS = 256, 0.5
_TRAINING_PER_SAVING = 9  # so that saving takes at most a tenth of the time


def repeat(update: Callable[[Any], tuple[Any, Any]], state: Any, count: Any) -> tuple[Any, Any]:
    """Scan `update` a traced number of times, so that chunks of any length share one compilation.

    Only the first `count` rows of the metrics are filled.
    """
    update = jax.jit(update)  # traced once, for the shapes and for the loop
    shapes = jax.eval_shape(update, state)[1]
    log = jax.tree.map(lambda metric: jnp.zeros((_MAX_CHUNK, *metric.shape), metric.dtype), shapes)

    def logged_update(index: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        state, log = carry
        state, metrics = update(state)
        return state, jax.tree.map(lambda column, value: column.at[index].set(value), log, metrics)

    return jax.lax.fori_loop(0, count, logged_update, (state, log))


def is_stalled(metrics: Any, batch: int) -> Any:
    """Whether an update had no valid step, or dropped a gradient step. Too many in a row mean divergence."""
    return (metrics["nonfinite_steps"] == batch) | (metrics.get("nonfinite_gradients", 0) > 0)


def has_nan(tree: Any) -> Any:
    return (
        sum(
            jnp.isnan(leaf).any()
            for leaf in jax.tree.leaves(tree)
            if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        )
        > 0
    )


def progress_bar(total: int, initial: int, shown: bool) -> tqdm:
    pause = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 10
    return tqdm(total=total, initial=initial, unit=" steps", unit_scale=True, mininterval=pause, disable=not shown)


class Loop(abc.ABC):
    """However `train` ends, the last whole chunk is saved. `done`, `saved` and `total` count updates."""

    def __init__(self, agent: Agent, env: Any, checkpoint_seconds: float):
        self.batch, self.total = math.prod(agent.batch_shape(env)), agent.num_updates(env)
        self.signals, self._checkpoint_seconds, self.is_stopped = Signals(), checkpoint_seconds, False
        self._interval = checkpoint_seconds
        self.start_at(0, 0.0)

    def start_at(self, done: int, seconds: float) -> None:
        self.done = self.saved = done
        self._origin, self.saved_at = time.monotonic() - seconds, time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    @abc.abstractmethod
    def advance(self, count: int) -> Metrics:
        """Run `count` updates. If that raises, the state must be as it was."""

    @abc.abstractmethod
    def report(self, log: Log) -> None: ...

    @abc.abstractmethod
    def save(self) -> None: ...

    def next_pause(self) -> int:
        """The update at which a chunk must end."""
        return self.total

    def agree(self, *values: int) -> list[int]:
        """Each value's maximum over the processes that train together."""
        return list(values)

    def rescue(self) -> None:
        # The error that stopped training says more than a full disk, or a buffer that the failed chunk took.
        with contextlib.suppress(OSError, RuntimeError):
            self._save_once()

    def train(self) -> None:
        with self.signals.deferred():
            try:
                self._run_chunks()
            except BaseException:
                self.rescue()
                raise

    def _run_chunks(self) -> None:
        count = 1
        while self.done < self.total and not self.is_stopped:
            count, before = min(count, self.next_pause() - self.done), self.seconds
            log = {name: np.asarray(values)[:count].copy() for name, values in self.advance(count).items()}
            log["env_steps"] = self.batch * (self.done + np.arange(1, count + 1, dtype=np.int64))
            log["seconds"] = np.linspace(before, self.seconds, count + 1)[1:].round(3)
            pace = int(np.clip(_CHUNK_SECONDS * count / (self.seconds - before + 1e-6), 1, _MAX_CHUNK))
            self.done += count
            self.report(log)

            is_due: int = time.monotonic() - self.saved_at > self._interval or self.done == self.total
            count, is_due, is_stopped, signal = self.agree(pace, is_due, self.is_stopped, self.signals.received)
            self.is_stopped = bool(is_stopped)
            if is_due or is_stopped or signal:
                self._save_once()
                self.agree(0)  # no process may leave before the checkpoint is whole
            raise_signal(signal)

    def _save_once(self) -> None:
        if self.saved < self.done:
            started = time.monotonic()
            self.save()
            self.saved, self.saved_at = self.done, time.monotonic()
            if self._checkpoint_seconds:  # 0 asks for every chunk
                self._interval = max(self._checkpoint_seconds, _TRAINING_PER_SAVING * (self.saved_at - started))
