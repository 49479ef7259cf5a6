"""Giving a rare, large reward its true weight.

Divided by its own deviation, a minibatch that holds a crash would count no more than one that holds a small gain, and
PPO would take any risk that most minibatches miss. So the part of the advantages that comes from rare rewards enters
that deviation by its variance over the whole run.
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp

import fenv

from ..networks.normalization import Normalizer
from ..reductions import AxisName

_RARE = 10  # deviations from the mean reward, where at most one step in 100 can be


class RareRewards(fenv.Struct):
    """The statistics of all rewards, and of the advantages that the rare ones alone give, in the env's unit.

    Where `rewards` is not `enabled`, none is rare.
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
