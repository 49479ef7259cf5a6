"""Agents for fenv's environments."""

from .export import export_onnx
from .fitting import Fit, fit
from .ppo import PPO
from .runs import load_policy
from .sweeps import Range, SweepResult, sweep

__all__ = ["PPO", "Fit", "Range", "SweepResult", "export_onnx", "fit", "load_policy", "sweep"]
