"""The two ways in which the learning rate changes. Each gives a factor on `learning_rate`."""

import jax
import jax.numpy as jnp

from .settings import Settings

# The step and the bounds that Isaac Lab's trainers use.
_STEP, _LOWEST_RATE, _HIGHEST_RATE = 1.5, 1e-5, 1e-2


def annealing(settings: Settings, update_count: jax.Array, num_updates: int) -> jax.Array:
    # Subtracting as integers stays exact where a float32 count no longer is.
    remaining = jnp.maximum(num_updates - update_count, 0).astype(jnp.float32) / float(num_updates)
    return jnp.where(jnp.logical_and(settings.anneal_learning_rate, settings.adaptive_kl == 0), remaining, 1)


def adapted_scale(settings: Settings, scale: jax.Array, kl: jax.Array) -> jax.Array:
    """Slow down above twice the wanted KL, and speed up below half of it."""
    wanted, rate = settings.adaptive_kl, jnp.maximum(settings.learning_rate, 1e-30)
    slower = jnp.maximum(scale / _STEP, jnp.minimum(scale, _LOWEST_RATE / rate))
    faster = jnp.minimum(scale * _STEP, jnp.maximum(scale, _HIGHEST_RATE / rate))
    adapted = jnp.select([kl > 2 * wanted, kl < wanted / 2], [slower, faster], scale)
    return jnp.where(wanted > 0, adapted, 1).astype(jnp.float32)
