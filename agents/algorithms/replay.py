"""A replay buffer on the device: a ring of rows for each env, in which every observation is stored once.

The row after a step's always holds its true successor. Mid-episode that is the next step's row. After an episode's
end, and at the write position, it is a row that holds only an observation. Such a row ends any n-step window.
"""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

import fenv

from ..networks.observations import Parts


class Step(NamedTuple):
    obs: Parts
    action: jax.Array
    reward: jax.Array
    terminated: jax.Array
    valid: jax.Array  # in the ring, also false for a row that holds no step


class Sample(NamedTuple):
    """A window of up to n steps. `discount` is gamma to its length, and `terminated` is of its last step."""

    obs: Parts
    action: jax.Array
    reward: jax.Array
    discount: jax.Array
    terminated: jax.Array
    next_obs: Parts
    valid: jax.Array


class ReplayBuffer(fenv.Struct):
    """Every leaf has a row for each env. `position` is the ring's newest row, and `size` counts the rows in use."""

    rows: Step
    position: jax.Array
    size: jax.Array
    ended: jax.Array

    @classmethod
    def empty(cls, example: Step, num_envs: int, capacity: int) -> Self:
        rows = jax.tree.map(lambda leaf: jnp.zeros((num_envs, capacity, *leaf.shape), leaf.dtype), example)
        return cls(rows, jnp.zeros(num_envs, jnp.int32), jnp.zeros(num_envs, jnp.int32), jnp.zeros(num_envs, bool))

    @property
    def capacity(self) -> int:
        return self.rows.valid.shape[1]

    def added(self, steps: Step, final_obs: Parts, done: jax.Array, restarted: jax.Array) -> Self:
        """With `[T, N]` more steps. `restarted` marks the envs that were reset from outside since the last ones."""
        is_first = jnp.concatenate([(self.ended | restarted & (self.size > 0))[None], done[:-1]])
        offsets = jnp.cumsum(1 + is_first, axis=0, dtype=jnp.int32) - 1
        envs, places = jnp.arange(len(self.size))[None], (self.position[None] + offsets) % self.capacity

        def write(rings: Any, places: jax.Array, values: Any) -> Any:
            return jax.tree.map(lambda ring, x: ring.at[envs, places].set(x, unique_indices=True), rings, values)

        successors = (places + 1) % self.capacity
        obs, valid = write((self.rows.obs, self.rows.valid), successors, (final_obs, jnp.zeros_like(done)))
        rows = write(self.rows._replace(obs=obs, valid=valid), places, steps)
        size = jnp.minimum(self.size + offsets[-1] + 1, self.capacity)
        return self.replace(rows=rows, position=successors[-1], size=size, ended=done[-1])

    def resized_like(self, other: Self) -> Self:
        """With `other`'s capacity, and as many of the newest rows as that holds."""
        return self if self.capacity == other.capacity else _resized(self, other.capacity)

    def draw(self, key: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
        """Envs, and rows of theirs that are in use, all equally likely."""
        env_key, row_key = jax.random.split(key)
        envs = jax.random.randint(env_key, shape, 0, len(self.size), jnp.int32)
        return envs, jax.random.randint(row_key, shape, 0, self.size.max(), jnp.int32)

    def windows(self, envs: jax.Array, starts: jax.Array, n_steps: int, gamma: Any) -> Sample:
        """Those that start at a row without a step are not `valid`."""
        rows, offsets = self.rows, jnp.arange(n_steps, dtype=jnp.int32)[None]
        places = (starts[:, None] + offsets) % self.capacity
        is_inside = jnp.cumprod(rows.valid[envs[:, None], places], axis=1, dtype=jnp.int32)
        length = is_inside.sum(axis=1, dtype=jnp.int32)
        rewards = is_inside * jnp.float32(gamma) ** offsets * rows.reward[envs[:, None], places]

        def at(ring: Any, offset: Any) -> Any:
            return jax.tree.map(lambda leaf: leaf[envs, (starts + offset) % self.capacity], ring)

        return Sample(
            obs=at(rows.obs, 0),
            action=at(rows.action, 0),
            reward=rewards.sum(axis=1),
            discount=jnp.float32(gamma) ** length,
            terminated=at(rows.terminated, length - 1),
            next_obs=at(rows.obs, length),
            valid=length > 0,
        )


@functools.partial(jax.jit, static_argnums=1)
def _resized(buffer: ReplayBuffer, capacity: int) -> Any:
    """The oldest row comes first, and the newest, which holds only an observation, last."""
    position = jnp.minimum(buffer.size, min(buffer.capacity, capacity) - 1)
    ages = position[:, None] - jnp.arange(capacity, dtype=jnp.int32)[None]
    places = jnp.where(ages < 0, buffer.capacity, (buffer.position[:, None] - ages) % buffer.capacity)
    envs = jnp.arange(len(position))[:, None]
    rows = jax.tree.map(lambda ring: ring.at[envs, places].get(mode="fill", fill_value=0), buffer.rows)
    return buffer.replace(rows=rows, position=position, size=position)
