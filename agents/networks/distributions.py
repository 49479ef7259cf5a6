"""The distribution of an action: any distribution for its continuous elements, and a categorical for each choice."""

import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

import fenv

from ..keys import to_fast_key
from .speedups import reduce_rows


class RawAction(NamedTuple):
    """An action as the distribution sees it: every Box element unscaled, and every choice counted from 0."""

    continuous: jax.Array
    choices: jax.Array


class Normal(fenv.Struct):
    """Independent normals for one action's continuous elements. Subclass it for another distribution.

    Attributes:
        outputs: The network's outputs, `outputs_per_element` vectors end to end. Here they are the means.
        log_std: A weight for each element, which does not depend on the observation.
    """

    outputs: jax.Array
    log_std: jax.Array
    outputs_per_element: ClassVar[int] = 1

    def mode(self) -> jax.Array:
        return self.outputs

    def sample(self, key: jax.Array) -> jax.Array:
        return self.outputs + jnp.exp(self.log_std) * jax.scipy.special.ndtri(_uniform(key, self.log_std.shape))

    def log_prob(self, sample: jax.Array) -> jax.Array:
        deviation = (sample - self.outputs) * jnp.exp(-self.log_std)
        return (-0.5 * deviation**2 - self.log_std - 0.5 * math.log(2 * math.pi)).sum()

    def entropy(self) -> jax.Array:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()

    @staticmethod
    def to_action(sample: jax.Array) -> jax.Array:
        """A sample or the mode, on the scale where -1 and 1 are the bounds. It is clipped afterwards."""
        return sample


class SquashedNormal(Normal):
    """A normal whose deviation depends on the observation, squashed by tanh. Samples are from before the squashing."""

    outputs_per_element: ClassVar[int] = 2

    @property
    def _normal(self) -> Normal:
        size = len(self.log_std)
        # From -10 to 2, and 0 for an output of 0.
        return Normal(self.outputs[:size], 12 * jax.nn.sigmoid(self.outputs[size:] + self.log_std + math.log(5)) - 10)

    def mode(self) -> jax.Array:
        return self._normal.mode()

    def sample(self, key: jax.Array) -> jax.Array:
        return self._normal.sample(key)

    def log_prob(self, sample: jax.Array) -> jax.Array:
        return self._normal.log_prob(sample) - 2 * jnp.sum(math.log(2) - sample - jax.nn.softplus(-2 * sample))

    def entropy(self) -> jax.Array:
        """Before the squashing, since after it there is no closed form."""
        return self._normal.entropy()

    @staticmethod
    def to_action(sample: jax.Array) -> jax.Array:
        return jnp.tanh(sample)


class Distribution(NamedTuple):
    """`log_probs` has one row per choice, padded with near-zero odds."""

    continuous: Normal
    log_probs: jax.Array

    def mode(self) -> RawAction:
        return RawAction(self.continuous.mode(), self.log_probs.argmax(axis=-1).astype(jnp.int32))

    def sample(self, key: jax.Array) -> RawAction:
        has_both = self.continuous.log_std.size and self.log_probs.size
        continuous_key, choice_key = jax.random.split(to_fast_key(key)) if has_both else (to_fast_key(key),) * 2
        gumbel = -jnp.log(-jnp.log(_uniform(choice_key, self.log_probs.shape)))
        choices = (self.log_probs + gumbel).argmax(axis=-1).astype(jnp.int32)
        return RawAction(self.continuous.sample(continuous_key), choices)

    def log_prob(self, action: RawAction) -> jax.Array:
        chosen = action.choices[:, None] == jnp.arange(self.log_probs.shape[1], dtype=jnp.int32)[None]
        return (
            self.continuous.log_prob(action.continuous)
            + reduce_rows(jnp.add, jnp.where(chosen, self.log_probs, 0)).sum()
        )

    def entropy(self) -> jax.Array:
        return self.continuous.entropy() - reduce_rows(jnp.add, jnp.exp(self.log_probs) * self.log_probs).sum()


def log_softmax(logits: jax.Array) -> jax.Array:
    shifted = logits - jax.lax.stop_gradient(reduce_rows(jnp.maximum, logits))[:, None]
    return shifted - jnp.log(reduce_rows(jnp.add, jnp.exp(shifted)))[:, None]


def _uniform(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.uniform(key, shape, jnp.float32, minval=2.0**-24)
