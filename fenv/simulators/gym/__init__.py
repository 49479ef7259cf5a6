"""Envs with Gym's interface, old or new. `make` runs them in workers, under any Python.

The other modules here also load under that Python, so they keep to 3.8, and import no JAX.
"""

import sys
from typing import Any

from ...bridge.env import from_simulator, split_options
from ...bridge.workers.foreign import Recipe
from ...env import Env
from .options import EnvOptions


def make(name: str, package: str = "gym", /, **options: Any) -> Env:
    env_options = EnvOptions.taken_from(options)
    ours, theirs = split_options(options)
    keywords = {
        "package": package,
        "env_id": name,
        "keywords": theirs,
        "options": vars(env_options),
        "lifts_limit": ours.get("max_episode_steps") is not None,
    }
    ours["python"] = ours.get("python") or sys.executable
    return from_simulator(Recipe("fenv_guest.simulators.gym.batch:from_id", keywords), **ours)
