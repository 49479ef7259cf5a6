"""Training one wave, with its checkpoints, and evaluating it."""

import contextlib
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

import fenv

from ..agent import without_envs
from ..storage import checkpoints, resuming, runs
from ..storage.checkpoints import Arrays, Checkpoint, under
from ..storage.metrics import Log, rows_of, without_missing
from ..storage.tracking import TrackedRun, Tracker
from ..training import scoring
from ..training.loop import Loop
from ..training.programs import AXIS, Members, Population
from ..training.trainer import Trainer
from ..waiting import saying
from .pbt import PopulationBasedTraining
from .plan import Plan, is_finished, member_log
from .waves import Member, Wave


class Reporter(NamedTuple):
    """None of this changes a result. `seconds` lie between checkpoints. `group` and `prefix` name W&B's runs."""

    seconds: float
    progress: bool
    callback: Callable | None
    tracker: Tracker
    group: str
    prefix: str = ""


def trainer_of(wave: Wave, pbt: PopulationBasedTraining | None) -> Trainer:
    agents = jax.tree.map(lambda *values: _stacked(values), *(slot.agent for slot in wave.slots))
    columns = zip(*(jax.tree.leaves(slot.env) for slot in wave.slots), strict=True)
    swept = {index: _stacked(column) for index, column in enumerate(columns) if index in wave.swept_env_leaves}
    mesh = Mesh(np.array(jax.local_devices()[: wave.num_devices]), (AXIS,)) if wave.num_devices > 1 else None
    seeds = np.array([slot.seed for slot in wave.slots], np.int32)
    return Trainer(agents, wave.members[0].env, mesh, seeds, swept, pbt)


def _stacked(values: Any) -> np.ndarray:
    # A Python float takes on the precision of what it meets, which is float32.
    return np.array(values, np.float32 if any(isinstance(value, float) for value in values) else None)


def play(members: Members, population: Population, deterministic: bool, *batch: int) -> fenv.Evaluation:
    def one(env: fenv.Env, seed: jax.Array, own: Population, _: None) -> tuple[fenv.Evaluation, None]:
        return scoring.play(env, own.agent.policy(own.state, deterministic), seed, *batch), None

    return members.each(one, population)[0]


class WaveLoop(Loop):
    def __init__(self, wave: Wave, plan: Plan, pbt: PopulationBasedTraining | None, seconds: float = math.inf):
        super().__init__(trainer_of(wave, pbt), seconds)
        self.wave = wave
        self._plan = plan
        self._chunks: list[Log] = []

    def finish(self, folder: Path | None, bar: tqdm, reporter: Reporter) -> Arrays:
        """Train and evaluate, or read what of that `folder` holds. Returns what the wave's last checkpoint has."""
        self._folder, self._bar, self._callback = folder, bar, reporter.callback
        self.is_shown = reporter.progress
        stored = folder and runs.newest_checkpoint(folder, self._plan.base_of(self.wave.members[0].number), True)
        if folder:
            checkpoints.set_aside_after(folder, stored.env_steps if stored else 0)
        self.start_at(0, 0)
        if stored:
            self._restore_log(stored)
        if stored and is_finished(stored):
            return stored.arrays
        with contextlib.ExitStack() as stack:
            members = enumerate(self.wave.members if reporter.tracker.project else ())
            with saying("Connecting to W&B", self.is_shown):
                self._tracked = [stack.enter_context(self._tracking(reporter, *pair)) for pair in members]
            with saying("Compiling the first reset", self.is_shown):
                self.population = self._restore(stored) if stored else self.trainer.init()
            self.train()
            with saying("Evaluating", self.is_shown):
                arrays = self._evaluated()
            if folder:  # one step on, so that it never overwrites the last checkpoint
                checkpoints.save(folder, self.env_steps + 1, arrays, keep=1)
            for place, tracked in enumerate(self._tracked):
                tracked.summarize({} if arrays["population.diverged"][place] else self._plan.scores_in(arrays, place))
        return arrays

    def _tracking(
        self, reporter: Reporter, place: int, member: Member
    ) -> contextlib.AbstractContextManager[TrackedRun]:
        name = f"{reporter.prefix}point{member.number // len(self._plan.seeds)}-seed{member.seed}"
        rows = rows_of(member_log(self._log, place)) if self.done else []
        return reporter.tracker.run(self._plan.run_of(member.number), name, rows, reporter.group)

    def _evaluated(self) -> Arrays:
        learnt = jax.device_get(self.population.replace(state=without_envs(self.population.state)))
        del self.population  # the next wave needs the device
        policy = jax.vmap(lambda agent, state: agent.policy(state))(learnt.agent, learnt.state)
        arrays = checkpoints.to_arrays({"population": learnt, "log": self._log, "policy": policy})
        return arrays | self._play(learnt, self.trainer.seeds)

    def evaluate(self, arrays: Arrays, seed: int | None = None) -> Arrays:
        """The policies in `arrays`, which `finish` returned, on their own episodes or those of another seed."""
        learnt = self._population_in(Checkpoint(Path("waves"), arrays), without_envs(self.trainer.shapes.state))
        seeds = self.trainer.seeds if seed is None else np.full_like(self.trainer.seeds, seed)
        return self._play(jax.device_get(learnt), seeds)

    def _play(self, learnt: Population, seeds: np.ndarray) -> Arrays:
        agent, env = self.trainer.agent, self.trainer.env
        # An evaluation drives its own compiled steps, which `shard_map` cannot hold, so it uses one device.
        members = Members(env, self.trainer.env_leaves, seeds, mesh=None)
        play_batch = functools.partial(play, members, learnt, not self._plan.stochastic)
        size = agent.batch_shape(env)[1] if env.unwrapped.num_envs else None
        envs = [member.env for member in self.wave.members]
        return checkpoints.to_arrays({"evaluation": scoring.play_all(play_batch, envs, self._plan.eval_episodes, size)})

    def report(self, log: Log) -> None:
        self._chunks.append(log)
        self._bar.update(len(log["seconds"]) * self.batch * len(self.wave.members))
        for place, tracked in enumerate(self._tracked):
            tracked.add(rows_of(member_log(log, place)))
        for place, member in enumerate(self.wave.members if self._callback else ()):
            point = self._plan.points[member.number // len(self._plan.seeds)]
            for row in rows_of(member_log(log, place)):
                self._callback({"member": member.number, **point, "seed": member.seed, **without_missing(row)})  # type: ignore[misc]

    def save(self) -> None:
        if self._folder:
            state = resuming.storable(self.population.state, self.trainer.env.is_pure)
            arrays = checkpoints.to_arrays({"population": self.population.replace(state=state), "log": self._log})
            checkpoints.save(self._folder, self.env_steps, arrays)

    @property
    def _log(self) -> Log:
        self._chunks = [jax.tree.map(lambda *pieces: np.concatenate(pieces), *self._chunks)]
        return self._chunks[0]

    def _restore_log(self, stored: Checkpoint) -> None:
        log = under("log.", stored.arrays)
        self._chunks = [log]
        self.start_at(len(log["seconds"]), float(log["seconds"][-1]))
        self._bar.total -= self.env_steps * len(self.wave.members)  # it shows what is left to train

    def _population_in(self, stored: Checkpoint, state: Any) -> Population:
        # A setting that is newer than the checkpoint has the sweep's value.
        stored = stored._replace(arrays=checkpoints.to_arrays({"population.agent": self.trainer.agent}) | stored.arrays)
        return stored.read("population", self.trainer.shapes.replace(state=state))

    def _restore(self, stored: Checkpoint) -> Population:
        shapes, is_pure = self.trainer.shapes.state, self.trainer.env.is_pure
        state, missing = resuming.restored(stored, "population.state", shapes, is_pure)
        population = self._population_in(stored, None).replace(state=state)
        return self.trainer.restart(self.trainer.spread(population), missing)
