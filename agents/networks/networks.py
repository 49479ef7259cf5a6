"""The networks: encoders, then an optional memory, then an MLP. This is the only file that knows Flax."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from .speedups import convolve, orthogonal_matrices, product

ACTIVATIONS = {"tanh": jnp.tanh, "relu": jax.nn.relu, "elu": jax.nn.elu, "swish": jax.nn.silu}
Module = nn.Module


def _orthogonal(gain: float) -> Any:
    def init(key: jax.Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> jax.Array:
        (matrix,) = orthogonal_matrices(key, [(math.prod(shape[:-1]), shape[-1])])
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


def cnn_features(image_shape: Sequence[int]) -> int:
    return 256 if min(image_shape[:2]) >= 36 else 128


class _CNN(nn.Module):
    @nn.compact
    def __call__(self, image: jax.Array) -> jax.Array:
        side, size = min(image.shape[:2]), cnn_features(image.shape)
        for channels, kernel, stride in _LARGE_CNN if side >= 36 else _SMALL_CNN if side >= 10 else _TINY_CNN:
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
    """The shape of an actor or a critic. Its methods take the weights, and the inputs of one env.

    A user's `encoder` replaces the encoders. A user's `module` replaces everything.
    """

    inputs: tuple[str, ...]
    output_size: int
    output_gain: float
    hidden_sizes: tuple[int, ...]
    activation: str
    layer_norm: bool = False
    memory_size: int = 0
    encoder: Module | None = None
    module: Module | None = None

    def init(self, key: jax.Array, inputs: dict[str, jax.Array]) -> dict[str, Any]:
        if self.module and (self.encoder or self.memory_size):
            raise ValueError(f"{type(self.module).__name__} is a whole network, so it takes no encoder or memory_size.")
        x, variables = self._encoder.init_with_output(jax.random.fold_in(key, 1), inputs, *self._encoder_arguments)
        _check_module(self._encoder, x, variables, *self._encoder_arguments)
        params = {"encoder": variables["params"]} if variables else {}
        if self.module:
            return params
        if self.memory_size:
            params["memory"] = self._cell.init(jax.random.fold_in(key, 2), self.initial_memory(), x)["params"]
            x = jnp.concatenate([x, self.initial_memory()])
        kernels = orthogonal_matrices(key, list(itertools.pairwise((len(x), *self.hidden_sizes, self.output_size))))
        for (name, gain), kernel in zip(self._layers.items(), kernels, strict=True):
            params[name] = {"bias": jnp.zeros(kernel.shape[1], jnp.float32), "kernel": gain * kernel}
            if self.layer_norm and name != "output":
                params[name]["norm"] = nn.LayerNorm().init(key, params[name]["bias"])["params"]
        return params

    def initial_memory(self) -> Any:
        return jnp.zeros(self.memory_size, jnp.float32) if self.memory_size else ()

    def encode(self, params: Any, inputs: dict[str, jax.Array]) -> jax.Array:
        features = self._encoder.apply({"params": params.get("encoder", {})}, inputs, *self._encoder_arguments)
        return jnp.asarray(features, jnp.float32)

    def step(self, params: Any, memory: Any, features: jax.Array) -> tuple[Any, jax.Array]:
        """The next memory and the outputs, from what `encode` gave."""
        memory, x = self._recurrent_step(params, memory, features)
        return memory, self._mlp(params, x)

    def unroll(self, params: Any, memory: Any, features: jax.Array, done: jax.Array) -> jax.Array:
        """The outputs of `step` along a sequence, with the memory cleared after each episode's end."""

        def step(memory: jax.Array, features_and_done: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            features, done = features_and_done
            memory, x = self._recurrent_step(params, memory, features)
            return jnp.where(done, 0, memory), x

        return self._mlp(params, jax.lax.scan(step, memory, (features, done))[1] if self.memory_size else features)

    def _recurrent_step(self, params: Any, memory: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        if not self.memory_size:
            return memory, x
        memory = self._cell.apply({"params": params["memory"]}, memory, x)[0]
        # Skip connection: the MLP sees the current encoding as well as the GRU's output.
        return memory, jnp.concatenate([x, memory])

    def _mlp(self, params: Any, x: jax.Array) -> jax.Array:
        for name in () if self.module else self._layers:
            x = product(x, params[name]["kernel"]) + jnp.expand_dims(params[name]["bias"], range(x.ndim - 1))
            x = jnp.asarray(nn.LayerNorm().apply({"params": params[name]["norm"]}, x)) if "norm" in params[name] else x
            x = x if name == "output" else ACTIVATIONS[self.activation](x)
        return x

    @property
    def _encoder(self) -> Module:
        return self.module or self.encoder or _Encoders(self.inputs)

    @property
    def _encoder_arguments(self) -> tuple[int, ...]:
        return (self.output_size,) if self.module else ()

    @property
    def _cell(self) -> Module:
        return nn.GRUCell(self.memory_size, recurrent_kernel_init=_orthogonal(1))

    @property
    def _layers(self) -> dict[str, float]:
        """The MLP's layers, each with its initial gain."""
        hidden = {f"hidden_{index}": _HIDDEN_GAIN for index in range(len(self.hidden_sizes))}
        return hidden | {"output": self.output_gain}


def _check_module(module: Module, output: Any, variables: Any, size: int | None = None) -> None:
    name, wanted = type(module).__name__, "one vector" if size is None else f"shape ({size},)"
    if getattr(output, "ndim", None) != 1 or size not in (None, len(output)):
        given = jax.tree.map(jnp.shape, output)
        raise ValueError(f"The module {name} returned shape {given}, but must give {wanted} for one env's inputs.")
    if others := sorted(set(variables) - {"params"}):
        raise ValueError(f"The module {name} keeps {others}, but may have only params. Use LayerNorm for BatchNorm.")
