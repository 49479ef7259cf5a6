"""Collecting one update's experience, and following episodes from one update to the next."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

import fenv

from .actions import ActionHead, RawAction
from .actor import Actor


class Experience(NamedTuple):
    """`[T, N, ...]`. `final_obs` is valued inside the loop, so that it need not be stored."""

    flat_obs: jax.Array
    action: RawAction
    log_prob: jax.Array
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    final_value: jax.Array
    success: tuple[jax.Array, jax.Array] | None


class _TakesRawActions(fenv.wrappers.Wrapper):
    """Scaling and clipping belong to the env here, so that the rollout records the action as sampled."""

    head: ActionHead

    def step(self, state: Any, action: RawAction) -> tuple[Any, fenv.TimeStep]:
        return self.env.step(state, self.head.to_env(action))


def collect(
    env: fenv.Env, actor: Actor, value_of: Callable, key: jax.Array, rollout_state: Any, num_steps: int
) -> tuple[Any, Experience]:
    def keep(step: fenv.Steps) -> Experience:
        return Experience(
            flat_obs=actor.observation_layout.flatten(step.obs),
            action=step.action,
            log_prob=actor.distribution(actor.features(step.obs)).log_prob(step.action),  # XLA shares the policy's pass
            reward=step.reward.astype(jnp.float32),
            terminated=step.terminated,
            truncated=step.truncated,
            final_value=value_of(actor.features(step.final_obs)),
            success=step.success(),
        )

    explore = fenv.as_policy(lambda key, obs: actor.distribution(actor.features(obs)).sample(key))
    return fenv.continue_rollout(_TakesRawActions(env, actor.head), explore, key, rollout_state, num_steps, keep=keep)


class EpisodeTotals(NamedTuple):
    """Each env's episode so far, in raw rewards."""

    reward: jax.Array
    discounted_reward: jax.Array
    length: jax.Array
    success_once: jax.Array

    @classmethod
    def zeros(cls, num_envs: int) -> Self:
        return cls(*(jnp.zeros(num_envs, dtype) for dtype in (jnp.float32, jnp.float32, jnp.int32, bool)))


def follow_episodes(
    totals: EpisodeTotals, experience: Experience, gamma: Any
) -> tuple[EpisodeTotals, jax.Array, dict[str, jax.Array]]:
    """The totals to carry on, each step's discounted sum, and the means over the episodes that ended."""
    done = experience.terminated | experience.truncated
    success, success_after = experience.success or (jnp.zeros_like(done),) * 2

    def add(totals: EpisodeTotals, step: tuple) -> tuple[EpisodeTotals, EpisodeTotals]:
        reward, success, done = step
        discounted = (gamma * totals.discounted_reward + reward).astype(jnp.float32)
        totals = EpisodeTotals(totals.reward + reward, discounted, totals.length + 1, totals.success_once | success)
        return jax.tree.map(lambda total: jnp.where(done, jnp.zeros_like(total), total), totals), totals

    totals, history = jax.lax.scan(add, totals, (experience.reward, success, done))
    ended = {"episode_return": history.reward, "episode_length": history.length}
    if experience.success is not None:
        ended |= {"success_once": history.success_once, "success_at_end": success_after}
    # NaN where no episode ended: a 0 would pass for a result.
    means = {name: jnp.mean(values.astype(jnp.float32), where=done) for name, values in ended.items()}
    return totals, history.discounted_reward, {"episodes": done.sum(dtype=jnp.int32), **means}
