"""Complex arithmetic, which runtimes lack, on real and imaginary parts. Rotary embeddings and linear RNNs use it.

A rule takes the primitive as a function, and its operands. A complex operand or result is a `Complex`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Complex(NamedTuple):
    real: Any
    imag: Any


def _parts(x: Any) -> Complex:
    return x if isinstance(x, Complex) else Complex(x, jnp.zeros_like(x))


def _linear(primitive: Callable[..., Any], *operands: Any) -> Any:
    """Each part by itself. A real operand is an index or a flag."""
    real, imag = (primitive(*(x[part] if isinstance(x, Complex) else x for x in operands)) for part in (0, 1))
    return jax.tree.map(Complex, real, imag)


def _product(times: Callable[..., Any], x: Any, y: Any) -> Complex:
    (a, b), (c, d) = _parts(x), _parts(y)
    return Complex(times(a, c) - times(b, d), times(a, d) + times(b, c))


def _quotient(_: Any, x: Complex, y: Complex) -> Complex:
    size = y.real**2 + y.imag**2
    return _product(jnp.multiply, x, Complex(y.real / size, -y.imag / size))


_LINEAR = """
    add add_any sub neg reduce_sum cumsum select_n reshape squeeze transpose broadcast_in_dim slice split concatenate
    stack unstack tile rev pad dynamic_slice dynamic_update_slice copy stop_gradient
"""

COMPLEX_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_LINEAR.split(), _linear),
    "mul": _product,
    "dot_general": _product,
    "div": _quotient,
    "square": lambda _, x: _product(jnp.multiply, x, x),
    "complex": lambda _, real, imag: Complex(*jnp.broadcast_arrays(real, imag)),
    "convert_element_type": lambda _, x: _parts(x),
    "real": lambda _, x: x.real,
    "imag": lambda _, x: x.imag,
    "conj": lambda _, x: Complex(_parts(x).real, -_parts(x).imag),
    "abs": lambda _, x: jnp.hypot(*x),
    "exp": lambda _, x: Complex(jnp.exp(x.real) * jnp.cos(x.imag), jnp.exp(x.real) * jnp.sin(x.imag)),
}
