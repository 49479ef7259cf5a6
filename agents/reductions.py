"""Sums and means that span the devices of a data-parallel run. With `axis_name=None` there is one device."""

from typing import Any

import jax
import jax.numpy as jnp

AxisName = str | None


def total(tree: Any, axis_name: AxisName) -> Any:
    return tree if axis_name is None else jax.lax.psum(tree, axis_name)


def largest(value: jax.Array, axis_name: AxisName) -> jax.Array:
    return value if axis_name is None else jax.lax.pmax(value, axis_name)


def num_devices(axis_name: AxisName) -> int:
    return 1 if axis_name is None else int(jax.lax.psum(1, axis_name))


def device_key(key: jax.Array, axis_name: AxisName) -> jax.Array:
    """A key that differs between the devices, from one that they share."""
    return key if axis_name is None else jax.random.fold_in(key, jax.lax.axis_index(axis_name))


def count(flags: jax.Array, axis_name: AxisName) -> jax.Array:
    return total(flags.sum(dtype=jnp.int32), axis_name)


def mean_where(values: jax.Array, where: jax.Array, axis_name: AxisName) -> jax.Array:
    """NaN if `where` is false everywhere, since 0 would pass for a result. `jax_debug_nans` gets 0, to stay quiet."""
    sums = jnp.where(where, values.astype(jnp.float32), 0).sum(), where.sum(dtype=jnp.float32)
    numerator, size = total(sums, axis_name)
    return numerator / (jnp.maximum(size, 1) if jax.config.jax_debug_nans else size)  # type: ignore[attr-defined]
