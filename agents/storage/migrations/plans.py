"""The sweep.json of earlier formats. The runs in it have migrations of their own."""

import math
from typing import TYPE_CHECKING, Any

from ...grouping import group_by
from ...registry import built_in
from ...settings import settings_of

if TYPE_CHECKING:
    from ..config import RunConfig


def current_plan(plan: dict[str, Any]) -> dict[str, Any]:
    version = plan["sweep_format_version"]
    plan = _to_format_2(plan) if version < 2 else plan
    return plan | {"pbt_waits": False} if version < 3 else plan


def _to_format_2(plan: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held one PPO, and left the waves to be worked out: points with the same shapes trained together."""
    points, num_seeds = plan["points"], len(plan["seeds"])
    shapes = [name for name, one in settings_of(built_in("ppo")).items() if one.static]
    groups = group_by(range(len(points)), lambda number: repr([points[number].get(name) for name in shapes]))
    waves = []
    for group, size in zip(groups, plan["wave_sizes"], strict=False):
        members = [number * num_seeds + place for number in group for place in range(num_seeds)]
        waves += [members[start : start + size] for start in range(0, len(members), size)]
    counts = [len({repr(point[name]) for point in points}) for name in points[0]]
    shape = counts if math.prod(counts) == len(points) else [len(points)]
    common = {"runs": [plan["run"]], "run_of_point": [0] * len(points), "waves": waves, "shape": shape}
    return plan | common | {"search_seed": plan["run"]["seed"], "stochastic": False}


def inheritable(run: "RunConfig") -> "RunConfig":
    """Format 1 spelt out the automatic settings only as they were before any point."""
    return run._replace(settings={"image_layout": run.settings["image_layout"]}) if run.may_be_a_subclass else run


def comparable(old: "RunConfig", new: "RunConfig", point: dict[str, Any]) -> "RunConfig":
    """`old`, with what format 1 did not record for each point taken from `new`."""
    if not old.may_be_a_subclass:
        return old
    if any(name.endswith("_keys") for name in point):
        keys = {name: x for name, x in new.settings.items() if name.startswith("image_") or name.endswith("_keys")}
        old = old._replace(settings=old.settings | keys)
    if any(name.startswith("env.") for name in point):
        old = old._replace(observation_space=new.observation_space, action_space=new.action_space)
    return old
