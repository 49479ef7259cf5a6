"""Envs that change other envs."""

from ..env import Wrapper
from .actions import ClipAction, RescaleAction, TransformReward
from .episodes import ActionRepeat, AutoReset, TimeLimit
from .observations import FlattenObservation, FrameStack, SelectObservation, TransformObservation
from .starts import RandomizePhysics, StartPool

__all__ = [
    "ActionRepeat",
    "AutoReset",
    "ClipAction",
    "FlattenObservation",
    "FrameStack",
    "RandomizePhysics",
    "RescaleAction",
    "SelectObservation",
    "StartPool",
    "TimeLimit",
    "TransformObservation",
    "TransformReward",
    "Wrapper",
]
