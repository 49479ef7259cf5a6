"""`sweep`: every point of a search space, times every seed."""

import contextlib
import dataclasses
import functools
import os
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax

import fenv

from ..agent import Agent, first_timestep
from ..checks import check_count, check_seconds
from ..storage import folders, provenance, tracking
from ..storage.envs import importing
from ..training.loop import announce
from ..waiting import saying
from . import confirming, resuming, waves
from . import halving as by_halving
from .folders import write_best, write_results
from .members import members_of
from .pbt import PopulationBasedTraining
from .plan import Plan
from .planning import planned
from .results import CONFIRMATION, SweepResult, stored_confirmation
from .running import Reporter
from .space import MAX_MEMBERS, Space, choice_key
from .stages import Stage
from .waves import Member


def sweep(
    agent: Agent | type[Agent] | str | Callable | None,
    env: fenv.Env | str | None,
    space: Space | None = None,
    seeds: int | Sequence[int] | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    preset: str | None = None,
    samples: int | None = None,
    sampler: str = "sobol",
    search_seed: int = 0,
    halving: bool = False,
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
    wandb: str | None = None,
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
            take lists of agents and envs, or of their names. Or a list of points. Without one, `samples` or `halving`
            searches the ranges that the agent declares, around the preset, apart from what `settings` fixes.
        seeds: How many, counted from 0, or a list of them. By default 3, or 5 with `halving`.
        settings: Changes to the settings of each agent that has them.
        preset: Start from the preset of this other id.
        samples: How many points to draw from the ranges, for each point of the grid.
        sampler: "sobol", which is quasi-random, or "random".
        search_seed: Decides those draws, and the choices of population-based training.
        halving: Train every point on one seed, and give the other seeds only to those that lead.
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
        wandb: Also log each member to this Weights & Biases project, as one group.
        callback: Called with each member's metrics after each update, with its `member`, point and `seed`.
        progress: Say what is trained and where, and show a progress bar.
        metadata: Anything to keep in sweep.json.
    """
    given = types.SimpleNamespace(**locals() | {"space": {} if space is None else space})
    if resume and out is None:
        raise ValueError("There is nothing to resume without a folder. Give the sweep's as out.")
    folder = None if out is None or out is True else Path(out).expanduser()
    stored = folders.to_resume(folder, resume, Plan.read)
    max_members = None if max_members is None else check_count("max_members", max_members, most=MAX_MEMBERS)
    if confirm_seeds is not None:
        confirm_seeds = check_count("confirm_seeds", confirm_seeds, least=0, most=MAX_MEMBERS)
    check_seconds(checkpoint_seconds)

    with contextlib.ExitStack() as stack, importing(imports, stored.runs[0] if stored else None):
        request, plan, points = planned(given, folder, stored)
        with saying("Loading the envs", progress):
            members = members_of(stack, request, points, plan, max_members)
            is_confirmed = confirming.will_confirm(confirm_seeds, plan, members)
            stage = Stage.of(plan, members, functools.partial(_wave_size, plan, max_members, is_confirmed))
        title = "" if "env" in points[0] else stage.plan.runs[0].env_id or type(members[0].env.unwrapped).__name__
        stem = f"{title or 'envs'}-sweep"
        if out is True and resume:
            folder = folders.latest_default(stem, functools.partial(resuming.is_same, stage))
            stored = Plan.read(folder) if folder else None
            if stored and any(run.has_former_defaults for run in stored.runs):  # it may need other envs
                stack.close()
                given.out = folder
                return sweep(**vars(given))
        if folder and stored:
            stack.enter_context(folders.writing(folder, is_new=False))
            stage = resuming.resumed(stage, stored, folder)
        if pbt_every:
            pbt = PopulationBasedTraining.of(given.space, plan, stage.waves, (stored or plan).pbt_waits)
            stage = dataclasses.replace(stage, pbt=pbt)
        project = tracking.project_of(wandb, folder)
        with saying("Checking the sweep", progress):
            policy = jax.eval_shape(members[0].agent.policy, stage.loop(0).trainer.shapes.state)
            if folder and stored:
                resuming.check_scores(stage, stored, folder)

        # Whatever can be wrong with a new sweep has shown by now, before anything is written.
        if out is not None and not stored:
            stack.enter_context(folders.writing(folder := folder or folders.claim_default(stem), is_new=True))
            stage.plan.write(folder)
        group = folder.resolve().name if folder else stem
        reporter = Reporter(checkpoint_seconds, progress, callback, tracking.Tracker.of(project, folder), group)
        start = f"Sweeping {len(members)} members in {len(stage.waves)} wave{'s' * (len(stage.waves) > 1)}"
        start = f"Sweeping {len(points)} points by halving" if halving else start
        announce(start + (f" into {folder}" if folder else ""), stage.plan.runs[0], members[0].env, policy, progress)
        is_over = not folder or (folder / "results.csv").exists()
        with contextlib.nullcontext() if is_over else provenance.recording(folder, [one.env for one in members]):  # type: ignore[arg-type]
            stage, result = _searched(stage, folder, reporter)
        with saying("Evaluating the best policy", progress):
            result.policy_scores = confirming.policy_scores(stage, result)
        if folder:
            write_best(folder, result)
            result.confirmation = None if confirm_seeds else stored_confirmation(folder)
        if is_confirmed and result.best is not None and not result.confirmation:
            again = confirming.confirmation(stage, result.overall[0]["point"], confirm_seeds, request)
            result.confirmation = _confirmed(again, folder and folder / CONFIRMATION, title, reporter)
        if folder:
            write_results(folder, result, metric, title)
    return result


def _searched(stage: Stage, folder: Path | None, reporter: Reporter) -> tuple[Stage, SweepResult]:
    """With halving, each round's results choose the members of the next."""
    result = stage.train(folder, reporter)
    while not stage.plan.has_every_round:
        stage = stage.in_rounds([*stage.plan.rounds, by_halving.next_round(stage.plan, result.standings())])
        if folder and (stored := Plan.read(folder)):
            stored._replace(rounds=stage.plan.rounds, waves=stage.plan.waves).write(folder)
        if reporter.progress:
            counts = stage.plan.seeds_trained()
            print(f"{counts.count(max(counts))} points go on to {max(counts)} seeds", file=sys.stderr)
        result = stage.train(folder, reporter, result.waves)
    return stage, result


def _wave_size(plan: Plan, max_members: int | None, is_confirmed: bool, group: list[Member]) -> int:
    env = group[0].env
    if plan.metric.startswith("success") and "success" not in first_timestep(env).info:
        raise ValueError(f"metric is {plan.metric!r}, but this env reports no success. Rank by 'eval_return_mean'.")
    if plan.halving and env.has_curriculum:
        raise ValueError("This task has a curriculum, whose level later rounds would inherit. Leave halving out.")
    if plan.halving:
        max_members = max_members or by_halving.wave_limit(len(group), len(plan.seeds))
    may_pad = not plan.pbt_every  # the copies that pad a wave must not evolve
    return waves.wave_size(group, max_members, may_pad, is_confirmed)


def _confirmed(stage: Stage, folder: Path | None, title: str, reporter: Reporter) -> SweepResult:
    stage = confirming.opened(stage, folder) if folder else stage
    if reporter.progress:
        rival = ", and the base settings," * (len(set(map(choice_key, stage.plan.points))) > 1)
        print(f"Training the winner{rival} again on {len(stage.plan.seeds)} fresh seeds", file=sys.stderr)
    result = stage.train(folder, reporter._replace(callback=None, prefix="confirmation-"))
    result.is_confirmation = True
    if folder:
        write_results(folder, result, stage.plan.metric, title)
    return result
