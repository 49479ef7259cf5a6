"""Wrappers that lay observations and actions out as a trainer needs them. They compile into the step."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..env import TimeStep, Wrapper
from ..spaces import Box, Dict, Discrete, MultiDiscrete, Space
from ..wrappers.observations import _MapObservation


class ZeroBased(_MapObservation):
    """Count every discrete part from 0, and give a MultiDiscrete one axis, as the trainers' networks assume."""

    @property
    def observation_space(self) -> Space:
        return self.env.observation_space.map(_zero_based)

    @property
    def action_space(self) -> Space:
        return self.env.action_space.map(_zero_based)

    def _map(self, obs: Any) -> Any:
        def shift(space: Any, part: jax.Array) -> jax.Array:
            return (part - space.low).reshape(_zero_based(space).shape) if isinstance(space, MultiDiscrete) else part

        return jax.tree.map(shift, self.env.observation_space.tree(), obs)

    def step(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        def shift(space: Any, part: jax.Array) -> jax.Array:
            return part.reshape(space.shape) + space.low if isinstance(space, MultiDiscrete) else part

        return super().step(state, jax.tree.map(shift, self.env.action_space.tree(), action))


def _zero_based(space: Any) -> Space:
    if isinstance(space, Discrete):
        return Discrete(space.n)
    return MultiDiscrete(space.nvec.ravel()) if isinstance(space, MultiDiscrete) else space


class VectorAction(Wrapper):
    """Take all the parts of an action as one vector, with dict keys sorted. Integer Boxes are rounded."""

    @property
    def action_space(self) -> Space:
        parts = jax.tree.leaves(self.env.action_space.tree())
        low = np.concatenate([np.ravel(part.low) for part in parts])
        high = np.concatenate([np.ravel(part.high) for part in parts])
        if all(isinstance(part, MultiDiscrete) for part in parts):
            return MultiDiscrete(high - low + 1, low)
        return Box(low, high)

    def step(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        spaces, structure = jax.tree.flatten(self.env.action_space.tree())
        pieces = jnp.split(action, np.cumsum([math.prod(space.shape) for space in spaces])[:-1])
        return self.env.step(state, jax.tree.unflatten(structure, map(_as_part, spaces, pieces)))


def _as_part(space: Any, piece: jax.Array) -> jax.Array:
    piece = piece if jnp.issubdtype(space.dtype, jnp.floating) else jnp.round(piece)
    return piece.reshape(space.shape).astype(jax.dtypes.canonicalize_dtype(space.dtype))


class ShallowObservation(_MapObservation):
    """Name the parts of a nested observation by their paths, in one dict. A scalar Box gets an axis."""

    @property
    def observation_space(self) -> Space:
        parts = _by_path(self.env.observation_space.map(_with_an_axis).tree())
        return Dict(parts) if isinstance(parts, dict) else parts

    def _map(self, obs: Any) -> Any:
        spaces = self.env.observation_space.map(_with_an_axis).tree()
        return _by_path(jax.tree.map(lambda space, part: part.reshape(space.shape), spaces, obs))


def _with_an_axis(space: Any) -> Space:
    return Box(space.low, space.high, (1,), space.dtype) if isinstance(space, Box) and not space.shape else space


def _by_path(tree: Any) -> Any:
    if not isinstance(tree, dict | tuple):
        return tree
    parts = jax.tree.leaves_with_path(tree)
    named = {jax.tree_util.keystr(path, simple=True, separator="/"): part for path, part in parts}
    if len(named) < len(parts):
        raise ValueError(f"Two parts of the observation have the same path, among {list(named)}. Rename one.")
    return named
