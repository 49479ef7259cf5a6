"""PPO's two networks as one policy, and what a rollout of it stores."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

import fenv
from fenv.spaces import Box

from ..agent import Trajectory
from ..networks.actions import Normal, RawAction
from ..networks.actor import Actor
from ..networks.networks import Network
from ..networks.observations import Parts

# The steps that the critic values at once. A CPU keeps this many in its cache; an accelerator wants more.
_CPU_ROWS, _ACCELERATOR_ROWS = 512, 2**16
_FEATURES = "actor's features"


class Memory(NamedTuple):
    actor: Any
    critic: Any


class Transition(NamedTuple):
    """Steps as PPO stores them. `obs` and `final_obs` hold the raw parts that the networks read, by name.

    `memory` is from before the step, and `action` is as sampled. A minibatch has scaled rewards, `advantage` and
    `returns`. With `mirror`, `mirrored` has the mirror images of `obs`, `final_obs` and `action`.
    """

    obs: Parts
    memory: Memory
    action: RawAction
    log_prob: jax.Array
    value: Any
    reward: Any = None
    terminated: Any = None
    truncated: Any = None
    final_obs: Any = None
    final_value: Any = None
    valid: Any = None
    advantage: Any = None
    returns: Any = None
    mirrored: Any = None


class Prediction(NamedTuple):
    """Of each step, by the current weights. `features` are the actor's encoder's, and `outputs` its network's."""

    log_prob: jax.Array
    entropy: jax.Array
    value: jax.Array
    features: jax.Array
    outputs: jax.Array


class ActorCritic(fenv.Policy):
    """The policy in training. It carries both memories, which a rollout clears at either kind of episode end."""

    actor: Actor
    critic: Any
    extra: Any
    critic_network: Network = fenv.static()

    @classmethod
    def create(cls, key: jax.Array, actor: Actor, network: Network, share_encoder: bool, extra: Any) -> Self:
        inputs = actor.example_inputs(network)
        if share_encoder:
            inputs = {name: value for name, value in inputs.items() if name not in actor.network.inputs}
            inputs[_FEATURES] = actor.network.encode(actor.params["network"], actor.example_inputs(actor.network))
            network = dataclasses.replace(network, inputs=tuple(inputs))
        return cls(actor, network.init(key, inputs), extra, network)

    @property
    def params(self) -> dict[str, Any]:
        return {"actor": self.actor.params, "critic": self.critic, "extra": self.extra}

    def with_params(self, params: dict[str, Any]) -> Self:
        return self.replace(**params | {"actor": self.actor.replace(params=params["actor"])})

    @property
    def critic_parts(self) -> tuple[str, ...]:
        return self.actor.roles.critic + (self.actor.roles.actor if _FEATURES in self.critic_network.inputs else ())

    @property
    def values_each_step(self) -> bool:
        """A plain critic is faster on a whole rollout afterwards, but that would store each image twice."""
        sees_images = any(part.is_image for part in self.actor.roles.named(self.critic_parts))
        return bool(self.critic_network.memory_size) or sees_images

    def init(self) -> Memory:
        return Memory(self.actor.init(), self.critic_network.initial_memory())

    def __call__(self, carry: Memory, key: jax.Array, obs: Any) -> tuple[Memory, Any, tuple[Transition, Any]]:
        parts = self.actor.roles.read(obs)
        actor_memory, outputs = self.actor.outputs(carry.actor, obs)
        critic_memory, value = self.value(carry.critic, parts) if self.values_each_step else ((), None)
        distribution = self.actor.distribution(outputs)
        action = distribution.sample(key)
        begun = Transition(parts, carry, action, distribution.log_prob(action), value)
        return Memory(actor_memory, critic_memory), self.actor.head.to_env(action), (begun, critic_memory)

    def transition(self, step: Trajectory) -> Transition:
        """What to store of one env's step. The final observation is valued with its own episode's memory."""
        (begun, critic_memory), final_obs = step.extras, self.actor.roles.read(step.final_obs)
        final_value = self.value(critic_memory, final_obs)[1] if self.values_each_step else None
        outcome = {name: getattr(step, name) for name in ("reward", "terminated", "truncated", "valid")}
        return begun._replace(final_obs=final_obs, final_value=final_value, **outcome)

    def mirrored_transition(self, env: fenv.Env, step: Trajectory) -> Transition:
        """`transition`, with its mirror image. The action is mirrored as it was sampled, before any clipping."""
        transition, head = self.transition(step), self.actor.head
        rounds = any(isinstance(x, Box) and x.dtype.kind != "f" for x in jax.tree.leaves(head.layout.tree()))
        if rounds or head.continuous.to_action is not Normal.to_action:
            raise ValueError(
                "mirror needs each sample back from its action, so it takes no Box of integers, and no distribution "
                "with a to_action of its own. Set mirror=False (--mirror False)."
            )
        unclipped = head.replace(low=-jnp.inf, high=jnp.inf).to_env(transition.action)
        obs, action = env.mirror(step.obs, unclipped)
        images = {"obs": obs, "final_obs": env.mirror(step.final_obs, unclipped)[0]}
        images = {name: env.observation_space.cast(x, "mirrored observation") for name, x in images.items()}
        parts = {name: self.actor.roles.read(image) for name, image in images.items()}
        return transition._replace(mirrored=parts | {"action": head.from_env(action)})

    def value(self, memory: Any, parts: Parts) -> tuple[Any, jax.Array]:
        features = self.actor.features(parts) if _FEATURES in self.critic_network.inputs else None
        memory, outputs = self.critic_network.step(self.critic, memory, self._critic_features(parts, features))
        return memory, outputs[0]

    def with_values(self, steps: Transition) -> Transition:
        """Fill in a rollout's values, a few steps at a time, so that the activations stay small."""
        if self.values_each_step:
            return steps
        num_steps, num_envs = steps.reward.shape
        most = _CPU_ROWS if jax.default_backend() == "cpu" else _ACCELERATOR_ROWS
        together = max(n for n in range(1, num_steps + 1) if num_steps % n == 0 and (n == 1 or n * num_envs <= most))

        def values_of(pair: tuple[Parts, Parts]) -> jax.Array:
            rows = jax.tree.map(lambda *pair: jnp.concatenate(pair), *pair)
            return jax.vmap(lambda parts: self.value((), parts)[1])(rows)

        both = tuple({name: parts[name] for name in self.critic_parts} for parts in (steps.obs, steps.final_obs))
        pieces = jax.tree.map(lambda x: x.reshape(num_steps // together, together * num_envs, *x.shape[2:]), both)
        value, final_value = (x.reshape(num_steps, num_envs) for x in jnp.split(jax.lax.map(values_of, pieces), 2, 1))
        return steps._replace(value=value, final_value=final_value)

    def evaluate_actions(self, batch: Transition) -> Prediction:
        """With a memory, `batch` is `[sequences, steps]`. Otherwise it has one axis, which XLA multiplies faster."""
        if batch.log_prob.ndim == 2:
            return jax.vmap(self.evaluate_actions)(batch)

        def log_prob_and_entropy(outputs: jax.Array, action: RawAction) -> tuple[jax.Array, jax.Array]:
            distribution = self.actor.distribution(outputs)
            return distribution.log_prob(action), distribution.entropy()

        done, memory = batch.terminated | batch.truncated, jax.tree.map(lambda steps: steps[0], batch.memory)
        features = jax.vmap(self.actor.features)(batch.obs)
        outputs = self.actor.network.unroll(self.actor.params["network"], memory.actor, features, done)
        outputs = jax.vmap(self.actor.masked)(outputs, batch.obs)
        critic_features = jax.vmap(self._critic_features)(batch.obs, features)
        values = self.critic_network.unroll(self.critic, memory.critic, critic_features, done)[:, 0]
        return Prediction(*jax.vmap(log_prob_and_entropy)(outputs, batch.action), values, features, outputs)

    def _critic_features(self, parts: Parts, actor_features: Any) -> jax.Array:
        shared = {_FEATURES: actor_features} if _FEATURES in self.critic_network.inputs else {}
        return self.critic_network.encode(self.critic, self.actor.inputs(self.critic_network, parts) | shared)
