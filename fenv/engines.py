"""What `Env` and `AutoReset` know of a physics engine inside a native env. `fenv.physics` has the engines."""

import abc
from typing import Any

import jax

from .struct import Struct


class Engine(Struct, abc.ABC):
    """As a field of an env, it lends the env its parameters: `env.replace(body_mass=...)` reaches them."""

    @abc.abstractmethod
    def parameter_names(self) -> list[str]:
        """All that `replace` can set."""

    @abc.abstractmethod
    def describe(self) -> dict[str, Any]:
        """Its part of `Env.describe`."""


class EngineState(Struct):
    """Anywhere in an env's state, it truncates the episode once it has `diverged`."""

    diverged: jax.Array


def engine_states(state: Any) -> list[EngineState]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, EngineState))
    return [node for node in nodes if isinstance(node, EngineState)]
