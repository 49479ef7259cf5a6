"""What a sweep works out before it trains: its members' full settings, their runs, and any population."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from ..agent import without_envs
from ..settings import settings_of
from ..storage import resuming
from ..storage.runs import Run
from . import waves
from .plan import Plan
from .population import PopulationBasedTraining
from .ranking import grouped_by
from .space import Point, Range, Space, condition_of, named, points_of
from .waves import Member, Wave


def agents_and_envs(space: Space) -> list[Point]:
    """Each agent with each env that the space names."""
    points = [space] if isinstance(space, Mapping) else space if isinstance(space, Sequence) else []
    outer = [
        {name: one[name] for name in ("agent", "env") if name in one} for one in points if isinstance(one, Mapping)
    ]
    outer = points_of(outer[0], (), None, "", 0)[0] if isinstance(space, Mapping) else outer
    return [outer[group[0]] for group in grouped_by(named(outer), dict)] or [{}]


def resolved(members: list[Member], stored: Plan | None) -> list[Member]:
    """With automatic settings spelt out: as a stored sweep had them, or else once for each group of like members."""
    by_number: dict[int, Member] = {}
    for group in waves.grouped(members):
        _, agent, env, *_ = group[0]
        run = stored.run_of(group[0].number) if stored else None
        if run and run.metadata.get("may_be_a_subclass"):  # format 1 kept only the keys from before any point
            run = run._replace(settings={"image_layout": run.settings["image_layout"]})
        spelt = (resuming.inheriting(agent, run) if run else agent).resolve(env)
        changes = {name: getattr(spelt, name) for name, one in settings_of(type(agent)).items() if one.static}
        by_number |= {member.number: member._replace(agent=member.agent.replace(**changes)) for member in group}
    return [by_number[member.number] for member in members]


def runs_of(
    groups: list[list[Member]], points: list[Point], num_seeds: int, metadata: Any, is_stored: bool
) -> tuple[list[Run], list[int]]:
    """A run for the members of each group that differ only in the point's own settings, and each point's run."""
    runs, run_of_point = list[Run](), [0] * len(points)
    for group in groups:
        state, firsts = state_shapes(group[0]), group[::num_seeds]
        own = [points[member.number // num_seeds] for member in firsts]
        own = [named([point])[0] | {"agent": id(point.get("agent"))} for point in own]
        for alike in grouped_by(own, lambda point: (condition_of(point), point["agent"])):
            _, agent, env, _, env_id, options = firsts[alike[0]]
            runs.append(Run.of(agent, env, state, env_id, options if is_stored else {}, 0, metadata))
            for index in alike:
                run_of_point[firsts[index].number // num_seeds] = len(runs) - 1
    return runs, run_of_point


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
