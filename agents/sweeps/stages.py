"""A stage of a sweep is members that train in waves, into one folder: the search, and then its confirmation."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import jax

import fenv

from ..agent import without_envs
from ..grouping import group_by
from ..settings import to_json
from ..storage import identity
from ..storage.checkpoints import Arrays, Checkpoint
from ..storage.config import RunConfig, description_of
from ..training.loop import progress_bar
from . import waves
from .members import agent_at
from .pbt import PopulationBasedTraining
from .plan import Plan, wave_folder
from .results import SweepResult
from .running import Reporter, WaveLoop
from .space import Point, condition_key, key_of
from .waves import Member, Wave


@dataclasses.dataclass(frozen=True)
class Stage:
    plan: Plan
    members: list[Member]
    waves: list[Wave] = dataclasses.field(default_factory=list)
    earlier: Sequence[Wave] = ()  # whose programs it reuses
    pbt: PopulationBasedTraining | None = None

    @classmethod
    def of(cls, plan: Plan, members: list[Member], size_of: Callable, earlier: Sequence[Wave] = ()) -> Self:
        """This fills in the plan's runs and waves. `size_of` gives the wave size of a group of like members."""
        groups = waves.grouped(members)
        first = set(plan.rounds[0] if plan.rounds else range(len(members)))
        sizes = [size_of([member for member in group if member.number in first]) for group in groups]
        runs, run_of_member = list[RunConfig](), dict[int, int]()
        for group in groups:
            for alike, run in _runs_of(group):
                run_of_member |= dict.fromkeys((member.number for member in alike), len(runs))
                runs.append(run)
        run_of_point = [run_of_member[member.number] for member in members[:: len(plan.seeds)]]
        return cls(plan._replace(runs=runs, run_of_point=run_of_point), members, earlier=earlier).in_waves(sizes)

    def in_waves(self, sizes: list[int]) -> Self:
        groups = list(zip(waves.grouped(self.members), sizes, strict=True))
        rounds = map(set, self.plan.rounds or [list(range(len(self.members)))])
        schedule = [
            wave
            for among in rounds
            for group, size in groups
            for wave in waves.waves_of(group, size, self.earlier, among)
        ]
        waves.check_curricula(schedule)
        numbers = [[member.number for member in wave.members] for wave in schedule]
        return dataclasses.replace(self, plan=self.plan._replace(wave_sizes=sizes, waves=numbers), waves=schedule)

    def in_rounds(self, rounds: list[list[int]]) -> Self:
        return dataclasses.replace(self, plan=self.plan._replace(rounds=rounds)).in_waves(self.plan.wave_sizes)

    def loop(self, index: int, seconds: float = math.inf) -> WaveLoop:
        return WaveLoop(self.waves[index], self.plan, self.pbt, seconds)

    def train(self, folder: Path | None, reporter: Reporter, finished: Sequence[Arrays] = ()) -> SweepResult:
        """Train and evaluate the waves after those that are `finished`, as far as `folder` does not hold them yet."""
        loops = {index: self.loop(index, reporter.seconds) for index in range(len(finished), len(self.waves))}
        steps = sum(loop.batch * loop.total * len(loop.wave.members) for loop in loops.values())
        with progress_bar(steps, 0, reporter.progress) as bar:
            arrays = [loop.finish(folder and wave_folder(folder, i), bar, reporter) for i, loop in loops.items()]
        return SweepResult(self.plan, [*finished, *arrays], folder, self._policy_of)

    def _policy_of(self, number: int, point: Point, checkpoint: Checkpoint, deterministic: bool) -> fenv.Policy:
        member = self.members[number]
        return agent_at(member.agent, point).policy(checkpoint.read("state", _state_shapes(member)), deterministic)


def _runs_of(group: list[Member]) -> list[tuple[list[Member], RunConfig]]:
    """A run for the members that differ only in their seeds and their points' own settings."""
    traced: dict[str, RunConfig] = {}
    runs = []
    for alike in group_by(group, lambda member: condition_key(member.point, "agent")):
        _, point, _, agent, env, start = member = alike[0]
        # Envs that share a program differ only in their values, so their code is traced once.
        if run := traced.get(code := key_of(point, "agent", "env")):
            run = run._replace(
                settings={name: to_json(getattr(agent, name)) for name in run.settings},
                env_id=start.origin["env_id"],
                env_options=start.origin["env_options"],
                observation_space=env.observation_space,
                action_space=env.action_space,
                env_description=description_of(env),
                env_identity=run.env_identity.with_values(identity.values_of(env)),
            )
        else:
            run = traced[code] = RunConfig.of(agent, env, _state_shapes(member), **start.origin)
        runs.append((alike, run))
    return runs


def _state_shapes(member: Member) -> Any:
    return jax.eval_shape(lambda: without_envs(member.agent.init(member.env, jax.random.key(0))))
