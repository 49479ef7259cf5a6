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
from jax import lax

from .graph import Tensor, Value, batched, cast, elementwise, integers, op, reshape, transpose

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


def _elementwise(operator: str) -> Rule:
    return _arithmetic(functools.partial(elementwise, operator))


def _logical(operator: str) -> Rule:
    def rule(*operands: Value) -> Tensor:
        if operands[0].dtype == np.bool_:
            return elementwise(operator, *operands)
        return elementwise(f"Bitwise{operator}", *map(_widened, operands))

    return rule


def _div(x: Value, y: Value) -> Tensor:
    if x.dtype.kind == "f" and not isinstance(x, Tensor) and x.tolist() == 1:
        return op("Reciprocal", y)  # onnxruntime 1.20 breaks some graphs as it optimises 1 / y
    return _divided("Div", x, y, by_zero=np.array(-1, x.dtype))


def _divided(operator: str, x: Value, y: Value, by_zero: Value, **attributes: Any) -> Tensor:
    """Dividing an integer by 0 would stop the runtime. `by_zero` is what XLA gives there."""
    if x.dtype.kind == "f" or (not isinstance(y, Tensor) and y.all()):
        return elementwise(operator, x, y, **attributes)
    is_zero = _equals(batched(x, y)[1], 0)
    result = elementwise(operator, x, _where(is_zero, np.array(1, y.dtype), y), **attributes)
    return _where(is_zero, by_zero, result)


def _equals(x: Tensor, number: int) -> Tensor:
    return op("Equal", x, np.array(number, x.dtype))


_where = functools.partial(elementwise, "Where")


def _select_n(which: Value, *cases: Value) -> Value:
    chosen, *others = map(_widened, cases)
    if which.dtype == np.bool_:
        return _where(which, others[0], chosen)
    for index, case in enumerate(others, 1):
        chosen = _where(_equals(batched(which, *cases)[0], index), case, chosen)
    return chosen


def _broadcast_in_dim(x: Tensor, *, shape: tuple[int, ...], broadcast_dimensions: Sequence[int]) -> Tensor:
    if math.prod(x.shape) == math.prod(shape):
        return x
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return op("Expand", reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), integers(1, *shape))


def _slice(x: Tensor, *, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Any) -> Tensor:
    axes = integers(*range(len(x.shape))) + 1
    steps = integers(*strides or [1] * len(axes))
    return op("Slice", x, integers(*start_indices), integers(*limit_indices), axes, steps)


def _concatenate(*operands: Value, dimension: int) -> Tensor:
    return op("Concat", *batched(*(x for x in operands if x.shape[dimension])), axis=dimension + 1)


def _reduction(operator: str) -> Rule:
    return _arithmetic(lambda x, *, axes: op(operator, x, integers(*axes) + 1, keepdims=0) if axes else x)


def _top_k(x: Tensor, *, k: int, axis: int = -1, largest: bool = True) -> list[Tensor]:
    """Of equal values the first comes first, in ONNX as in JAX."""
    return op("TopK", x, integers(k), axis=axis % len(x.shape) + 1, largest=int(largest))


def _approx_top_k(x: Tensor, *, k: int, reduction_dimension: int, is_max_k: bool) -> list[Tensor]:
    """Exact, as it is everywhere but on a TPU."""
    return _top_k(x, k=k, axis=reduction_dimension, largest=is_max_k)


def _sort(*operands: Value, dimension: int, num_keys: int) -> list[Tensor]:
    tensors = batched(*operands)
    for key in reversed(range(num_keys)):
        _, order = _top_k(tensors[key], k=tensors[key].shape[dimension], axis=dimension, largest=False)
        tensors = [op("GatherElements", x, order, axis=dimension + 1) for x in tensors]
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
    return op("MatMul", x, y)


def _as_matrices(x: Value, stacked: Sequence[int], rows: Sequence[int], columns: Sequence[int]) -> Value:
    shape = [x.shape[axis] for axis in stacked]
    shape += [math.prod(x.shape[axis] for axis in axes) for axes in (rows, columns)]
    return reshape(transpose(x, [*stacked, *rows, *columns]), shape)


def _convolve(images: Value, kernel: Value, **params: Any) -> Tensor:
    if isinstance(kernel, Tensor) or params["batch_group_count"] != 1:
        raise unsupported("conv_general_dilated with a kernel that depends on the observation, or a batch_group_count")
    image_order, kernel_order, result_order = params["dimension_numbers"]
    # ONNX pads, but it neither crops nor spreads the pixels out.
    sides = zip(params["padding"], params["lhs_dilation"], strict=True)
    rest = [(0, 0, 0)] * 2 + [(min(low, 0), min(high, 0), gap - 1) for (low, high), gap in sides]
    images = _pad(transpose(images, image_order), np.zeros((), images.dtype), padding_config=rest)
    result = op(
        "Conv",
        reshape(images, images.shape[1:]),  # ONNX has one axis for the batch and for each example's images
        kernel.transpose(kernel_order),
        strides=params["window_strides"],
        pads=np.maximum(params["padding"], 0).T.ravel(),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return transpose(reshape(result, (images.shape[0], *result.shape)), np.argsort(result_order))


def positions_in(x: Any) -> np.ndarray:
    """Where each element is once `x` is flat."""
    return np.arange(math.prod(x.shape), dtype=np.int32).reshape(x.shape)


def _flat(x: Value) -> Value:
    return reshape(x, [math.prod(x.shape)])


def _pad(x: Value, value: Value, *, padding_config: Sequence[tuple[int, int, int]]) -> Value:
    if not any(map(any, padding_config)):
        return x
    # The value comes first, so the others move on by one.
    positions = lax.pad(positions_in(x) + 1, np.int32(0), padding_config)
    return _take(_concatenate(_flat(value), _flat(x), dimension=0), np.asarray(positions))


def _take(x: Value, positions: Value) -> Tensor:
    if isinstance(x, Tensor) and isinstance(positions, Tensor):
        return op("GatherElements", _flat(x), _flat(positions), axis=1)
    return op("Gather", _flat(x), positions, axis=int(isinstance(x, Tensor)))


def _put(x: Value, positions: Value, updates: Value, *, reduction: str) -> Tensor:
    return op("ScatterElements", *batched(*map(_flat, (x, positions, updates))), axis=1, reduction=reduction)


def _unchanged(*operands: Value) -> Sequence[Value]:
    return operands


# These change only a shape, a dtype, or how XLA compiles.
_UNCHANGED = """
    convert_element_type squeeze copy stop_gradient optimization_barrier name stage device_put sharding_constraint
    reshard reduce_precision
"""
_SAME_NAME = """
    add sub mul max min pow abs neg sign floor ceil exp log sqrt erf sin cos tan asin acos atan sinh cosh tanh asinh
    acosh atanh
"""

OPERATORS: dict[str, Rule] = {
    **dict.fromkeys(_UNCHANGED.split(), _unchanged),
    **{name: _elementwise(name.title()) for name in _SAME_NAME.split()},
    **{name: _logical(name.title()) for name in ("and", "or", "xor", "not")},
    **{f"reduce_{name}": _reduction(f"Reduce{name.title()}") for name in ("sum", "prod", "max", "min")},
    "reduce_and": _reduction("ReduceMin"),
    "reduce_or": _reduction("ReduceMax"),
    "argmax": _arithmetic(lambda x, *, axes: op("ArgMax", x, axis=axes[0] + 1, keepdims=0)),
    "argmin": _arithmetic(lambda x, *, axes: op("ArgMin", x, axis=axes[0] + 1, keepdims=0)),
    "eq": _elementwise("Equal"),
    "lt": _elementwise("Less"),
    "gt": _elementwise("Greater"),
    "logistic": _elementwise("Sigmoid"),
    "round_to_even": _elementwise("Round"),
    "div": _arithmetic(_div),
    "rem": _arithmetic(lambda x, y: _divided("Mod", x, y, by_zero=x, fmod=1)),
    "select_n": _select_n,
    "reshape": lambda x, *, dimensions: transpose(x, dimensions or ()),
    "transpose": lambda x, *, permutation: transpose(x, permutation),
    "broadcast_in_dim": _broadcast_in_dim,
    "slice": _slice,
    "concatenate": _concatenate,
    "cumsum": _arithmetic(lambda x, *, axis, reverse: op("CumSum", x, np.array(axis + 1), reverse=int(reverse))),
    "top_k": _arithmetic(_top_k),
    "approx_top_k": _arithmetic(_approx_top_k),
    "sort": _arithmetic(_sort),
    "dot_general": _arithmetic(_dot_general),
    "conv_general_dilated": _arithmetic(_convolve),
    "pad": _arithmetic(_pad),
    "rev": lambda x, *, dimensions: _take(x, np.flip(positions_in(x), dimensions)),
    "tile": lambda x, *, reps: _take(x, np.tile(positions_in(x), reps)),
    "take": _take,
    "put": _arithmetic(_put),
}
