"""The best of many noisy scores is too high, so the winner is scored again on seeds that had no part in the choice."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from ..statistics import SEEDS_FOR_INTERVAL
from ..training.scoring import MAX_SEED
from . import waves
from .bases import Bases
from .members import agent_at
from .plan import Plan
from .planning import runs_of
from .ranking import grouped_by
from .results import SweepResult, stored_policy_scores
from .resuming import differences
from .space import Point, choice_of, condition_of, identity_of, named
from .stages import Stage
from .waves import Member


def will_confirm(count: int | None, points: list[Point], members: list[Member], is_population: bool) -> bool:
    """Where fresh seeds could not repeat the winner's training, only its policy is scored again."""
    has_curriculum = any(member.env.has_curriculum for member in members)
    if count and is_population:
        raise ValueError("confirm_seeds trains fixed settings again, and PBT finds a schedule. Leave one out.")
    if count and has_curriculum:
        raise ValueError("This task has a curriculum, whose level fresh seeds would inherit. Leave confirm_seeds out.")
    if count is not None:
        return count > 0
    return len(grouped_by(named(points), choice_of)) > 1 and not (is_population or has_curriculum)


def policy_scores(search: Stage, result: SweepResult) -> dict[str, Any] | None:
    """The best member was chosen by its evaluation, so it plays other episodes for its summary."""
    if (member := result.best_member) is None or len(search.members) == 1:
        return None
    if stored := result.folder and stored_policy_scores(result.folder, member):
        return stored
    (seed,) = _fresh_seeds(search.plan.seeds, 1)
    index, place = search.plan.place_of(member)
    episodes = search.evaluate(index, result.wave_of(member), seed)
    return result.summarize(jax.tree.map(lambda values: values[place], episodes)) | {"eval_seed": seed}


def confirmation(search: Stage, points: list[Point], winner: Point, count: int | None, bases: Bases) -> Stage:
    """The winner on fresh seeds, in the search's own envs and programs. Given a `count`, the default too."""
    again = _winner_and_default(points, winner, bases) if count else _winning_points(points, winner)
    # More seeds than the search had, to earn an interval, while that trains no more members than it did.
    count = count or max(len(search.plan.seeds), min(SEEDS_FOR_INTERVAL, len(search.members) // len(again)))
    seeds = _fresh_seeds(search.plan.seeds, count)
    pairs = itertools.product(_members_at(again, search, points, bases), seeds)
    members = [member._replace(number=number, seed=seed) for number, (member, seed) in enumerate(pairs)]

    groups = waves.grouped(members)
    common = {name: getattr(search.plan.runs[0], name) for name in ("metadata", "imports")}
    runs, run_of_point = runs_of(groups, again, count, common, search.is_stored)
    plan = search.plan._replace(
        points=named(points + again)[len(points) :],
        seeds=seeds,
        shape=[len(again)],
        runs=runs,
        run_of_point=run_of_point,
        wave_sizes=[_wave_size(group, search) for group in groups],
    )
    return Stage.of(plan, members, search.is_stored, search.waves)


def opened(stage: Stage, folder: Path) -> Stage:
    """Ready to train into `folder`. If that holds another confirmation, it is kept under a new name."""
    if (stored := Plan.read(folder)) and not differences(stored, stage, folder):
        return stage.replanned(wave_sizes=stored.wave_sizes)
    if stored:
        names = (folder.with_name(f"{folder.name}-{number}") for number in itertools.count(1))
        folder.rename(next(name for name in names if not name.exists()))
    folder.mkdir(exist_ok=True)
    stage.plan.write(folder)
    return stage


def _wave_size(group: list[Member], search: Stage) -> int:
    like = waves.wave_like(group[0], search.waves)
    return like.size if like else waves.wave_size(group, max(search.plan.wave_sizes), may_pad=True)


def _fresh_seeds(used: Sequence[int], count: int) -> list[int]:
    later, taken = (seed % (MAX_SEED + 1) for seed in itertools.count(max(used) + 1)), set(used)
    return list(itertools.islice((seed for seed in later if seed not in taken), count))


def _winning_points(points: list[Point], winner: Point) -> list[Point]:
    """The winner's settings, once in each condition in which they were tried."""
    won = [point for point in points if identity_of(choice_of(point)) == identity_of(choice_of(winner))]
    return [won[group[0]] for group in grouped_by(won, identity_of)]


def _winner_and_default(points: list[Point], winner: Point, bases: Bases) -> list[Point]:
    """Both, in every condition. The default is the first agent with none of its settings changed."""
    again, first = [], {"agent": points[0]["agent"]} if "agent" in winner else {}
    for group in grouped_by(named(points), condition_of):
        condition = condition_of(points[group[0]])
        base = bases.default_at(condition | first, list(winner))
        default = {name: getattr(base, name, value) for name, value in choice_of(winner).items()} | first
        again += [choice_of(winner) | condition, default | condition][: 1 if default == choice_of(winner) else 2]
    return again


def _members_at(again: list[Point], search: Stage, points: list[Point], bases: Bases) -> list[Member]:
    """One for each point. A point that the search did not try takes the env of the most similar one that it did."""

    def keys(point: Point) -> list[str]:
        parts = point, condition_of(point) | {"agent": point.get("agent")}, condition_of(point)
        return [f"{level} {identity_of(part)}" for level, part in enumerate(parts)]

    firsts = search.members[:: len(search.plan.seeds)]
    known = {key: member for point, member in zip(points, firsts, strict=True) for key in keys(point)}

    def member_at(point: Point) -> Member:
        member = next(known[key] for key in keys(point) if key in known)
        if keys(point)[0] in known:
            return member
        agent = agent_at(bases.at(point).agent, point)
        agent = agent.replace(num_envs=agent.num_envs or member.agent.num_envs)
        return member._replace(agent=agent.resolve(member.env))

    return [member_at(point) for point in again]
