"""Running means and variances."""

from typing import Any, Self

import jax
import jax.numpy as jnp

import fenv

CLIP = 10.0
_EPSILON = 1e-8


class Normalizer(fenv.Struct):
    """Standardises values by the statistics of all seen so far. One that is not `enabled` changes nothing."""

    mean: jax.Array
    variance: jax.Array
    count: jax.Array  # a float, since an int32 would overflow in long runs
    enabled: jax.Array

    @classmethod
    def centred_on(cls, mean: jax.Array, enabled: Any) -> Self:
        """A first guess, which the first batch replaces."""
        return cls(mean, jnp.ones_like(mean), jnp.zeros((), jnp.float32), jnp.asarray(enabled, bool))

    def updated(self, batch: jax.Array) -> Self:
        """Merge in `batch`, whose leading axes count samples (Chan's parallel update)."""
        # Deviations from the old mean keep their precision when a feature is large and nearly constant.
        deviations = batch.reshape(-1, *self.mean.shape) - self.mean[None]
        count = self.count + len(deviations)
        share, shift = len(deviations) / count, deviations.mean(axis=0)
        variance = (1 - share) * (self.variance + share * shift**2) + share * deviations.var(axis=0)
        return self.replace(mean=self.mean + share * shift, variance=variance, count=count)

    def standardize(self, value: jax.Array) -> jax.Array:
        return jnp.where(self.enabled, self.scale(value - self.mean), value)

    def scale(self, value: jax.Array) -> jax.Array:
        """Divide by the deviation without centring: shifting rewards would change which policy is best."""
        scaled = jnp.clip(value * jax.lax.rsqrt(self.variance + _EPSILON), -CLIP, CLIP)
        return jnp.where(self.enabled, scaled, value)
