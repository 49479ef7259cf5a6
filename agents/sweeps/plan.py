"""sweep.json: what a sweep trains, and in which wave. docs/sweeps.md describes the format."""

import collections
import math
from pathlib import Path
from typing import Any, NamedTuple, Self

from ..registry import built_in
from ..settings import settings_of, to_json
from ..storage import resuming
from ..storage.files import read_json, write_json
from ..storage.runs import Run
from .ranking import grouped_by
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
    runs: list[Run]  # what points have in common
    run_of_point: list[int]
    wave_sizes: list[int]  # for each group of members. They hold even on a machine with another memory
    waves: list[list[int]]  # the members of each
    pbt_waits: bool = True  # for an episode in each env. Before format 3, selections did not

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        def parse(plan: dict[str, Any]) -> Any:
            if (version := plan["sweep_format_version"]) not in range(1, FORMAT_VERSION + 1):
                raise ValueError(f"its format is {version!r}, and this fenv reads to {FORMAT_VERSION}. Upgrade fenv")
            plan["points"] = [{name: _from_json(value) for name, value in one.items()} for one in plan["points"]]
            plan |= _from_format_1(plan) if version == 1 else {"runs": [*map(Run.from_config, plan["runs"])]}
            plan.setdefault("pbt_waits", False)
            return cls(*(plan[name] for name in cls._fields))

        return read_json(path, parse) if (path := folder / "sweep.json").is_file() else None

    def write(self, folder: Path) -> None:
        points = [{name: to_json(value) for name, value in point.items()} for point in self.points]
        plain = {"points": points, "runs": [run.config() for run in self.runs]}
        write_json(folder / "sweep.json", {"sweep_format_version": FORMAT_VERSION, **self._asdict(), **plain})

    def run_of(self, member: int, evolved: Point | None = None) -> Run:
        """The run that trains one member alone."""
        number, place = divmod(member, len(self.seeds))
        run, point = self.runs[self.run_of_point[number]], evolved or self.points[number]
        settings = run.settings | {name: to_json(value) for name, value in point.items() if name in run.settings}
        options = {name: to_json(value) for name, value in env_settings(point).items() if run.env_id}
        return run._replace(settings=settings, env_options=run.env_options | options, seed=self.seeds[place])

    def differences(self, stored: "Plan", classes: list[type]) -> dict[str, tuple[Any, Any]]:
        """`classes` has the agent's class at each point."""
        changed = {name: (getattr(stored, name), getattr(self, name)) for name in _SEARCH}
        changed = {name: (old, new) for name, (old, new) in changed.items() if old != new}
        for number in () if changed else {run: number for number, run in enumerate(self.run_of_point)}.values():
            old, new = (plan.run_of(number * len(self.seeds)) for plan in (stored, self))
            if old.metadata.get("may_be_a_subclass"):  # format 1 spelt these out only for the settings before any point
                guessed = [name for name in new.settings if name.startswith("image_") or name.endswith("_keys")]
                shared = {
                    name: new.settings[name] for name in guessed if any(key.endswith("_keys") for key in self.points[0])
                }
                spaces = {
                    name: getattr(new, name)
                    for name in ("observation_space", "action_space")
                    if env_settings(self.points[0])
                }
                old = old._replace(settings=old.settings | shared, **spaces)
            changed |= resuming.differences(old, new, classes[number])
        return changed


def _from_json(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else float(value) if value in ("inf", "-inf") else value


def _from_format_1(plan: dict[str, Any]) -> dict[str, Any]:
    """It held one PPO, and left the waves to be worked out: points with the same shapes trained together."""
    run, points, num_seeds = Run.from_config(plan["run"]), plan["points"], len(plan["seeds"])
    shapes = [name for name, one in settings_of(built_in("ppo")).items() if one.static]
    groups = grouped_by(points, lambda point: [point.get(name) for name in shapes])
    waves = []
    for group, size in zip(groups, plan["wave_sizes"], strict=False):
        members = [number * num_seeds + place for number in group for place in range(num_seeds)]
        waves += [members[start : start + size] for start in range(0, len(members), size)]
    counts = [len(collections.Counter(point[name] for point in points)) for name in points[0]]
    shape = counts if math.prod(counts) == len(points) else [len(points)]
    common = {"runs": [run], "run_of_point": [0] * len(points), "waves": waves, "shape": shape}
    return common | {"search_seed": run.seed, "stochastic": False}
