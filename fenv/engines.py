"""What `Env` and `AutoReset` know of a physics engine inside a native env. `fenv.physics` has the engines."""

import abc
from typing import Any, Self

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

    def shaped_like(self, other: Self) -> Self:
        """This state in the structure of `other`, whose engine may have had other parameters set."""
        return self


def engine_states(state: Any) -> list[EngineState]:
    return [*filter(_is_engine_state, jax.tree.leaves(state, _is_engine_state))]


def shaped_like(state: Any, other: Any) -> Any:
    """`state`, such that it can take the place of `other`, from before `env.replace` set one more parameter."""
    if not engine_states(state):
        return state

    def shaped(node: Any, like: Any) -> Any:
        return node.shaped_like(like) if _is_engine_state(node) else node

    return jax.tree.map(shaped, state, other, is_leaf=_is_engine_state)


def _is_engine_state(node: Any) -> bool:
    return isinstance(node, EngineState)
