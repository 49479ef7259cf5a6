"""From rewards to what an agent learns from: advantages, the scale of returns, and the weight of rare rewards."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

import fenv

from ..networks.normalization import Normalizer
from ..reductions import AxisName, count, largest

# One wild reward must ruin nothing, but a real one, which comes again, must count in full. So an outlier counts as
# this many times the largest return so far, and rewards that several envs give at once are no outliers.
_TRUST, _SEVERAL_ENVS = 30, 3
_RARE = 10  # deviations from the mean reward, where at most one step in 100 can be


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
    """Generalised advantage estimates along one env's steps, all arrays `[T]`.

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
    """Add the `reward` of `[T, N]` steps to each env's discounted sum, and merge the `valid` sums into `normalizer`."""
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


class RareRewards(fenv.Struct):
    """The statistics of all rewards, and of the advantages that the rare ones alone give, in the env's unit.

    Divided by its own deviation, a minibatch that holds a crash would count no more than one that holds a small gain,
    and PPO would take any risk that most minibatches miss. So the part of the advantages that comes from rare rewards
    enters that deviation by its variance over the whole run. Where `rewards` is not `enabled`, none is rare.
    """

    rewards: Normalizer
    advantages: Normalizer

    @classmethod
    def create(cls, enabled: bool) -> Self:
        return cls(Normalizer.create((), enabled), Normalizer.create((), enabled))

    def updated(
        self, rewards: jax.Array, valid: jax.Array, advantages_of: Callable, axis_name: AxisName
    ) -> tuple[Self, jax.Array]:
        """Merge in `[T, N]` rewards. Also returns what `advantages_of` gives for the rare ones alone."""
        seen = self.rewards.updated(rewards, valid, axis_name)
        surprises = rewards - seen.mean
        is_rare = seen.enabled & (jnp.abs(surprises) > _RARE * jnp.sqrt(seen.variance))
        advantages = advantages_of(jnp.where(is_rare, surprises, 0))
        return self.replace(rewards=seen, advantages=self.advantages.updated(advantages, valid, axis_name)), advantages
