"""From a sweep's points to its members: an agent, an env and a seed each."""

import collections
import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax

import fenv

from ..agent import Agent
from ..checks import suggest
from ..registry import built_in, name_of, preset
from ..settings import settings_of
from . import waves
from .ranking import grouped_by
from .space import ENV_PREFIX, MAX_MEMBERS, Point, choice_of, env_settings
from .waves import Member

# As `preset`: from an env's id, and the keywords `agent` and any env options, to an agent and env options.
Preset = Callable[..., tuple[Agent, dict[str, Any]]]
_SIMULATOR_ENVS = 8192
_COLUMNS = (
    "rank",
    "point",
    "member",
    "parent",
    "seed",
    "score",
    "iqm",
    "low",
    "high",
    "min",
    "max",
    "seeds",
    "diverged",
)


def base_at(base: Agent | Preset, env: Any, options: dict[str, Any], point: Point) -> tuple[Agent, Any, dict[str, Any]]:
    """The agent, the env or its id, and the env options at a point, before its other settings apply."""
    env, chosen = point.get("env", env), point.get("agent")
    if not isinstance(env, fenv.Env | str):
        raise TypeError(f"Expected a fenv.Env or an id such as 'CartPole-v1', got {env!r}.")
    env_id = env if isinstance(env, str) else ""
    if isinstance(chosen, Agent):
        return chosen, env, options
    if not isinstance(base, Agent):
        agent, options = base(env_id, **{"agent": chosen} if chosen else {}, **options)
        return agent, env, options
    if chosen is None or chosen in (type(base), name_of(type(base))):
        return base, env, options
    other, options = preset(env_id, agent=built_in(chosen) if isinstance(chosen, str) else chosen, **options)
    return other.replace(total_steps=base.total_steps), env, options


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
    if taken := sorted(set(_COLUMNS) & set(names)):
        raise ValueError(f"Cannot sweep {taken[0]!r}, since a sweep's tables have such a column. Rename the setting.")


def members_of(
    stack: contextlib.ExitStack, base_of: Callable, points: list[Point], seeds: list[int], max_members: int | None
) -> list[Member]:
    """In the order of the points, and within each of the seeds. Simulators stay open as long as `stack`."""
    members: list[Member] = []
    for group in grouped_by(points, lambda point: [_identity(point.get(name)) for name in ("agent", "env")]):
        base, env, options = base_of(points[group[0]])
        base = base.replace(num_envs=base.num_envs or base.default_num_envs) if isinstance(env, str) else base
        agents = {number: agent_at(base, points[number]) for number in group}
        for number, task in _envs(stack, env, options, agents, points, len(seeds), max_members).items():
            if (agent := agents[number]).num_envs is None:
                simulated, at_a_time = task.unwrapped.num_envs, _at_a_time([*agents.values()], len(seeds), max_members)
                share = waves.share_of_simulator(simulated, at_a_time) if simulated else task.num_envs
                agent = agent.replace(num_envs=share or agent.default_num_envs)
            origin = (env, options | env_settings(points[number])) if isinstance(env, str) else ("", {})
            members += [Member(number * len(seeds) + i, agent, task, seed, *origin) for i, seed in enumerate(seeds)]
    return sorted(members, key=lambda member: member.number)


def _identity(value: Any) -> Any:
    return value if isinstance(value, str) else id(value)


def _at_a_time(agents: list[Agent], num_seeds: int, max_members: int | None) -> int:
    alike = collections.Counter(jax.tree.structure(agent) for agent in agents)
    return waves.evenly(num_seeds * max(alike.values()), max_members or MAX_MEMBERS)


def _envs(
    stack: contextlib.ExitStack,
    env: fenv.Env | str,
    options: dict[str, Any],
    agents: dict[int, Agent],
    points: list[Point],
    num_seeds: int,
    max_members: int | None,
) -> dict[int, fenv.Env]:
    """Each point's env. A factory may derive one value from another, so it is called for each condition."""
    numbers, envs = list(agents), dict[int, fenv.Env]()
    for group in grouped_by([points[number] for number in numbers], env_settings):
        own, changes = [numbers[index] for index in group], env_settings(points[numbers[group[0]]])
        if isinstance(env, str):
            size = _simulator_size([agents[number] for number in own], num_seeds, max_members)
            task = stack.enter_context(fenv.make(env, num_envs=size, **options | changes))
        else:
            task = env.replace(**changes)
        envs |= dict.fromkeys(own, task)
    return envs


def _simulator_size(agents: list[Agent], num_seeds: int, max_members: int | None) -> int:
    """Room for a wave. It is fixed before anything can be measured, so it has a limit, which `max_members` lifts."""
    counts, members = {agent.num_envs or 1 for agent in agents}, _at_a_time(agents, num_seeds, max_members)
    limit = max(_SIMULATOR_ENVS, *counts)
    # If no size suits every count, a simulator is refused later with the reason. A native env takes any.
    each = math.lcm(*counts) if math.lcm(*counts) <= limit else max(counts)
    return each * (members if max_members else waves.evenly(members, limit // each))
