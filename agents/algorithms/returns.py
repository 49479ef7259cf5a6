"""The running discounted sum of each env's rewards, by whose size an agent scales them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..networks.normalization import Normalizer
from ..reductions import AxisName, count


class Returns(NamedTuple):
    normalizer: Normalizer
    running: jax.Array  # to carry on from
    at_each_step: jax.Array
    outliers: jax.Array


def follow_returns(
    normalizer: Normalizer, running: jax.Array, steps: Any, ends: jax.Array, gamma: Any, axis_name: AxisName
) -> Returns:
    """Add the `reward` of `[T, N]` steps, and merge the sums at the `valid` ones into `normalizer`."""
    limited, outliers = normalizer.limit_outliers(steps.reward, steps.valid, 0, axis_name)
    # In a sparse task nothing else has been paid yet, and the first reward is no outlier however large.
    is_first = (count(steps.reward != 0, axis_name) == outliers) & (normalizer.variance * normalizer.count == 0)
    limited, outliers = jnp.where(is_first, steps.reward, limited), jnp.where(is_first, 0, outliers)

    def add(earlier: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        reward, is_end = step
        total = (gamma * earlier + reward).astype(jnp.float32)
        return jnp.where(is_end, 0, total), total

    running, returns = jax.lax.scan(add, running, (limited, ends | ~steps.valid))
    return Returns(normalizer.updated(returns, steps.valid, axis_name), running, returns, outliers)
