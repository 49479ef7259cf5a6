"""IsaacGymEnvs. Isaac Gym needs Python 3.8 and JAX a newer one, so it runs in a worker."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...bridge import devices
from ...bridge.env import from_simulator, split_options
from ...bridge.workers.foreign import Recipe
from ...env import Env


def make(
    name: str,
    /,
    cfg: Mapping[str, Any] | None = None,
    sim_device: str = "cuda:0",
    render_device: str | None = None,
    **options: Any,
) -> Env:
    ours, theirs = split_options(options)
    if theirs:
        raise TypeError(f"isaacgym/ has no option {min(theirs)!r}. A task's settings go in cfg={{'env.<name>': ...}}.")
    if not ours.get("python"):
        raise ValueError("Isaac Gym needs Python 3.8, which JAX has left. Pass python='<its environment>/bin/python'.")
    if not isinstance(cfg or {}, Mapping):
        raise TypeError(f"cfg is {cfg!r}, but must be a dict of dotted paths, as in {{'env.envSpacing': 2.0}}.")
    keywords = {
        "task": name,
        "sim_device": devices.check_device("sim_device", sim_device),
        "render_device": render_device and devices.check_device("render_device", render_device),
        "limit": ours.get("max_episode_steps"),
        "cfg": dict(cfg or {}),
    }
    devices.leave_memory_for(sim_device)
    return from_simulator(Recipe("fenv_guest.isaacgym_task:make", keywords, Path(__file__).parent), **ours)
