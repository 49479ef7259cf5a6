"""Reinforcement-learning environments as pure functions: `(state, action) -> (state, timestep)`.

The public API is what the `__all__` of this package and of its listed submodules name.
"""

from . import adapters, bridge, envs, physics, spaces, wrappers
from .bridge.callback.main_thread import run
from .diagnostics.conformance import EnvCheckError, check_env
from .diagnostics.doctor import doctor
from .diagnostics.placement import describe_devices
from .env import Env, TimeStep
from .evaluation import Evaluation, evaluate
from .keys import fast_key
from .policy import Policy, as_policy
from .registry import (
    from_brax,
    from_gymnasium,
    from_gymnax,
    from_isaaclab,
    from_jumanji,
    from_playground,
    make,
    register,
    registered,
    with_options,
)
from .rollouts import Steps, continue_rollout, rollout, start_rollout
from .struct import Struct, static
from .video import record
from .viewer import play

__version__ = "0.3.0"

__all__ = [
    "Env",
    "EnvCheckError",
    "Evaluation",
    "Policy",
    "Steps",
    "Struct",
    "TimeStep",
    "adapters",
    "as_policy",
    "bridge",
    "check_env",
    "continue_rollout",
    "describe_devices",
    "doctor",
    "envs",
    "evaluate",
    "fast_key",
    "from_brax",
    "from_gymnasium",
    "from_gymnax",
    "from_isaaclab",
    "from_jumanji",
    "from_playground",
    "make",
    "physics",
    "play",
    "record",
    "register",
    "registered",
    "rollout",
    "run",
    "spaces",
    "start_rollout",
    "static",
    "with_options",
    "wrappers",
]
