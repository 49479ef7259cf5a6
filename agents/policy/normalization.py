"""Running means and variances."""

from typing import Any, Self

import jax
import jax.numpy as jnp

import fenv

from ..reductions import AxisName, total

CLIP = 10.0
_EPSILON = 1e-8


class Normalizer(fenv.Struct):
    """Standardises values by the statistics of all seen so far. One that is not `enabled` changes nothing."""

    mean: jax.Array
    variance: jax.Array
    count: jax.Array  # a float, since an int32 would overflow in long runs
    enabled: jax.Array

    @classmethod
    def blank(cls, shape: tuple[int, ...], enabled: Any) -> Self:
        mean = jnp.zeros(shape, jnp.float32)
        return cls(mean, jnp.ones_like(mean), jnp.zeros((), jnp.float32), jnp.asarray(enabled, bool))

    def updated(self, batch: jax.Array, where: jax.Array, axis_name: AxisName = None) -> Self:
        """Merge in the samples that `where` marks along the first axes of `batch` (Chan's parallel update)."""
        axes = tuple(range(batch.ndim - self.mean.ndim))
        where = jnp.broadcast_to(jnp.expand_dims(where, range(where.ndim, len(axes))), batch.shape[: len(axes)])
        added = total(where.sum(dtype=jnp.float32), axis_name)

        def average(values: jax.Array) -> jax.Array:
            kept = jnp.where(jnp.expand_dims(where, range(len(axes), batch.ndim)), values, 0)
            return total(kept.sum(axes), axis_name) / jnp.maximum(added, 1)

        # Deviations from the old mean keep their precision when a feature is large and nearly constant.
        deviations = batch - jnp.broadcast_to(self.mean, batch.shape)
        shift = average(deviations)
        spread = average(jnp.square(deviations - jnp.broadcast_to(shift, batch.shape)))
        share = added / jnp.maximum(self.count + added, 1)
        variance = (1 - share) * (self.variance + share * shift**2) + share * spread
        return self.replace(mean=self.mean + share * shift, variance=variance, count=self.count + added)

    def standardize(self, value: jax.Array) -> jax.Array:
        return jnp.where(self.enabled, self.scale(value - jnp.broadcast_to(self.mean, value.shape)), value)

    def scale(self, value: jax.Array) -> jax.Array:
        """Divide by the deviation without centring: shifting rewards would change which policy is best."""
        factor = jnp.broadcast_to(jax.lax.rsqrt(self.variance + _EPSILON), value.shape)
        return jnp.where(self.enabled, jnp.clip(value * factor, -CLIP, CLIP), value)
