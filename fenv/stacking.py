"""Joining scalars into a vector, in a way that XLA vectorises on a CPU. What feeds a concatenation, it does not."""

import jax
import jax.numpy as jnp


def side_by_side(*parts: jax.Array) -> jax.Array:
    """`jnp.stack` on a new last axis, by selection."""
    shape = (*parts[0].shape, len(parts))
    place, result = jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1), parts[0][..., None]
    for index, part in enumerate(parts[1:], 1):
        result = jnp.where(place == index, part[..., None], result)
    return result
