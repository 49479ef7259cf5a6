"""`sweep`: every point of a search space, times every seed."""

import collections
import contextlib
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

import fenv

from ..agent import Agent
from ..checks import check_count
from ..settings import settings_of
from ..storage import resuming
from ..storage.folders import check_free, claim_default, latest_default, writing
from ..storage.runs import Run
from ..training.arguments import also_taking_ppo, announce, check_seconds, identify
from ..training.loop import progress_bar
from ..training.scoring import MAX_EPISODES, MAX_SEED
from . import folders, waves
from .folders import Plan
from .population import PopulationBasedTraining
from .results import Outcome, SweepResult, result_of
from .running import WaveLoop
from .space import MAX_MEMBERS, Point, Range, Space, agent_at, env_at, env_settings, points_of
from .waves import Member, Wave

METRICS = ("eval_return_mean", "success_once", "success_at_end")
_SIMULATOR_ENVS = 8192


@also_taking_ppo
def sweep(
    agent: Agent,
    env: fenv.Env | str,
    space: Space,
    seeds: int | Sequence[int] = 1,
    *,
    samples: int | None = None,
    sampler: str = "sobol",
    search_seed: int = 0,
    pbt_every: int | None = None,
    metric: str = "eval_return_mean",
    eval_episodes: int = 100,
    max_members: int | None = None,
    out: str | os.PathLike | Literal[True] | None = None,
    resume: bool = False,
    env_options: Mapping[str, Any] | None = None,
    checkpoint_seconds: float = 60.0,
    progress: bool = True,
    metadata: Mapping[str, Any] | None = None,
) -> SweepResult:
    """Train and evaluate a member for each point and seed, under one vmap.

    Args:
        agent: The algorithm, and the settings that are not swept. `num_envs` is each member's.
        env: An env, or an id for `fenv.make`. The members split a simulator's envs.
        space: For each setting, a list of values or a `Range`. Write the env's as "env.gravity". Or a list of points.
        seeds: How many, counted from 0, or a list of them.
        samples: How many points to draw from the ranges, for each point of the grid.
        sampler: "sobol", which is quasi-random, or "random".
        search_seed: Decides those draws, and the choices of population-based training.
        pbt_every: Train as one population, whose worst are replaced after every so many env steps of a member.
        metric: What to rank by: "eval_return_mean", "success_once" or "success_at_end".
        eval_episodes: Episodes of each member's evaluation.
        max_members: The most to train at a time. By default, as many as fit in memory.
        out: A new or empty folder for the checkpoints and results, or True for one under runs/. By default, none.
        resume: Resume the sweep in `out`, or under runs/ the newest with these same arguments. If there is none, start.
        env_options: With an id, keywords for `fenv.make`.
        checkpoint_seconds: The time between checkpoints.
        progress: Say what is trained and where, and show a progress bar.
        metadata: Anything to keep in sweep.json.
    """
    env_id, options = identify(agent, env, env_options)
    if metric not in METRICS:
        raise ValueError(f"metric is {metric!r}, but must be one of {METRICS}.")
    if resume and out is None:
        raise ValueError("There is nothing to resume without a folder. Give the sweep's as out.")
    seeds, search_seed = _seed_list(seeds), check_count("search_seed", search_seed, most=MAX_SEED, least=0)
    eval_episodes = check_count("eval_episodes", eval_episodes, most=MAX_EPISODES)
    max_members = None if max_members is None else check_count("max_members", max_members, most=MAX_MEMBERS)
    check_seconds(checkpoint_seconds)
    pbt_every = check_count("pbt_every", pbt_every, most=2**53) if pbt_every else None
    points, shape = points_of(space, settings_of(type(agent)), samples, sampler, search_seed, len(seeds))
    folder = None if out is None or out is True else Path(out).expanduser()
    stored = Plan.read(folder) if resume and folder else None
    if folder and not stored:
        check_free(folder)

    with contextlib.ExitStack() as stack:
        agent = resuming.inheriting(agent, stored.run) if stored else agent
        agent, env = _sized(stack, agent, env, options, points, len(seeds), max_members)
        agent, title = agent.resolve(env), env_id or type(env.unwrapped).__name__
        pairs = [(agent_at(agent, point), env_at(env, point)) for point in points]
        members = [
            Member(i * len(seeds) + j, *pair, seed) for i, pair in enumerate(pairs) for j, seed in enumerate(seeds)
        ]
        groups = waves.grouped(members)
        # The copies that pad a wave must not evolve.
        sizes = [waves.wave_size(group, max_members, may_pad=not pbt_every) for group in groups]
        run = Run.of(agent, env, None, env_id, options if out else {}, search_seed, metadata)
        plan = Plan(run, folders.stored_points(points), seeds, pbt_every, metric, eval_episodes, sizes)
        if out is True and resume:
            is_same = lambda one: (old := Plan.read(one)) and not plan.differences(old, type(agent))  # noqa: E731
            folder = latest_default(f"{title}-sweep", is_same)
            stored = Plan.read(folder) if folder else None
        if folder and stored:
            resuming.refuse(folder, plan.differences(stored, type(agent)))
        schedule = [
            wave for pair in zip(groups, (stored or plan).wave_sizes, strict=True) for wave in waves.waves_of(*pair)
        ]
        pbt = _pbt(space, points, schedule, pbt_every, search_seed) if pbt_every else None
        _check_metric(metric, env)
        loops = [WaveLoop(wave, pbt, eval_episodes, checkpoint_seconds) for wave in schedule]
        policy = jax.eval_shape(schedule[0].members[0].agent.policy, loops[0].check().state)

        if out is not None:
            stack.enter_context(writing(folder := folder or claim_default(f"{title}-sweep"), is_new=not stored))
            if not stored:
                plan.write(folder)
        start = f"Sweeping {len(members)} members in {len(loops)} wave{'s' * (len(loops) > 1)}"
        announce(start + (f" into {folder}" if folder else ""), run, env, policy, progress)
        by_number: dict[int, Outcome] = {}
        with progress_bar(sum(loop.batch * loop.total * len(loop.wave.members) for loop in loops), 0, progress) as bar:
            for index, loop in enumerate(loops):
                loop.finish(folder and folder / "waves" / str(index), bar)
                for row, member in enumerate(loop.wave.members):
                    by_number[member.number] = loop.outcome(row, points[member.number // len(seeds)], metric)

        outcomes = [by_number[number] for number in range(len(members))]
        # PBT parts a point's seeds, so each member is then a point of its own.
        result, winner = result_of(outcomes, (len(members), 1) if pbt else (*shape, len(seeds)), folder)
        if folder:
            folders.write_results(folder, result, outcomes, metric, title)
        if folder and winner:
            task, options = env_at(env, winner.point), options | env_settings(winner.point)
            best = Run.of(winner.agent, task, result.policy, env_id, options, winner.seed, metadata)
            folders.write_best(folder, best, winner)
        return result


def _seed_list(seeds: Any) -> list[int]:
    if isinstance(seeds, str) or np.ndim(seeds) == 0:
        return list(range(check_count("seeds", seeds, most=MAX_MEMBERS)))
    listed = [check_count("A seed", seed, most=MAX_SEED, least=0) for seed in np.asarray(seeds).tolist()]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"seeds is {seeds!r}, but must be a count or a list of different seeds.")
    return listed


def _sized(
    stack: contextlib.ExitStack,
    agent: Agent,
    env: fenv.Env | str,
    options: dict[str, Any],
    points: list[Point],
    num_seeds: int,
    max_members: int | None,
) -> tuple[Agent, fenv.Env]:
    """The agent with each member's `num_envs`, and the env. A simulator that is made here has room for a wave."""
    alike = collections.Counter(jax.tree.structure(agent_at(agent, point)) for point in points)
    at_a_time = waves.evenly(num_seeds * max(alike.values()), max_members or MAX_MEMBERS)
    if isinstance(env, str):
        agent = agent.replace(num_envs=agent.num_envs or agent.default_num_envs)
        return agent, stack.enter_context(_made_for_a_wave(agent, env, options, points, at_a_time, max_members))
    if agent.num_envs is None and (simulated := env.unwrapped.num_envs) and "num_envs" not in points[0]:
        return agent.replace(num_envs=waves.share_of_simulator(simulated, at_a_time)), env
    return agent.replace(num_envs=agent.num_envs or env.num_envs or agent.default_num_envs), env


def _made_for_a_wave(
    agent: Agent, env_id: str, options: dict[str, Any], points: list[Point], members: int, max_members: int | None
) -> fenv.Env:
    """A simulator's size is fixed before anything can be measured, so it has a limit, which `max_members` lifts."""
    counts = {agent_at(agent, point).num_envs or agent.default_num_envs for point in points}
    limit = max(_SIMULATOR_ENVS, *counts)
    # If no size suits every count, a simulator is refused later with the reason. A native env takes any.
    each = math.lcm(*counts) if math.lcm(*counts) <= limit else max(counts)
    members = members if max_members else waves.evenly(members, limit // each)
    return fenv.make(env_id, num_envs=each * members, **options)


def _check_metric(metric: str, env: fenv.Env) -> None:
    if metric.startswith("success") and "success" not in jax.eval_shape(lambda: env.reset(jax.random.key(0)))[1].info:
        raise ValueError(f"metric is {metric!r}, but this env reports no success. Rank by 'eval_return_mean'.")


def _pbt(space: Space, points: list[Point], schedule: list[Wave], every: int, seed: int) -> PopulationBasedTraining:
    wave, (_, agent, env, _) = schedule[0], schedule[0].members[0]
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
        if min(values) == max(values):
            warnings.warn(f"{name} has one value, and PBT stays within the values given. Give a range.", stacklevel=1)
        return float(min(values)), float(max(values))

    limits = {name: bounds(name) for name in points[0]}
    return PopulationBasedTraining(updates, agent.num_updates(env), limits, jax.random.key(seed))
