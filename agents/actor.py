"""The part of an agent that acts: all that a trained policy needs."""

from typing import Any, Self

import jax
import jax.numpy as jnp

import fenv
from fenv.spaces import Space

from .actions import ActionHead, Distribution, without_bounds
from .networks import apply_mlp, init_mlp
from .normalization import Normalizer


class Actor(fenv.Policy):
    """Takes raw observations, and gives actions that the env accepts as they are."""

    params: dict[str, Any]
    normalizer: Normalizer
    head: ActionHead
    observation_layout: Space = fenv.static()
    activation: str = fenv.static()
    deterministic: bool = fenv.static(default=True)

    @classmethod
    def untrained(
        cls,
        key: jax.Array,
        observation_space: Space,
        action_space: Space,
        hidden_sizes: tuple[int, ...],
        activation: str,
        log_std: Any = 0.0,
    ) -> Self:
        layout, head = without_bounds(observation_space), ActionHead.for_space(action_space)
        size = jax.eval_shape(lambda key: layout.flatten(layout.sample(key)), key).size
        params = {
            # A small output layer starts every action near equally likely.
            "network": init_mlp(key, size, hidden_sizes, head.num_outputs, gain=0.01),
            "log_std": jnp.full(head.low.shape, log_std, jnp.float32),
        }
        return cls(params, Normalizer.centred_on(jnp.zeros(size, jnp.float32), False), head, layout, activation)

    def features(self, obs: Any) -> jax.Array:
        return self.normalizer.standardize(self.observation_layout.flatten(obs))

    def distribution(self, features: jax.Array) -> Distribution:
        outputs = apply_mlp(self.params["network"], self.activation, features)
        return self.head.distribution(outputs, self.params["log_std"])

    def __call__(self, carry: Any, key: jax.Array, obs: Any) -> tuple[Any, Any]:
        distribution = self.distribution(self.features(obs))
        return carry, self.head.to_env(distribution.mode() if self.deterministic else distribution.sample(key))
