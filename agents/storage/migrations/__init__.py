"""Reading the folders that earlier releases wrote."""

from .checkpoints import current_checkpoint, with_current_robots
from .configs import current_config, is_automatic_buffer
from .envs import former_env
from .plans import comparable, current_plan, inheritable

__all__ = [
    "comparable",
    "current_checkpoint",
    "current_config",
    "current_plan",
    "former_env",
    "inheritable",
    "is_automatic_buffer",
    "with_current_robots",
]
