"""Scoring a policy on whole episodes."""

from typing import Any

import jax
import jax.numpy as jnp

from .checks import MAX_ENVS, check_count, is_traced
from .env import Env
from .keys import split
from .policy import Policy
from .rollouts import RolloutState, Steps, act, batch_size, start_rollout
from .struct import Struct, select
from .wrappers.episodes import require_auto_reset


class Evaluation(Struct):
    """One value per episode.

    Attributes:
        returns: Undiscounted sums of reward.
        lengths: Steps taken.
        finished: False where the episode was still going at `max_steps`.
        success_once: Whether `info["success"]` was true on any step. None if the task has no such key.
        success_at_end: Whether it was true on the last step. None likewise.
    """

    returns: jax.Array
    lengths: jax.Array
    finished: jax.Array
    success_once: jax.Array | None
    success_at_end: jax.Array | None


def evaluate(
    env: Env,
    policy: Policy,
    key: jax.Array,
    num_episodes: int = 100,
    *,
    num_envs: int | None = None,
    max_steps: int = 100_000,
) -> Evaluation:
    """Play `num_episodes` episodes, `num_envs` at a time (by default the env's own batch, or all at once).

    Every episode that is started is played to its end. Taking the first to finish would favour short
    ones. `max_steps` only keeps an endless episode from hanging the program.
    """
    require_auto_reset(env)
    num_episodes = check_count("num_episodes", num_episodes, most=MAX_ENVS)
    if not is_traced(max_steps):
        check_count("max_steps", max_steps)
    batch = check_count("num_envs", (env.num_envs or num_episodes) if num_envs is None else num_envs)

    def play_batch(key: jax.Array) -> Evaluation:
        start_key, act_key = split(key)
        return _play(env, policy, act_key, start_rollout(env, policy, start_key, batch), max_steps)

    scores = jax.lax.map(play_batch, split(key, -(-num_episodes // batch)))
    return jax.tree.map(lambda leaf: leaf.ravel()[:num_episodes], scores)


def _play(env: Env, policy: Policy, key: jax.Array, state: RolloutState, max_steps: int) -> Evaluation:
    """Score each env's first episode. Finished envs step on unheeded, since a simulator moves as one."""
    batch = batch_size(state)
    step = jax.vmap(lambda state, key: act(env, policy, state, key))
    _, example = jax.eval_shape(step, state, split(key, batch))
    no = jnp.zeros(batch, bool)
    success = no if "success" in example.info else None
    blank = Evaluation(jnp.zeros(batch, jnp.float32), jnp.zeros(batch, jnp.int32), no, success, success)

    def unfinished(loop: tuple) -> jax.Array:
        count, score, *_ = loop
        return any_under_vmap(jnp.any(~score.finished) & (count < max_steps))

    def advance(loop: tuple) -> tuple:
        count, score, state, key = loop
        keys = split(key, 1 + batch)
        state, transition = step(state, keys[1:])
        score = select(count < max_steps, jax.vmap(_add_step)(score, transition), score)
        return count + 1, score, state, keys[0]

    return jax.lax.while_loop(unfinished, advance, (jnp.int32(0), blank, state, key))[1]


def _add_step(score: Evaluation, step: Steps) -> Evaluation:
    once = at_end = None
    if (success := step.success()) and score.success_once is not None:
        once, at_end = score.success_once | success[0], success[1]
    returns = score.returns + step.reward.astype(jnp.float32)
    return select(score.finished, score, Evaluation(returns, score.lengths + 1, step.done, once, at_end))


@jax.custom_batching.custom_vmap
def any_under_vmap(flag: jax.Array) -> jax.Array:
    """`flag`, or under `vmap` whether any member's is true.

    With a batched condition, JAX's while loop keeps the old state of the members that are done,
    which for a simulator is a stale state.
    """
    return flag


@any_under_vmap.def_vmap
def _reduce_over_members(_size: int, _batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_under_vmap(jnp.any(flags)), False
