"""A value as a distribution over evenly spaced atoms, as in C51. Rewards are scaled so that returns fit the atoms."""

import jax
import jax.numpy as jnp
import numpy as np

NUM_ATOMS, LIMIT = 101, 5.0
ATOMS = np.linspace(-LIMIT, LIMIT, NUM_ATOMS, dtype=np.float32)


def projected(probabilities: jax.Array, places: jax.Array) -> jax.Array:
    """Mass at any `places`, shared between the two atoms nearest to each. Within the limits, the mean is kept."""
    position = (jnp.clip(places, -LIMIT, LIMIT) + LIMIT) * ((NUM_ATOMS - 1) / (2 * LIMIT))
    below = jnp.clip(position.astype(jnp.int32), 0, NUM_ATOMS - 2)
    upper = probabilities * (position - below)
    return jnp.zeros_like(probabilities).at[below].add(probabilities - upper).at[below + 1].add(upper)
