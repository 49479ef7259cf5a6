"""PPO as pure functions. Read `algorithm` first."""

from .algorithm import PPO, TrainState, restarted
from .descent import Metrics

__all__ = ["PPO", "Metrics", "TrainState", "restarted"]
