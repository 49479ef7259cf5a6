"""Generalised advantage estimation across episode boundaries."""

from typing import Any

import jax
import jax.numpy as jnp


def generalized_advantages(
    rewards: jax.Array,
    values: jax.Array,
    final_values: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    gamma: Any,
    gae_lambda: Any,
    bootstrap_terminations: Any = False,
    valid: Any = True,
) -> jax.Array:
    """Advantages along one env's steps, all arrays `[T]`.

    `values[t]` is the value of the observation that action `t` was chosen on, and `final_values[t]` that
    of its true successor. A time-out bootstraps from the successor, but no sum crosses an episode's end.
    Nor does one cross a step that is not `valid`, whose own advantage is 0.
    """
    has_future = jnp.logical_or(~terminated, bootstrap_terminations)
    errors = jnp.where(valid, rewards + gamma * jnp.where(has_future, final_values, 0) - values, 0)
    ends = terminated | truncated | jnp.logical_not(valid)

    def accumulate(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        error, done = step
        advantage = (error + gamma * gae_lambda * jnp.where(done, 0, later)).astype(later.dtype)
        return advantage, advantage

    return jax.lax.scan(accumulate, jnp.zeros((), values.dtype), (errors, ends), reverse=True)[1]
