"""Random keys whose draws are cheap to compile and to run.

On a CPU, JAX runs each draw and each split as a loop of a dozen kernels, which costs more than a simple env's step.
This is the same generator, Threefry-2x32, written out as one kernel. It has 13 rounds where JAX has 20: the fewest
that pass BigCrush (Salmon et al., 2011), and few enough for the compiler to vectorise.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA
# The counter's first word, which keeps the three uses of one key apart.
_SPLIT, _BITS, _FOLD = np.arange(3, dtype=np.uint32)


def threefry(key: Any, first: Any, second: Any, rounds: int = 13) -> tuple[jax.Array, jax.Array]:
    """Two random words from a key and a counter of two words each."""
    words = key[0], key[1], key[0] ^ key[1] ^ np.uint32(_PARITY)
    first, second = first + words[0], second + words[1]
    for index in range(rounds):
        left = _ROTATIONS[index % 8]
        first += second
        second = first ^ (second << np.uint32(left) | second >> np.uint32(32 - left))
        if index % 4 == 3:
            turn = index // 4 + 1
            first, second = first + words[turn % 3], second + (words[(turn + 1) % 3] + np.uint32(turn))
    return first, second


def _counters(shape: tuple[int, ...]) -> jax.Array:
    if math.prod(shape) > 2**32:
        raise ValueError(f"A draw of shape {shape} is too large for a fast key, which gives at most 2**32 values.")
    return jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)


def _split(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.stack(threefry(key, _SPLIT, _counters(shape)), axis=-1)


def _fold_in(key: jax.Array, data: Any) -> jax.Array:
    return jnp.stack(threefry(key, _FOLD, jnp.asarray(data, jnp.uint32)), axis=-1)


def _bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    first, second = (word.astype(f"uint{width}") for word in threefry(key, _BITS, _counters(shape)))
    return first << np.uint64(32) | second if width == 64 else second


def _seed(seed: Any) -> jax.Array:
    return jax.random.key_data(jax.random.key(seed, impl="threefry2x32"))


_FAST = define_prng_impl(
    key_shape=(2,),
    seed=_seed,
    # Under jit, so that a program traces the rounds once for all its draws of one shape.
    split=jax.jit(_split, static_argnums=1, inline=True),
    random_bits=jax.jit(_bits, static_argnums=(1, 2), inline=True),
    fold_in=jax.jit(_fold_in, inline=True),
    name="fenv_threefry2x32_13",
    tag="fast",
)


def _as_jax_does(key: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    return threefry(key, np.uint32(0), _counters(shape), rounds=20)


def _jax_bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    first, second = (word.astype(f"uint{width}") for word in _as_jax_does(key, shape))
    return first << np.uint64(32) | second if width == 64 else first ^ second


# JAX's own numbers from one kernel, for another library's code. It compiles in about half the time.
_UNROLLED = define_prng_impl(
    key_shape=(2,),
    seed=_seed,
    split=jax.jit(lambda key, shape: jnp.stack(_as_jax_does(key, shape), axis=-1), static_argnums=1),
    random_bits=jax.jit(_jax_bits, static_argnums=(1, 2)),
    fold_in=jax.jit(lambda key, data: jnp.stack(threefry(key, np.uint32(0), jnp.uint32(data), rounds=20), axis=-1)),
    name="fenv_threefry2x32",
    tag="unrolled",
)


def with_unrolled_keys(tree: Any) -> Any:
    return _with_impl(tree, "threefry2x32", _UNROLLED)


def with_ordinary_keys(tree: Any) -> Any:
    return _with_impl(tree, _UNROLLED, "threefry2x32")


def _with_impl(tree: Any, old: Any, new: Any) -> Any:
    def convert(leaf: Any) -> Any:
        is_old = isinstance(leaf, jax.Array) and is_typed(leaf) and jax.random.key_impl(leaf) == old
        return jax.random.wrap_key_data(jax.random.key_data(leaf), impl=new) if is_old else leaf

    return jax.tree.map(convert, tree)


def fast_key(key: jax.Array) -> jax.Array:
    """A key for `jax.random` in place of the single `key`, whose draws are several times cheaper on a CPU.

    Draw from it or split it, but keep ordinary keys in a state: other libraries cannot store this kind.

    It works with every `jax.random` function but `poisson`, and gives other numbers than `key` would.
    """
    words = jax.random.key_data(key)
    if words.shape[-1] != 2:
        words = jax.random.bits(key, (2,), jnp.uint32)
    return jax.random.wrap_key_data(words, impl=_FAST)


def is_typed(key: jax.Array) -> bool:
    return jnp.issubdtype(key.dtype, jax.dtypes.prng_key)


def as_typed(key: jax.Array) -> jax.Array:
    return key if is_typed(key) else jax.random.wrap_key_data(key)


def split(key: jax.Array, shape: int | tuple[int, ...] = 2) -> jax.Array:
    """`jax.random.split` at a fast key's cost. The results are of the kind that `key` is, so any env can use them."""
    if jax.random.key_data(key).shape != (2,):
        return jax.random.split(key, shape)
    words = jax.random.key_data(jax.random.split(fast_key(key), shape))
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key)) if is_typed(key) else words
