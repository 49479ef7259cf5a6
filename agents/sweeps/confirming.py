"""The best of many noisy scores is too high, so the winner is scored again on seeds that had no part in the choice."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

from ..grouping import group_by
from ..reports.statistics import SEEDS_FOR_INTERVAL
from ..storage.metrics import Row
from ..training.scoring import MAX_SEED
from . import waves
from .members import Request, agent_at
from .plan import Plan
from .results import SweepResult, stored_policy_scores
from .resuming import differences
from .space import Point, choice_key, choice_of, condition_key, condition_of, identity_of, key_of, named
from .stages import Stage
from .waves import Member


def will_confirm(count: int | None, plan: Plan, members: list[Member]) -> bool:
    """Where fresh seeds could not repeat the winner's training, only its policy is scored again."""
    has_curriculum = any(member.env.has_curriculum for member in members)
    if count and plan.pbt_every:
        raise ValueError("confirm_seeds trains fixed settings again, and PBT finds a schedule. Leave one out.")
    if count and has_curriculum:
        raise ValueError("This task has a curriculum, whose level fresh seeds would inherit. Leave confirm_seeds out.")
    if count is not None:
        return count > 0
    return len(set(map(choice_key, plan.points))) > 1 and not (plan.pbt_every or has_curriculum)


def policy_scores(search: Stage, result: SweepResult) -> Row | None:
    """The best member was chosen by its evaluation, so it plays other episodes for its summary."""
    if (member := result.best_member) is None or len(search.members) == 1:
        return None
    if stored := result.folder and stored_policy_scores(result.folder, member):
        return stored
    (seed,) = _fresh_seeds(search.plan.seeds, 1)
    index, row = search.plan.place_of(member)
    return search.plan.scores_in(search.loop(index).evaluate(result.waves[index], seed), row) | {"eval_seed": seed}


def confirmation(search: Stage, winner: int, count: int | None, request: Request) -> Stage:
    """The point `winner` on fresh seeds, in the search's own envs and programs. Maybe the default too."""
    tried = search.members[:: len(search.plan.seeds)]
    choice = choice_of(tried[winner].point)
    if count or search.plan.is_around_preset:
        again = _winner_and_default(choice, tried, request)
    else:
        won = [member for member in tried if choice_key(member.point) == identity_of(choice)]
        again = [same[0] for same in group_by(won, lambda member: condition_key(member.point))]
    # More seeds than the search had, to earn an interval, while that trains no more members than it did.
    # The verdict on a preset needs them in any case.
    affordable = SEEDS_FOR_INTERVAL if search.plan.is_around_preset else len(search.members) // len(again)
    count = count or max(len(search.plan.seeds), min(SEEDS_FOR_INTERVAL, affordable))
    seeds = _fresh_seeds(search.plan.seeds, count)
    pairs = enumerate(itertools.product(again, seeds))
    members = [member._replace(number=number, seed=seed) for number, (member, seed) in pairs]

    def size_of(group: list[Member]) -> int:
        like = waves.wave_like(group[0], search.waves)
        return like.size if like else waves.wave_size(group, max(search.plan.wave_sizes), may_pad=True)

    points = named([member.point for member in tried + again])[len(tried) :]
    plan = search.plan._replace(points=points, seeds=seeds, shape=[len(points)], halving=False, rounds=[])
    return Stage.of(plan, members, size_of, search.waves)


def opened(stage: Stage, folder: Path) -> Stage:
    """Ready to train into `folder`. If that holds another confirmation, it is kept under a new name."""
    if (stored := Plan.read(folder)) and not differences(stored, stage, folder):
        return stage.in_waves(stored.wave_sizes)
    if stored:
        names = (folder.with_name(f"{folder.name}-{number}") for number in itertools.count(1))
        folder.rename(next(name for name in names if not name.exists()))
    folder.mkdir(exist_ok=True)
    stage.plan.write(folder)
    return stage


def _fresh_seeds(used: Sequence[int], count: int) -> list[int]:
    taken = set(used)
    later = (seed % (MAX_SEED + 1) for seed in itertools.count(max(used) + 1))
    return list(itertools.islice((seed for seed in later if seed not in taken), count))


def _winner_and_default(winner: Point, tried: list[Member], request: Request) -> list[Member]:
    """Both, in every condition. The default is the first agent with none of its settings changed."""
    first = {"agent": tried[0].point["agent"]} if "agent" in winner else {}
    of_agent = {key_of(member.point, "agent"): member for member in tried}
    again = []
    for peers in group_by(tried, lambda member: condition_key(member.point)):
        condition, start = condition_of(peers[0].point), peers[0].start
        # A stored run has some point's values for the swept settings, so their defaults come from the words alone.
        words = dataclasses.replace(request, agent=request.agent or type(start.agent), env=start.env, stored=None)
        base = words.start_at(condition | first).agent
        default = {name: getattr(base, name, value) for name, value in winner.items()} | first
        for choice in [winner] if default == winner else [winner, default]:
            same_agent = [member for member in peers if key_of(member.point, "agent") == key_of(choice, "agent")]
            same = [member for member in same_agent if choice_key(member.point) == identity_of(choice)]
            kin = (same_agent or [of_agent[key_of(choice, "agent")]])[0]
            again += same[:1] or [_untried(choice | condition, (same_agent or peers)[0], request, kin.number)]
    return again


def _untried(point: Point, like: Member, request: Request, kin: int) -> Member:
    """It takes the env of `like`, and in a resumed sweep the stored settings of the member `kin`."""
    start = request.start_at(point, kin)
    agent = agent_at(start.agent, point)
    agent = agent.replace(num_envs=agent.num_envs or like.agent.num_envs).resolve(like.env)
    return like._replace(point=point, agent=agent, start=start)
