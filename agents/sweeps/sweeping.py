"""`sweep`: every point of a search space, times every seed."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

import fenv

from ..agent import Agent
from ..checks import check_count
from ..settings import settings_of
from ..statistics import METRICS
from ..storage import resuming
from ..storage.folders import check_free, claim_default, latest_default, writing
from ..training.arguments import also_taking_ppo, announce, check_seconds, identify
from ..training.scoring import MAX_EPISODES, MAX_SEED
from . import waves
from .confirming import confirmation, policy_scores, will_confirm
from .folders import write_best, write_results
from .members import Preset, base_at, check_names, members_of
from .plan import Plan
from .planning import agents_and_envs, population_training, resolved, runs_of
from .results import CONFIRMATION, SweepResult, load_sweep
from .space import MAX_MEMBERS, Space, named, points_of
from .stages import Stage

_SEEDS = 3


@also_taking_ppo
def sweep(
    agent: Agent | Preset,
    env: fenv.Env | str,
    space: Space,
    seeds: int | Sequence[int] | None = None,
    *,
    samples: int | None = None,
    sampler: str = "sobol",
    search_seed: int = 0,
    pbt_every: int | None = None,
    metric: str = "eval_return_mean",
    stochastic: bool = False,
    eval_episodes: int = 100,
    confirm_seeds: int | None = None,
    max_members: int | None = None,
    out: str | os.PathLike | Literal[True] | None = None,
    resume: bool = False,
    env_options: Mapping[str, Any] | None = None,
    checkpoint_seconds: float = 60.0,
    callback: Callable[[dict[str, Any]], object] | None = None,
    progress: bool = True,
    metadata: Mapping[str, Any] | None = None,
) -> SweepResult:
    """Train and evaluate a member for each point and seed. Members that can share a program train under one vmap.

    Args:
        agent: The algorithm, and the settings that are not swept. `num_envs` is each member's. Or
            `preset`, so that each agent starts from its own settings for each env.
        env: An env, or an id for `fenv.make`. The members split a simulator's envs.
        space: For each setting, a list of values or a `Range`. Write the env's as "env.gravity". "agent" and "env"
            take lists of agents and envs, or of their names. Or a list of points.
        seeds: How many, counted from 0, or a list of them. By default 3, or those of the sweep that is resumed.
        samples: How many points to draw from the ranges, for each point of the grid.
        sampler: "sobol", which is quasi-random, or "random".
        search_seed: Decides those draws, and the choices of population-based training.
        pbt_every: Train as one population, whose worst are replaced after every so many env steps of a member.
        metric: What to rank by: "eval_return_mean", "success_once", "success_at_end", or "auc", which is the area
            under the training curve.
        stochastic: Sample the actions of the final evaluation.
        eval_episodes: Episodes of each member's evaluation.
        confirm_seeds: How many fresh seeds the winner trains on again, for the score to report. By default up to 8.
            Given a count, the base settings train beside it. 0 skips this.
        max_members: The most to train at a time. By default, as many as fit in memory.
        out: A new or empty folder for the checkpoints and results, or True for one under runs/. By default, none.
        resume: Resume the sweep in `out`, or under runs/ the newest with these same arguments. If there is none, start.
        env_options: With an id, keywords for `fenv.make`.
        checkpoint_seconds: The time between checkpoints.
        callback: Called with each member's metrics after each update, with its `member`, point and `seed`.
        progress: Say what is trained and where, and show a progress bar.
        metadata: Anything to keep in sweep.json.
    """
    base_of = functools.partial(base_at, agent, env, dict(env_options or {}))
    bases = [base_of(point) for point in agents_and_envs(space)]
    for base in bases:
        identify(base[0], base[1], base[2] if isinstance(base[1], str) or env_options else None)
    if metric not in METRICS:
        raise ValueError(f"metric is {metric!r}, but must be one of {METRICS}.")
    if resume and out is None:
        raise ValueError("There is nothing to resume without a folder. Give the sweep's as out.")
    folder = None if out is None or out is True else Path(out).expanduser()
    stored = Plan.read(folder) if resume and folder else None
    seeds = _seed_list((stored.seeds if stored else _SEEDS) if seeds is None else seeds)
    search_seed = check_count("search_seed", search_seed, most=MAX_SEED, least=0)
    eval_episodes = check_count("eval_episodes", eval_episodes, most=MAX_EPISODES)
    max_members = None if max_members is None else check_count("max_members", max_members, most=MAX_MEMBERS)
    pbt_every = check_count("pbt_every", pbt_every, most=2**53) if pbt_every else None
    if confirm_seeds is not None:
        confirm_seeds = check_count("confirm_seeds", confirm_seeds, least=0, most=MAX_MEMBERS)
    check_seconds(checkpoint_seconds)
    whole = {name for base in bases for name, one in settings_of(type(base[0])).items() if one.kind is int}
    points, shape = points_of(
        space, whole | {"env.max_episode_steps", "env.frame_skip"}, samples, sampler, search_seed, len(seeds)
    )
    check_names(points[0], [base[0] for base in bases])
    search = named(points), seeds, search_seed, pbt_every, metric, bool(stochastic), eval_episodes, list(shape)
    if folder and not stored:
        check_free(folder)

    with contextlib.ExitStack() as stack:
        members = members_of(stack, base_of, points, seeds, max_members)
        has_same_members = stored and stored.points == named(points) and stored.seeds == seeds
        members = resolved(members, stored if has_same_members else None)
        groups, classes = waves.grouped(members), [type(member.agent) for member in members[:: len(seeds)]]
        for group in groups:
            _check_metric(metric, group[0].env)
        is_confirmed = will_confirm(confirm_seeds, points, members, bool(pbt_every))
        # The copies that pad a wave must not evolve.
        sizes = [waves.wave_size(group, max_members, not pbt_every, is_confirmed) for group in groups]
        runs, run_of_point = runs_of(groups, points, len(seeds), metadata, is_stored=out is not None)
        plan = Plan(*search, runs, run_of_point, sizes, [])
        title = "" if "env" in points[0] else members[0].env_id or type(members[0].env.unwrapped).__name__
        if out is True and resume:
            folder = latest_default(f"{title or 'envs'}-sweep", lambda one: _is_same(Plan.read(one), plan, classes))
            stored = Plan.read(folder) if folder else None
        if folder and stored:
            resuming.refuse(folder, plan.differences(stored, classes))
            plan = plan._replace(wave_sizes=stored.wave_sizes, pbt_waits=stored.pbt_waits)
        stage = Stage.of(plan, members, out is not None)
        if pbt_every:
            stage = dataclasses.replace(stage, pbt=population_training(space, plan, stage.waves))
        policy = jax.eval_shape(members[0].agent.policy, stage.shapes().state)

        if out is not None:
            stack.enter_context(writing(folder := folder or claim_default(f"{title or 'envs'}-sweep"), not stored))
            stage.check_whole(folder) if stored else stage.plan.write(folder)
        start = f"Sweeping {len(members)} members in {len(stage.waves)} wave{'s' * (len(stage.waves) > 1)}"
        announce(start + (f" into {folder}" if folder else ""), runs[0], members[0].env, policy, progress)
        result = stage.train(folder, checkpoint_seconds, progress, callback)
        result.policy_scores = policy_scores(stage, result)
        if folder:
            write_best(folder, result)
        inside = folder and folder / CONFIRMATION
        if inside and not confirm_seeds and (inside / "results.csv").exists():
            result.confirm(load_sweep(inside))
        elif is_confirmed and result.best is not None:
            winner = points[result.overall[0]["point"]]
            again = confirmation(stage, points, winner, confirm_seeds, lambda point: base_of(point)[0])
            again = again.opened(inside, stage.waves) if inside else again
            if progress:
                print(f"Training the winner again on {len(again.plan.seeds)} fresh seeds", file=sys.stderr)
            result.confirm(fresh := again.train(inside, checkpoint_seconds, progress, None))
            if inside:
                write_results(inside, fresh, metric, title)
        if folder:
            write_results(folder, result, metric, title)
    return result


def _is_same(stored: Plan | None, plan: Plan, classes: list[type]) -> bool:
    prints = [{run.metadata.get("fingerprint") for run in one.runs} for one in (stored, plan) if one]
    return stored is not None and prints[0] in ({None}, prints[1]) and not plan.differences(stored, classes)


def _seed_list(seeds: Any) -> list[int]:
    if isinstance(seeds, str) or np.ndim(seeds) == 0:
        return list(range(check_count("seeds", seeds, most=MAX_MEMBERS)))
    listed = [check_count("A seed", seed, most=MAX_SEED, least=0) for seed in np.asarray(seeds).tolist()]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"seeds is {seeds!r}, but must be a count or a list of different seeds.")
    return listed


def _check_metric(metric: str, env: fenv.Env) -> None:
    if metric.startswith("success") and "success" not in jax.eval_shape(lambda: env.reset(jax.random.key(0)))[1].info:
        raise ValueError(f"metric is {metric!r}, but this env reports no success. Rank by 'eval_return_mean'.")
