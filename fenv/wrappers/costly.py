"""Telling a costly function from a cheap one, and computing it for only those envs of a batch that need it."""

import functools
import math
import re
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..keys import is_typed
from ..struct import select

# Work is counted in array elements. Below _COSTLY, a branch costs more than it saves.
_COSTLY = 20_000
_LEAST_PER_OPERATION = 10
_ASSUMED_TURNS = 100  # of a while loop
# A CPU pays for every row, so it computes this share of a batch at a time. An accelerator takes all at once.
_CPU_SHARE = 1 / 16


def is_costly(function: Callable[..., Any], *arguments: Any) -> bool:
    """Never under `jax.disable_jit`, where a user wants to see values and not tracers."""
    return not jax.config.values["jax_disable_jit"] and _work(jax.make_jaxpr(function)(*arguments).jaxpr) > _COSTLY


def _work(jaxpr: Any) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        inner = [one for one in jax.tree.leaves(equation.params) if hasattr(one, "eqns")]
        if name in ("pure_callback", "buffer_callback"):
            total += math.inf
        elif inner:
            turns = _ASSUMED_TURNS if name == "while" else equation.params.get("length") or 1
            total += turns * sum(map(_work, inner))
        else:
            is_product = name in ("dot_general", "conv_general_dilated")
            arrays = equation.outvars + equation.invars * is_product
            total += max(_LEAST_PER_OPERATION, sum(math.prod(one.aval.shape) for one in arrays))
        if total > _COSTLY:
            break
    return total


def checksum(tree: Any) -> jax.Array:
    """A uint32 that changes with any leaf or static field."""
    leaves, structure = jax.tree.flatten(tree)
    # Addresses would give each process another program.
    text = re.sub(r"0x\w+", "", str(structure))
    words = jnp.concatenate([jnp.uint32([zlib.crc32(text.encode())]), *map(_as_words, leaves)])
    mixed = (words ^ words >> 15) * (2 * jnp.arange(len(words), dtype=jnp.uint32) + 0x2C1B3C6D)
    return jnp.sum(mixed ^ mixed >> 13, dtype=jnp.uint32)


def _as_words(leaf: Any) -> jax.Array:
    array = jax.lax.stop_gradient(jnp.asarray(leaf))
    if is_typed(array):
        return jax.random.key_data(array).ravel()
    if array.dtype.itemsize < 4:
        array = array.astype(jnp.float32)
    return array.ravel().view(jnp.uint32)


def refreshed(function: Callable[[], Any], result: Any, is_stale: jax.Array, is_urgent: jax.Array) -> Any:
    """`result`, or `function()` if that is stale and urgent. Under vmap, one urgent env refreshes every stale one."""
    traced = jax.make_jaxpr(function)()  # its constants are all that it closes over, and vmap must see them

    def compute(inputs: list[Any]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(result), jax.core.eval_jaxpr(traced.jaxpr, inputs))

    def always_computing(result: Any, is_stale: jax.Array, is_urgent: jax.Array, inputs: list[Any]) -> Any:
        return select(is_stale & is_urgent, compute(inputs), result)

    @jax.custom_batching.custom_vmap
    def refresh(results: Any, is_stale: jax.Array, is_urgent: jax.Array, inputs: list[Any]) -> Any:
        is_due = is_stale & jnp.any(is_stale & is_urgent)
        if is_due.ndim:
            return _computed_where(is_due, compute, inputs, results)
        return jax.lax.cond(is_due, lambda: compute(inputs), lambda: results)

    @refresh.def_vmap
    def refresh_together(size: int, is_mapped: Any, *arguments: Any) -> Any:
        """Every vmap adds an axis, so that a sweep's members refresh together."""
        *own, inputs = arguments
        results = refresh(*_with_axis(size, is_mapped[:3], own), _with_axis(1, is_mapped[3], inputs))
        return results, jax.tree.map(lambda _: True, results)

    # A loop of unknown length has no reverse gradient.
    differentiable = jax.custom_jvp(lambda *arguments: refresh(*arguments))
    differentiable.defjvp(functools.partial(jax.jvp, always_computing))
    return differentiable(result, is_stale, is_urgent, list(traced.consts))


def _computed_where(is_due: jax.Array, compute: Callable[[list[Any]], Any], inputs: list[Any], results: Any) -> Any:
    """`inputs` and `results` start with the axes of `is_due`. Where a vmap does not map an input, its axis is 1."""
    size = math.ceil(is_due.size * (_CPU_SHARE if jax.default_backend() == "cpu" else 1))

    def compute_one(*place: jax.Array) -> Any:
        return compute([x[tuple(i if n > 1 else 0 for i, n in zip(place, x.shape, strict=False))] for x in inputs])

    def compute_some(carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        results, is_due = carry
        places = jnp.nonzero(is_due, size=size)  # spare places are the first env's, which only gets its result again
        results = jax.tree.map(lambda old, new: old.at[places].set(new), results, jax.vmap(compute_one)(*places))
        return results, is_due.at[places].set(False)

    return jax.lax.while_loop(lambda carry: carry[1].any(), compute_some, (results, is_due))[0]


def _with_axis(size: int, is_mapped: Any, tree: Any) -> Any:
    return jax.tree.map(lambda has_axis, x: x if has_axis else jax.lax.broadcast(x, (size,)), is_mapped, tree)
