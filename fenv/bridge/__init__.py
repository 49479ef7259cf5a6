"""Stateful simulators inside jit.

A call passes through `env` (the Env), `callback/` (vmap, jit and XLA's buffers), perhaps `workers/`
(other processes), and `episodes` (the episode contract), to a `Simulator`. `hosts` and `spec` join those.
"""

from . import own_code, packages
from .env import from_simulator, seed_from_key
from .simulator import Simulator

__all__ = ["Simulator", "from_simulator", "own_code", "packages", "seed_from_key"]
