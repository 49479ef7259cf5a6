"""The primitives that ONNX lacks, each as a JAX function of simpler ones. It takes the same operands and parameters."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun

from fenv.spaces import Box

from .operators import Rule, positions_in, unsupported


def _primitive(name: str, result_type: Callable[..., Any]) -> Callable[..., Array]:
    """A special case of one of JAX's primitives, which `OPERATORS` has under `name`."""
    primitive = Primitive(name)
    primitive.def_abstract_eval(result_type)
    return primitive.bind


_round_to_even = _primitive("round_to_even", lambda x: x)
# These two read and write an array as if it were flat.
_take = _primitive("take", lambda x, positions: jax.core.ShapedArray(positions.shape, x.dtype))
_put = _primitive("put", lambda x, *_, reduction: jax.core.ShapedArray((x.size,), x.dtype))


def _round(x: Array, *, rounding_method: lax.RoundingMethod) -> Array:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return _round_to_even(x)
    return jnp.sign(x) * jnp.floor(jnp.abs(x) + 0.5)


def _integer_pow(x: Array, *, y: int) -> Array:
    product = functools.reduce(lax.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / product if y < 0 else product


def _atan2(y: Array, x: Array) -> Array:
    angle = jnp.arctan(jnp.where(y == 0, 0, y / x))
    return jnp.where(x < 0, angle + jnp.where(y < 0, -np.pi, np.pi), angle)


def _lgamma(x: Array) -> Array:
    """Stirling's series, four steps further on. Below 0, Euler's reflection formula."""
    positive = jnp.where(x < 0, 1 - x, x)
    z = positive + 4
    series = (z - 0.5) * jnp.log(z) - z + math.log(2 * np.pi) / 2 + 1 / (12 * z) - 1 / (360 * z**3) + 1 / (1260 * z**5)
    result = series - sum(jnp.log(positive + step) for step in range(4))
    return jnp.where(x < 0, jnp.log(np.pi / jnp.abs(jnp.sin(np.pi * x))) - result, result)


def _power_of_two(exponent: Array) -> Array:
    powers = np.left_shift(1, np.arange(8 * exponent.dtype.itemsize)).astype(exponent.dtype)
    return jnp.take(powers, exponent, mode="clip")


def _shift_right_logical(x: Array, y: Array) -> Array:
    unsigned = f"uint{8 * x.dtype.itemsize}"
    return x.astype(unsigned) // _power_of_two(y.astype(unsigned))


def _bitcast(x: Array, *, new_dtype: Any) -> Array:
    """By arithmetic, since ONNX's operator needs a far newer runtime. Such functions as `copysign` use it."""
    kinds = x.dtype.kind + np.dtype(new_dtype).kind
    if x.dtype.itemsize != np.dtype(new_dtype).itemsize or ("f" in kinds and x.dtype.itemsize != 4):
        raise unsupported(f"bitcast_convert_type from {x.dtype} to {new_dtype}")
    if kinds.count("f") != 1:
        return x
    return _bits_of(x) if x.dtype.kind == "f" else _float_of(x.astype(jnp.int32))


# What each value of a float32's exponent field multiplies by.
_SCALES = np.array([2.0**-126, *(2.0**exponent for exponent in range(-126, 128)), np.inf], np.float32)


def _bits_of(x: Array) -> Array:
    size = jnp.abs(x)
    exponent = jnp.clip((size[..., None] >= _SCALES[1:]).sum(-1, dtype=jnp.int32), 1, 254)
    bits = (exponent - 1) * 2**23 + (size / _take(_SCALES, exponent) * 2**23).astype(jnp.int32)
    bits = jnp.select([jnp.isnan(x), jnp.isinf(x)], [0x7FC00000, 0x7F800000], bits)
    return jnp.where((x < 0) | (1 / x < 0), bits | -(2**31), bits)


def _float_of(bits: Array) -> Array:
    exponent, fraction = (bits >> 23) & 0xFF, (bits & 0x7FFFFF).astype(jnp.float32) / 2**23
    size = (fraction + (exponent > 0)) * _take(_SCALES, exponent)
    return jnp.where((exponent == 0xFF) & (fraction > 0), np.nan, size) * jnp.where(bits < 0, -1, 1)


def _split(x: Array, *, sizes: Sequence[int], axis: int) -> list[Array]:
    return [lax.slice_in_dim(x, *ends, axis=axis) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _windows(x: Array, indices: Array, axes: lax.GatherDimensionNumbers, sizes: Sequence[int]) -> tuple[Array, Array]:
    """The positions that a gather reads once its windows are moved inside `x`, and whether each was inside."""
    from_zero = lax.gather(positions_in(x), jnp.zeros(indices.shape, jnp.int32), axes, sizes, mode="clip")
    last = np.array([x.shape[axis] - sizes[axis] for axis in axes.start_index_map], np.int32)
    strides = np.array([math.prod(x.shape[axis + 1 :]) for axis in axes.start_index_map], np.int32)
    starts = jnp.clip(indices.astype(jnp.int32), 0, last)
    shift = jnp.expand_dims((starts * strides).sum(-1, dtype=jnp.int32), axes.offset_dims)
    return from_zero + shift, jnp.expand_dims((starts == indices).all(-1), axes.offset_dims)


def _gather(x: Array, indices: Array, *, dimension_numbers: Any, slice_sizes: Any, mode: Any, fill_value: Any) -> Array:
    positions, is_inside = _windows(x, indices, dimension_numbers, slice_sizes)
    values = _take(x, positions)
    return jnp.where(is_inside, values, fill_value) if mode == lax.GatherScatterMode.FILL_OR_DROP else values


def _scatter(reduction: str, x: Array, indices: Array, updates: Array, **params: Any) -> Array:
    if reduction == "none" and params["update_jaxpr"] is not None:
        raise unsupported("scatter with a function, as in x.at[i].apply(f)")
    axes = lax.GatherDimensionNumbers(*params["dimension_numbers"])  # the gather that would read these windows
    window = iter(updates.shape[axis] for axis in axes.offset_dims)
    single = (*axes.collapsed_slice_dims, *axes.operand_batching_dims)
    positions, is_inside = _windows(x, indices, axes, [1 if axis in single else next(window) for axis in range(x.ndim)])
    if params["mode"] != lax.GatherScatterMode.CLIP:  # what is dropped goes to a spare element
        positions = jnp.where(is_inside, positions, x.size)
    with_spare = jnp.append(x, jnp.zeros(1, x.dtype))
    return _put(with_spare, positions, updates, reduction=reduction)[:-1]


def _window(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> Array:
    every_axis = tuple(range(x.ndim))
    return _windows(x, jnp.stack(starts), lax.GatherDimensionNumbers(every_axis, (), every_axis), sizes)[0]


def _reduce_window(combine: Callable[[Array, Array], Array], x: Array, **params: Any) -> Array:
    """One axis at a time, as a combination of shifted copies."""
    config = [(*pads, gap - 1) for pads, gap in zip(params["padding"], params["base_dilation"], strict=True)]
    x = lax.pad(x, _neutral(combine, x.dtype), config)
    axes = zip(params["window_dimensions"], params["window_strides"], params["window_dilation"], strict=True)
    for axis, (size, stride, gap) in enumerate(axes):
        if (size, stride) != (1, 1):
            length = x.shape[axis] - (size - 1) * gap
            shifted = [lax.slice_in_dim(x, start, start + length, stride, axis) for start in range(0, size * gap, gap)]
            x = functools.reduce(combine, shifted)
    return x


def _neutral(combine: Any, dtype: np.dtype) -> Array:
    widest = Box(-np.inf, np.inf, (), dtype)
    return {lax.max: widest.low, lax.min: widest.high}.get(combine, jnp.zeros((), dtype))


def _cumulative(combine: Callable[[Array, Array], Array]) -> Rule:
    return lambda x, *, axis, reverse: lax.associative_scan(combine, x, reverse, axis)


def _reduce(*operands: Array, jaxpr: Any, dimensions: Sequence[int]) -> list[Array]:
    """The arrays come first among the operands, and then their initial values."""
    arrays, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    kept = [size for axis, size in enumerate(arrays[0].shape) if axis not in dimensions]
    rows = [jnp.moveaxis(x, dimensions, range(len(dimensions))).reshape(-1, math.prod(kept)) for x in arrays]
    combine = jax.vmap(jaxpr_as_fun(jaxpr))
    totals = [jnp.broadcast_to(x, math.prod(kept)) for x in initial]
    return lax.scan(lambda totals, row: (combine(*totals, *row), None), totals, rows)[0]


def _triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool
) -> Array:
    """By substitution, a row at a time."""
    if transpose_a == left_side:  # x @ a = b is a.T @ x.T = b.T
        a, lower = a.mT, not lower
    b = b if left_side else b.mT
    size, rows = a.shape[-1], dict[int, Array]()
    for i in range(size) if lower else reversed(range(size)):
        rest = b[..., i, :] - sum(a[..., i, j, None] * row for j, row in rows.items())
        rows[i] = rest if unit_diagonal else rest / a[..., i, i, None]
    return jnp.stack([rows[i] for i in range(size)], axis=-2 if left_side else -1)


REWRITES: dict[str, Rule] = {
    "add_any": lax.add,
    "ne": lambda x, y: ~(x == y),
    "le": lambda x, y: (x < y) | (x == y),  # LessOrEqual and GreaterOrEqual fail with onnx 1.19
    "ge": lambda x, y: (x > y) | (x == y),
    "lt_to": lax.lt,  # the order of `searchsorted`, which differs only for NaN and -0
    "le_to": lax.le,
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "round": _round,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "integer_pow": _integer_pow,
    "polynomial": lambda x, *terms: functools.reduce(lambda total, term: total * x + term, reversed(terms)),
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "cbrt": lambda x: jnp.sign(x) * jnp.abs(x) ** (1 / 3),
    "exp2": lambda x: 2.0**x,
    "expm1": lambda x: jnp.exp(x) - 1,
    "log2": lambda x: jnp.log(x) / math.log(2),
    "log1p": lambda x: jnp.log(1 + x),
    "erfc": lambda x: 1 - lax.erf(x),
    "erf_inv": lambda x: jax.scipy.special.ndtri((1 + x) / 2) / math.sqrt(2),
    "lgamma": _lgamma,
    "digamma": lambda x: jax.jvp(_lgamma, [x], [jnp.ones_like(x)])[1],
    "sinpi": lambda x: jnp.sin(np.pi * x),
    "atan2": _atan2,
    "shift_left": lambda x, y: x * _power_of_two(y),
    "shift_right_arithmetic": lambda x, y: x // _power_of_two(y // 2) // _power_of_two(y - y // 2),  # 2**31 overflows
    "shift_right_logical": _shift_right_logical,
    "bitcast_convert_type": _bitcast,
    "split": _split,
    "stack": lambda *parts, axis: lax.concatenate([jnp.expand_dims(x, axis) for x in parts], axis),
    "unstack": lambda x, *, axis: _split(x, sizes=[1] * x.shape[axis], axis=axis),
    "gather": _gather,
    "scatter": functools.partial(_scatter, "none"),
    **{f"scatter-{name}": functools.partial(_scatter, name) for name in ("add", "mul", "max", "min")},
    "scatter-sub": lambda x, indices, updates, **params: _scatter("add", x, indices, -updates, **params),
    "dynamic_slice": lambda x, *starts, slice_sizes: _take(x, _window(x, starts, slice_sizes)),
    "dynamic_update_slice": lambda x, new, *starts: _put(x, _window(x, starts, new.shape), new, reduction="none"),
    "reduce_window_sum": functools.partial(_reduce_window, lax.add),
    "reduce_window_max": functools.partial(_reduce_window, lax.max),
    "reduce_window_min": functools.partial(_reduce_window, lax.min),
    "cumprod": _cumulative(lax.mul),
    "cummax": _cumulative(lax.max),
    "cummin": _cumulative(lax.min),
    "cumlogsumexp": _cumulative(jnp.logaddexp),
    "reduce": _reduce,
    "triangular_solve": _triangular_solve,
}
