"""What `Env` and `AutoReset` know of a physics engine inside a native env. `fenv.physics` has the engines."""

import abc
import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend.core

from .struct import Struct

# JAX 0.10 moved this function.
_trace_state = getattr(jax.extend.core, "get_opaque_trace_state", None) or jax.core.get_opaque_trace_state
_NEEDED: contextvars.ContextVar[tuple[Any, Any]] = contextvars.ContextVar("needed", default=(None, True))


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


@contextlib.contextmanager
def needed_only_if(condition: Any) -> Iterator[None]:
    """Promise to discard what is computed inside unless `condition` holds.

    XLA cannot branch for one env of a batch, but an engine on the host can skip that env.
    """
    token = _NEEDED.set((_trace_state(), condition))
    try:
        yield
    finally:
        _NEEDED.reset(token)


def has_open_loop(jaxpr: Any) -> bool:
    """Whether it holds a `while_loop`, which might never end on the placeholders of a skipped env."""
    inner = (x for equation in jaxpr.eqns for x in jax.tree.leaves(equation.params) if hasattr(x, "eqns"))
    return any(equation.primitive.name == "while" for equation in jaxpr.eqns) or any(map(has_open_loop, inner))


def is_needed() -> Any:
    trace, condition = _NEEDED.get()
    # An inner jit caches its trace, and would keep this step's condition for later calls.
    return condition if trace == _trace_state() else True
