"""What the built-in agents share: settings that mean the same in each, and an `Actor` built from them."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

import fenv
from fenv.spaces import Space

from ..agent import Agent, first_timestep
from ..networks.actor import Actor
from ..networks.networks import ACTIVATIONS, Module
from ..networks.speedups import shuffles
from ..settings import setting
from ..validity import replace_invalid

Keys = tuple[str, ...] | None
MAX_SIZE = 2**14
_OF_THE_ACTOR = (
    *("hidden_sizes", "activation", "memory_size", "initial_log_std", "normalize_observations", "distribution"),
    *("actor_keys", "critic_keys", "image_keys", "image_layout", "mask_keys", "raw_keys"),
    *("actor_encoder", "actor_network"),
)


class ActorAgent(Agent):
    """An agent whose state has an `actor`."""

    _: dataclasses.KW_ONLY
    learning_rate: float = setting(3e-4, "The optimiser's step size.", low=0, search=10)
    hidden_sizes: tuple[int, ...] = setting((64, 64), "The hidden layers of each network.", low=1, high=MAX_SIZE)
    activation: str = setting("tanh", "The function after each hidden layer.", choices=list(ACTIVATIONS))
    actor_encoder: Module | None = setting(None, "A Flax module from a dict of inputs to the actor's features.")

    # Observations
    normalize_observations: bool = setting(True, "Standardise observations by running statistics.", resumable=False)
    actor_keys: Keys = setting(None, "The parts of the observation that the actor sees.")
    image_keys: Keys = setting(None, "The parts that go through a CNN. By default, images of 16 pixels or more.")
    image_layout: Keys = setting(None, "The order of an image's axes: CHW, HWC, or KEY=CHW for one part.")
    raw_keys: tuple[str, ...] = setting((), "The parts that are never normalised.")

    def untrained_actor(self, key: jax.Array, observation_space: Space, action_space: Space, **options: Any) -> Actor:
        own = {name: value for name, value in vars(self).items() if name in _OF_THE_ACTOR}
        return Actor.create(key, observation_space, action_space, **own | options)

    def centered(self, env: fenv.Env, actor: Actor, first_obs: Any) -> Actor:
        """The first observations give each normaliser a centre, which the first rollout replaces."""
        obs, valid = jax.vmap(lambda obs: replace_invalid(obs, env.observation_space))(first_obs)
        seen, _ = actor.observe(jax.tree.map(lambda leaf: leaf[None], obs), valid[None], self.axis_name)
        means = {name: one.replace(mean=seen.normalizers[name].mean) for name, one in actor.normalizers.items()}
        return actor.replace(normalizers=means)

    def resolve(self, env: fenv.Env) -> Self:
        actor = jax.eval_shape(lambda: self.untrained_actor(jax.random.key(0), env.observation_space, env.action_space))
        if actor.head.choice_sizes:  # afterwards, mask_keys no longer tells whether having no mask was meant
            self._check_mask(actor, first_timestep(env).info)
        return super().resolve(env).replace(**{name: x for name, x in actor.roles.keys().items() if name in vars(self)})

    def policy(self, state: Any, deterministic: bool = True) -> fenv.Policy:
        return state.actor.replace(deterministic=deterministic)


def critic_sizes(actor: Actor, given: tuple[int, ...] | None) -> tuple[int, ...]:
    if not actor.roles.critic:
        raise ValueError("critic_keys is empty, but the critic must see some of the observation.")
    return actor.network.hidden_sizes if given is None else given


class MinibatchAgent(ActorAgent):
    """An agent that passes over each rollout in minibatches."""

    _: dataclasses.KW_ONLY
    num_epochs: int = setting(4, "Passes over each update's steps.", low=1, resumable=True)
    num_minibatches: int = setting(4, "Gradient steps per pass.", low=1, resumable=True)
    anneal_learning_rate: bool = setting(True, "Lower the learning rate linearly to 0 at total_steps.")
    max_grad_norm: float = setting(0.5, "Gradients are scaled down to this global norm.", low=0)
    initial_log_std: float = setting(
        0.0,
        "Initial log standard deviation (SB3's log_std_init).",
        low=-20,
        high=20,
        resumable=False,
    )
    mask_keys: Keys = setting(None, "The parts that say which discrete actions are allowed. By default action_mask.")
    memory_size: int = setting(0, "The size of a GRU in each network. 0 is none.", low=0, high=MAX_SIZE)
    sequence_length: int | None = setting(
        None, "The steps that a GRU's gradient flows back through. By default num_steps.", low=1, resumable=True
    )

    @property
    def steps_per_sequence(self) -> int:
        """Minibatches are drawn as sequences. Without a memory, each is a single step."""
        return (self.sequence_length or self.num_steps) if self.memory_size else 1

    def in_minibatches(self, key: jax.Array, steps: Any) -> tuple[Any, jax.Array]:
        """`[T, N]` steps along one axis, and each minibatch's rows of those: `[sequences, length]` with a memory."""
        num_steps, num_envs = steps.valid.shape
        samples = jax.tree.map(lambda leaf: leaf.reshape(num_steps * num_envs, *leaf.shape[2:]), steps)
        length = self.steps_per_sequence
        rows = shuffles(key, self.num_epochs, num_steps // length * num_envs)
        rows = rows.reshape(self.num_epochs * self.num_minibatches, -1)
        if self.memory_size:
            sequence, env = jnp.divmod(rows[..., None], num_envs)
            rows = (sequence * length + jnp.arange(length)[None, None]) * num_envs + env
        return samples, rows

    def batch_shape(self, env: fenv.Env, num_devices: int = 1) -> tuple[int, int]:
        num_steps, num_envs = super().batch_shape(env, num_devices)
        size, length = num_steps * num_envs, self.steps_per_sequence
        if num_steps % length:
            raise ValueError(f"sequence_length is {length}, but must divide num_steps, which is {num_steps}.")
        if (units := size // length) % self.num_minibatches or size < 2 * self.num_minibatches:
            fitting = [count for count in range(1, min(size // 2, 4096) + 1) if units % count == 0]
            closest = sorted(sorted(fitting, key=lambda count: abs(count - self.num_minibatches))[:3])
            advice = f"Set num_minibatches to one of {closest}" if closest else "Raise num_envs or num_steps"
            raise ValueError(
                f"A {'batch' if num_devices == 1 else 'share'} of {num_envs} envs x {num_steps} steps = {units} "
                f"{'samples' if length == 1 else 'sequences'} does not split into {self.num_minibatches} equal "
                f"minibatches of at least 2 samples. {advice}."
            )
        return num_steps, num_envs
