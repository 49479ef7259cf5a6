"""From the words of a sweep to its members: an agent, an env and a seed each."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

import fenv

from ..agent import Agent
from ..grouping import group_by
from ..registry import name_of
from ..settings import settings_of
from ..storage import migrations
from ..storage.config import RunConfig, stored_options
from ..storage.resuming import with_saved_settings
from ..training.curriculum import check_level
from ..training.merging import Start, class_of, merged
from . import halving, waves
from .plan import Plan
from .space import MAX_MEMBERS, Point, condition_key, env_settings, identity_of, key_of
from .waves import Member

_SIMULATOR_ENVS = 8192


@dataclasses.dataclass(frozen=True)
class Request:
    """The words that `fit` takes too. `stored` is the sweep that is resumed, from `folder`.

    `first_agent` sets the budget of those that it is compared with. `common` has fields for every member's run.
    """

    agent: Any
    env: fenv.Env | str | None
    settings: Mapping[str, Any]
    env_options: Mapping[str, Any]
    preset: str | None
    first_agent: Any
    common: dict[str, Any]
    stored: Plan | None
    folder: Path | None
    is_written: bool

    def start_at(self, point: Point, member: int = 0) -> Start:
        """What `fit` would start from, before the point's own settings apply. A preset may depend on `num_envs`."""
        start = self._merged(point, member)
        try:
            words = {"env_id": start.env_id, "env_options": stored_options(start.env_options)}
        except TypeError:
            if self.is_written:
                raise
            words = {"env_id": "", "env_options": {}}  # no folder could rebuild this env
        return start._replace(origin=start.origin | words | self.common)

    def _merged(self, point: Point, member: int) -> Start:
        agent, env = point.get("agent", self.agent), point.get("env", self.env)
        if isinstance(self.agent, Agent) and agent in (type(self.agent), name_of(type(self.agent))):
            agent = self.agent
        run = self.stored.base_of(member) if self.stored else None
        kind = class_of(agent, run)
        settings = _settings_for(kind, self.settings) | {name: point[name] for name in point.keys() & {"num_envs"}}
        options = {**self.env_options, **({} if isinstance(env, fenv.Env) else env_settings(point))}
        if run and self.stored:
            checkpoint = self.stored.checkpoint_of(self.folder, member) if run.teachers else None
            return merged(agent, env, settings, options, self.preset, _unresolved(run, kind), checkpoint)
        # Presets differ in length, and compared agents must not.
        if "agent" in point and not isinstance(agent, Agent) and agent != self.first_agent:
            settings = {"total_steps": self.start_at(point | {"agent": self.first_agent}).agent.total_steps} | settings
        return merged(agent, env, settings, options, self.preset)


def _settings_for(kind: type[Agent], values: Mapping[str, Any]) -> dict[str, Any]:
    """Where agents are compared, a setting applies to those that have it."""
    return {name: value for name, value in values.items() if name in settings_of(kind)}


def agent_at(agent: Agent, point: Point) -> Agent:
    return agent.replace(**_settings_for(type(agent), point))


def _unresolved(run: RunConfig, kind: type[Agent]) -> RunConfig:
    """Without the automatic settings, which followed from one point. Each member inherits its own."""
    fixed = {
        name for name, one in settings_of(kind).items() if one.default is None and not (one.may_change or one.is_code)
    }
    return run._replace(settings=run.settings | dict.fromkeys(fixed - {"num_envs"}))


def members_of(
    stack: contextlib.ExitStack, request: Request, points: list[Point], plan: Plan, max_members: int | None
) -> list[Member]:
    """In the order of the points, and within each of the seeds. Simulators stay open as long as `stack`."""
    starts: dict[str, Start] = {}
    drafts: list[Member] = []  # without their envs
    for point in points:
        key = condition_key(point, "agent", "num_envs")
        start = starts[key] = starts.get(key) or request.start_at(point, len(drafts))
        start = start._replace(agent=agent_at(start.agent, point))
        agent = start.agent.replace(num_envs=start.num_envs()) if start.env_id else start.agent
        for seed in plan.seeds:
            drafts.append(Member(len(drafts), point, seed, agent, start.env, starts[key]))  # type: ignore[arg-type]
    alike = group_by(drafts, lambda member: key_of(member.point, "agent", "env"))
    members = [member for group in alike for member in _with_envs(stack, group, plan, max_members)]
    resolved = [member for group in waves.grouped(members) for member in _resolved(group, request.stored)]
    return sorted(resolved, key=lambda member: member.number)


def _with_envs(stack: contextlib.ExitStack, drafts: list[Member], plan: Plan, max_members: int | None) -> list[Member]:
    """A factory may derive one value from another, so it is called for each condition."""
    members, native_size = [], None
    at_a_time = _at_a_time(drafts, max_members)
    for group in group_by(drafts, lambda one: identity_of(env_settings(one.point) | one.start.env_options)):
        start = group[0].start
        if isinstance(start.env, str):
            size = native_size or _simulator_size(group, plan, max_members)
            env = start.open(stack, size)
            native_size = None if env.unwrapped.num_envs else size  # one default batch, so that they share a program
        else:
            check_level(start.env)
            if plan.halving and start.env.unwrapped.num_envs and not (max_members or group[0].agent.num_envs):
                raise ValueError(
                    "With halving, members take turns in a simulator, so they cannot just split its envs among all. "
                    "Give the agent's num_envs, or max_members: 4 suits 32 points."
                )
            env = start.adjusted(fenv.with_options(start.env, env_settings(group[0].point)))
        members += [member._replace(env=env, agent=_sized(member.agent, env, at_a_time)) for member in group]
    return members


def _sized(agent: Agent, env: fenv.Env, at_a_time: int) -> Agent:
    """An env that is already built decides the batch, unless the agent does."""
    if agent.num_envs:
        return agent
    share = env.num_envs
    if simulated := env.unwrapped.num_envs:
        advice = "or change the number of members, or lower max_members to one that divides it"
        share = waves.share_of_simulator(simulated, at_a_time, f"{at_a_time} members", advice)
    return agent.replace(num_envs=share or agent.default_num_envs)


def _at_a_time(members: list[Member], max_members: int | None) -> int:
    alike = group_by(members, lambda member: jax.tree.structure(member.agent))
    return waves.evenly(max(map(len, alike)), max_members or MAX_MEMBERS)


def _simulator_size(members: list[Member], plan: Plan, max_members: int | None) -> int:
    """Room for a wave. It is fixed before anything can be measured, so it has a limit, which `max_members` lifts."""
    counts = {member.agent.num_envs or 1 for member in members}
    limit = max(_SIMULATOR_ENVS, *counts)
    # If no size suits every count, a simulator is refused later with the reason. A native env takes any.
    each = math.lcm(*counts) if math.lcm(*counts) <= limit else max(counts)
    together = _at_a_time(members, max_members)
    if plan.halving and not max_members:
        together = halving.last_round(together // len(plan.seeds), len(plan.seeds))
    return each * (together if max_members else waves.evenly(together, limit // each))


def _resolved(group: list[Member], stored: Plan | None) -> list[Member]:
    """With automatic settings spelt out: as a stored sweep had them, or else once for these like members."""
    agent = group[0].agent
    if stored:
        agent = with_saved_settings(agent, migrations.inheritable(stored.run_of(group[0].number)))
    agent = agent.resolve(group[0].env)
    shapes = {name: getattr(agent, name) for name, one in settings_of(type(agent)).items() if one.static}
    return [member._replace(agent=member.agent.replace(**shapes)) for member in group]
