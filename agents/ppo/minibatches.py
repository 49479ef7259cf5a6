"""From one update's experience to the samples of each gradient step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .advantages import generalized_advantages
from .experience import Decision, Experience
from .settings import Settings
from .shuffling import shuffles


class Samples(NamedTuple):
    """One row per step and env, in that order."""

    decision: Decision
    done: jax.Array
    sound: jax.Array
    advantage: jax.Array


def samples_of(settings: Settings, experience: Experience, rewards: jax.Array) -> Samples:
    def estimate(rewards: jax.Array, steps: Experience) -> jax.Array:
        outcomes = steps.decision.value, steps.final_value, steps.terminated, steps.truncated
        discounting = settings.gamma, settings.gae_lambda, settings.bootstrap_terminations
        return generalized_advantages(rewards, *outcomes, *discounting, steps.sound)

    advantages = jax.vmap(estimate, in_axes=1, out_axes=1)(rewards, experience)
    samples = Samples(experience.decision, experience.done, experience.sound, advantages)
    return jax.tree.map(lambda leaf: leaf.reshape(rewards.size, *leaf.shape[2:]), samples)


def minibatch_rows(settings: Settings, key: jax.Array, num_steps: int, num_envs: int) -> jax.Array:
    """Rows of the samples: `[gradient steps, rows]`, or with a memory `[gradient steps, sequences, their steps]`."""
    length = settings.steps_per_sequence
    orders = shuffles(key, settings.num_epochs, num_steps // length * num_envs)
    orders = orders.reshape(settings.num_epochs * settings.num_minibatches, -1)
    if not settings.memory_size:
        return orders
    stretch, env = jnp.divmod(orders[..., None], num_envs)
    return (stretch * length + jnp.arange(length)[None, None]) * num_envs + env
