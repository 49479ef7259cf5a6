"""The primitives of JAX that ONNX has an operator for.

A rule takes a primitive's operands, of which at least one is a tensor, and its parameters. It gives the right elements
in the right order, and its caller gives them the result's shape and dtype.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from .graph import Node, Tensor, Value, batched, cast, elementwise, integers, op, reshape, transpose

Rule = Callable[..., Any]


def unsupported(what: str) -> ValueError:
    return ValueError(
        f"Nothing was written: the policy uses {what}, which fenv cannot translate to ONNX. "
        "Write that step with other operations."
    )


def _widened(x: Value) -> Value:
    """In a type that runtimes do arithmetic in."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return cast(x, np.float32) if x.dtype.itemsize < 4 else x
    return cast(x, np.int32 if np.can_cast(x.dtype, np.int32) else np.int64)


def _arithmetic(rule: Rule) -> Rule:
    return functools.wraps(rule)(lambda *operands, **params: rule(*map(_widened, operands), **params))


def _elementwise(operator: str, dtype: Any = None, **attributes: Any) -> Rule:
    return _arithmetic(lambda *operands: elementwise(operator, *operands, dtype=dtype, **attributes))


def _logical(operator: str) -> Rule:
    def rule(*operands: Value) -> Tensor:
        if operands[0].dtype == np.bool_:
            return elementwise(operator, *operands)
        return elementwise(f"Bitwise{operator}", *map(_widened, operands))

    return rule


def _division(operator: str, **attributes: Any) -> Rule:
    def rule(x: Value, y: Value) -> Tensor:
        if operator == "Div" and x.dtype.kind == "f" and not isinstance(x, Tensor) and x.tolist() == 1:
            return elementwise("Reciprocal", y)  # onnxruntime 1.20 breaks some graphs as it optimises 1 / y
        if x.dtype.kind == "f" or (not isinstance(y, Tensor) and y.all()):
            return elementwise(operator, x, y, **attributes)
        # Dividing an integer by 0 would stop the runtime. XLA gives the quotient -1 and the remainder x.
        is_zero = elementwise("Equal", batched(x, y)[1], np.array(0, y.dtype), dtype=bool)
        result = elementwise(operator, x, _where(is_zero, np.array(1, y.dtype), y), **attributes)
        return _where(is_zero, np.array(-1, x.dtype) if operator == "Div" else x, result)

    return _arithmetic(rule)


def _where(condition: Value, if_true: Value, if_false: Value) -> Tensor:
    return elementwise("Where", condition, if_true, if_false, dtype=if_true.dtype)


def _select_n(which: Value, *cases: Value) -> Value:
    chosen, *others = map(_widened, cases)
    if which.dtype == np.bool_:
        return _where(which, others[0], chosen)
    which = batched(which, *cases)[0]
    for index, case in enumerate(others, 1):
        chosen = _where(elementwise("Equal", which, np.array(index, which.dtype), dtype=bool), case, chosen)
    return chosen


def _broadcast_in_dim(x: Tensor, *, shape: tuple[int, ...], broadcast_dimensions: Sequence[int]) -> Tensor:
    if math.prod(x.shape) == math.prod(shape):
        return x
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))])
    return op("Expand", x, integers(1, *shape), shape=shape)


def _slice(x: Tensor, *, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Any) -> Tensor:
    bounds = start_indices, limit_indices, strides or [1] * len(x.shape)
    shape = tuple(len(range(*axis)) for axis in zip(*bounds, strict=True))
    starts, ends, steps = (integers(*values) for values in bounds)
    return op("Slice", x, starts, ends, _onnx_axes(range(len(shape))), steps, shape=shape)


def _concatenate(*operands: Value, dimension: int) -> Tensor:
    parts = batched(*(x for x in operands if x.shape[dimension]))
    shape = _resized(parts[0].shape, dimension, sum(x.shape[dimension] for x in parts))
    return op("Concat", *parts, shape=shape, axis=dimension + 1)


def _reduction(operator: str) -> Rule:
    def rule(x: Tensor, *, axes: Sequence[int]) -> Tensor:
        shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        return op(operator, x, _onnx_axes(axes), shape=shape, keepdims=0) if axes else x

    return _arithmetic(rule)


def _arg_reduction(operator: str) -> Rule:
    def rule(x: Tensor, *, axes: Sequence[int]) -> Tensor:
        (axis,) = axes
        return op(operator, x, shape=x.shape[:axis] + x.shape[axis + 1 :], dtype=np.int64, axis=axis + 1, keepdims=0)

    return _arithmetic(rule)


def _cumsum(x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    return op("CumSum", x, np.array(axis + 1), shape=x.shape, reverse=int(reverse))


def _top_k(x: Tensor, *, k: int, axis: int = -1, largest: bool = True) -> list[Tensor]:
    """Of equal values the first comes first, in ONNX as in JAX."""
    axis %= len(x.shape)
    node = Node("TopK", [x, integers(k)], {"axis": axis + 1, "largest": int(largest)}, num_outputs=2)
    shape = _resized(x.shape, axis, k)
    return [Tensor(shape, x.dtype, node, 0), Tensor(shape, np.dtype(np.int64), node, 1)]


def _sort(*operands: Value, dimension: int, num_keys: int) -> list[Tensor]:
    tensors = batched(*operands)
    for key in reversed(range(num_keys)):
        order = _top_k(tensors[key], k=tensors[key].shape[dimension], axis=dimension, largest=False)[1]
        tensors = [op("GatherElements", x, order, shape=x.shape, axis=dimension + 1) for x in tensors]
    return tensors


def _dot_general(x: Value, y: Value, *, dimension_numbers: Any) -> Tensor:
    (x_summed, y_summed), (x_stacked, y_stacked) = dimension_numbers
    x_free = [axis for axis in range(len(x.shape)) if axis not in (*x_summed, *x_stacked)]
    y_free = [axis for axis in range(len(y.shape)) if axis not in (*y_summed, *y_stacked)]
    dtype = np.result_type(x.dtype, y.dtype)
    x = _as_matrices(cast(x, dtype), x_stacked, x_free, x_summed)
    y = _as_matrices(cast(y, dtype), y_stacked, y_summed, y_free)
    if not isinstance(y, Tensor) and x.shape[:-1] == (1,):  # a dense layer: the batch gives the rows
        x = reshape(x, x.shape[1:])
    return op("MatMul", x, y, shape=(*x.shape[:-1], y.shape[-1]))


def _as_matrices(x: Value, stacked: Sequence[int], rows: Sequence[int], columns: Sequence[int]) -> Value:
    shape = [x.shape[axis] for axis in stacked]
    shape += [math.prod(x.shape[axis] for axis in axes) for axes in (rows, columns)]
    return reshape(transpose(x, [*stacked, *rows, *columns]), shape)


def _convolve(images: Value, kernel: Value, *, strides: Any, padding: Any, dilations: Any, groups: int) -> Tensor:
    """`[images, channels, ...]` by `[out, in, ...]`."""
    if isinstance(kernel, Tensor):
        raise unsupported("conv_general_dilated with a kernel that depends on the observation")
    sides = zip(images.shape[2:], kernel.shape[2:], strides, padding, dilations, strict=True)
    shape = [(size + sum(pads) - (window - 1) * gap - 1) // stride + 1 for size, window, stride, pads, gap in sides]
    pads = [pair[side] for side in (0, 1) for pair in padding]
    # ONNX has one axis for the batch and for each example's images.
    count, merged = images.shape[0], reshape(images, images.shape[1:])
    attributes = {"strides": strides, "pads": pads, "dilations": dilations, "group": groups}
    result = op("Conv", merged, kernel, shape=(len(kernel), *shape), **attributes)
    return reshape(result, (count, *result.shape))


def _take(vector: Value, positions: Value) -> Tensor:
    if isinstance(vector, Tensor) and isinstance(positions, Tensor):
        flat = reshape(positions, [math.prod(positions.shape)])
        return op("GatherElements", vector, flat, shape=flat.shape, axis=1)
    return op("Gather", vector, positions, shape=positions.shape, axis=int(isinstance(vector, Tensor)))


def _put(vector: Value, positions: Value, updates: Value, *, reduction: str) -> Tensor:
    return op("ScatterElements", *batched(vector, positions, updates), shape=vector.shape, axis=1, reduction=reduction)


def _onnx_axes(axes: Sequence[int]) -> np.ndarray:
    return integers(*axes) + 1


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _unchanged(*operands: Value) -> Sequence[Value]:
    return operands


# These change only a shape, a dtype, or how XLA compiles.
_UNCHANGED = """
    convert_element_type squeeze copy stop_gradient optimization_barrier name stage device_put sharding_constraint
    reshard reduce_precision
"""
_SAME_NAME = "abs neg sign floor ceil exp log sqrt pow erf sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}

OPERATORS: dict[str, Rule] = {
    **dict.fromkeys(_UNCHANGED.split(), _unchanged),
    **{name: _elementwise(name.title()) for name in (*_SAME_NAME.split(), "add", "sub", "mul", "max", "min")},
    **{name: _elementwise(operator, bool) for name, operator in _COMPARISONS.items()},
    **{name: _logical(name.title()) for name in ("and", "or", "xor", "not")},
    **{f"reduce_{name}": _reduction(f"Reduce{name.title()}") for name in ("sum", "prod", "max", "min")},
    "reduce_and": _reduction("ReduceMin"),
    "reduce_or": _reduction("ReduceMax"),
    "argmax": _arg_reduction("ArgMax"),
    "argmin": _arg_reduction("ArgMin"),
    "logistic": _elementwise("Sigmoid"),
    "round_to_even": _elementwise("Round"),
    "div": _division("Div"),
    "rem": _division("Mod", fmod=1),
    "select_n": _select_n,
    "reshape": lambda x, *, dimensions: transpose(x, dimensions or ()),
    "transpose": lambda x, *, permutation: transpose(x, permutation),
    "broadcast_in_dim": _broadcast_in_dim,
    "slice": _slice,
    "concatenate": _concatenate,
    "cumsum": _arithmetic(_cumsum),
    "top_k": _arithmetic(_top_k),
    "sort": _arithmetic(_sort),
    "dot_general": _arithmetic(_dot_general),
    "convolve": _arithmetic(_convolve),
    "take": _take,
    "put": _arithmetic(_put),
}
