"""Plain operations, written so that XLA runs or compiles them faster on a CPU."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_ROUNDS = 4
_FEW_VALUES = 8
_MOST_PADDED = 2**18


def product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x @ kernel`. A CPU finds a narrowing kernel's gradient two or three times as fast with the narrow side first."""
    narrows = 1 < kernel.shape[1] < kernel.shape[0]
    return x @ (_with_transposed_gradient(kernel) if narrows and jax.default_backend() == "cpu" else kernel)


@jax.custom_jvp
def _with_transposed_gradient(kernel: jax.Array) -> jax.Array:
    return kernel


@_with_transposed_gradient.defjvp
def _transpose_twice(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    # The barrier keeps XLA from cancelling the two. The value gets them too, or JAX 0.7 finds its sharding different.
    return primals[0].T.T, jax.lax.optimization_barrier(tangents[0].T).T


def convolve(image: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """`[height, width, in]` by `[rows, columns, in, out]`, unpadded. The kernel's sides are multiples of `stride`.

    Inside a loop, XLA's CPU back end runs the gradient of a convolution through naive code. There it is taken from the
    same sum written as a matrix product.
    """
    return (_on_cpu if jax.default_backend() == "cpu" else _native)(image, kernel, stride)


def _native(image: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(image[None], kernel, (stride, stride), "VALID", dimension_numbers=layout)[0]


def _as_product(image: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    def in_blocks(array: jax.Array) -> jax.Array:
        """Each `stride` x `stride` block as one pixel, after which the stride is 1."""
        height, width = (side // stride for side in array.shape[:2])
        blocks = array[: height * stride, : width * stride].reshape(height, stride, width, stride, *array.shape[2:])
        return blocks.swapaxes(1, 2).reshape(height, width, -1, *array.shape[3:])

    image, kernel = in_blocks(image), in_blocks(kernel)
    rows, columns = kernel.shape[:2]
    height, width = image.shape[0] - rows + 1, image.shape[1] - columns + 1
    shifted = [image[i : i + height, j : j + width] for i in range(rows) for j in range(columns)]
    return product(jnp.concatenate(shifted, axis=-1), kernel.reshape(-1, kernel.shape[-1]))


_on_cpu = jax.custom_jvp(_native, nondiff_argnums=(2,))


@_on_cpu.defjvp
def _differentiate(stride: int, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    return jax.jvp(functools.partial(_as_product, stride=stride), primals, tangents)


def reduce_rows(combine: Any, rows: jax.Array) -> jax.Array:
    """Reduce each row. A few columns are combined one by one, which fuses with what comes before and after."""
    if rows.shape[1] > _FEW_VALUES:
        return (jnp.sum if combine is jnp.add else jnp.max)(rows, axis=1)
    return functools.reduce(combine, [rows[:, column] for column in range(rows.shape[1])])


# Under vmap, one at a time: JAX's batched QR waits on the CPU's thread pool from inside it, and can hang for good.
@jax.custom_batching.sequential_vmap
def _orthonormal_columns(noise: jax.Array) -> jax.Array:
    q, r = jnp.linalg.qr(noise)
    return jnp.where(jnp.diagonal(r)[None] < 0, -q, q)


def orthogonal_matrices(key: jax.Array, shapes: Sequence[tuple[int, int]]) -> list[jax.Array]:
    """Uniformly random ones. Small ones are cut from one padded draw, which compiles once for them all."""
    heights = np.array([max(shape) for shape in shapes])
    together = len(shapes), int(heights.max()), max(map(min, shapes))
    if len(shapes) > 1 and math.prod(together) > _MOST_PADDED:
        return [orthogonal_matrices(jax.random.fold_in(key, 3 + i), [shape])[0] for i, shape in enumerate(shapes)]
    noise = jax.random.normal(key, together, jnp.float32)
    # Rows of zeros stay so in the first columns, which are all that a smaller matrix takes.
    padded = jax.vmap(_orthonormal_columns)(noise * (np.arange(heights.max()) < heights[:, None])[..., None])
    return [
        matrix[:rows, :columns] if rows >= columns else matrix[:columns, :rows].T
        for matrix, (rows, columns) in zip(padded, shapes, strict=True)
    ]


def shuffles(key: jax.Array, count: int, size: int) -> jax.Array:
    """`count` permutations of `range(size)`, as int32 `[count, size]`, without a sort.

    Each is a Feistel network on the cells of a table: a round shifts every column by an amount that is random for
    that column, then does the same to the rows. Any such shift can be undone, so no cell is lost or repeated.
    """
    rows = max(divisor for divisor in range(1, math.isqrt(size) + 1) if size % divisor == 0)
    columns = size // rows
    if rows < 8:  # a narrow table mixes badly, and most of these are small enough to sort
        return jax.vmap(lambda key: jax.random.permutation(key, size))(jax.random.split(key, count)).astype(jnp.int32)

    def mix(cells: jax.Array, secrets: jax.Array) -> tuple[jax.Array, None]:
        row, column = jax.lax.div(cells, jnp.uint32(columns)), jax.lax.rem(cells, jnp.uint32(columns))
        row = _shifted(row, _scrambled(column ^ secrets[0]), rows)
        return row * columns + _shifted(column, _scrambled(row ^ secrets[1]), columns), None

    in_order = jnp.broadcast_to(jnp.arange(size, dtype=jnp.uint32), (count, size))
    return jax.lax.scan(mix, in_order, jax.random.bits(key, (_ROUNDS, 2, count, 1), jnp.uint32))[0].astype(jnp.int32)


def _scrambled(word: jax.Array) -> jax.Array:
    """Wellons's lowbias32 hash."""
    word = (word ^ word >> 16) * jnp.uint32(0x7FEB352D)
    word = (word ^ word >> 15) * jnp.uint32(0x846CA68B)
    return word ^ word >> 16


def _shifted(place: jax.Array, noise: jax.Array, length: int) -> jax.Array:
    return jax.lax.rem(place + (noise >> 1), jnp.uint32(length))
