"""Reading the folders that earlier releases wrote."""

from .checkpoints import current_checkpoint
from .configs import current_config, is_automatic_buffer
from .envs import former_env

__all__ = ["current_checkpoint", "current_config", "former_env", "is_automatic_buffer"]
