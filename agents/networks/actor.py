"""The part of an agent that acts: all that a trained policy needs."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

import fenv
from fenv.spaces import Space

from ..reductions import AxisName
from .actions import ActionHead, Distribution, Normal, SquashedNormal
from .networks import Module, Network
from .normalization import Normalizer
from .observations import ObservationGroups, Parts


class Actor(fenv.Policy):
    """A policy for any spaces, with its normalisers. A run that trains one loads and exports without its agent.

    It takes raw observations, and gives actions that the env accepts as they are. `params` are its weights.

    When a run is evaluated in an env with other action bounds, its policy takes the same actions, clipped to those
    bounds.

    - An image's rows and columns are its two largest neighbouring axes, so channels-first images and frame stacks work.
      A shape that leaves them in doubt needs `image_layout`. From 36 pixels a side, the CNN is DQN's.
    - Each part has its own normaliser, which works alike in any unit, and whose output is clipped to 10. An element
      that never varied is not amplified. The normaliser is frozen from a rollout through its update.
    - An infinite reading that the space allows, such as a range sensor's, enters the network as 10 deviations from the
      mean. A value over 1,000 times the usual spread is an outlier. It is learnt from, but counts less in the
      normaliser.
    - A mask has one flag for each value of each choice: 5 for `MultiDiscrete([3, 2])`. A choice with no value allowed
      is not masked. A mask of another size, or one that is only in `info`, is refused unless `mask_keys=()`.
    """

    params: dict[str, Any]
    normalizers: dict[str, Normalizer]
    head: ActionHead
    roles: ObservationGroups = fenv.static()
    network: Network = fenv.static()
    deterministic: bool = fenv.static(default=True)

    @classmethod
    def create(
        cls,
        key: jax.Array,
        observation_space: Space,
        action_space: Space,
        *,
        hidden_sizes: Sequence[int] = (64, 64),
        activation: str = "tanh",
        layer_norm: bool = False,
        squash: bool = False,
        memory_size: int = 0,
        normalize_observations: Any = True,
        initial_log_std: Any = 0.0,
        actor_encoder: Module | None = None,
        actor_network: Module | None = None,
        distribution: type[Normal] | None = None,
        **keys: Any,
    ) -> Self:
        """An untrained actor. `squash` gives SAC's distribution. The other keywords, and those in `keys`, are PPO's."""
        head = ActionHead.for_space(action_space, distribution or (SquashedNormal if squash else Normal))
        roles = ObservationGroups.assign(observation_space, sum(head.choice_sizes), **keys)
        # A small output layer starts every action near equally likely.
        layers = tuple(hidden_sizes), activation, layer_norm, memory_size
        network = Network(roles.actor, head.num_outputs, 0.01, *layers, actor_encoder, actor_network)
        enabled = {part.name: part.name not in roles.raw and normalize_observations for part in roles.parts}
        normalizers = {part.name: Normalizer.create((part.num_statistics,), enabled[part.name]) for part in roles.parts}
        actor = cls({}, normalizers, head, roles, network)
        log_std = jnp.full(head.low.shape, initial_log_std, jnp.float32)
        return actor.replace(params={"network": network.init(key, actor.example_inputs(network)), "log_std": log_std})

    def config(self) -> dict[str, Any]:
        """The keywords of `create` that give an actor of this shape."""
        layers = {
            name: getattr(self.network, name) for name in ("hidden_sizes", "activation", "layer_norm", "memory_size")
        }
        code = {"actor_encoder": self.network.encoder, "actor_network": self.network.module}
        code["distribution"] = None if self.head.continuous in (Normal, SquashedNormal) else self.head.continuous  # type: ignore[assignment]
        return (
            layers
            | self.roles.keys()
            | {"raw_keys": self.roles.raw, "squash": self.head.continuous is SquashedNormal}
            | code
        )

    @property
    def action_space(self) -> Space:
        """The env's, without its bounds."""
        return self.head.layout

    def init(self) -> Any:
        return self.network.initial_memory()

    def __call__(self, carry: Any, key: jax.Array, obs: Any) -> tuple[Any, Any]:
        carry, outputs = self.outputs(carry, obs)
        distribution = self.distribution(outputs)
        return carry, self.head.to_env(distribution.mode() if self.deterministic else distribution.sample(key))

    def outputs(self, carry: Any, obs: Any) -> tuple[Any, jax.Array]:
        """The next carry, and the network's outputs for one observation. Those of forbidden choices are -1e9."""
        parts = self.roles.read(obs, self.roles.actor + self.roles.mask)
        carry, outputs = self.network.step(self.params["network"], carry, self.features(parts))
        return carry, self.masked(outputs, parts)

    def observe(self, obs: Any, valid: jax.Array, axis_name: AxisName = None) -> tuple[Self, jax.Array]:
        """Merge the `valid` ones of `[T, N, ...]` observations into the normalisers, and count the outliers."""
        return self.observe_parts(jax.vmap(jax.vmap(self.roles.read))(obs), valid, axis_name)

    def observe_parts(self, parts: Parts, valid: jax.Array, axis_name: AxisName) -> tuple[Self, jax.Array]:
        normalizers, outliers = {}, jnp.int32(0)
        for part in self.roles.parts:
            normalizers[part.name], found = part.observe(
                self.normalizers[part.name], parts[part.name], valid, axis_name
            )
            outliers += found
        return self.replace(normalizers=normalizers), outliers

    def inputs(self, network: Network, parts: Parts) -> Parts:
        """What `network` sees of one observation's parts."""
        return {
            part.name: self.normalizers[part.name].standardize(part.encode(parts[part.name]))
            for part in self.roles.named(network.inputs)
        }

    def example_inputs(self, network: Network) -> Parts:
        return self.inputs(network, {part.name: jnp.zeros_like(part.example()) for part in self.roles.parts})

    def features(self, parts: Parts) -> jax.Array:
        return self.network.encode(self.params["network"], self.inputs(self.network, parts))

    def masked(self, outputs: jax.Array, parts: Parts) -> jax.Array:
        return self.head.masked(outputs, [parts[name] for name in self.roles.mask])

    def distribution(self, outputs: jax.Array) -> Distribution:
        return self.head.distribution(outputs, self.params["log_std"])


def actor_in(policy: Any) -> Actor | None:
    """The actor that `policy` is or holds, if any."""
    nodes = jax.tree.leaves(policy, is_leaf=lambda node: isinstance(node, Actor))
    return next((node for node in nodes if isinstance(node, Actor)), None)
