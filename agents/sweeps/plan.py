"""sweep.json: what a sweep trains, and in which wave. docs/sweeps.md describes the format."""

import collections
from pathlib import Path
from typing import Any, NamedTuple, Self

import fenv

from ..settings import to_json
from ..storage import runs
from ..storage.checkpoints import Arrays, Checkpoint, under
from ..storage.config import RunConfig
from ..storage.files import read_json, write_json
from ..storage.identity import Differences
from ..storage.metrics import Log, Row
from ..storage.migrations import current_plan
from ..training.scoring import summarize
from .space import Point, env_settings

FORMAT_VERSION = 3
_SEARCH = ("points", "seeds", "search_seed", "pbt_every", "halving", "metric", "stochastic", "eval_episodes")


class Plan(NamedTuple):
    """A member's number is its point's, times the number of seeds, plus its seed's place."""

    points: list[Point]
    seeds: list[int]
    search_seed: int
    pbt_every: int | None
    metric: str
    stochastic: bool
    eval_episodes: int
    shape: list[int]  # of the points
    runs: list[RunConfig] = []  # what points have in common
    run_of_point: list[int] = []
    wave_sizes: list[int] = []  # for each group of members. They hold even on a machine with another memory
    waves: list[list[int]] = []  # the members of each
    pbt_waits: bool = True  # for an episode in each env. Before format 3, selections did not
    halving: bool = False
    rounds: list[list[int]] = []  # with halving, the members of each that has been chosen so far
    is_around_preset: bool = False  # no space was given

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        def parse(plan: dict[str, Any]) -> Any:
            if (version := plan["sweep_format_version"]) not in range(1, FORMAT_VERSION + 1):
                raise ValueError(f"its format is {version!r}, and this fenv reads to {FORMAT_VERSION}. Upgrade fenv")
            plan = current_plan(plan)
            plan["points"] = [{name: _from_json(value) for name, value in one.items()} for one in plan["points"]]
            plan["runs"] = [RunConfig.from_config(run) for run in plan["runs"]]
            return cls(**{name: plan[name] for name in cls._fields if name in plan})

        return read_json(path, parse) if (path := folder / "sweep.json").is_file() else None

    def write(self, folder: Path) -> None:
        points = [{name: to_json(value) for name, value in point.items()} for point in self.points]
        plain = {"points": points, "runs": [run.config() for run in self.runs]}
        write_json(folder / "sweep.json", {"sweep_format_version": FORMAT_VERSION, **self._asdict(), **plain})

    def seeds_trained(self) -> list[int]:
        """For each point, once all the waves have run."""
        counts = collections.Counter(member // len(self.seeds) for wave in self.waves for member in wave)
        return [counts[point] for point in range(len(self.points))]

    @property
    def has_every_round(self) -> bool:
        return max(self.seeds_trained()) == len(self.seeds)

    def run_number(self, member: int) -> int:
        return self.run_of_point[member // len(self.seeds)]

    def base_of(self, member: int) -> RunConfig:
        return self.runs[self.run_number(member)]

    def run_of(self, member: int, evolved: Point | None = None) -> RunConfig:
        """The run that trains one member alone."""
        number, place = divmod(member, len(self.seeds))
        run, point = self.base_of(member), evolved or self.points[number]
        settings = run.settings | {name: to_json(value) for name, value in point.items() if name in run.settings}
        options = {name: to_json(value) for name, value in env_settings(point).items() if run.env_id}
        own: dict[str, Any] = {"seed": self.seeds[place], "reporting": {"eval_episodes": self.eval_episodes}}
        return run._replace(settings=settings, env_options=run.env_options | options, **own)

    def place_of(self, member: int) -> tuple[int, int]:
        """Its wave, and its row in that."""
        return next((index, numbers.index(member)) for index, numbers in enumerate(self.waves) if member in numbers)

    def stored_wave(self, folder: Path, index: int) -> Checkpoint | None:
        return runs.newest_checkpoint(wave_folder(folder, index), self.base_of(self.waves[index][0]))

    def checkpoint_of(self, folder: Any, member: int) -> Checkpoint | None:
        """None if its wave has not been saved yet."""
        index, row = self.place_of(member)
        wave = self.stored_wave(folder, index)
        return wave and Checkpoint(wave.path, as_run(wave.arrays, row))

    def scores_in(self, wave: Arrays, row: int) -> Row:
        """One member's, from the episodes in a finished wave."""
        episodes: Any = {name: values[row] for name, values in under("evaluation.", wave).items()}
        outcomes = map(episodes.get, ("returns", "lengths", "finished", "success_once", "success_at_end"))
        logs = {name: under(f"{name}.", episodes) for name in ("log_sums", "log_counts")}
        scores = summarize(fenv.Evaluation(*outcomes, **logs))  # type: ignore[arg-type,misc]
        return scores | ({"eval_stochastic": True} if self.stochastic else {})

    def search_differences(self, given: Self) -> Differences:
        pairs = {name: (getattr(self, name), getattr(given, name)) for name in _SEARCH}
        return {name: (old, new) for name, (old, new) in pairs.items() if old != new}


def is_finished(wave: Checkpoint) -> bool:
    return "evaluation.returns" in wave.arrays


def as_run(wave: Arrays, row: int) -> Arrays:
    """One member's arrays, as a run's checkpoint has them."""
    own = {name: values[row, ...] for name, values in wave.items() if name.startswith(("population.state.", "policy."))}
    return {name.removeprefix("population."): values for name, values in own.items()}


def member_log(log: Log, row: int) -> Log:
    """One member's. The steps and the seconds are the same for all."""
    return {name: values[:, row] if values.ndim > 1 else values for name, values in log.items()}


def wave_folder(folder: Path, index: int) -> Path:
    return folder / "waves" / str(index)


def _from_json(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else float(value) if value in ("inf", "-inf") else value
