"""From a network's outputs to a distribution, and from its samples to an env's actions, for any action space."""

import math
import warnings
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

import fenv
from fenv.spaces import Box, Space

from ..keys import to_fast_key
from .speedups import reduce_rows

_NEVER = -1e9  # the logit of an impossible choice; -inf would make the entropy NaN
# A bound this many times as large as the other, or as 1, stands for no bound. One above _WIDE may or may not.
_NO_BOUND, _WIDE = 1e8, 1e5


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


def without_bounds(space: Space) -> Space:
    """The layout of `space`. Bounds may be traced, and so cannot sit in a static field."""
    return space.map(lambda part: Box(-np.inf, np.inf, part.shape, part.dtype) if isinstance(part, Box) else part)


def _center_and_scale(low: Any, high: Any) -> tuple[Any, Any]:
    """Between two bounds, -1 and 1 stand for them. Otherwise the scale is 1, and the centre is 0 or just inside."""
    has_low, has_high = -low / _NO_BOUND < jnp.maximum(-high, 1), high / _NO_BOUND < jnp.maximum(low, 1)
    low, high = jnp.where(has_low, low, 0), jnp.where(has_high, high, 0)
    step = jnp.maximum(1, 1e-5 * jnp.abs(low + high))  # float32 cannot take a step of 1 from a very large bound
    inside = has_low * jnp.maximum(low + step, 0) + has_high * jnp.minimum(high - step, 0)
    has_both = has_low & has_high
    return jnp.where(has_both, high / 2 + low / 2, inside), jnp.where(has_both, high / 2 - low / 2, step)


class ActionHead(fenv.Struct):
    """A continuous element is `center + scale * sample`, clipped to the bounds."""

    low: jax.Array
    high: jax.Array
    center: jax.Array
    scale: jax.Array
    layout: Space = fenv.static()
    continuous: type[Normal] = fenv.static(default=Normal)

    @classmethod
    def for_space(cls, space: Space, continuous: type[Normal] = Normal) -> Self:
        boxes = [part for part in jax.tree.leaves(space.tree()) if isinstance(part, Box)]
        with jax.ensure_compile_time_eval():
            low, high = (
                jnp.concatenate([jnp.zeros(0), *(jnp.ravel(getattr(box, side)) for box in boxes)], dtype=jnp.float32)
                for side in ("low", "high")
            )
            center, scale = _center_and_scale(low, high)
        if not isinstance(scale, jax.core.Tracer) and np.any((np.asarray(scale) >= _WIDE / 2) & (np.asarray(low) <= 0)):
            warnings.warn(
                f"First actions will be as large as the bounds of {space}. If those mean no bound, make them inf.",
                stacklevel=1,
            )
        return cls(low, high, center, scale, without_bounds(space), continuous)

    def acting_as(self, former: Self) -> Self:
        """With these bounds, but the same action for each output as `former` gives."""
        # A normal has no ends. Another distribution may, and a scale of 0 has.
        is_wider = (self.low < former.low) | (self.high > former.high)
        if np.any(is_wider & ((self.continuous is not Normal) | (former.scale == 0))):
            raise ValueError(
                f"Its policy cannot act beyond {former.low} to {former.high}, but this env takes {self.low} to "
                f"{self.high}. Narrow the env's actions with fenv.wrappers.ClipAction, or train from scratch."
            )
        return self.replace(center=former.center, scale=former.scale)

    @property
    def choice_sizes(self) -> list[int]:
        parts = jax.tree.leaves(self.layout.tree())
        return [size for part in parts if not isinstance(part, Box) for size in part.nvec.ravel().tolist()]

    @property
    def num_outputs(self) -> int:
        return len(self.low) * self.continuous.outputs_per_element + sum(self.choice_sizes)

    def masked(self, outputs: jax.Array, parts: list[jax.Array]) -> jax.Array:
        """End to end, the mask's `parts` have a flag for each value of each choice. One with none set is not masked."""
        if not parts:
            return outputs
        mask = jnp.concatenate([part.ravel().astype(bool) for part in parts])
        allowed = [flags | ~flags.any() for flags in _pieces(mask, self.choice_sizes)]
        others = [jnp.ones(len(outputs) - len(mask), bool)] if len(outputs) > len(mask) else []
        return jnp.where(jnp.concatenate(others + allowed), outputs, _NEVER)

    def distribution(self, outputs: jax.Array, log_std: jax.Array) -> Distribution:
        sizes = self.choice_sizes
        split = self.num_outputs - sum(sizes)
        continuous = self.continuous(outputs[:split], log_std)
        if not sizes:
            return Distribution(continuous, jnp.zeros((0, 1), outputs.dtype))
        rows = [
            jnp.pad(row, (0, max(sizes) - len(row)), constant_values=_NEVER) for row in _pieces(outputs[split:], sizes)
        ]
        return Distribution(continuous, log_softmax(jnp.stack(rows)))

    def to_env(self, action: RawAction) -> Any:
        scaled = self.center + self.scale * self.continuous.to_action(action.continuous)
        unread = {True: jnp.clip(scaled, self.low, self.high), False: action.choices}

        def read(part: Any) -> jax.Array:
            is_box, size = isinstance(part, Box), math.prod(part.shape)
            values, unread[is_box] = unread[is_box][:size].reshape(part.shape), unread[is_box][size:]
            if not is_box:
                return values + part.start
            values = values if part.dtype.kind == "f" else jnp.round(values)
            return values.astype(jax.dtypes.canonicalize_dtype(part.dtype))

        return jax.tree.map(read, self.layout.tree())

    def from_env(self, action: Any) -> RawAction:
        """An env's action on the scale where -1 and 1 are the bounds, with its choices counted from 0."""
        pairs = list(zip(jax.tree.leaves(self.layout.tree()), jax.tree.leaves(self.layout.cast(action)), strict=True))
        boxes = [value.ravel() for part, value in pairs if isinstance(part, Box)]
        choices = [(value - part.start).ravel() for part, value in pairs if not isinstance(part, Box)]
        continuous = jnp.concatenate([jnp.zeros(0), *boxes], dtype=jnp.float32) - self.center
        scaled = continuous / jnp.where(self.scale > 0, self.scale, 1)
        return RawAction(scaled, jnp.concatenate([jnp.zeros(0, jnp.int32), *choices], dtype=jnp.int32))


def _pieces(vector: jax.Array, sizes: list[int]) -> list[jax.Array]:
    return jnp.split(vector, np.cumsum(sizes[:-1], dtype=int))
