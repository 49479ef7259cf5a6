"""A stage of a sweep is members that train in waves, into one folder: the search, and then its confirmation."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import fenv

from ..storage import checkpoints
from ..storage.checkpoints import Arrays
from ..training.loop import progress_bar
from . import waves
from .members import agent_at
from .pbt import PopulationBasedTraining
from .plan import Plan, wave_folder
from .planning import state_shapes
from .results import SweepResult
from .running import WaveLoop, trainer_of
from .space import Point
from .waves import Member, Wave


@dataclasses.dataclass(frozen=True)
class Stage:
    plan: Plan
    members: list[Member]
    waves: list[Wave]
    is_stored: bool
    earlier: Sequence[Wave]
    pbt: PopulationBasedTraining | None = None

    @classmethod
    def of(cls, plan: Plan, members: list[Member], is_stored: bool, earlier: Sequence[Wave] = ()) -> Self:
        """In waves of the plan's sizes. Those that can reuse the program of an `earlier` one do."""
        groups = zip(waves.grouped(members), plan.wave_sizes, strict=True)
        schedule = [wave for group, size in groups for wave in waves.waves_of(group, size, earlier)]
        waves.check_curricula(schedule)
        numbers = [[member.number for member in wave.members] for wave in schedule]
        return cls(plan._replace(waves=numbers), members, schedule, is_stored, earlier)

    def replanned(self, **changes: Any) -> Self:
        return self.of(self.plan._replace(**changes), self.members, self.is_stored, self.earlier)

    def shapes(self) -> Any:
        """Of the first wave's population. This raises what training would, before anything is written."""
        return trainer_of(self.waves[0], self.pbt).shapes

    def train(self, folder: Path | None, seconds: float, progress: bool, callback: Callable | None) -> SweepResult:
        """Train and evaluate whatever `folder` does not hold yet, with a checkpoint after so many `seconds`."""
        loops = [WaveLoop(wave, self.pbt, seconds) for wave in self.waves]
        with progress_bar(sum(loop.batch * loop.total * len(loop.wave.members) for loop in loops), 0, progress) as bar:
            arrays = [
                loop.finish(self.plan, folder and wave_folder(folder, index), bar, callback)
                for index, loop in enumerate(loops)
            ]
        return SweepResult(self.plan, arrays, folder, functools.partial(_live_policy, self.members))

    def evaluate(self, index: int, arrays: Arrays, seed: int | None = None) -> fenv.Evaluation:
        """A finished wave's episodes, from its `arrays`: the same again, or those of another `seed`."""
        return WaveLoop(self.waves[index], self.pbt).evaluate_again(self.plan, arrays, seed)


def _live_policy(members: list[Member], number: int, point: Point, checkpoint: Any, deterministic: bool) -> fenv.Policy:
    state = checkpoints.from_arrays(checkpoint, {"state": state_shapes(members[number])})["state"]
    return agent_at(members[number].agent, point).policy(state, deterministic)
