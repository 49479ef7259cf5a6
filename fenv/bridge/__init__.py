"""Stateful simulators inside jit.

A call passes through `env` (the Env), `primitive` (vmap and jit), `transports` (XLA's buffers),
`handle` (stale and closed checks), perhaps `pool` (worker processes), and `episodes` (the episode
contract), to a `Simulator`. A `foreign` one passes it on to a `guest` under another Python.
"""

from .env import from_simulator, seed_from_key
from .simulator import Simulator

__all__ = ["Simulator", "from_simulator", "seed_from_key"]
