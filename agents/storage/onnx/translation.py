"""Walking a jaxpr: what depends on the inputs becomes nodes, and JAX computes the rest now."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from .complex_numbers import COMPLEX_RULES, Complex
from .graph import Tensor, batched, cast, loop, model, op, reshape
from .operators import OPERATORS, Rule, unsupported
from .rewrites import REWRITES

# The primitives that only call a jaxpr, with the parameter that holds it.
_CALLS = {
    **dict.fromkeys(("jit", "remat2", "composite"), "jaxpr"),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call", "closed_call", "eval_jaxpr"), "call_jaxpr"),
    "custom_vmap_call": "call",
}


def to_onnx(function: Callable[..., Sequence[Any]], inputs: Mapping[str, Any], outputs: Sequence[str]) -> Any:
    """The `ModelProto` of `jax.vmap(function)`. `inputs` has an example of each argument, under its name."""
    tensors = [Tensor(example.shape, example.dtype, name) for name, example in inputs.items()]
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        results = _batched_like(tensors[0], _call(function, *tensors))
    return model(tensors, dict(zip(outputs, results, strict=True)))


def _call(function: Callable[..., Any], *operands: Any) -> list[Any]:
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
    return _evaluate(jax.make_jaxpr(function)(*shapes), *jax.tree.leaves(operands))


def _evaluate(closed: Any, *operands: Any) -> list[Any]:
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

    def read(variable: Any) -> Any:
        shape, dtype = variable.aval.shape, variable.aval.dtype
        if isinstance(variable, Literal):
            return np.asarray(variable.val, dtype)
        return values[variable] if all(shape) else np.zeros(shape, dtype)  # ONNX's reshapes misread a size of 0

    for equation in _needed_equations(jaxpr):
        values.update(zip(equation.outvars, _apply(equation, [*map(read, equation.invars)]), strict=True))
    return [*map(read, jaxpr.outvars)]


def _needed_equations(jaxpr: Any) -> list[Any]:
    """Those that give an element of an output. What else a policy computes or prints needs no translation."""
    needed, equations = {id(variable) for variable in jaxpr.outvars}, []
    for equation in reversed(jaxpr.eqns):
        if any(id(variable) in needed and all(getattr(variable.aval, "shape", ())) for variable in equation.outvars):
            needed.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


def _apply(equation: Any, operands: list[Any]) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    if name in _CALLS:
        return _evaluate(params[_CALLS[name]], *operands)
    if not any(isinstance(x, Tensor) for x in operands):
        return jax.tree.leaves(equation.primitive.bind(*operands, **params))
    if name in _CONTROL_FLOW:
        return _CONTROL_FLOW[name](equation, *operands)
    if name == "call_hi_primitive":  # in a new JAX, such functions as `einsum` are this, which holds their definition
        definition = params["_prim"]
        return _call(lambda *xs: definition.expand(*jax.tree.unflatten(definition.in_tree, xs)), *operands)
    if name not in OPERATORS | REWRITES | COMPLEX_RULES:
        raise unsupported(f"JAX's primitive {name!r}")
    types = [variable.aval.dtype for variable in (*equation.invars, *equation.outvars)]
    if name in COMPLEX_RULES and any(map(_is_complex, types)):
        return _apply_to_parts(equation, operands)
    _require_plain(types, f"JAX's primitive {name!r} on {{}}")
    operands = [*map(_as_value, operands)]
    if name in OPERATORS:
        results = jax.tree.leaves(_with_params(OPERATORS[name], params)(*operands))
    else:
        results = _call(_with_params(REWRITES[name], params), *operands)
    return [_fitted(x, out.aval.shape, out.aval.dtype) for x, out in zip(results, equation.outvars, strict=True)]


def _with_params(rule: Rule, params: Mapping[str, Any]) -> Rule:
    """A rule gets those that it names. The others, which vary with JAX's version, tell XLA how to compile."""
    names = inspect.signature(rule).parameters
    return functools.partial(rule, **{name: value for name, value in params.items() if {name, "params"} & {*names}})


def _apply_to_parts(equation: Any, operands: list[Any]) -> list[Any]:
    """A complex tensor is never written. In the place of a node, it holds its two parts."""

    def parts(x: Any) -> Complex:
        return x.node if isinstance(x, Tensor) else Complex(np.real(x), np.imag(x))

    def joined(kind: Any) -> Any:
        if not _is_complex(kind.dtype):
            return _fitted(next(results), kind.shape, kind.dtype)
        real, imag = (_fitted(next(results), kind.shape, np.finfo(kind.dtype).dtype) for _ in range(2))
        return Tensor(kind.shape, kind.dtype, node=Complex(real, imag))

    name, params = equation.primitive.name, equation.params
    params = params | {"preferred_element_type": None} if name == "dot_general" else params
    rule = functools.partial(COMPLEX_RULES[name], functools.partial(equation.primitive.bind, **params))
    results = iter(_call(rule, *(parts(x) if _is_complex(x.dtype) else x for x in operands)))
    return [joined(out.aval) for out in equation.outvars]


def _is_complex(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def _require_plain(dtypes: Iterable[Any], use: str) -> None:
    """Refuse complex numbers and random keys."""
    for dtype in dtypes:
        if _is_complex(dtype) or jnp.issubdtype(dtype, jax.dtypes.extended):
            raise unsupported(use.format(dtype))


def _fitted(x: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    return cast(reshape(_as_value(x), shape), dtype)


def _as_value(x: Any) -> Any:
    return x if isinstance(x, Tensor) else np.asarray(x)


def _batched_like(tensor: Tensor, values: Sequence[Any]) -> list[Tensor]:
    """For the results of a model, and all that a loop reads."""
    _require_plain((x.dtype for x in values), "{} in its results or in a while loop")
    return batched(tensor, *map(_as_value, values))[1:]


def _cond(equation: Any, index: Any, *operands: Any) -> list[Any]:
    branches = equation.params["branches"]
    if not isinstance(index, Tensor):
        return _evaluate(branches[int(index)], *operands)
    # The examples of a batch may differ in their branch, so all are computed.
    results = [_evaluate(branch, *operands) for branch in branches]
    return [_call(jax.lax.select_n, index, *cases)[0] for cases in zip(*results, strict=True)]


def _scan(equation: Any, *operands: Any) -> list[Any]:
    """Unrolled, since not every runtime has loops."""
    step, length = equation.params["jaxpr"], equation.params["length"]
    # What is scanned over has one more axis outside the step than in it. Those operands and results come last.
    num_whole = sum(
        outer.aval.shape == inner.shape for outer, inner in zip(equation.invars, step.in_avals, strict=True)
    )
    num_carry = sum(out.aval.shape == inner.shape for out, inner in zip(equation.outvars, step.out_avals, strict=True))
    constants, carry = operands[: num_whole - num_carry], list(operands[num_whole - num_carry : num_whole])
    sequences = [_call(list, x) if isinstance(x, Tensor) else x for x in operands[num_whole:]]
    order, rows = range(length), {}
    for time in reversed(order) if equation.params["reverse"] else order:
        results = _evaluate(step, *constants, *carry, *(sequence[time] for sequence in sequences))
        carry, rows[time] = results[:num_carry], results[num_carry:]
    columns = zip(*(rows[time] for time in order), strict=True)
    return [*carry, *(_call(lambda *parts: jnp.stack(parts), *column)[0] for column in columns)]


def _while(equation: Any, *operands: Any) -> list[Any]:
    """A loop that goes on until every example has stopped. Those that have keep their values."""
    params = equation.params
    tensors = [x for x in operands if isinstance(x, Tensor)]
    tensor = _batched_like(tensors[0], tensors)[0]
    middle = params["cond_nconsts"]
    end = middle + params["body_nconsts"]

    def with_flags(carry: Sequence[Any]) -> list[Tensor]:
        """Whether any example goes on, whether each does, and the carry."""
        (each,) = _evaluate(params["cond_jaxpr"], *operands[:middle], *carry)
        each, *carry = _batched_like(tensor, [each, *carry])
        return [cast(op("ReduceMax", cast(each, np.int32), keepdims=0), np.bool_), each, *carry]

    def step(state: list[Tensor]) -> list[Tensor]:
        _, goes_on, *old = state
        new = _evaluate(params["body_jaxpr"], *operands[middle:end], *old)
        return with_flags([_call(jnp.where, goes_on, *pair)[0] for pair in zip(new, old, strict=True)])

    return loop(with_flags(operands[end:]), step)[1:]


_CONTROL_FLOW: dict[str, Callable[..., list[Any]]] = {"cond": _cond, "scan": _scan, "while": _while}
