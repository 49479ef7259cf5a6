"""From the arguments of `sweep` to its checked points and its plan."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .. import registry
from ..agent import Agent
from ..checks import check_choice, check_count, suggest
from ..reports.statistics import METRICS
from ..settings import settings_of
from ..storage.config import as_json
from ..storage.credentials import without_credentials
from ..storage.resuming import refuse
from ..training.merging import check_settings, class_of
from ..training.scoring import MAX_EPISODES, MAX_SEED
from . import halving
from .around import is_left_open, points_around
from .members import Request
from .plan import Plan
from .space import ENV_PREFIX, MAX_MEMBERS, Point, Range, Space, choice_of, named, points_of

_COLUMNS = "rank point member parent seed score iqm low high min max seeds diverged trained"
_SEEDS = 3


def planned(given: Any, folder: Path | None, stored: Plan | None) -> tuple[Request, Plan, list[Point]]:
    """`sweep`'s arguments, checked. No env is made yet."""
    agent = None if given.agent is registry.preset else given.agent
    usual_seeds = halving.SEEDS if given.halving else _SEEDS
    seeds = _seed_list((stored.seeds if stored else usual_seeds) if given.seeds is None else given.seeds)
    search_seed = check_count("search_seed", given.search_seed, least=0, most=MAX_SEED)
    common = {"metadata": as_json(given.metadata, "metadata"), "imports": tuple(given.imports)}
    words = given.settings or {}, given.env_options or {}, given.preset
    request = Request(agent, given.env, *words, agent, common, stored, folder, given.out is not None)

    samples, drawing = given.samples, (given.sampler, search_seed, len(seeds))
    is_around_preset = (
        (samples is not None or bool(given.halving)) and not given.pbt_every and is_left_open(given.space, samples)
    )
    if is_around_preset:
        samples = halving.SAMPLES if samples is None else check_count("samples", samples, least=2)
        base = request.start_at(points_of(given.space, None, *drawing)[0][0]).agent
        points, shape = points_around(base, request.settings, given.space, samples, *drawing)
    else:
        points, shape = points_of(given.space, samples, *drawing)
    kinds = {class_of(point.get("agent", agent), stored.runs[0] if stored else None) for point in points}
    check_settings(request.settings, kinds)
    points = _checked_points(points, given.space, kinds)
    check_choice("metric", given.metric, METRICS)
    plan = Plan(
        points=named(points),
        seeds=seeds,
        search_seed=search_seed,
        pbt_every=check_count("pbt_every", given.pbt_every) if given.pbt_every else None,
        metric=given.metric,
        stochastic=bool(given.stochastic),
        eval_episodes=check_count("eval_episodes", given.eval_episodes, most=MAX_EPISODES),
        shape=list(shape),
        halving=bool(given.halving),
        is_around_preset=is_around_preset,
    )
    if plan.halving:
        halving.check(plan)
        plan = plan._replace(rounds=[halving.first_round(plan)])
    if folder and stored:
        refuse(folder, stored.search_differences(plan))
    first = agent if isinstance(agent, Agent) else points[0].get("agent")
    return dataclasses.replace(request, first_agent=first), plan, points


def _checked_points(points: list[Point], space: Space, kinds: set[type[Agent]]) -> list[Point]:
    """With the draws for counts rounded."""
    declared = {name: one for kind in kinds for name, one in settings_of(kind).items() if not one.is_code}
    for name in choice_of(points[0]).keys() - declared.keys() - {"agent"}:
        raise ValueError(
            f"Cannot sweep {name!r}.{suggest(str(name), declared)} "
            f"Give a setting of the agent, or one of the env as {ENV_PREFIX}{name}."
        )
    for name in points[0].keys() & _COLUMNS.split():
        raise ValueError(f"Cannot sweep {name!r}, since a sweep's tables have such a column. Rename the setting.")
    texts = {pair for point in points for pair in point.items() if isinstance(pair[1], str)}
    for name in (name for name, text in texts if without_credentials(text, name) != text):
        raise ValueError(f"Cannot sweep {name!r}, which looks like a credential: a sweep's tables would show it.")
    counts = {"env.max_episode_steps", "env.frame_skip", *(name for name, one in declared.items() if one.kind is int)}
    drawn = [name for name in counts if isinstance(space, Mapping) and isinstance(space.get(name), Range)]
    return [point | {name: round(point[name]) for name in drawn} for point in points]


def _seed_list(seeds: Any) -> list[int]:
    if isinstance(seeds, str) or np.ndim(seeds) == 0:
        return list(range(check_count("seeds", seeds, most=MAX_MEMBERS)))
    listed = [check_count("A seed", seed, most=MAX_SEED, least=0) for seed in np.asarray(seeds).tolist()]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"seeds is {seeds!r}, but must be a count or a list of different seeds.")
    return listed
