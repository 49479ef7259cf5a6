"""sweep.json: what a sweep trains, and in which wave. docs/sweeps.md describes the format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from ..settings import to_json
from ..storage.config import RunConfig
from ..storage.files import read_json, write_json
from ..storage.identity import Differences
from .migrations import current_plan
from .space import Point, env_settings

FORMAT_VERSION = 3
_SEARCH = ("points", "seeds", "search_seed", "pbt_every", "metric", "stochastic", "eval_episodes")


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
    runs: list[RunConfig]  # what points have in common
    run_of_point: list[int]
    wave_sizes: list[int]  # for each group of members. They hold even on a machine with another memory
    waves: list[list[int]]  # the members of each
    pbt_waits: bool = True  # for an episode in each env. Before format 3, selections did not

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        def parse(plan: dict[str, Any]) -> Any:
            if (version := plan["sweep_format_version"]) not in range(1, FORMAT_VERSION + 1):
                raise ValueError(f"its format is {version!r}, and this fenv reads to {FORMAT_VERSION}. Upgrade fenv")
            plan = current_plan(plan)
            plan["points"] = [{name: _from_json(value) for name, value in one.items()} for one in plan["points"]]
            plan["runs"] = [RunConfig.from_config(run) for run in plan["runs"]]
            return cls(*(plan[name] for name in cls._fields))

        return read_json(path, parse) if (path := folder / "sweep.json").is_file() else None

    def write(self, folder: Path) -> None:
        points = [{name: to_json(value) for name, value in point.items()} for point in self.points]
        plain = {"points": points, "runs": [run.config() for run in self.runs]}
        write_json(folder / "sweep.json", {"sweep_format_version": FORMAT_VERSION, **self._asdict(), **plain})

    def run_of(self, member: int, evolved: Point | None = None) -> RunConfig:
        """The run that trains one member alone."""
        number, place = divmod(member, len(self.seeds))
        run, point = self.runs[self.run_of_point[number]], evolved or self.points[number]
        settings = run.settings | {name: to_json(value) for name, value in point.items() if name in run.settings}
        options = {name: to_json(value) for name, value in env_settings(point).items() if run.env_id}
        own: dict[str, Any] = {"seed": self.seeds[place], "reporting": {"eval_episodes": self.eval_episodes}}
        return run._replace(settings=settings, env_options=run.env_options | options, **own)

    def place_of(self, member: int) -> tuple[int, int]:
        """Its wave, and its row in that."""
        return next((index, numbers.index(member)) for index, numbers in enumerate(self.waves) if member in numbers)

    def search_differences(self, given: Mapping[str, Any]) -> Differences:
        pairs = {name: (getattr(self, name), given[name]) for name in _SEARCH}
        return {name: (old, new) for name, (old, new) in pairs.items() if old != new}


def wave_folder(folder: Path, index: int) -> Path:
    return folder / "waves" / str(index)


def _from_json(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else float(value) if value in ("inf", "-inf") else value
