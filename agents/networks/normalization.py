"""Running means and variances, which work alike in any unit, and which one wild value cannot ruin."""

from typing import Any, Self

import jax
import jax.numpy as jnp

import fenv

from ..reductions import AxisName, count, total

# From here on a value counts as infinite, since its square would overflow the sums.
HUGE = 1e15
_CLIP, _EPSILON, _TINY = 10.0, 1e-8, 1e-36
# In units of the usual spread: where a value becomes an outlier, and what it then counts as.
_OUTLIER, _OUTLIER_COUNTS_AS = 1000, 30
_USUAL_SHARE = 0.1  # of a batch, in which a feature must move for its size there to count as usual


class Normalizer(fenv.Struct):
    """Standardises values by the statistics of all seen so far. One that is not `enabled` changes no finite value.

    A feature whose deviation is below `min_std`, relative to its mean, has never varied, and is not amplified.
    `assumed_unit` is 0, except in runs from before format 4, which took values to be of size 1 and clipped rewards.
    """

    mean: jax.Array
    variance: jax.Array
    count: jax.Array  # a float, since an int32 would overflow in long runs
    enabled: jax.Array
    min_std: jax.Array
    assumed_unit: jax.Array

    @classmethod
    def create(cls, shape: tuple[int, ...], enabled: Any, min_std: float = 1e-6) -> Self:
        mean, zero = jnp.zeros(shape, jnp.float32), jnp.float32(0)
        return cls(mean, jnp.ones_like(mean), zero, jnp.asarray(enabled, bool), jnp.float32(min_std), zero)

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
        self, batch: jax.Array, where: jax.Array, center: Any, axis_name: AxisName = None, believed: Any = 0
    ) -> tuple[jax.Array, jax.Array]:
        """`batch` with its outliers pulled in towards `center`, and how many there were. None is within `believed`.

        They are not dropped, so if such values keep coming the statistics grow to take them in.
        """
        center = jnp.broadcast_to(center, batch.shape)
        distance = jnp.abs(batch - center)
        # Unlike the batch's deviation, its geometric mean is hardly moved by a few wild values.
        share = self._average(jnp.float32(distance > 0), where, batch, axis_name)
        logarithm = self._average(jnp.log(jnp.where(distance > 0, distance, 1)), where, batch, axis_name)
        typical = jnp.where(share > _USUAL_SHARE, jnp.exp(logarithm / jnp.maximum(share, _USUAL_SHARE)), 0)
        spread = jnp.maximum(typical, jnp.sqrt(self.variance) * (self.count > 0))
        # The liveliest feature sets the bar, so that one which has been at rest may start to move.
        usual = jnp.maximum(spread.max(initial=0), self.assumed_unit)
        is_outlier = (distance > jnp.maximum(_OUTLIER * usual, believed)) & (usual > 0) & _counted(where, batch)
        limit = jnp.maximum(_OUTLIER_COUNTS_AS * jnp.where(spread > 0, spread, usual), believed)
        limited = center + jnp.sign(batch - center) * jnp.broadcast_to(limit, batch.shape)
        return jnp.where(is_outlier, limited, batch), count(is_outlier, axis_name)

    def standardize(self, value: jax.Array) -> jax.Array:
        """An infinite reading becomes the clipping limit: 10 deviations from the mean."""
        mean, factor = (jnp.broadcast_to(array, value.shape) for array in (self.mean, self._factor))
        standard = jnp.clip((value - mean) * factor, -_CLIP, _CLIP)
        return jnp.where(self.enabled, standard, jnp.where(jnp.abs(value) < HUGE, value, mean + standard / factor))

    def scale(self, value: jax.Array) -> jax.Array:
        """Divide by the deviation. Shifting or clipping rewards would change which policy is best."""
        # Values that hardly vary come to about 10.
        size = jnp.maximum(jnp.sqrt(self.variance), jnp.abs(self.mean) / _CLIP)
        clipped = jnp.clip(value * self._factor, -_CLIP, _CLIP)
        scaled = jnp.where(self.assumed_unit > 0, clipped, value / jnp.where(size > 0, size, 1))
        return jnp.where(self.enabled, scaled, value)

    def in_any_unit(self) -> Self:
        """One that standardises just as this does now, but assumes no unit from here on."""
        variance = jnp.where(self._is_constant, 0, self.variance + _EPSILON * self.assumed_unit)
        return self.replace(variance=variance, assumed_unit=jnp.zeros_like(self.assumed_unit))

    @property
    def _is_constant(self) -> jax.Array:
        is_rounding = jnp.sqrt(self.variance) < self.min_std * jnp.maximum(jnp.abs(self.mean), self.assumed_unit)
        return is_rounding | (self.variance + self.assumed_unit < _TINY)

    @property
    def _factor(self) -> jax.Array:
        return jax.lax.rsqrt(jnp.where(self._is_constant, 1, self.variance + _EPSILON * self.assumed_unit))

    def _average(self, values: jax.Array, where: jax.Array, batch: jax.Array, axis_name: AxisName) -> jax.Array:
        axes, counted = tuple(range(batch.ndim - self.mean.ndim)), _counted(where, batch)
        sums, sizes = total((jnp.where(counted, values, 0).sum(axes), counted.sum(axes, jnp.float32)), axis_name)
        return sums / jnp.maximum(sizes, 1)


def _counted(where: jax.Array, batch: jax.Array) -> jax.Array:
    return jnp.expand_dims(where, range(where.ndim, batch.ndim)) & (jnp.abs(batch) < HUGE)
