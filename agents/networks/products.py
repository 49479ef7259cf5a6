"""The products of dense and convolutional layers, with gradients that are fast on a CPU too."""

import functools

import jax
import jax.numpy as jnp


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
