"""Sums and means that span the devices of a data-parallel run. With `axis_name=None` there is one device."""

from typing import Any

import jax
import jax.numpy as jnp

AxisName = str | None


def total(tree: Any, axis_name: AxisName) -> Any:
    return tree if axis_name is None else jax.lax.psum(tree, axis_name)


def num_devices(axis_name: AxisName) -> int:
    return 1 if axis_name is None else int(jax.lax.psum(1, axis_name))


def own_key(key: jax.Array, axis_name: AxisName) -> jax.Array:
    """A key that differs between the devices, from one that they share."""
    return key if axis_name is None else jax.random.fold_in(key, jax.lax.axis_index(axis_name))


def count(flags: jax.Array, axis_name: AxisName) -> jax.Array:
    return total(flags.sum(dtype=jnp.int32), axis_name)


def mean_where(values: jax.Array, where: jax.Array, axis_name: AxisName) -> jax.Array:
    """NaN if `where` is false everywhere: a 0 would pass for a result."""
    sums = jnp.where(where, values.astype(jnp.float32), 0).sum(), where.sum(dtype=jnp.float32)
    return jnp.divide(*total(sums, axis_name))
