"""A digest of what a JAX function computes, from its trace. Nothing is compiled or run.

Each output is identified by the operations and constants that lead to it, so a branch that is seldom taken counts like
any other. Names, comments, the order of lines, unused results and `jit` do not count.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..keys import as_integers
from .env_values import checksum

_CALLS = ("jit", "pjit", "closed_call")
_COMMUTATIVE = ("add", "mul", "and", "or", "max", "min", "eq", "ne")


def digest(*parts: Any) -> str:
    return hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).hexdigest()


def digests(function: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, str]:
    """One for each entry of the result. The arguments count by their paths, whatever their values."""
    # A new function each time, since JAX would reuse a trace from before a global was edited.
    traced, result = jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)(*arguments)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(arguments)]
    outputs = jax.tree.unflatten(jax.tree.structure(result), _outputs(traced, paths))
    return {name: digest(*jax.tree.leaves(leaves)) for name, leaves in outputs.items()}


def _outputs(traced: Any, inputs: list[str]) -> list[str]:
    jaxpr = getattr(traced, "jaxpr", traced)
    known = dict(zip(jaxpr.constvars, map(_constant, getattr(traced, "consts", ())), strict=False))
    # A branch or a loop's body takes the last of its equation's operands.
    known |= zip(reversed(jaxpr.invars), reversed(inputs), strict=False)

    def read(variable: Any) -> str:
        return _constant(variable.val) if hasattr(variable, "val") else known.get(variable, "")

    for equation in jaxpr.eqns:
        known |= zip(equation.outvars, _results(equation, [*map(read, equation.invars)]), strict=True)
    return [*map(read, jaxpr.outvars)]


def _results(equation: Any, operands: list[str]) -> list[str]:
    name, params = equation.primitive.name, jax.tree.leaves(dict(equation.params))
    inner = [output for one in params if hasattr(one, "eqns") for output in _outputs(one, operands)]
    if name in _CALLS:
        return inner
    if name == "convert_element_type" and equation.params["new_dtype"].kind == "f":  # 2 or 2.0
        return operands
    numbers = [one for one in params if isinstance(one, int | float | np.integer)]
    whole = digest(name, *numbers, *inner, *(sorted(operands) if inner or name in _COMMUTATIVE else operands))
    return [f"{whole}{place}" for place in range(len(equation.outvars))]


def _constant(value: Any) -> str:
    array = np.asarray(as_integers(value))
    if array.dtype.kind not in "biuf":
        return digest(array.tobytes())
    return f"{float(array):.7g}" if not array.ndim else digest(*(f"{x:.6g}" for x in checksum(array).values()))
