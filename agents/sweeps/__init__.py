"""Hyperparameter search: many runs as one vmapped program."""

from .results import SweepResult, load_sweep
from .space import Range
from .sweeping import sweep

__all__ = ["Range", "SweepResult", "load_sweep", "sweep"]
