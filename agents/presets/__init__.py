"""What `fenv train` starts from: the settings that a task's authors tuned, or fenv's own, or a guess."""

from .conversions import Preset
from .lookup import preset_for

__all__ = ["Preset", "preset_for"]
