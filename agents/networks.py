"""The networks. This is the only file that knows Flax."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

ACTIVATIONS = {"tanh": jnp.tanh, "relu": jax.nn.relu}


class _MLP(nn.Module):
    hidden_sizes: tuple[int, ...]
    activation: str
    output_size: int
    output_gain: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for index, size in enumerate(self.hidden_sizes):
            layer = nn.Dense(size, kernel_init=nn.initializers.orthogonal(math.sqrt(2)), name=f"hidden_{index}")
            x = ACTIVATIONS[self.activation](layer(x))
        return nn.Dense(self.output_size, kernel_init=nn.initializers.orthogonal(self.output_gain), name="output")(x)


def init_mlp(key: jax.Array, inputs: int, hidden_sizes: tuple[int, ...], outputs: int, gain: float) -> Any:
    return _MLP(hidden_sizes, "tanh", outputs, gain).init(key, jnp.zeros(inputs, jnp.float32))["params"]


def apply_mlp(params: Any, activation: str, x: jax.Array) -> jax.Array:
    hidden_sizes = tuple(len(params[f"hidden_{index}"]["bias"]) for index in range(len(params) - 1))
    output = _MLP(hidden_sizes, activation, len(params["output"]["bias"])).apply({"params": params}, x)
    return jnp.asarray(output)
