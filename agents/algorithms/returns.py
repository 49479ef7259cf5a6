"""The running discounted sum of each env's rewards, by whose size an agent scales them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..networks.normalization import Normalizer
from ..reductions import AxisName, count, largest

# One wild reward must ruin nothing, but a real one, which comes again, must count in full. So an outlier counts as
# this many times the largest return so far, and rewards that several envs give at once are no outliers.
_TRUST, _SEVERAL_ENVS = 30, 3


class Returns(NamedTuple):
    normalizer: Normalizer
    largest: jax.Array
    running: jax.Array  # to carry on from
    rewards: jax.Array  # with their outliers limited
    outliers: jax.Array


def update_return_stats(
    normalizer: Normalizer,
    largest_return: jax.Array,
    running: jax.Array,
    steps: Any,
    ends: jax.Array,
    gamma: Any,
    axis_name: AxisName,
) -> Returns:
    """Add the `reward` of `[T, N]` steps, and merge the sums at the `valid` ones into `normalizer`."""
    keeps_order = normalizer.assumed_unit == 0
    believed = keeps_order * _TRUST * largest_return
    limited, outliers = normalizer.limit_outliers(steps.reward, steps.valid, 0, axis_name, believed)
    is_real = keeps_order & (count((limited != steps.reward).any(axis=0), axis_name) >= _SEVERAL_ENVS)
    rewards, outliers = jnp.where(is_real, steps.reward, limited), jnp.where(is_real, 0, outliers)

    def add(earlier: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        reward, is_end = step
        total = (gamma * earlier + reward).astype(jnp.float32)
        return jnp.where(is_end, 0, total), total

    running, returns = jax.lax.scan(add, running, (rewards, ends | ~steps.valid))
    largest_return = largest(jnp.abs(returns).max(initial=largest_return), axis_name)
    return Returns(normalizer.updated(returns, steps.valid, axis_name), largest_return, running, rewards, outliers)
