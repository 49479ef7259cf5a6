"""The loop of a run and of a sweep: chunks of about half a second, since nothing can interrupt a running XLA loop."""

import abc
import contextlib
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

import fenv

from ..networks.actor import actor_in
from ..networks.observations import parts_of
from ..storage.config import RunConfig
from ..storage.metrics import Log
from ..waiting import saying
from .programs import MAX_CHUNK, Population
from .trainer import Trainer

_CHUNK_SECONDS = 0.5
_TRAINING_PER_SAVING = 9  # so that saving takes at most a tenth of the time


def progress_bar(total: int, initial: int, shown: bool) -> tqdm:
    pause = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 10
    return tqdm(total=total, initial=initial, unit=" steps", unit_scale=True, mininterval=pause, disable=not shown)


class Loop(abc.ABC):
    """However `train` ends, the last whole chunk is saved. `done`, `saved` and `total` count updates."""

    population: Population
    is_shown = False

    def __init__(self, trainer: Trainer, checkpoint_seconds: float):
        self.trainer = trainer
        self.batch = math.prod(trainer.agent.batch_shape(trainer.env))
        self.total = trainer.agent.num_updates(trainer.env)
        self.signals = Signals()
        self.is_stopped = False
        self._interval = self._checkpoint_seconds = checkpoint_seconds
        self.start_at(0, 0.0)

    def start_at(self, done: int, seconds: float) -> None:
        self.done = self.saved = done
        self._origin, self.saved_at = time.monotonic() - seconds, time.monotonic()

    @property
    def env_steps(self) -> int:
        return self.done * self.batch

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    def check(self, population: Population, log: Log) -> None:  # noqa: B027
        """Raise to discard the chunk that gave these."""

    @abc.abstractmethod
    def report(self, log: Log) -> None: ...

    @abc.abstractmethod
    def save(self) -> None: ...

    def next_pause(self) -> int:
        """The update at which a chunk must end."""
        return self.total

    def save_on_error(self) -> None:
        # The error that stopped training says more than a full disk, or a buffer that the failed chunk took.
        with contextlib.suppress(OSError, RuntimeError):
            self._save_once()

    def train(self) -> None:
        with self.signals.deferred():
            try:
                self._run_chunks()
            except BaseException:
                self.save_on_error()
                raise

    def _run_chunks(self) -> None:
        count, is_first = 1, True
        while self.done < self.total and not self.is_stopped:
            count, before = min(count, self.next_pause() - self.done), self.seconds
            with saying(
                "Compiling, and training the first update" if is_first else "Training", self.is_shown, soon=is_first
            ):
                population, metrics = self.trainer.advance(self.population, count)
            is_first = False
            log = {name: np.asarray(values)[:count].copy() for name, values in metrics.items()}
            self.check(population, log)
            self.population = population
            log["env_steps"] = self.batch * (self.done + np.arange(1, count + 1, dtype=np.int64))
            log["seconds"] = np.linspace(before, self.seconds, count + 1)[1:].round(3)
            pace = int(np.clip(_CHUNK_SECONDS * count / (self.seconds - before + 1e-6), 1, MAX_CHUNK))
            self.done += count
            self.report(log)

            is_due: int = time.monotonic() - self.saved_at > self._interval or self.done == self.total
            count, is_due, is_stopped, received = self.trainer.max_over_processes(
                pace, is_due, self.is_stopped, self.signals.received
            )
            self.is_stopped = bool(is_stopped)
            if is_due or is_stopped or received:
                self._save_once()
                self.trainer.max_over_processes(0)  # no process may leave before the checkpoint is whole
            raise_signal(received)

    def _save_once(self) -> None:
        if self.saved < self.done:
            started = time.monotonic()
            self.save()
            self.saved, self.saved_at = self.done, time.monotonic()
            if self._checkpoint_seconds:  # 0 asks for every chunk
                self._interval = max(self._checkpoint_seconds, _TRAINING_PER_SAVING * (self.saved_at - started))


def announce(first_line: str, run: RunConfig, env: fenv.Env, policy: Any, is_shown: bool) -> None:
    """Say what a user should know before training starts. An unused GPU gets a warning in any case."""
    lines, actor = [first_line, fenv.describe_devices(env)], actor_in(policy)
    if run.preset:
        lines.append(f"Settings: {run.preset}")
    if run.not_carried_over:
        lines.append(f"Not carried over: {'; '.join(run.not_carried_over)}")
    if actor and (unread := {part.name for part in parts_of(env.observation_space)} - set(actor.normalizers)):
        lines.append(f"No network reads {sorted(unread)}. See actor_keys and critic_keys.")
    if is_shown:
        print(*lines, sep="\n", file=sys.stderr)


class Signals:
    """Ctrl-C and SIGTERM, held back until a chunk can be saved. `received` is the number of the one that came, or 0."""

    def __init__(self) -> None:
        self.received, self._is_deferring = 0, True

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """A second Ctrl-C ends the process. In a notebook, where that would lose the kernel, it raises as usual."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        raise_signal(self.received)  # one that came after the last chunk

    @contextlib.contextmanager
    def immediate(self) -> Iterator[None]:
        """For work that is not worth waiting for."""
        self._is_deferring = False
        try:
            raise_signal(self.received)
            yield
        except Exception:
            raise_signal(self.received)  # within a simulator's step, XLA has turned it into an error of its own
            raise
        finally:
            self._is_deferring = True

    def _receive(self, number: int, _: object) -> None:
        self.received = max(self.received, number)
        signal.signal(signal.SIGINT, signal.default_int_handler if "ipykernel" in sys.modules else signal.SIG_DFL)
        raise_signal(0 if self._is_deferring else number)


def raise_signal(number: int) -> None:
    """Do what a signal asked for. 0 is none."""
    if number:
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
