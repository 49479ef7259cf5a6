"""A stage of a sweep is members that train in waves, into one folder: the search, and then its confirmation."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

import fenv

from ..agent import without_envs
from ..grouping import group_by
from ..settings import to_json
from ..storage import checkpoints, identity, migrations, resuming
from ..storage.checkpoints import Checkpoint
from ..storage.config import RunConfig, description_of
from ..storage.identity import Differences
from ..training.loop import progress_bar
from . import waves
from .members import agent_at
from .pbt import PopulationBasedTraining
from .plan import Plan, is_finished, wave_folder
from .results import SweepResult
from .running import WaveLoop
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
        sizes = [size_of(group) for group in groups]
        runs, run_of_member = list[RunConfig](), dict[int, int]()
        for group in groups:
            for alike, run in _runs_of(group):
                run_of_member |= dict.fromkeys((member.number for member in alike), len(runs))
                runs.append(run)
        run_of_point = [run_of_member[member.number] for member in members[:: len(plan.seeds)]]
        return cls(plan._replace(runs=runs, run_of_point=run_of_point), members, earlier=earlier).in_waves(sizes)

    def in_waves(self, sizes: list[int]) -> Self:
        groups = zip(waves.grouped(self.members), sizes, strict=True)
        schedule = [wave for group, size in groups for wave in waves.waves_of(group, size, self.earlier)]
        waves.check_curricula(schedule)
        numbers = [[member.number for member in wave.members] for wave in schedule]
        return dataclasses.replace(self, plan=self.plan._replace(wave_sizes=sizes, waves=numbers), waves=schedule)

    def loop(self, index: int) -> WaveLoop:
        return WaveLoop(self.waves[index], self.plan, self.pbt)

    def train(self, folder: Path | None, seconds: float, progress: bool, callback: Callable | None) -> SweepResult:
        """Train and evaluate whatever `folder` does not hold yet, with a checkpoint after so many `seconds`."""
        loops = [WaveLoop(wave, self.plan, self.pbt, seconds) for wave in self.waves]
        with progress_bar(sum(loop.batch * loop.total * len(loop.wave.members) for loop in loops), 0, progress) as bar:
            arrays = [loop.finish(folder and wave_folder(folder, i), bar, callback) for i, loop in enumerate(loops)]
        return SweepResult(self.plan, arrays, folder, self._policy_of)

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


def differences(stored: Plan, stage: Stage, folder: Path) -> Differences:
    """Apart from the points' own settings, which `search_differences` has, members of one run are alike."""
    changed = stored.search_differences(stage.plan)
    for number in () if changed else {run: number for number, run in enumerate(stage.plan.run_of_point)}.values():
        member = number * len(stored.seeds)
        old, new = stored.run_of(member), stage.plan.run_of(member)
        if any("weights" not in old.teachers.get(name, {}) for name in new.teachers):
            old = resuming.with_teachers_of(stored.checkpoint_of(folder, member), old)
        new = resuming.with_kept_defaults(new, old)
        old = migrations.comparable(old, new, stored.points[number])
        changed |= resuming.differences(old, new, type(stage.members[member].agent))
    return changed


def is_same(stage: Stage, folder: Path) -> bool:
    """Whether the same words began the sweep in `folder`."""
    stored = Plan.read(folder)
    return bool(stored and all(run.is_env_known for run in stored.runs) and not differences(stored, stage, folder))


def resumed(stage: Stage, stored: Plan, folder: Path) -> Stage:
    """`stage`, in the stored sweep's waves."""
    resuming.refuse(folder, differences(stored, stage, folder))
    if len(stored.wave_sizes) == len(stage.plan.wave_sizes):
        stage = stage.in_waves(stored.wave_sizes)
    if stage.plan.waves != stored.waves:
        resuming.refuse(folder, {"the grouping of members into waves": (stored.waves, stage.plan.waves)})
    for wave in stage.waves:
        agent, env = wave.members[0].agent, wave.members[0].env
        if env.unwrapped.num_envs not in (None, needed := wave.size * agent.batch_shape(env)[1]):
            resuming.refuse(folder, {"the simulator's envs, which max_members sets,": (needed, env.unwrapped.num_envs)})
    has_every_wave = all(checkpoints.finished(wave_folder(folder, index)) for index in range(len(stored.waves)))
    if any((folder / name).exists() for name in ("best", "results.csv")) and not has_every_wave:
        raise FileNotFoundError(
            f"Cannot resume {folder}: it has results, but not every wave's checkpoint. Use a new folder."
        )
    return stage


def check_scores(stage: Stage, stored: Plan, folder: Path) -> None:
    """Where an env's code could not be compared whole, a finished wave plays in it again.

    The best member of each condition must score alike, since an edit may touch only one.
    """
    doubted = {
        stage.plan.run_number(member.number)
        for member in stage.members
        if resuming.is_in_doubt(member.env, stored.base_of(member.number), stage.plan.base_of(member.number))
    }
    for index, members in enumerate(stored.waves):
        runs = [stage.plan.run_number(member) for member in members]
        if doubted & set(runs) and (wave := stored.stored_wave(folder, index)) and is_finished(wave):
            again = stage.loop(index).evaluate(wave.arrays)
            means = np.nan_to_num(wave.arrays["evaluation.returns"].mean(axis=-1), nan=-np.inf, posinf=-np.inf)
            for run in doubted & set(runs):
                best = max((row for row, own in enumerate(runs) if own == run), key=means.__getitem__)
                resuming.check_score(folder, stored.scores_in(wave.arrays, best), stored.scores_in(again, best))
            doubted -= set(runs)
