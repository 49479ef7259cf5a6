"""The policy interface."""

import abc
from collections.abc import Callable
from typing import Any

import jax

from .struct import Struct, as_pytree_function


class Policy(Struct, abc.ABC):
    """A callable pytree that acts for one instance. Loops restart its carry when an episode ends."""

    def init(self) -> Any:
        """The carry that an episode starts with: `()` when the policy has no memory."""
        return ()

    @abc.abstractmethod
    def __call__(self, carry: Any, key: jax.Array, obs: Any) -> tuple[Any, ...]:
        """Return `(carry, action)`, or `(carry, action, extras)`. A rollout stores the extras beside the action."""


class FunctionPolicy(Policy):
    function: Callable[[jax.Array, Any], Any]

    def __call__(self, carry: Any, key: jax.Array, obs: Any) -> tuple[Any, Any]:
        return carry, self.function(key, obs)


def as_policy(function: Callable[[jax.Array, Any], Any]) -> Policy:
    """A policy from `function(key, obs) -> action`.

    To change weights without recompiling, pass `jax.tree_util.Partial(function, weights)`.
    """
    return FunctionPolicy(as_pytree_function(function))


def require_policy(policy: Any) -> None:
    if not (callable(policy) and hasattr(policy, "init")):
        raise TypeError(
            f"Expected a policy with init() and a call (carry, key, obs), got {policy!r}. "
            "For a plain function, use fenv.as_policy(lambda key, obs: action)."
        )
