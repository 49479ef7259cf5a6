"""Old Gym's envs, and Gymnasium's under another Python. Both always run in workers."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...bridge.env import from_simulator, split_options
from ...bridge.workers.foreign import Recipe
from ...env import Env
from ...wrappers.episodes import as_names


def make(name: str, package: str = "gym", /, info_keys: Any = (), **options: Any) -> Env:
    ours, theirs = split_options(options)
    keywords = {
        "package": package,
        "env_id": name,
        "keywords": theirs,
        "info_keys": dict(info_keys) if isinstance(info_keys, Mapping) else as_names(info_keys),
        "lifts_limit": ours.get("max_episode_steps") is not None,
    }
    ours["python"] = ours.get("python") or sys.executable
    return from_simulator(Recipe("fenv_guest.gym_envs:GymEnvs", keywords, Path(__file__).parent), **ours)
