"""The networks: encoders, then an optional memory, then an MLP. This is the only file that knows Flax."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from .convolution import convolve

ACTIVATIONS = {"tanh": jnp.tanh, "relu": jax.nn.relu, "elu": jax.nn.elu}
Module = nn.Module
_MOST_PADDED = 2**18


# Under vmap, one at a time: JAX's batched QR waits on the CPU's thread pool from inside it, and can hang for good.
@jax.custom_batching.sequential_vmap
def _orthonormal_columns(noise: jax.Array) -> jax.Array:
    q, r = jnp.linalg.qr(noise)
    return jnp.where(jnp.diagonal(r)[None] < 0, -q, q)


def _orthogonal_matrices(key: jax.Array, shapes: Sequence[tuple[int, int]]) -> list[jax.Array]:
    """Uniformly random ones. Small ones are cut from one padded draw, which compiles once for them all."""
    heights = np.array([max(shape) for shape in shapes])
    together = len(shapes), int(heights.max()), max(map(min, shapes))
    if len(shapes) > 1 and math.prod(together) > _MOST_PADDED:
        return [_orthogonal_matrices(jax.random.fold_in(key, 3 + i), [shape])[0] for i, shape in enumerate(shapes)]
    noise = jax.random.normal(key, together, jnp.float32)
    # Rows of zeros stay so in the first columns, which are all that a smaller matrix takes.
    padded = jax.vmap(_orthonormal_columns)(noise * (np.arange(heights.max()) < heights[:, None])[..., None])
    return [
        matrix[:rows, :columns] if rows >= columns else matrix[:columns, :rows].T
        for matrix, (rows, columns) in zip(padded, shapes, strict=True)
    ]


def _orthogonal(gain: float) -> Any:
    def init(key: jax.Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> jax.Array:
        (matrix,) = _orthogonal_matrices(key, [(math.prod(shape[:-1]), shape[-1])])
        return (gain * matrix).reshape(shape).astype(dtype)

    return init


_HIDDEN_GAIN = math.sqrt(2)
# (channels, kernel, stride) of each layer. The large one is DQN's.
_LARGE_CNN = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALL_CNN = ((16, 4, 2), (32, 4, 2))
_TINY_CNN = ((16, 3, 1),)


class _Convolution(nn.Module):
    channels: int
    size: int
    stride: int

    @nn.compact
    def __call__(self, image: jax.Array) -> jax.Array:
        window = [min(self.size, side) for side in image.shape[:2]]
        kernel = self.param("kernel", _orthogonal(_HIDDEN_GAIN), (*window, image.shape[2], self.channels))
        bias = self.param("bias", nn.initializers.zeros, (self.channels,), jnp.float32)
        return convolve(image, kernel, self.stride) + bias[None, None]


class _CNN(nn.Module):
    @nn.compact
    def __call__(self, image: jax.Array) -> jax.Array:
        side = min(image.shape[:2])
        layers, size = (_LARGE_CNN, 256) if side >= 36 else (_SMALL_CNN, 128) if side >= 10 else (_TINY_CNN, 128)
        for channels, kernel, stride in layers:
            image = nn.relu(_Convolution(channels, kernel, stride)(image))
        return nn.relu(nn.Dense(size)(image.ravel()))


class _Encoders(nn.Module):
    """A CNN for each image. Vectors pass as they are."""

    names: tuple[str, ...]

    @nn.compact
    def __call__(self, inputs: dict[str, jax.Array]) -> jax.Array:
        values = [inputs[name] for name in self.names]
        return jnp.concatenate([x if x.ndim == 1 else _CNN(name=f"cnn_{i}")(x) for i, x in enumerate(values)])


@dataclasses.dataclass(frozen=True)
class Network:
    """The shape of an actor or a critic. Its methods take the weights, and the inputs of one env."""

    inputs: tuple[str, ...]
    own_encoder: Module | None
    memory_size: int
    hidden_sizes: tuple[int, ...]
    activation: str
    output_size: int
    output_gain: float

    def init(self, key: jax.Array, inputs: dict[str, jax.Array]) -> dict[str, Any]:
        x, variables = self._encoder.init_with_output(jax.random.fold_in(key, 1), inputs)
        _check_encoder(self._encoder, x, variables)
        params = {"encoder": variables["params"]} if variables else {}
        if self.memory_size:
            params["memory"] = self._cell.init(jax.random.fold_in(key, 2), self.blank_memory(), x)["params"]
            x = jnp.concatenate([x, self.blank_memory()])
        kernels = _orthogonal_matrices(key, list(itertools.pairwise((len(x), *self.hidden_sizes, self.output_size))))
        for (name, gain), kernel in zip(self._layers.items(), kernels, strict=True):
            params[name] = {"bias": jnp.zeros(kernel.shape[1], jnp.float32), "kernel": gain * kernel}
        return params

    def blank_memory(self) -> Any:
        return jnp.zeros(self.memory_size, jnp.float32) if self.memory_size else ()

    def step(self, params: Any, memory: Any, inputs: dict[str, jax.Array]) -> tuple[Any, jax.Array]:
        memory, x = self._remember(params, memory, self._encode(params, inputs))
        return memory, self._decide(params, x)

    def unroll(self, params: Any, memory: Any, inputs: dict[str, jax.Array], done: jax.Array) -> jax.Array:
        """The outputs of `step` along a sequence, forgetting after each episode's end. Only the memory is scanned."""

        def remember(memory: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            memory, x = self._remember(params, memory, step[0])
            return jnp.where(step[1], 0, memory), x

        xs = jax.vmap(lambda inputs: self._encode(params, inputs))(inputs)
        return self._decide(params, jax.lax.scan(remember, memory, (xs, done))[1] if self.memory_size else xs)

    def _encode(self, params: Any, inputs: dict[str, jax.Array]) -> jax.Array:
        return jnp.asarray(self._encoder.apply({"params": params.get("encoder", {})}, inputs), jnp.float32)

    def _remember(self, params: Any, memory: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        if not self.memory_size:
            return memory, x
        memory = self._cell.apply({"params": params["memory"]}, memory, x)[0]
        # The present also goes round the memory, so that reacting is as easy to learn as without one.
        return memory, jnp.concatenate([x, memory])

    def _decide(self, params: Any, x: jax.Array) -> jax.Array:
        for name in self._layers:
            x = x @ params[name]["kernel"] + jnp.expand_dims(params[name]["bias"], range(x.ndim - 1))
            x = x if name == "output" else ACTIVATIONS[self.activation](x)
        return x

    @property
    def _encoder(self) -> Module:
        return _Encoders(self.inputs) if self.own_encoder is None else self.own_encoder

    @property
    def _cell(self) -> Module:
        return nn.GRUCell(self.memory_size, recurrent_kernel_init=_orthogonal(1))

    @property
    def _layers(self) -> dict[str, float]:
        """The MLP's layers, each with its initial gain."""
        hidden = {f"hidden_{index}": _HIDDEN_GAIN for index in range(len(self.hidden_sizes))}
        return hidden | {"output": self.output_gain}


def _check_encoder(encoder: Module, output: Any, variables: Any) -> None:
    name = type(encoder).__name__
    if getattr(output, "ndim", None) != 1:
        given = jax.tree.map(jnp.shape, output)
        raise ValueError(f"The encoder {name} returned shape {given}, but must give one vector for one env's inputs.")
    if others := sorted(set(variables) - {"params"}):
        raise ValueError(f"The encoder {name} keeps {others}, but may have only params. Use LayerNorm for BatchNorm.")
