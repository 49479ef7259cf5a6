"""`sweep`: every point of a search space, times every seed."""

import contextlib
import math
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import fenv

from ..checks import check_count
from ..ppo import PPO
from ..ppo.settings import DEFAULT_NUM_ENVS
from ..storage import runs
from ..storage.files import locked
from ..training.chunks import progress_bar
from ..training.fitting import check_seconds, identify, recorded
from ..training.scoring import MAX_EPISODES, MAX_SEED, summarize
from . import folders, waves
from .evolution import EVOLVABLE, Evolution
from .results import Outcome, SweepResult, lineage_of, rank
from .running import Finished, WaveRun
from .space import MAX_MEMBERS, Point, Range, Space, env_at, env_settings, points_of, ppo_at
from .waves import Member, Wave

METRICS = ("eval_return_mean", "success_once", "success_at_end")
_SIMULATOR_ENVS = 8192


def sweep(
    ppo: PPO,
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
    out: str | os.PathLike | None = None,
    resume: bool = False,
    env_options: Mapping[str, Any] | None = None,
    checkpoint_seconds: float = 60.0,
    progress: bool = True,
) -> SweepResult:
    """Train and evaluate a member for each point and seed, under one vmap.

    Args:
        ppo: The settings that are not swept. `num_envs` is each member's.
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
        out: A new or empty folder for the checkpoints and results. By default nothing is written.
        resume: Go on with the sweep in `out`, if there is one.
        env_options: With an id, keywords for `fenv.make`.
        checkpoint_seconds: The time between checkpoints.
        progress: Show a progress bar.
    """
    if not isinstance(ppo, PPO):
        raise TypeError(f"sweep takes a PPO and then an env, but got {ppo!r} first.")
    if metric not in METRICS:
        raise ValueError(f"metric is {metric!r}, but must be one of {METRICS}.")
    if resume and out is None:
        raise ValueError("There is nothing to resume without a folder. Give the sweep's as out.")
    seeds, search_seed = _seed_list(seeds), check_count("search_seed", search_seed, most=MAX_SEED, least=0)
    eval_episodes = check_count("eval_episodes", eval_episodes, most=MAX_EPISODES)
    max_members = None if max_members is None else check_count("max_members", max_members, most=MAX_MEMBERS)
    check_seconds(checkpoint_seconds)
    points, shape = points_of(space, samples, sampler, search_seed, len(seeds))
    env_id, options = identify(env, env_options)
    folder = None if out is None else Path(out).expanduser()
    stored = folders.read_plan(folder) if resume and folder else None
    if folder and not stored:
        runs.check_free(folder, folders.PLAN)

    with contextlib.ExitStack() as stack:
        ppo, env = _sized(stack, ppo, env, options, points, len(seeds), max_members)
        settings = [(ppo_at(ppo, point), env_at(env, point)) for point in points]
        members = [
            Member(i * len(seeds) + j, *pair, seed) for i, pair in enumerate(settings) for j, seed in enumerate(seeds)
        ]
        groups = waves.grouped(members)
        # The copies that pad a wave must not evolve.
        sizes = [waves.wave_size(group, max_members, may_pad=not pbt_every) for group in groups]
        run = runs.Run(env_id, recorded(options), search_seed, ppo, env.observation_space, env.action_space)
        search = {"seeds": seeds, "pbt_every": pbt_every, "metric": metric, "eval_episodes": eval_episodes}
        plan = folders.plan_of(run, points, search, sizes) if folder else {}
        if folder and stored:
            sizes = folders.check_same(folder, stored, plan)
        schedule = [wave for pair in zip(groups, sizes, strict=True) for wave in waves.waves_of(*pair)]
        evolution = _evolution(space, points, schedule, pbt_every, search_seed) if pbt_every else None
        _check_metric(metric, env)
        jobs = [WaveRun(wave, evolution, folders.shelf(folder, i), eval_episodes) for i, wave in enumerate(schedule)]
        jobs[0].check()

        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder))
            if not stored:
                folders.write_plan(folder, plan)
        if progress:
            where = f" into {folder}" if folder else ""
            print(f"Sweeping {len(members)} members in {len(jobs)} wave{'s' * (len(jobs) > 1)}{where}", file=sys.stderr)
        outcomes: dict[int, Outcome] = {}
        with progress_bar(sum(w.batch * w.num_updates * len(w.members) for w in schedule), 0, progress) as bar:
            for job in jobs:
                finished = job.finish(bar, checkpoint_seconds)
                for row, member in enumerate(job.wave.members):
                    point = points[member.number // len(seeds)]
                    outcomes[member.number] = _outcome(finished, row, member, point, job.wave.batch, metric)

        ordered = [outcomes[number] for number in range(len(members))]
        # Evolution parts a point's seeds, so each member is then a point of its own.
        result, winner = _result(ordered, (len(members), 1) if evolution else (*shape, len(seeds)), folder)
        if folder:
            best = winner and _best_run(run, env, winner)
            folders.write_results(folder, result, ordered, metric, env_id or type(env.unwrapped).__name__)
            if winner and best:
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
    ppo: PPO,
    env: fenv.Env | str,
    options: dict[str, Any],
    points: list[Point],
    num_seeds: int,
    max_members: int | None,
) -> tuple[PPO, fenv.Env]:
    """The PPO with each member's `num_envs`, and the env. A simulator that is made here has room for a wave."""
    alike: dict[Any, int] = {}
    for point in points:
        structure = jax.tree.structure(ppo_at(ppo, point))
        alike[structure] = alike.get(structure, 0) + num_seeds
    at_a_time = waves.evenly(max(alike.values()), max_members or MAX_MEMBERS)
    if isinstance(env, str):
        ppo = ppo.replace(num_envs=ppo.num_envs or DEFAULT_NUM_ENVS)
        return ppo, stack.enter_context(_made_for_a_wave(ppo, env, options, points, at_a_time, max_members))
    if ppo.num_envs is None and (simulated := env.unwrapped.num_envs) and "num_envs" not in points[0]:
        return ppo.replace(num_envs=waves.share_of_simulator(simulated, at_a_time)), env
    return ppo.replace(num_envs=ppo.num_envs or env.num_envs or DEFAULT_NUM_ENVS), env


def _made_for_a_wave(
    ppo: PPO, env_id: str, options: dict[str, Any], points: list[Point], members: int, max_members: int | None
) -> fenv.Env:
    """A simulator's size is fixed before anything can be measured, so it has a limit, which `max_members` lifts."""
    counts = {ppo_at(ppo, point).num_envs or DEFAULT_NUM_ENVS for point in points}
    limit = max(_SIMULATOR_ENVS, *counts)
    # If no size suits every count, a simulator is refused later with the reason. A native env takes any.
    each = math.lcm(*counts) if math.lcm(*counts) <= limit else max(counts)
    members = members if max_members else waves.evenly(members, limit // each)
    return fenv.make(env_id, num_envs=each * members, **options)


def _check_metric(metric: str, env: fenv.Env) -> None:
    if metric.startswith("success") and "success" not in jax.eval_shape(lambda: env.reset(jax.random.key(0)))[1].info:
        raise ValueError(f"metric is {metric!r}, but this env reports no success. Rank by 'eval_return_mean'.")


def _evolution(space: Space, points: list[Point], schedule: list[Wave], every: Any, seed: int) -> Evolution:
    if fixed := [name for name in points[0] if name not in EVOLVABLE]:
        raise ValueError(f"Population-based training cannot evolve {fixed}, only {list(EVOLVABLE)}.")
    wave = schedule[0]
    if len(schedule) > 1 or wave.size != len(wave.members) or wave.size < 2:
        raise ValueError(
            f"Population-based training needs 2 or more members that fill one wave, but a wave holds {wave.size} of "
            f"the {sum(len(wave.members) for wave in schedule)}. Change the population, num_envs or max_members."
        )
    updates = max(1, round(check_count("pbt_every", every, most=2**53) / wave.batch))
    if updates >= wave.num_updates:
        raise ValueError(f"pbt_every is {every:,}, but must be below total_steps for any member to be replaced.")

    def bounds(name: str) -> tuple[float, float]:
        given = space[name] if isinstance(space, Mapping) else None
        values = (given.low, given.high) if isinstance(given, Range) else [point[name] for point in points]
        return float(min(values)), float(max(values))

    return Evolution(updates, wave.num_updates, {name: bounds(name) for name in points[0]}, jax.random.key(seed))


def _outcome(finished: Finished, row: int, member: Member, point: Point, batch: int, metric: str) -> Outcome:
    state, diverged, evaluation = jax.tree.map(
        lambda leaf: leaf[row], (finished.population.state, finished.population.diverged, finished.evaluation)
    )
    metrics = {name: values[:, row] for name, values in finished.log.items() if name != "seconds"}
    ppo = member.ppo
    if "parent" in metrics:
        point = {name: float(f"{metrics[f'setting/{name}'][-1]:.6g}") for name in point}
        ppo = ppo_at(ppo, point)
    scores, seconds = {} if diverged else summarize(evaluation), finished.log["seconds"]
    env_steps = batch * np.arange(1, len(seconds) + 1, dtype=np.int64)
    return Outcome(point, member.seed, ppo, state, env_steps, seconds, metrics, scores, scores.get(metric, math.nan))


def _result(outcomes: list[Outcome], shape: tuple[int, ...], folder: Path | None) -> tuple[SweepResult, Outcome | None]:
    scores, num_seeds = np.array([outcome.score for outcome in outcomes]).reshape(-1, shape[-1]), shape[-1]
    points = [outcome.point for outcome in outcomes[::num_seeds]]
    ranking = rank(points, scores)
    first = ranking[0]["point"]
    winner = outcomes[first * num_seeds + int(np.nanargmax(scores[first]))] if np.isfinite(scores).any() else None
    result = SweepResult(
        scores=scores.reshape(shape),
        points=points,
        ranking=ranking,
        best=winner and winner.point,
        policy=winner and jax.device_put(winner.state.actor),
        curves=[{"env_steps": outcome.env_steps, **outcome.metrics} for outcome in outcomes],
        lineage=lineage_of(outcomes),
        folder=folder,
    )
    return result, winner


def _best_run(run: runs.Run, env: fenv.Env, winner: Outcome) -> runs.Run:
    env, options = env_at(env, winner.point), run.env_options | env_settings(winner.point)
    return runs.Run(run.env_id, options, winner.seed, winner.ppo, env.observation_space, env.action_space)
