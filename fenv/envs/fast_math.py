"""Stand-ins for the two operations of the envs' dynamics that XLA does not vectorise on a CPU.

It calls the C library for each single sine, which is most of a pendulum's step. A ratio of polynomials is within 5e-7
of the truth for angles up to 10,000. Other devices keep their own functions.
"""

import math

import jax
import jax.numpy as jnp

# A turn in three parts. The first two are so short that their multiples are exact.
_TURN = 6.28125, 0.0019350051879882812, 3.019915981956752e-07
# Of the [7/7] Pade approximant: exp(ix) = P(ix) / P(-ix).
_PADE = [math.comb(7, power) / math.perm(14, power) for power in range(8)]


def wrapped(angle: jax.Array) -> jax.Array:
    """The same direction, between -pi and pi."""
    turns = jnp.floor(angle * (0.5 / math.pi) + 0.5)
    return angle - turns * _TURN[0] - turns * _TURN[1] - turns * _TURN[2]


def _rational(angle: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = jnp.clip(wrapped(angle), -4, 4)  # a float32 in the millions has no direction left, but must not overflow
    even, odd = (c[0] - x**2 * (c[1] - x**2 * (c[2] - x**2 * c[3])) for c in (_PADE[::2], _PADE[1::2]))
    real, imaginary = even, x * odd
    size = real**2 + imaginary**2
    # XLA stores the result of a division. Anything cheaper it would work out again for each use.
    return jnp.clip(2 * real * imaginary, -size, size) / size, jnp.clip(real**2 - imaginary**2, -size, size) / size


def _builtin(angle: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.sin(angle), jnp.cos(angle)


@jax.custom_jvp
@jax.jit
def sin_cos(angle: jax.Array) -> tuple[jax.Array, jax.Array]:
    if angle.dtype != jnp.float32:
        return _builtin(angle)
    return jax.lax.platform_dependent(angle, cpu=_rational, default=_builtin)


@sin_cos.defjvp
def _derivatives(angles: tuple, changes: tuple) -> tuple[tuple, tuple]:
    sin, cos = sin_cos(angles[0])
    return (sin, cos), (cos * changes[0], -sin * changes[0])


def side_by_side(*parts: jax.Array) -> jax.Array:
    """`jnp.stack` of scalars, by selection. XLA does not vectorise what feeds a concatenation."""
    place = jax.lax.iota(jnp.int32, len(parts))
    result = parts[0]
    for index, part in enumerate(parts[1:], 1):
        result = jnp.where(place == index, part, result)
    return result
