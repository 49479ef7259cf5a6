"""Reading the folders that earlier releases wrote."""

from .checkpoints import current_checkpoint
from .configs import current_config

__all__ = ["current_checkpoint", "current_config"]
