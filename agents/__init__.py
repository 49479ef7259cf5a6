"""Agents for fenv's environments."""

from .ppo import PPO
from .runs import load_policy

__all__ = ["PPO", "load_policy"]
