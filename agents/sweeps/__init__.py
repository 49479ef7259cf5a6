"""Hyperparameter search: many runs as one vmapped program."""

from .results import SweepResult
from .space import Range
from .sweeping import sweep

__all__ = ["Range", "SweepResult", "sweep"]
