"""SAC's settings, and the networks and the buffer that they describe."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

import fenv
from fenv.spaces import Box, Space

from ...memory import size_of
from ...networks.actor import Actor
from ...networks.networks import Module, Network
from ...reductions import num_devices
from ...settings import setting
from ..common import ActorAgent, Keys, shared
from .atoms import NUM_ATOMS
from .replay import ReplayBuffer, Step

ACTION = "the action"  # a critic's input, beside the parts of the observation
_MAX_AUTOMATIC_STEPS = 32
_WEIGHT_COPIES = 8  # weights, targets, gradients, Adam's two moments, and their successors


class SACSettings(ActorAgent):
    total_steps: int = 100_000
    num_steps: int = 8
    gradient_steps: int | None = setting(
        None, "Gradient steps per step of all envs. By default one for each env, up to 32.", low=1, resumable=True
    )
    batch_size: int = setting(256, "Samples per gradient step.", low=1, high=2**20, resumable=True)
    buffer_size: int | None = setting(
        None, "Rows in the replay buffer. By default total_steps, up to 1,000,000.", low=1, resumable=True
    )
    learning_starts: int = setting(1000, "Env steps to collect before the first gradient step.", low=0, resumable=True)
    n_steps: int = setting(
        1, "The steps whose rewards a target sums before it bootstraps.", low=1, high=256, resumable=True
    )
    policy_delay: int = setting(2, "The critics' gradient steps for each one of the actor.", low=1, resumable=True)
    hidden_sizes: tuple[int, ...] = shared("hidden_sizes", (256, 256))
    critic_hidden_sizes: tuple[int, ...] | None = shared("critic_hidden_sizes")
    activation: str = shared("activation", "relu")
    learning_rate: float = shared("learning_rate", 1e-3)
    gamma: float = shared("gamma")
    tau: float = setting(
        0.01, "The share of the way to the critics that their targets move at each step.", low=0, high=1
    )
    initial_alpha: float = setting(0.01, "The first weight of the entropy bonus.", low=1e-8, resumable=False)
    entropy_per_dimension: float = setting(-0.478, "Alpha adapts to hold the entropy at this, times the action's size.")
    bootstrap_terminations: bool = shared("bootstrap_terminations")
    normalize_observations: bool = shared("normalize_observations")
    actor_keys: Keys = shared("actor_keys")
    critic_keys: Keys = shared("critic_keys")
    image_keys: Keys = shared("image_keys")
    image_layout: Keys = shared("image_layout")
    raw_keys: tuple[str, ...] = shared("raw_keys")
    actor_encoder: Module | None = shared("actor_encoder")
    critic_encoder: Module | None = shared("critic_encoder")

    presets = "sac"
    not_transferred = ("optimizer", "return_normalizer", "largest_return")  # the scale of returns is the new task's
    critic_fields = ("critics", "targets")
    default_num_envs: ClassVar[int] = 4

    def untrained_actor(self, key: jax.Array, observation_space: Space, action_space: Space, **options: Any) -> Actor:
        if not all(isinstance(part, Box) for part in jax.tree.leaves(action_space.tree())):
            raise ValueError(f"SAC needs continuous actions, but this env has {action_space}. Use PPO.")
        options |= {"squash": True, "layer_norm": True, "mask_keys": ()}
        actor = super().untrained_actor(key, observation_space, action_space, **options)
        for part in jax.tree.leaves(action_space.tree()):
            if not isinstance(part.high, jax.core.Tracer) and not np.all(part.high / 2 - part.low / 2 < 5e7):
                raise ValueError(
                    f"SAC needs bounds on every action, but this env has {action_space}. Give it some, as in "
                    "fenv.wrappers.ClipAction(env, -1, 1), or use PPO."
                )
        return actor

    def critic_network(self, actor: Actor) -> Network:
        if not actor.roles.critic:
            raise ValueError("critic_keys is empty, but the critic must see some of the observation.")
        sizes = self.hidden_sizes if self.critic_hidden_sizes is None else self.critic_hidden_sizes
        inputs = (*actor.roles.critic, ACTION)
        return Network(inputs, NUM_ATOMS, 0.1, sizes, self.activation, layer_norm=True, encoder=self.critic_encoder)

    def steps_per_update(self, env: fenv.Env) -> int:
        num_steps, num_envs = self.batch_shape(env)
        return num_steps * (self.gradient_steps or min(num_envs, _MAX_AUTOMATIC_STEPS))

    def empty_buffer(self, env: fenv.Env, actor: Actor) -> ReplayBuffer:
        """This device's share. However small `buffer_size` is, a ring holds one update's steps and their ends."""
        size = self.buffer_size or min(self.total_steps, 1_000_000)
        capacity = max(size // self.batch_shape(env)[1], 2 * self.num_steps + self.n_steps + 1)
        flag, obs = jnp.zeros((), bool), {part.name: part.example() for part in actor.roles.parts}
        example = Step(obs, actor.head.low, jnp.zeros((), jnp.float32), flag, flag)  # type: ignore[arg-type]
        return ReplayBuffer.empty(example, self.batch_shape(env, num_devices(self.axis_name))[1], capacity)

    def memory_needed(self, env: fenv.Env, key: jax.Array) -> dict[str, int]:
        actor = jax.eval_shape(lambda key: self.untrained_actor(key, env.observation_space, env.action_space), key)
        inputs = size_of([part.example() for part in actor.roles.parts])
        layers = sum((*self.hidden_sizes, *2 * (self.critic_hidden_sizes or self.hidden_sizes)))
        return super().memory_needed(env, key) | {
            "the replay buffer": size_of(jax.eval_shape(lambda actor: self.empty_buffer(env, actor), actor)),
            "a batch's activations": self.batch_size * 16 * (inputs + layers),
            "the weights": 3 * _WEIGHT_COPIES * size_of(actor.params),
        }
