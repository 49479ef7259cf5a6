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
_COSTLY, _LEAST_PER_OPERATION, _ASSUMED_TURNS = 20_000, 10, 100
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
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag])
    if array.dtype.itemsize < 4:
        array = array.astype(jnp.float32)
    return jax.lax.bitcast_convert_type(array, jnp.uint32).ravel()


def refreshed(function: Callable[[], Any], result: Any, is_stale: jax.Array, is_urgent: jax.Array) -> Any:
    """`result`, or `function()` if that is stale and urgent. Under vmap, one urgent row refreshes every stale one."""
    traced = jax.make_jaxpr(function)()  # its constants are all that it closes over, and vmap must see them

    def compute(inputs: list[Any]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(result), jax.core.eval_jaxpr(traced.jaxpr, inputs))

    @jax.custom_batching.custom_vmap
    def for_one(*arguments: Any) -> Any:
        result, is_stale, is_urgent, inputs = arguments
        return jax.lax.cond(is_stale & is_urgent, lambda: compute(inputs), lambda: result)

    def always_computing(result: Any, is_stale: jax.Array, is_urgent: jax.Array, inputs: list[Any]) -> Any:
        return select(is_stale & is_urgent, compute(inputs), result)

    @for_one.def_vmap
    def for_batch(size: int, in_batched: Any, *arguments: Any) -> Any:
        rows = _on_every_row(size, tuple(in_batched[:3]), arguments[:3])
        return _for_rows(compute, in_batched[3])(*rows, arguments[3]), jax.tree.map(lambda _: True, result)

    # A loop of unknown length has no reverse gradient.
    differentiable = jax.custom_jvp(lambda *arguments: for_one(*arguments))
    differentiable.defjvp(functools.partial(jax.jvp, always_computing))
    return differentiable(result, is_stale, is_urgent, list(traced.consts))


def _for_rows(compute: Callable[[list[Any]], Any], has_rows: list[bool]) -> Callable[..., Any]:
    """`refreshed` for one batch. A further vmap makes the batch longer, so that a sweep's members refresh together."""

    @jax.custom_batching.custom_vmap
    def for_rows(results: Any, is_stale: jax.Array, is_urgent: jax.Array, inputs: list[Any]) -> Any:
        size = math.ceil(len(is_stale) * (_CPU_SHARE if jax.default_backend() == "cpu" else 1))

        def compute_row(row: jax.Array) -> Any:
            return compute([one[row] if is_mapped else one for one, is_mapped in zip(inputs, has_rows, strict=True)])

        def refresh_some(carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
            results, is_due = carry
            (rows,) = jnp.nonzero(is_due, size=size, fill_value=jnp.argmax(is_due))
            results = jax.tree.map(lambda old, new: old.at[rows].set(new), results, jax.vmap(compute_row)(rows))
            return results, is_due.at[rows].set(False)

        is_due = is_stale & jnp.any(is_stale & is_urgent)
        return jax.lax.while_loop(lambda carry: carry[1].any(), refresh_some, (results, is_due))[0]

    @for_rows.def_vmap
    def for_batches(size: int, in_batched: Any, *arguments: Any) -> Any:
        length = arguments[1].shape[-1]

        def joined(array: jax.Array) -> jax.Array:
            return array.reshape(size * length, *array.shape[2:])

        def as_rows(array: jax.Array, is_outer: bool, is_inner: bool) -> jax.Array:
            if not is_inner:
                return jnp.repeat(array, length, axis=0) if is_outer else array
            return joined(_on_every_row(size, is_outer, array))

        rows = jax.tree.map(joined, _on_every_row(size, tuple(in_batched[:3]), arguments[:3]))
        inputs = list(map(as_rows, arguments[3], in_batched[3], has_rows))
        results = _for_rows(compute, list(map(max, in_batched[3], has_rows)))(*rows, inputs)
        results = jax.tree.map(lambda array: array.reshape(size, length, *array.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return for_rows


def _on_every_row(size: int, has_rows: Any, tree: Any) -> Any:
    return jax.tree.map(lambda is_mapped, x: x if is_mapped else jax.lax.broadcast(x, (size,)), has_rows, tree)
