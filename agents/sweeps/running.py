"""Training one wave, with its checkpoints, and evaluating it."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

import fenv

from ..agent import Metrics, without_envs
from ..storage import checkpoints, resuming, runs
from ..storage.checkpoints import Arrays, Checkpoint
from ..storage.metrics import rows_of
from ..training.loop import Log, Loop
from ..training.scoring import play_all
from . import programs
from .plan import Plan
from .population import Population, PopulationBasedTraining
from .programs import Members
from .waves import Wave


class WaveLoop(Loop):
    def __init__(self, wave: Wave, pbt: PopulationBasedTraining | None, checkpoint_seconds: float = math.inf):
        super().__init__(wave.members[0].agent, wave.members[0].env, checkpoint_seconds)
        self.wave, self._pbt, self._chunks = wave, pbt, list[Log]()
        self._members, self._agents = Members.of(wave), programs.stacked_agents(wave)

    @functools.cached_property
    def shapes(self) -> Population:
        """This raises what training would on being traced, without compiling or running anything."""
        shapes = programs.init.eval_shape(self._members, self._agents)
        programs.advance.trace(self._members, self._pbt, _with(shapes, buffer=None), shapes.state.buffer, 1)
        return shapes

    def finish(self, plan: Plan, folder: Path | None, bar: tqdm, callback: Callable | None) -> Arrays:
        """Train and evaluate, or read what of that `folder` holds. Returns what the wave's last checkpoint has."""
        self._plan, self._folder, self._bar, self._callback = plan, folder, bar, callback
        stored = runs.newest_checkpoint(folder, self._members.env.observation_space) if folder else None
        if folder:
            checkpoints.set_aside_after(folder, stored.env_steps if stored else 0)
        self.start_at(0, 0)
        if stored:
            self._restore_log(stored)
        if stored and "evaluation.returns" in stored.arrays:
            return stored.arrays | {"log.env_steps": self._log["env_steps"]}
        self._population = self._restore(stored) if stored else fenv.run(programs.init, self._members, self._agents)
        self.train()

        learnt = jax.device_get(self._population.replace(state=without_envs(self._population.state)))
        del self._population  # the next wave needs the device
        evaluation = self._evaluate(plan, self._members, learnt)
        policy = jax.vmap(lambda agent, state: agent.policy(state))(learnt.agent, learnt.state)
        arrays = checkpoints.to_arrays(
            {"population": learnt, "log": self._log, "evaluation": evaluation, "policy": policy}
        )
        if folder:  # one step on, so that it never overwrites the last checkpoint
            checkpoints.save(folder, self.done * self.batch + 1, arrays, keep=1)
        return arrays

    def evaluate_again(self, plan: Plan, arrays: Arrays, seed: int | None) -> fenv.Evaluation:
        """The policies in `arrays`, which `finish` returned, on their own episodes or those of another seed."""
        learnt = self._population_in(Checkpoint(Path("waves"), arrays), without_envs(self.shapes.state))
        seeds = self._members.seeds if seed is None else np.full_like(self._members.seeds, seed)
        return self._evaluate(plan, self._members.replace(seeds=seeds), jax.device_get(learnt))

    def _evaluate(self, plan: Plan, members: Members, learnt: Population) -> fenv.Evaluation:
        _, agent, env, *_ = self.wave.members[0]
        play = functools.partial(programs.play, members, learnt, not plan.stochastic)
        size = agent.batch_shape(env)[1] if env.unwrapped.num_envs else None
        return play_all(play, [member.env for member in self.wave.members], plan.eval_episodes, size)

    def advance(self, count: int) -> Metrics:
        inputs = _with(self._population, buffer=None), self._population.state.buffer, count
        self._population, metrics = fenv.run(programs.advance, self._members, self._pbt, *inputs)
        return metrics

    def report(self, log: Log) -> None:
        self._chunks.append(log)
        self._bar.update(len(log["seconds"]) * self.batch * len(self.wave.members))
        for place, member in enumerate(self.wave.members if self._callback else ()):
            who = {
                "member": member.number,
                **self._plan.points[member.number // len(self._plan.seeds)],
                "seed": member.seed,
            }
            for row in rows_of({name: values[:, place] if values.ndim > 1 else values for name, values in log.items()}):
                self._callback(who | {name: value for name, value in row.items() if not np.isnan(value)})  # type: ignore[misc]

    def save(self) -> None:
        if self._folder:
            state = resuming.storable(self._population.state, self._members.env.is_pure)
            arrays = checkpoints.to_arrays({"population": self._population.replace(state=state), "log": self._log})
            checkpoints.save(self._folder, self.done * self.batch, arrays)

    @property
    def _log(self) -> Log:
        if len(self._chunks) > 1:
            self._chunks = [jax.tree.map(lambda *pieces: np.concatenate(pieces), *self._chunks)]
        return self._chunks[0]

    def _restore_log(self, stored: Checkpoint) -> None:
        log = {name.removeprefix("log."): values for name, values in stored.arrays.items() if name.startswith("log.")}
        self.start_at(len(log["seconds"]), float(log["seconds"][-1]))
        self._chunks = [log | {"env_steps": self.batch * np.arange(1, self.done + 1, dtype=np.int64)}]
        steps = self.done * self.batch * len(self.wave.members)
        for counter in ("n", "last_print_n", "initial"):  # `update` would count these steps towards the speed
            setattr(self._bar, counter, getattr(self._bar, counter, 0) + steps)

    def _population_in(self, stored: Checkpoint, state: Any) -> Population:
        # A setting that is newer than the checkpoint has the sweep's value.
        stored = stored._replace(arrays=checkpoints.to_arrays({"population.agent": self._agents}) | stored.arrays)
        return checkpoints.from_arrays(stored, {"population": self.shapes.replace(state=state)})["population"]

    def _restore(self, stored: Checkpoint) -> Population:
        population = self._population_in(stored, None)
        state, missing = resuming.restored(stored, "population.state", self.shapes.state, self._members.env.is_pure)
        fresh = fenv.run(programs.restart, self._members, population.agent, state.key, missing) if missing else {}
        population = population.replace(state=state.replace(**fresh))
        return (
            jax.jit(Members.spread, donate_argnums=1)(self._members, population) if self._members.mesh else population
        )


def _with(population: Population, **fields: Any) -> Population:
    return population.replace(state=population.state.replace(**fields))
