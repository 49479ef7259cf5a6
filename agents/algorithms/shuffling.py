"""Minibatches in random order, without a sort, which is slow on a CPU."""

import math

import jax
import jax.numpy as jnp

_ROUNDS = 4


def minibatch_rows(
    key: jax.Array, num_steps: int, num_envs: int, num_epochs: int, num_minibatches: int, length: int | None
) -> jax.Array:
    """Rows of the flattened steps: `[gradient steps, rows]`, or `[gradient steps, sequences, length]`."""
    orders = shuffles(key, num_epochs, num_steps // (length or 1) * num_envs).reshape(num_epochs * num_minibatches, -1)
    if length is None:
        return orders
    sequence, env = jnp.divmod(orders[..., None], num_envs)
    return (sequence * length + jnp.arange(length)[None, None]) * num_envs + env


def shuffles(key: jax.Array, count: int, size: int) -> jax.Array:
    """`count` permutations of `range(size)`, as int32 `[count, size]`.

    Each is a Feistel network on the cells of a table: a round shifts every column by an amount that is random for
    that column, then does the same to the rows. Any such shift can be undone, so no cell is lost or repeated.
    """
    rows = max(divisor for divisor in range(1, math.isqrt(size) + 1) if size % divisor == 0)
    columns = size // rows
    if rows < 8:  # a narrow table mixes badly, and most of these are small enough to sort
        return jax.vmap(lambda key: jax.random.permutation(key, size))(jax.random.split(key, count)).astype(jnp.int32)

    def mix(cells: jax.Array, secrets: jax.Array) -> tuple[jax.Array, None]:
        row, column = jax.lax.div(cells, jnp.uint32(columns)), jax.lax.rem(cells, jnp.uint32(columns))
        row = _shifted(row, _scrambled(column ^ secrets[0]), rows)
        return row * columns + _shifted(column, _scrambled(row ^ secrets[1]), columns), None

    in_order = jnp.broadcast_to(jnp.arange(size, dtype=jnp.uint32), (count, size))
    return jax.lax.scan(mix, in_order, jax.random.bits(key, (_ROUNDS, 2, count, 1), jnp.uint32))[0].astype(jnp.int32)


def _scrambled(word: jax.Array) -> jax.Array:
    """Wellons's lowbias32 hash."""
    word = (word ^ word >> 16) * jnp.uint32(0x7FEB352D)
    word = (word ^ word >> 15) * jnp.uint32(0x846CA68B)
    return word ^ word >> 16


def _shifted(place: jax.Array, noise: jax.Array, length: int) -> jax.Array:
    return jax.lax.rem(place + (noise >> 1), jnp.uint32(length))
