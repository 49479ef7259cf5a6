"""Training one wave in chunks, with checkpoints between them, and evaluating it."""

import contextlib
import dataclasses
import time
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

import fenv

from ..storage import checkpoints
from ..storage.checkpoints import Checkpoint
from ..storage.runs import learnt
from ..training.chunks import deferred_signals, next_count, raise_signal
from ..training.scoring import evaluation_batch
from . import programs
from .evolution import Evolution, Population
from .programs import Members
from .waves import Wave

_LOG = "log."


@dataclasses.dataclass(frozen=True)
class Finished:
    """On the host, and without envs. The arrays of `log` are `[updates, members]`, but for `seconds`."""

    population: Population
    log: dict[str, np.ndarray]
    evaluation: fenv.Evaluation


class WaveRun:
    def __init__(self, wave: Wave, evolution: Evolution | None, shelf: Path | None, episodes: int):
        self.wave, self._evolution, self._shelf, self._episodes = wave, evolution, shelf, episodes
        self._members, self._settings = Members.of(wave), programs.stacked_settings(wave)
        env, ppo = wave.members[0].env, wave.members[0].ppo
        self._batch = ppo.batch_shape(env)[1] if env.unwrapped.num_envs else evaluation_batch(env, episodes)
        self._chunks: list[dict[str, np.ndarray]] = []

    def check(self) -> None:
        """Raise what tracing would, without compiling or running anything."""
        programs.advance.trace(
            self._members, self._evolution, programs.init.eval_shape(self._members, self._settings), 1
        )

    def finish(self, bar: tqdm, checkpoint_seconds: float) -> Finished:
        stored = checkpoints.newest(self._shelf) if self._shelf else None
        if self._shelf:
            checkpoints.set_aside_after(self._shelf, stored.env_steps if stored else 0)
        if stored:
            log = {name.removeprefix(_LOG): values for name, values in stored.arrays.items() if name.startswith(_LOG)}
            self._chunks = [{checkpoints.unquoted(name): values for name, values in log.items()}]
            bar.update(self._done * self.wave.batch * len(self.wave.members))
        if stored and "evaluation.returns" in stored.arrays:
            return self._restore_finished(stored)
        population = fenv.run(programs.init, self._members, self._settings)
        population = self._restore(stored, population) if stored else population
        population, evaluation = self._train(population, bar, checkpoint_seconds)
        self._save(population=_without_envs(population), evaluation=evaluation)
        return Finished(jax.device_get(_without_envs(population)), self._log(), jax.device_get(evaluation))

    @property
    def _done(self) -> int:
        return sum(len(chunk["seconds"]) for chunk in self._chunks)

    def _log(self) -> dict[str, np.ndarray]:
        self._chunks = [jax.tree.map(lambda *pieces: np.concatenate(pieces), *self._chunks)]
        return self._chunks[0]

    def _train(
        self, population: Population, bar: tqdm, checkpoint_seconds: float
    ) -> tuple[Population, fenv.Evaluation]:
        """Train to the end, and evaluate. However that ends, the last whole chunk is saved."""
        count, saved_at, saved = 1, time.monotonic(), self._done
        origin = saved_at - (self._chunks[-1]["seconds"][-1] if self._chunks else 0)
        try:
            with deferred_signals() as signals:
                while (left := self.wave.num_updates - self._done) > 0:
                    count, before = min(count, left), time.monotonic() - origin
                    population, metrics = fenv.run(programs.advance, self._members, self._evolution, population, count)
                    seconds = np.linspace(before, time.monotonic() - origin, count + 1)[1:]
                    chunk = {name: np.asarray(values)[:count].copy() for name, values in metrics.items()}
                    self._chunks.append(chunk | {"seconds": seconds})
                    bar.update(count * self.wave.batch * len(self.wave.members))
                    count = next_count((seconds[-1] - before) / count)
                    if time.monotonic() - saved_at > checkpoint_seconds:
                        saved = self._done
                        self._save(population=self._storable(population))
                        saved_at = time.monotonic()
                    raise_signal(max(signals, default=0))
            return population, fenv.run(programs.evaluate, self._members, population, self._episodes, self._batch)
        except BaseException:
            if self._done > saved:
                with contextlib.suppress(OSError):  # the error that stopped the wave says more
                    self._save(population=self._storable(population))
            raise

    def _storable(self, population: Population) -> Population:
        return population if self._members.env.is_pure else _without_envs(population)

    def _save(self, **trees: Any) -> None:
        if self._shelf:
            arrays = checkpoints.to_arrays(trees | {_LOG.rstrip("."): self._log()})
            # The finished wave is filed one step on, so that it never overwrites the last checkpoint.
            is_finished = "evaluation" in trees
            checkpoints.save(self._shelf, self._done * self.wave.batch + is_finished, arrays, 1 if is_finished else 2)

    def _restore(self, stored: Checkpoint, fresh: Population) -> Population:
        if self._members.env.is_pure:
            population = checkpoints.from_arrays(stored, {"population": fresh})["population"]
            return (
                jax.device_put(population, jax.tree.map(lambda leaf: leaf.sharding, fresh))
                if self._members.mesh
                else population
            )
        warnings.warn("A simulator cannot be stored, so the simulator restarted with new episodes.", stacklevel=1)
        population = checkpoints.from_arrays(stored, {"population": _without_envs(fresh)})["population"]
        state = population.state.replace(rollout=fresh.state.rollout, episodes=fresh.state.episodes)
        return fenv.run(programs.restart, self._members, population.replace(state=state))

    def _restore_finished(self, stored: Checkpoint) -> Finished:
        population = programs.init.eval_shape(self._members, self._settings)
        evaluation = programs.evaluate.eval_shape(self._members, population, self._episodes, self._batch)
        trees = checkpoints.from_arrays(stored, {"population": _without_envs(population), "evaluation": evaluation})
        return Finished(jax.device_get(trees["population"]), self._log(), jax.device_get(trees["evaluation"]))


def _without_envs(population: Population) -> Population:
    return population.replace(state=learnt(population.state))
