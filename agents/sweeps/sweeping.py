"""`sweep`: every point of a search space, times every seed."""

import contextlib
import dataclasses
import functools
import importlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

import fenv

from .. import registry
from ..agent import Agent
from ..checks import check_count
from ..settings import settings_of
from ..statistics import METRICS
from ..storage.config import as_json
from ..storage.envs import hinting_imports
from ..storage.folders import check_free, claim_default, latest_default, writing
from ..storage.resuming import refuse
from ..training.arguments import announce, check_seconds
from ..training.scoring import MAX_EPISODES, MAX_SEED
from . import confirming, resuming, waves
from .bases import Bases
from .folders import write_best, write_results
from .members import check_names, members_of
from .plan import Plan
from .planning import population_training, resolved, runs_of
from .results import CONFIRMATION, SweepResult, load_sweep
from .space import MAX_MEMBERS, Point, Space, named, points_of
from .stages import Stage
from .waves import Member

_SEEDS = 3


def sweep(
    agent: Agent | type[Agent] | str | Callable | None,
    env: fenv.Env | str | None,
    space: Space,
    seeds: int | Sequence[int] | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    preset: str | None = None,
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
    imports: Sequence[str] = (),
    checkpoint_seconds: float = 60.0,
    callback: Callable[[dict[str, Any]], object] | None = None,
    progress: bool = True,
    metadata: Mapping[str, Any] | None = None,
) -> SweepResult:
    """Train and evaluate a member for each point and seed. Members that can share a program train under one vmap.

    `fenv sweep` is this call.

    Args:
        agent: The algorithm, with the settings that are not swept. `num_envs` is each member's. Or its name or class,
            so that each member starts from the preset of its agent and env. None, or `preset`, is "ppo".
        env: An env, or an id for `fenv.make`. The members split a simulator's envs.
        space: For each setting, a list of values or a `Range`. Write the env's as "env.gravity". "agent" and "env"
            take lists of agents and envs, or of their names. Or a list of points.
        seeds: How many, counted from 0, or a list of them. By default 3, or those of the sweep that is resumed.
        settings: Changes to the settings of each agent that has them.
        preset: Start from the preset of this other id.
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
        imports: Modules that register the env. The folder names them to whoever evaluates it.
        checkpoint_seconds: The time between checkpoints.
        callback: Called with each member's metrics after each update, with its `member`, point and `seed`.
        progress: Say what is trained and where, and show a progress bar.
        metadata: Anything to keep in sweep.json.
    """
    arguments: Any = dict(locals())
    for name in imports:
        importlib.import_module(name)
    folder, stored = _stored_sweep(out, resume)
    seeds = _seed_list((stored.seeds if stored else _SEEDS) if seeds is None else seeds)
    search = _checked_search(search_seed, pbt_every, metric, stochastic, eval_episodes)
    max_members = None if max_members is None else check_count("max_members", max_members, most=MAX_MEMBERS)
    if confirm_seeds is not None:
        confirm_seeds = check_count("confirm_seeds", confirm_seeds, least=0, most=MAX_MEMBERS)
    check_seconds(checkpoint_seconds)
    base: Any = None if agent is registry.preset else agent
    bases = Bases(base, env, space, settings or {}, env_options or {}, preset, stored, folder)
    points, shape = _points(bases, samples, sampler, search["search_seed"], len(seeds))
    search |= {"seeds": seeds, "points": named(points), "shape": list(shape)}
    if folder and stored:
        refuse(folder, stored.search_differences(search))
    common = {"metadata": as_json(metadata, "metadata"), "imports": tuple(imports)}

    with contextlib.ExitStack() as stack, hinting_imports(stored.runs[0] if stored else None, imports):
        # Whatever can be wrong with the request shows here, before anything is written.
        members = resolved(members_of(stack, bases, points, seeds, max_members), stored)
        is_confirmed = confirming.will_confirm(confirm_seeds, points, members, bool(pbt_every))
        stage = _search(search, points, members, common, max_members, is_confirmed, is_stored=out is not None)
        title = "" if "env" in points[0] else stage.plan.runs[0].env_id or type(members[0].env.unwrapped).__name__
        stem = f"{title or 'envs'}-sweep"
        if out is True and resume:
            folder = latest_default(stem, functools.partial(resuming.is_same, stage=stage))
            stored = Plan.read(folder) if folder else None
            if stored and any(run.has_former_defaults for run in stored.runs):  # it may need other envs
                stack.close()
                arguments["out"] = folder
                return sweep(**arguments)
        if folder and stored:
            stack.enter_context(writing(folder, is_new=False))
            stage = resuming.resumed(stage, stored, folder)
        if pbt_every:
            stage = dataclasses.replace(stage, pbt=population_training(space, stage.plan, stage.waves))
        policy = jax.eval_shape(members[0].agent.policy, stage.shapes().state)
        if folder and stored:
            resuming.check_scores(stage, stored, folder)
        elif out is not None:
            stack.enter_context(writing(folder := folder or claim_default(stem), is_new=True))
            stage.plan.write(folder)

        start = f"Sweeping {len(members)} members in {len(stage.waves)} wave{'s' * (len(stage.waves) > 1)}"
        announce(start + (f" into {folder}" if folder else ""), stage.plan.runs[0], members[0].env, policy, progress)
        result = stage.train(folder, checkpoint_seconds, progress, callback)
        result.policy_scores = confirming.policy_scores(stage, result)
        if folder:
            write_best(folder, result)
        if folder and not confirm_seeds and (folder / CONFIRMATION / "results.csv").exists():
            result.confirm(load_sweep(folder / CONFIRMATION))
        elif is_confirmed and result.best is not None:
            again = confirming.confirmation(stage, points, points[result.overall[0]["point"]], confirm_seeds, bases)
            result.confirm(_confirmed(again, folder and folder / CONFIRMATION, title, checkpoint_seconds, progress))
        if folder:
            write_results(folder, result, metric, title)
    return result


def _stored_sweep(out: Any, resume: bool) -> tuple[Path | None, Plan | None]:
    if resume and out is None:
        raise ValueError("There is nothing to resume without a folder. Give the sweep's as out.")
    folder = None if out is None or out is True else Path(out).expanduser()
    stored = Plan.read(folder) if resume and folder else None
    if folder and not stored:
        check_free(folder)
    return folder, stored


def _checked_search(seed: int, pbt_every: int | None, metric: str, stochastic: bool, episodes: int) -> dict[str, Any]:
    if metric not in METRICS:
        raise ValueError(f"metric is {metric!r}, but must be one of {METRICS}.")
    return {
        "search_seed": check_count("search_seed", seed, most=MAX_SEED, least=0),
        "pbt_every": check_count("pbt_every", pbt_every, most=2**53) if pbt_every else None,
        "metric": metric,
        "stochastic": bool(stochastic),
        "eval_episodes": check_count("eval_episodes", episodes, most=MAX_EPISODES),
    }


def _points(bases: Bases, samples: int | None, sampler: str, seed: int, num_seeds: int) -> tuple[list[Point], Any]:
    whole = {name for agent in bases.agents for name, one in settings_of(type(agent)).items() if one.kind is int}
    whole |= {"env.max_episode_steps", "env.frame_skip"}
    points, shape = points_of(bases.space, whole, samples, sampler, seed, num_seeds)
    check_names(points[0], bases.agents)
    return points, shape


def _search(
    search: dict[str, Any],
    points: list[Point],
    members: list[Member],
    common: dict[str, Any],
    max_members: int | None,
    is_confirmed: bool,
    is_stored: bool,
) -> Stage:
    groups = waves.grouped(members)
    for group in groups:
        _check_metric(search["metric"], group[0].env)
    may_pad = not search["pbt_every"]  # the copies that pad a wave must not evolve
    sizes = [waves.wave_size(group, max_members, may_pad, is_confirmed) for group in groups]
    runs, run_of_point = runs_of(groups, points, len(search["seeds"]), common, is_stored)
    plan = Plan(**search, runs=runs, run_of_point=run_of_point, wave_sizes=sizes, waves=[])
    return Stage.of(plan, members, is_stored)


def _confirmed(stage: Stage, folder: Path | None, title: str, checkpoint_seconds: float, progress: bool) -> SweepResult:
    stage = confirming.opened(stage, folder) if folder else stage
    if progress:
        print(f"Training the winner again on {len(stage.plan.seeds)} fresh seeds", file=sys.stderr)
    result = stage.train(folder, checkpoint_seconds, progress, None)
    if folder:
        write_results(folder, result, stage.plan.metric, title)
    return result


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
