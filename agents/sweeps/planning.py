"""What a sweep works out before it trains: its members' full settings, their runs, and any population."""

import math
from collections.abc import Mapping
from typing import Any

import jax

import fenv

from ..agent import Agent, without_envs
from ..settings import settings_of, to_json
from ..storage import resuming
from ..storage.config import RunConfig, description_of, stored_options
from . import waves
from .migrations import inheritable
from .pbt import PopulationBasedTraining
from .plan import Plan
from .ranking import grouped_by
from .space import Point, Range, Space, condition_of, identity_of
from .waves import Member, Wave


def resolved(members: list[Member], stored: Plan | None) -> list[Member]:
    """With automatic settings spelt out: as a stored sweep had them, or else once for each group of like members."""
    by_number: dict[int, Member] = {}
    for group in waves.grouped(members):
        _, agent, env, *_ = group[0]
        run = inheritable(stored.run_of(group[0].number)) if stored else None
        spelt = (resuming.with_saved_settings(agent, run) if run else agent).resolve(env)
        changes = {name: getattr(spelt, name) for name, one in settings_of(type(agent)).items() if one.static}
        by_number |= {member.number: member._replace(agent=member.agent.replace(**changes)) for member in group}
    return [by_number[member.number] for member in members]


def runs_of(
    groups: list[list[Member]], points: list[Point], num_seeds: int, common: Mapping[str, Any], is_stored: bool
) -> tuple[list[RunConfig], list[int]]:
    """A run for the members of each group that differ only in the point's own settings, and each point's run.

    `common` has the fields that all of them share.
    """
    runs, run_of_point = list[RunConfig](), [0] * len(points)
    for group in groups:
        firsts, traced = group[::num_seeds], dict[str, RunConfig]()
        own = [points[member.number // num_seeds] for member in firsts]
        for alike in grouped_by(own, lambda point: identity_of(condition_of(point) | {"agent": point.get("agent")})):
            _, agent, env, _, base = member = firsts[alike[0]]
            assert base is not None
            # Envs that share a program differ only in their values, so their code is traced once.
            code = identity_of({name: own[alike[0]].get(name) for name in ("agent", "env")})
            if code in traced:
                run = _in_env(traced[code], agent, env)
            else:
                run = traced[code] = RunConfig.of(agent, env, state_shapes(member), base.env_id, origin=base.origin)
            runs.append(run._replace(env_options=stored_options(base.env_options if is_stored else {}), **common))
            for index in alike:
                run_of_point[firsts[index].number // num_seeds] = len(runs) - 1
    return runs, run_of_point


def _in_env(run: RunConfig, agent: Agent, env: fenv.Env) -> RunConfig:
    return run._replace(
        settings={name: to_json(getattr(agent, name)) for name in run.settings},
        observation_space=env.observation_space,
        action_space=env.action_space,
        env_description=description_of(env),
    ).with_values_of(env)


def state_shapes(member: Member) -> Any:
    return jax.eval_shape(lambda: without_envs(member.agent.init(member.env, jax.random.key(0))))


def population_training(space: Space, plan: Plan, schedule: list[Wave]) -> PopulationBasedTraining:
    points, every = plan.points, plan.pbt_every or 0
    wave, (_, agent, env, *_) = schedule[0], schedule[0].members[0]
    evolving = [name for name, one in settings_of(type(agent)).items() if one.may_evolve]
    if fixed := [name for name in points[0] if name not in evolving]:
        raise ValueError(f"Population-based training cannot evolve {fixed}, only {evolving}.")
    if len(schedule) > 1 or wave.size != len(wave.members) or wave.size < 2:
        raise ValueError(
            f"Population-based training needs 2 or more members that fill one wave, but a wave holds {wave.size} of "
            f"the {sum(len(wave.members) for wave in schedule)}. Change the population, num_envs or max_members."
        )
    updates = max(1, round(every / math.prod(agent.batch_shape(env))))
    if updates >= agent.num_updates(env):
        raise ValueError(f"pbt_every is {every:,}, but must be below total_steps for any member to be replaced.")

    def bounds(name: str) -> tuple[float, float]:
        given = space[name] if isinstance(space, Mapping) else None
        values = (given.low, given.high) if isinstance(given, Range) else [point[name] for point in points]
        if min(values) == max(values) and plan.pbt_waits:
            raise ValueError(f"{name} has one value, so PBT could not evolve it. Give a range, or set it on the agent.")
        return float(min(values)), float(max(values))

    limits = {name: bounds(name) for name in points[0]}
    episodes = agent.batch_shape(env)[1] if plan.pbt_waits else 0
    return PopulationBasedTraining(updates, agent.num_updates(env), episodes, limits, jax.random.key(plan.search_seed))
