"""The part of an agent that acts: all that a trained policy needs."""

from typing import Any, Self

import jax
import jax.numpy as jnp

import fenv

from .actions import ActionHead, Distribution
from .networks import Network
from .normalization import Normalizer
from .observations import Parts, Roles


class Actor(fenv.Policy):
    """Takes raw observations, and gives actions that the env accepts as they are.

    It holds the critic's normalisers too, but reads only its own parts of an observation.
    """

    params: dict[str, Any]
    normalizers: dict[str, Normalizer]
    head: ActionHead
    roles: Roles = fenv.static()
    network: Network = fenv.static()
    deterministic: bool = fenv.static(default=True)

    @classmethod
    def untrained(
        cls, key: jax.Array, network: Network, roles: Roles, head: ActionHead, normalize: Any, initial_log_std: Any
    ) -> Self:
        enabled = {part.name: part.name not in roles.raw and normalize for part in roles.parts}
        normalizers = {part.name: Normalizer.blank((part.num_statistics,), enabled[part.name]) for part in roles.parts}
        blank = cls({}, normalizers, head, roles, network)
        log_std = jnp.full(head.low.shape, initial_log_std, jnp.float32)
        return blank.replace(params={"network": blank.init_network(network, key), "log_std": log_std})

    def init_network(self, network: Network, key: jax.Array) -> dict[str, Any]:
        parts = {part.name: jnp.zeros_like(part.example()) for part in self.roles.parts}
        return network.init(key, self.inputs(network, parts))

    def inputs(self, network: Network, parts: Parts) -> Parts:
        """What `network` sees of one observation's parts."""
        return {
            part.name: self.normalizers[part.name].standardize(part.encode(parts[part.name]))
            for part in self.roles.named(network.inputs)
        }

    def distribution(self, outputs: jax.Array, parts: Parts) -> Distribution:
        """Sampling, the loss and evaluation all come through here, and so share the mask."""
        flags = [parts[name].ravel().astype(bool) for name in self.roles.mask]
        return self.head.distribution(outputs, self.params["log_std"], jnp.concatenate(flags) if flags else None)

    def consider(self, memory: Any, parts: Parts) -> tuple[Any, Distribution]:
        memory, outputs = self.network.step(self.params["network"], memory, self.inputs(self.network, parts))
        return memory, self.distribution(outputs, parts)

    def init(self) -> Any:
        return self.network.blank_memory()

    def __call__(self, carry: Any, key: jax.Array, obs: Any) -> tuple[Any, Any]:
        carry, distribution = self.consider(carry, self.roles.read(obs, self.roles.actor + self.roles.mask))
        return carry, self.head.to_env(distribution.mode() if self.deterministic else distribution.sample(key))
