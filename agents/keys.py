"""Random keys of any kind: typed or raw, and of any generator."""

from collections.abc import Callable
from typing import Any

import jax

import fenv


def is_typed(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def as_integers(leaf: Any) -> Any:
    """The integers in a typed key. Any other leaf stays as it is."""
    return jax.random.key_data(leaf) if is_typed(leaf) else leaf


def to_fast_key(key: jax.Array) -> jax.Array:
    """A fast key in place of JAX's default kind. Whoever chose another generator keeps it."""
    return fenv.fast_key(key) if jax.random.key_data(key).shape == (2,) else key


def match_key_type(original: jax.Array, key: jax.Array) -> jax.Array:
    """A key that came from `to_fast_key(original)`, as the caller's own kind, for an env to use or a state to hold."""
    words = jax.random.key_data(key)
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(original)) if is_typed(original) else words


def map_arrays(function: Callable, tree: Any, *others: Any) -> Any:
    """`jax.tree.map`, with typed keys taken as the integers in them."""

    def apply(leaf: Any, *rest: Any) -> Any:
        if not is_typed(leaf):
            return function(leaf, *rest)
        return jax.random.wrap_key_data(function(jax.random.key_data(leaf), *rest), impl=jax.random.key_impl(leaf))

    return jax.tree.map(apply, tree, *others)
