"""What `fit` would start from at each point, for the same words, before the point's own settings apply."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import fenv

from ..agent import Agent
from ..checks import suggest
from ..registry import built_in, name_of
from ..settings import settings_of
from ..storage.config import RunConfig
from ..training.merging import Start, merged
from .plan import Plan
from .ranking import grouped_by
from .results import member_checkpoint
from .space import Point, Space, condition_of, env_settings, identity_of, named, points_of


@dataclasses.dataclass(frozen=True)
class Bases:
    """`stored` is the sweep that is resumed, from `folder`."""

    agent: Agent | type[Agent] | str | None
    env: fenv.Env | str | None
    space: Space
    settings: Mapping[str, Any]
    env_options: Mapping[str, Any]
    preset: str | None
    stored: Plan | None = None
    folder: Path | None = None

    @functools.cached_property
    def agents(self) -> list[Agent]:
        """One for each agent with each env."""
        agents = [self.at(point).agent for point in self._outer]
        known = {name for agent in agents for name in settings_of(type(agent))}
        for name in self.settings.keys() - known:
            raise TypeError(f"The agent has no setting {name!r}.{suggest(name, known)}")
        return agents

    def at(self, point: Point) -> Start:
        """A preset may depend on the env's options and on `num_envs`, so those of the point count too."""
        agent, env, number = self._agent_at(point), point.get("env", self.env), self._stored_point(point)
        settings = self._settings_for(agent) | {name: point[name] for name in point.keys() & {"num_envs"}}
        options = {**self.env_options, **({} if isinstance(env, fenv.Env) else env_settings(point))}
        if self.stored is None or number is None:
            return merged(agent, env, settings=self._budget(point) | settings, env_options=options, preset=self.preset)
        run = self.stored.runs[self.stored.run_of_point[number]]
        has_teacher = any("run" in record for record in run.teachers.values())
        member = number * len(self.stored.seeds)
        held = member_checkpoint(self.folder, self.stored, member) if self.folder and has_teacher else None
        words: dict[str, Any] = {"settings": settings, "env_options": options, "preset": self.preset}
        return merged(agent, env, **words, stored=_unresolved(run, agent), folder=held)

    def default_at(self, point: Point, names: Sequence[str]) -> Agent:
        """A stored run has some point's values for the swept `names`, so theirs come from the words alone."""
        start = self.at(point)
        if self.stored is None:
            return start.agent
        words = dataclasses.replace(self, agent=self.agent or type(start.agent), env=self.env or start.env, stored=None)
        fresh = words.at(point).agent
        return start.agent.replace(**{name: getattr(fresh, name) for name in names if name in settings_of(type(fresh))})

    def _agent_at(self, point: Point) -> Any:
        chosen = point.get("agent", self.agent)
        is_the_base = isinstance(self.agent, Agent) and chosen in (type(self.agent), name_of(type(self.agent)))
        return self.agent if is_the_base else chosen

    def _settings_for(self, agent: Any) -> dict[str, Any]:
        """Where agents are compared, a setting applies to those that have it."""
        if "agent" not in self._outer[0]:
            return dict(self.settings)
        return {name: value for name, value in self.settings.items() if name in settings_of(_class_of(agent))}

    def _budget(self, point: Point) -> dict[str, int]:
        """Presets differ in length. An agent that is only named trains as long as the base, or else as the first."""
        first = {"agent": self.agent} if isinstance(self.agent, Agent) else self._outer[0]
        if isinstance(self._agent_at(point), Agent) or point.get("agent") == first.get("agent"):
            return {}
        return {"total_steps": self.at(point | {"agent": first["agent"]}).agent.total_steps} if "agent" in first else {}

    @functools.cached_property
    def _outer(self) -> list[Point]:
        """Each agent with each env that the space names."""
        space = self.space
        points = [space] if isinstance(space, Mapping) else space if isinstance(space, Sequence) else []
        outer = [_part(one, ("agent", "env")) for one in points if isinstance(one, Mapping)]
        outer = points_of(outer[0], (), None, "", 0)[0] if isinstance(space, Mapping) else outer
        return [outer[group[0]] for group in grouped_by(outer, identity_of)] or [{}]

    def _stored_point(self, point: Point) -> int | None:
        """The first that is like this one, in all that decides a base, or else in its agent and env."""
        own = point | named([*self._outer, _part(point, ("agent", "env"))])[-1]
        return next((self._stored_points[key] for key in _likenesses(own) if key in self._stored_points), None)

    @functools.cached_property
    def _stored_points(self) -> dict[str, int]:
        points = list(enumerate(self.stored.points if self.stored else ()))
        return {key: number for number, point in reversed(points) for key in _likenesses(point)}


def base_key(point: Point) -> str:
    """Points that agree in this have the same base."""
    return identity_of(_part(point, ("agent", "num_envs")) | condition_of(point))


def _likenesses(point: Point) -> list[str]:
    parts = _part(point, ("agent",)) | condition_of(point), _part(point, ("agent", "env"))
    return [base_key(point), *map(identity_of, parts)]


def _part(point: Mapping[str, Any], names: Sequence[str]) -> Point:
    return {name: point[name] for name in names if name in point}


def _class_of(agent: Any) -> type[Agent]:
    return built_in(agent.lower()) if isinstance(agent, str) else agent if isinstance(agent, type) else type(agent)


def _unresolved(run: RunConfig, agent: Any) -> RunConfig:
    """Without the automatic settings, which followed from one point. Each member inherits its own."""
    kind = _class_of(agent or run.agent) if agent or ":" not in run.agent else Agent
    declared = settings_of(kind) if issubclass(kind, Agent) else {}
    automatic = [name for name, one in declared.items() if one.default is None and not (one.may_change or one.is_code)]
    return run._replace(settings=run.settings | {name: None for name in automatic if name != "num_envs"})
