"""Scoring a policy on whole episodes."""

import dataclasses
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .checks import MAX_ENVS, check_count, is_traced
from .env import Env
from .keys import split
from .policy import Policy
from .rollouts import RolloutState, Steps, start_rollout, step_batch
from .struct import Struct, select
from .wrappers.episodes import require_auto_reset

_CHUNK_SECONDS = 0.25


class Evaluation(Struct):
    """One value per episode.

    Attributes:
        returns: Undiscounted sums of reward, without training aids: see `Steps.score`.
        lengths: Steps taken.
        finished: False where the episode was still going at `max_steps`.
        success_once: Whether `info["success"]` was true on any step. None if the task has no such key.
        success_at_end: Whether it was true on the last step. None likewise.
        log_sums: For each scalar in `info["log"]`, its sum over the steps on which it was not NaN.
        log_counts: The number of those steps.
    """

    returns: jax.Array
    lengths: jax.Array
    finished: jax.Array
    success_once: jax.Array | None
    success_at_end: jax.Array | None
    log_sums: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    log_counts: dict[str, jax.Array] = dataclasses.field(default_factory=dict)


def evaluate(
    env: Env,
    policy: Policy,
    key: jax.Array,
    num_episodes: int = 100,
    *,
    num_envs: int | None = None,
    max_steps: int = 100_000,
    interruptible: bool = False,
) -> Evaluation:
    """Play `num_episodes` episodes, `num_envs` at a time (by default the env's own batch, or all at once).

    Every episode that is started is played to its end. Taking the first to finish would favour short
    ones. `max_steps` only keeps an endless episode from hanging the program.

    With `interruptible`, a Python loop plays a fraction of a second at a time, so that Ctrl-C works. The result is
    the same, and the compiled steps are reused by later calls. It works under `vmap`, but not under `jit`.
    """
    require_auto_reset(env)
    num_episodes = check_count("num_episodes", num_episodes, most=MAX_ENVS)
    if not is_traced(max_steps):
        check_count("max_steps", max_steps)
    batch = check_count("num_envs", (env.num_envs or num_episodes) if num_envs is None else num_envs)
    keys = split(key, -(-num_episodes // batch))
    if interruptible:
        batches = [_play_in_chunks(env, policy, key, batch, max_steps) for key in keys]
        scores = jax.tree.map(lambda *leaves: jnp.stack(leaves), *batches)
    else:
        scores = jax.lax.map(lambda key: _play(env, policy, _start(env, policy, key, batch), max_steps).score, keys)
    return jax.tree.map(lambda leaf: leaf.ravel()[:num_episodes], scores)


class _Progress(NamedTuple):
    steps: jax.Array
    score: Evaluation
    state: RolloutState
    key: jax.Array


def _start(env: Env, policy: Policy, key: jax.Array, batch: int) -> _Progress:
    start_key, act_key = split(key)
    state = start_rollout(env, policy, start_key, batch)
    _, example, _ = jax.eval_shape(lambda: step_batch(env, policy, state, key))
    no = jnp.zeros(batch, bool)
    success = no if "success" in example.info else None
    total, count = jnp.zeros(batch, jnp.float32), jnp.zeros(batch, jnp.int32)
    logs = dict.fromkeys(example.log(), total), dict.fromkeys(example.log(), count)
    blank = Evaluation(total, count, no, success, success, *logs)
    return _Progress(jnp.int32(0), blank, state, act_key)


def _play(env: Env, policy: Policy, progress: _Progress, max_steps: int) -> _Progress:
    """Score each env's first episode. Finished envs step on without being scored, since a simulator moves as one."""

    def is_going(progress: _Progress) -> jax.Array:
        return any_under_vmap(~progress.score.finished.all() & (progress.steps < max_steps))

    def step(progress: _Progress) -> _Progress:
        state, transition, key = step_batch(env, policy, progress.state, progress.key)
        score = select(progress.steps < max_steps, jax.vmap(_add_step)(progress.score, transition), progress.score)
        return _Progress(progress.steps + 1, score, state, key)

    return jax.lax.while_loop(is_going, step, progress)


def _play_in_chunks(env: Env, policy: Policy, key: jax.Array, batch: int, max_steps: int) -> Evaluation:
    progress = jax.jit(_start, static_argnums=3)(env, policy, key, batch)
    played = 0
    chunk = 1
    while played < max_steps:
        started = time.monotonic()
        played = min(played + chunk, max_steps)
        progress = jax.jit(_play)(env, policy, progress, played)
        if not any_under_vmap(~progress.score.finished.all()):
            break
        chunk = max(1, min(16 * chunk, int(chunk * _CHUNK_SECONDS / (time.monotonic() - started + 1e-6))))
    return progress.score


def _add_step(score: Evaluation, step: Steps) -> Evaluation:
    once = at_end = None
    if (success := step.success()) and score.success_once is not None:
        once, at_end = score.success_once | success[0], success[1]
    reward, is_over = step.score()
    log = {name: value.astype(jnp.float32) for name, value in step.log().items()}
    sums = {name: score.log_sums[name] + jnp.where(jnp.isnan(value), 0, value) for name, value in log.items()}
    counts = {name: score.log_counts[name] + ~jnp.isnan(value) for name, value in log.items()}
    later = Evaluation(score.returns + reward, score.lengths + 1, is_over, once, at_end, sums, counts)
    return select(score.finished, score, later)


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
