"""From a network's outputs to an env's actions, for any action space."""

import functools
import itertools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

import fenv
from fenv.spaces import Box, Space

from ..keys import cheap

_NEVER = -1e9  # the logit of an impossible choice; -inf would make the entropy NaN
_FEW_VALUES = 8


class RawAction(NamedTuple):
    """An action as the distribution sees it: every Box element unscaled, and every choice counted from 0."""

    continuous: jax.Array
    choices: jax.Array


class Distribution(NamedTuple):
    """Independent normals and categoricals. `log_probs` has one row per choice, padded with near-zero odds."""

    mean: jax.Array
    log_std: jax.Array
    log_probs: jax.Array

    def mode(self) -> RawAction:
        return RawAction(self.mean, self.log_probs.argmax(axis=-1).astype(jnp.int32))

    def sample(self, key: jax.Array) -> RawAction:
        # One draw serves both kinds, which keeps the rollout's loop small.
        size = self.mean.size + self.log_probs.size
        noise = jax.random.uniform(cheap(key), (size,), jnp.float32, minval=2.0**-24)
        normal = jax.scipy.special.ndtri(noise[: self.mean.size])
        gumbel = -jnp.log(-jnp.log(noise[self.mean.size :])).reshape(self.log_probs.shape)
        return Distribution(self.mean + jnp.exp(self.log_std) * normal, self.log_std, self.log_probs + gumbel).mode()

    def log_prob(self, action: RawAction) -> jax.Array:
        deviation = (action.continuous - self.mean) * jnp.exp(-self.log_std)
        normal = -0.5 * deviation**2 - self.log_std - 0.5 * math.log(2 * math.pi)
        chosen = action.choices[:, None] == jnp.arange(self.log_probs.shape[1], dtype=jnp.int32)[None]
        return normal.sum() + _across(jnp.add, jnp.where(chosen, self.log_probs, 0)).sum()

    def entropy(self) -> jax.Array:
        normal = self.log_std + 0.5 * math.log(2 * math.pi * math.e)
        return normal.sum() - _across(jnp.add, jnp.exp(self.log_probs) * self.log_probs).sum()


def _across(combine: Any, rows: jax.Array) -> jax.Array:
    """Reduce each row. A few columns are combined one by one, which fuses with what comes before and after."""
    if rows.shape[1] > _FEW_VALUES:
        return (jnp.sum if combine is jnp.add else jnp.max)(rows, axis=1)
    return functools.reduce(combine, [rows[:, column] for column in range(rows.shape[1])])


def _log_softmax(logits: jax.Array) -> jax.Array:
    shifted = logits - jax.lax.stop_gradient(_across(jnp.maximum, logits))[:, None]
    return shifted - jnp.log(_across(jnp.add, jnp.exp(shifted)))[:, None]


def without_bounds(space: Space) -> Space:
    """The layout of `space`. Bounds may be traced, and so cannot sit in a static field."""

    def unbounded(part: Any) -> Space:
        return Box(-np.inf, np.inf, part.shape, part.dtype) if isinstance(part, Box) else part

    return space.map(unbounded)


class ActionHead(fenv.Struct):
    """Where both bounds of an element are finite, -1 and 1 stand for them. Actions are clipped to the bounds."""

    low: jax.Array
    high: jax.Array
    layout: Space = fenv.static()

    @classmethod
    def for_space(cls, space: Space) -> Self:
        boxes = [part for part in jax.tree.leaves(space.tree()) if isinstance(part, Box)]
        low, high = (
            jnp.concatenate([jnp.zeros(0), *(jnp.ravel(getattr(box, side)) for box in boxes)], dtype=jnp.float32)
            for side in ("low", "high")
        )
        return cls(low, high, without_bounds(space))

    @property
    def choice_sizes(self) -> list[int]:
        parts = jax.tree.leaves(self.layout.tree())
        return [size for part in parts if not isinstance(part, Box) for size in part.nvec.ravel().tolist()]

    @property
    def num_outputs(self) -> int:
        return len(self.low) + sum(self.choice_sizes)

    def distribution(self, outputs: jax.Array, log_std: jax.Array, mask: jax.Array | None = None) -> Distribution:
        """`mask` has a flag for each value of each choice. A choice with no value allowed is not masked."""
        sizes, mean = self.choice_sizes, outputs[: len(self.low)]
        if not sizes:
            return Distribution(mean, log_std, jnp.zeros((0, 1), outputs.dtype))
        logits = _pieces(outputs[len(self.low) :], sizes)
        if mask is not None:
            logits = [
                jnp.where(ok | ~ok.any(), row, _NEVER) for ok, row in zip(_pieces(mask, sizes), logits, strict=True)
            ]
        rows = [_padded(row, max(sizes)) for row in logits]
        return Distribution(mean, log_std, _log_softmax(jnp.stack(rows)))

    def to_env(self, action: RawAction) -> Any:
        bounded = jnp.isfinite(self.low) & jnp.isfinite(self.high)
        low, high = jnp.where(bounded, self.low, -1), jnp.where(bounded, self.high, 1)
        scaled = (high / 2 + low / 2) + (high / 2 - low / 2) * action.continuous
        unread = {True: jnp.clip(scaled, self.low, self.high), False: action.choices}

        def read(part: Any) -> jax.Array:
            is_box = isinstance(part, Box)
            size = math.prod(part.shape)
            values, unread[is_box] = unread[is_box][:size].reshape(part.shape), unread[is_box][size:]
            if not is_box:
                return values + part.start
            return (values if part.dtype.kind == "f" else jnp.round(values)).astype(
                jax.dtypes.canonicalize_dtype(part.dtype)
            )

        return jax.tree.map(read, self.layout.tree())


# Slices and concatenation, since the ONNX converter fails on `pad`, and on a `split` with an empty piece.
def _pieces(vector: jax.Array, sizes: list[int]) -> list[jax.Array]:
    return [vector[end - size : end] for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


def _padded(logits: jax.Array, size: int) -> jax.Array:
    return jnp.append(logits, jnp.full(size - len(logits), _NEVER, logits.dtype)) if len(logits) < size else logits
