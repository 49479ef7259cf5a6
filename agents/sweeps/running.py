"""Training one wave, with its checkpoints, and evaluating it."""

import dataclasses
import functools
import math
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

import fenv

from ..agent import Metrics, without_envs
from ..storage import checkpoints, resuming, runs
from ..storage.checkpoints import Checkpoint
from ..training.loop import Log, Loop
from ..training.scoring import play_all, summarize
from . import programs
from .population import Population, PopulationBasedTraining
from .programs import Members
from .results import Outcome
from .space import Point, agent_at
from .waves import Wave


class WaveLoop(Loop):
    def __init__(self, wave: Wave, pbt: PopulationBasedTraining | None, episodes: int, checkpoint_seconds: float):
        _, agent, env, _ = wave.members[0]
        super().__init__(agent, env, checkpoint_seconds)
        self.wave, self._pbt, self._episodes, self._chunks = wave, pbt, episodes, list[Log]()
        self._members, self._agents = Members.of(wave), programs.stacked_agents(wave)
        self._eval_size = agent.batch_shape(env)[1] if env.unwrapped.num_envs else None

    def check(self) -> Population:
        """The shapes. This raises what training would on being traced, without compiling or running anything."""
        shapes = programs.init.eval_shape(self._members, self._agents)
        programs.advance.trace(self._members, self._pbt, _with(shapes, buffer=None), shapes.state.buffer, 1)
        return shapes

    def finish(self, folder: Path | None, bar: tqdm) -> None:
        """Train and evaluate, or read what of that `folder` holds. Only the host keeps the result."""
        self._folder, self._bar = folder, bar
        stored = folder and runs.newest_checkpoint(folder, self._members.env.observation_space)
        if folder:
            checkpoints.set_aside_after(folder, stored.env_steps if stored else 0)
        self.start_at(0, 0)
        self._population = self._restore(stored) if stored else fenv.run(programs.init, self._members, self._agents)
        self.train()
        self._population = jax.device_get(_with(self._population, rollout=None, episodes=None, buffer=None))
        if stored and "evaluation.returns" in stored.arrays:
            names = (f"evaluation.{field.name}" for field in dataclasses.fields(fenv.Evaluation))
            self._evaluation = fenv.Evaluation(*map(stored.arrays.get, names))  # type: ignore[arg-type]
            return
        play = functools.partial(programs.play, self._members, self._population)
        self._evaluation = play_all(play, [member.env for member in self.wave.members], self._episodes, self._eval_size)
        self.save(evaluation=self._evaluation)

    def outcome(self, row: int, point: Point, metric: str) -> Outcome:
        member, own = self.wave.members[row], lambda leaf: leaf[row]
        metrics = {name: values[:, row] if values.ndim > 1 else values for name, values in self._log.items()}
        if self._pbt:
            point = {name: float(f"{metrics[f'setting/{name}'][-1]:.6g}") for name in point}
        scores = {} if self._population.diverged[row] else summarize(jax.tree.map(own, self._evaluation))
        agent, state = agent_at(member.agent, point), jax.tree.map(own, self._population.state)
        return Outcome(point, member.seed, agent, state, metrics, scores, scores.get(metric, math.nan))

    def advance(self, count: int) -> Metrics:
        inputs = _with(self._population, buffer=None), self._population.state.buffer, count
        self._population, metrics = fenv.run(programs.advance, self._members, self._pbt, *inputs)
        return metrics

    def report(self, log: Log) -> None:
        self._chunks.append(log)
        self._bar.update((count := len(log["seconds"])) * self.batch * len(self.wave.members))
        for update in range(self.done - count + 1, min(self.done + 1, self.total)) if self._pbt else ():
            every = self._pbt.every  # type: ignore[union-attr]
            if update % every == 0 and np.count_nonzero(self._log["episodes"][update - every : update].sum(0)) < 2:
                warnings.warn(
                    "A selection copied nothing, since too few episodes had ended. Raise pbt_every.", stacklevel=1
                )

    def save(self, **results: Any) -> None:
        if self._folder:
            state = resuming.storable(self._population.state, self._members.env.is_pure)
            arrays = checkpoints.to_arrays(
                {"population": self._population.replace(state=state), "log": self._log, **results}
            )
            # The evaluated wave is filed one step on, so that it never overwrites the last checkpoint.
            checkpoints.save(self._folder, self.done * self.batch + bool(results), arrays, keep=1 if results else 2)

    @property
    def _log(self) -> Log:
        if len(self._chunks) > 1:
            self._chunks = [jax.tree.map(lambda *pieces: np.concatenate(pieces), *self._chunks)]
        return self._chunks[0]

    def _restore(self, stored: Checkpoint) -> Population:
        log = {name.removeprefix("log."): values for name, values in stored.arrays.items() if name.startswith("log.")}
        self.start_at(len(log["seconds"]), float(log["seconds"][-1]))
        self._chunks = [log | {"env_steps": self.batch * np.arange(1, self.done + 1, dtype=np.int64)}]
        self._bar.update(self.done * self.batch * len(self.wave.members))
        # A setting that is newer than the checkpoint has the sweep's value.
        stored = stored._replace(arrays=checkpoints.to_arrays({"population.agent": self._agents}) | stored.arrays)
        shapes = programs.init.eval_shape(self._members, self._agents)
        learnt = shapes.replace(state=without_envs(shapes.state))
        population = checkpoints.from_arrays(stored, {"population": learnt})["population"]
        if self.done == self.total:
            return population
        state, missing = resuming.restored(stored, "population.state", shapes.state, self._members.env.is_pure)
        fresh = fenv.run(programs.restart, self._members, population.agent, state.key, missing) if missing else {}
        population = population.replace(state=state.replace(**fresh))
        return jax.jit(Members.spread)(self._members, population) if self._members.mesh else population


def _with(population: Population, **fields: Any) -> Population:
    return population.replace(state=population.state.replace(**fields))
