"""The numerics that MJX and the JAX suites are traced with."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import jax.scipy.linalg

_LIBRARY = {name: getattr(jax.scipy.linalg, name) for name in ("cho_factor", "cho_solve", "solve")}
_LIBRARY_CLIP = jnp.clip
_PATCHING = threading.RLock()


@contextlib.contextmanager
def physics_numerics() -> Iterator[None]:
    """Full float32 products, the promotion rules that these libraries are written for, and no LAPACK on a CPU.

    jaxlib splits a batched LAPACK call over its thread pool, and waits for the parts in a thread of that pool. As many
    such calls at once as there are cores then wait for ever.
    """
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        _PATCHING,
        mock.patch.multiple(jax.scipy.linalg, cho_factor=_cho_factor, cho_solve=_cho_solve, solve=_solve),
        mock.patch.object(jnp, "clip", _clip),
    ):
        yield


def _clip(*values: Any, **bounds: Any) -> jax.Array:
    """A few tasks use the keywords `a_min` and `a_max`, which JAX 0.10 refuses."""
    return _LIBRARY_CLIP(*values, **{name.removeprefix("a_"): bound for name, bound in bounds.items()})


def _cho_factor(matrix: jax.Array, *options: Any, **named: Any) -> tuple[jax.Array, bool]:
    if options or named or jnp.ndim(matrix) != 2:
        return _LIBRARY["cho_factor"](matrix, *options, **named)
    return jax.lax.platform_dependent(matrix, cpu=_upper_factor, default=lambda x: _LIBRARY["cho_factor"](x)[0]), False


def _cho_solve(factor: tuple[jax.Array, bool], target: jax.Array, *options: Any, **named: Any) -> jax.Array:
    if options or named or factor[1] or jnp.ndim(factor[0]) != 2:
        return _LIBRARY["cho_solve"](factor, target, *options, **named)
    return jax.lax.platform_dependent(
        factor[0], target, cpu=_substitute, default=lambda upper, x: _LIBRARY["cho_solve"]((upper, False), x)
    )


def _solve(matrix: jax.Array, target: jax.Array, *options: Any, **named: Any) -> jax.Array:
    if options or named != {"assume_a": "pos"}:
        return _LIBRARY["solve"](matrix, target, *options, **named)
    return _cho_solve(_cho_factor(matrix), target)


@jax.jit
def _upper_factor(matrix: jax.Array) -> jax.Array:
    """U, such that `matrix` is U.T @ U."""
    columns = jnp.arange(len(matrix))

    def add_row(index: jax.Array, upper: jax.Array) -> jax.Array:
        row = matrix[index] - jnp.sum(upper[:, index, None] * upper, axis=0)
        return upper.at[index].set(jnp.where(columns >= index, row / jnp.sqrt(row[index]), 0))

    return jax.lax.fori_loop(0, len(matrix), add_row, jnp.zeros_like(matrix))


@jax.jit
def _substitute(upper: jax.Array, target: jax.Array) -> jax.Array:
    if target.ndim == 2:
        return jax.vmap(_substitute, (None, 1), 1)(upper, target)

    def solve(triangle: jax.Array, target: jax.Array, reverse: bool) -> jax.Array:
        def add_element(known: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
            element = (target[index] - jnp.sum(triangle[index] * known)) / triangle[index, index]
            return known.at[index].set(element), None

        blank = jnp.zeros(len(target), jnp.result_type(triangle, target))
        return jax.lax.scan(add_element, blank, jnp.arange(len(target)), reverse=reverse)[0]

    return solve(upper, solve(upper.T, target, reverse=False), reverse=True)
