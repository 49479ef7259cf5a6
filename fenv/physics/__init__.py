"""MuJoCo as a pure function, so that a robot's task is an ordinary native env. It needs the `mujoco` extra."""

from .contacts import Contact
from .data import Data
from .engine import MuJoCo

__all__ = ["Contact", "Data", "MuJoCo"]
