"""Running means and variances, which one wild value cannot ruin."""

from typing import Any, Self

import jax
import jax.numpy as jnp

import fenv

from ..reductions import AxisName, count, total

# From here on a value counts as infinite, since its square would overflow the sums.
HUGE = 1e15
_CLIP, _EPSILON = 10.0, 1e-8
# In units of the usual spread: where a value becomes an outlier, and what it then counts as.
_OUTLIER, _OUTLIER_COUNTS_AS = 1000, 30


class Normalizer(fenv.Struct):
    """Standardises values by the statistics of all seen so far. One that is not `enabled` changes no finite value.

    A feature whose deviation is below `min_std`, relative to its mean, has never varied, and is not amplified.
    """

    mean: jax.Array
    variance: jax.Array
    count: jax.Array  # a float, since an int32 would overflow in long runs
    enabled: jax.Array
    min_std: jax.Array

    @classmethod
    def create(cls, shape: tuple[int, ...], enabled: Any, min_std: float = 1e-6) -> Self:
        mean = jnp.zeros(shape, jnp.float32)
        return cls(mean, jnp.ones_like(mean), jnp.float32(0), jnp.asarray(enabled, bool), jnp.float32(min_std))

    def updated(self, batch: jax.Array, where: jax.Array, axis_name: AxisName = None) -> Self:
        """Merge in the finite samples that `where` marks along the first axes of `batch` (Chan's parallel update)."""
        # Deviations from the old mean keep their precision when a feature is large and nearly constant.
        deviations = batch - jnp.broadcast_to(self.mean, batch.shape)
        shift = self._average(deviations, where, batch, axis_name)
        spread = self._average(jnp.square(deviations - jnp.broadcast_to(shift, batch.shape)), where, batch, axis_name)
        added = total(where.sum(dtype=jnp.float32), axis_name) * (batch.size // self.mean.size // where.size)
        share = added / jnp.maximum(self.count + added, 1)
        variance = (1 - share) * (self.variance + share * shift**2) + share * spread
        return self.replace(mean=self.mean + share * shift, variance=variance, count=self.count + added)

    def limit_outliers(
        self, batch: jax.Array, where: jax.Array, center: Any, axis_name: AxisName = None
    ) -> tuple[jax.Array, jax.Array]:
        """`batch` with its outliers pulled in towards `center`, and how many there were.

        They are not dropped, so if such values keep coming the statistics grow to take them in.
        """
        center = jnp.broadcast_to(center, batch.shape)
        distance = jnp.abs(batch - center)
        # Unlike the batch's deviation, its geometric mean is hardly moved by a few wild values.
        typical = jnp.expm1(self._average(jnp.log1p(distance), where, batch, axis_name))
        spread = jnp.broadcast_to(jnp.maximum(typical, jnp.sqrt(self.variance) * (self.count > 0)), batch.shape)
        is_outlier = (distance > _OUTLIER * jnp.maximum(spread, 1)) & _counted(where, batch)
        limited = center + jnp.sign(batch - center) * _OUTLIER_COUNTS_AS * spread
        return jnp.where(is_outlier, limited, batch), count(is_outlier, axis_name)

    def standardize(self, value: jax.Array) -> jax.Array:
        """An infinite reading becomes the clipping limit: 10 deviations from the mean."""
        mean, factor = (jnp.broadcast_to(array, value.shape) for array in (self.mean, self._factor))
        standard = jnp.clip((value - mean) * factor, -_CLIP, _CLIP)
        return jnp.where(self.enabled, standard, jnp.where(jnp.abs(value) < HUGE, value, mean + standard / factor))

    def scale(self, value: jax.Array) -> jax.Array:
        """Divide by the deviation without centring: shifting rewards would change which policy is best."""
        return jnp.where(self.enabled, jnp.clip(value * self._factor, -_CLIP, _CLIP), value)

    @property
    def _factor(self) -> jax.Array:
        is_constant = jnp.sqrt(self.variance) < self.min_std * jnp.maximum(jnp.abs(self.mean), 1)
        return jnp.where(is_constant, 1, jax.lax.rsqrt(self.variance + _EPSILON))

    def _average(self, values: jax.Array, where: jax.Array, batch: jax.Array, axis_name: AxisName) -> jax.Array:
        axes, counted = tuple(range(batch.ndim - self.mean.ndim)), _counted(where, batch)
        sums, sizes = total((jnp.where(counted, values, 0).sum(axes), counted.sum(axes, jnp.float32)), axis_name)
        return sums / jnp.maximum(sizes, 1)


def _counted(where: jax.Array, batch: jax.Array) -> jax.Array:
    return jnp.expand_dims(where, range(where.ndim, batch.ndim)) & (jnp.abs(batch) < HUGE)
