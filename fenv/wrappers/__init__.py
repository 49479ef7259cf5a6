"""Envs that change other envs."""

from ..env import Wrapper
from .actions import ClipAction, RescaleAction, TransformReward
from .episodes import ActionRepeat, AutoReset, TimeLimit
from .hardware import ActionDelay, ActionRatePenalty, LastAction, ObservationNoise
from .observations import FlattenObservation, FrameStack, SelectObservation, TransformObservation
from .starts import RandomizePhysics, StartPool

__all__ = [
    "ActionDelay",
    "ActionRatePenalty",
    "ActionRepeat",
    "AutoReset",
    "ClipAction",
    "FlattenObservation",
    "FrameStack",
    "LastAction",
    "ObservationNoise",
    "RandomizePhysics",
    "RescaleAction",
    "SelectObservation",
    "StartPool",
    "TimeLimit",
    "TransformObservation",
    "TransformReward",
    "Wrapper",
]
