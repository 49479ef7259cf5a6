"""From a sweep's points to its members: an agent, an env and a seed each."""

import collections
import contextlib
import math
from typing import Any

import jax

import fenv

from ..agent import Agent
from ..checks import suggest
from ..settings import settings_of
from ..training.curriculum import check_level
from ..training.merging import Start
from . import waves
from .bases import Bases, base_key
from .ranking import grouped_by
from .space import ENV_PREFIX, MAX_MEMBERS, Point, choice_of, env_settings, identity_of
from .waves import Member

_SIMULATOR_ENVS = 8192
_COLUMNS = "rank point member parent seed score iqm low high min max seeds diverged"


def agent_at(agent: Agent, point: Point) -> Agent:
    """Where agents are compared, a setting applies to those that have it."""
    return agent.replace(**{name: value for name, value in point.items() if name in settings_of(type(agent))})


def check_names(names: Any, agents: list[Agent]) -> None:
    known = {name for agent in agents for name, one in settings_of(type(agent)).items() if not one.is_code}
    for name in choice_of(dict.fromkeys(names)).keys() - known - {"agent"}:
        raise ValueError(
            f"Cannot sweep {name!r}.{suggest(str(name), known)} "
            f"Give a setting of the agent, or one of the env as {ENV_PREFIX}{name}."
        )
    if taken := sorted(set(_COLUMNS.split()) & set(names)):
        raise ValueError(f"Cannot sweep {taken[0]!r}, since a sweep's tables have such a column. Rename the setting.")


def members_of(
    stack: contextlib.ExitStack, bases: Bases, points: list[Point], seeds: list[int], max_members: int | None
) -> list[Member]:
    """In the order of the points, and within each of the seeds. Simulators stay open as long as `stack`."""
    starts = {key: bases.at(point) for key, point in {base_key(point): point for point in points}.items()}
    members: list[Member] = []
    for group in grouped_by(points, lambda point: [identity_of({name: point.get(name)}) for name in ("agent", "env")]):
        own = {number: starts[base_key(points[number])] for number in group}
        agents = {number: _sized(agent_at(start.agent, points[number]), start) for number, start in own.items()}
        at_a_time = _at_a_time([*agents.values()], len(seeds), max_members)
        for number, env in _envs(stack, own, agents, points, len(seeds), max_members).items():
            if (agent := agents[number]).num_envs is None:
                simulated = env.unwrapped.num_envs
                share = waves.share_of_simulator(simulated, at_a_time) if simulated else env.num_envs
                agent = agent.replace(num_envs=share or agent.default_num_envs)
            members += [Member(number * len(seeds) + i, agent, env, seed, own[number]) for i, seed in enumerate(seeds)]
    return sorted(members, key=lambda member: member.number)


def _sized(agent: Agent, start: Start) -> Agent:
    """An env that is already built decides the batch. For an id, the agent does."""
    return agent.replace(num_envs=agent.default_num_envs) if start.env_id and not agent.num_envs else agent


def _at_a_time(agents: list[Agent], num_seeds: int, max_members: int | None) -> int:
    alike = collections.Counter(jax.tree.structure(agent) for agent in agents)
    return waves.evenly(num_seeds * max(alike.values()), max_members or MAX_MEMBERS)


def _envs(
    stack: contextlib.ExitStack,
    starts: dict[int, Start],
    agents: dict[int, Agent],
    points: list[Point],
    num_seeds: int,
    max_members: int | None,
) -> dict[int, fenv.Env]:
    """Each point's env. A factory may derive one value from another, so it is called for each condition."""
    envs, native_size = dict[int, fenv.Env](), None
    numbers, conditions = list(starts), [env_settings(points[n]) | start.env_options for n, start in starts.items()]
    for group in grouped_by(conditions, identity_of):
        own, start = [numbers[index] for index in group], starts[numbers[group[0]]]
        if isinstance(start.env, str):
            size = native_size or _simulator_size([agents[number] for number in own], num_seeds, max_members)
            env = stack.enter_context(fenv.make(start.env, num_envs=size, **start.env_options))
            native_size = None if env.unwrapped.num_envs else size  # one default batch, so that they share a program
        else:
            check_level(start.env)
            env = fenv.with_options(start.env, conditions[group[0]])
        envs |= dict.fromkeys(own, start.adjusted(env))
    return envs


def _simulator_size(agents: list[Agent], num_seeds: int, max_members: int | None) -> int:
    """Room for a wave. It is fixed before anything can be measured, so it has a limit, which `max_members` lifts."""
    counts, members = {agent.num_envs or 1 for agent in agents}, _at_a_time(agents, num_seeds, max_members)
    limit = max(_SIMULATOR_ENVS, *counts)
    # If no size suits every count, a simulator is refused later with the reason. A native env takes any.
    each = math.lcm(*counts) if math.lcm(*counts) <= limit else max(counts)
    return each * (members if max_members else waves.evenly(members, limit // each))
