"""Evaluations as the figures that summaries and tables report."""

import math
import warnings
from typing import Any

import jax
import numpy as np

import fenv

MAX_EPISODES = 1_000_000
MAX_SEED = 2**31 - 1
_MAX_BATCH = 4096


def evaluation_key(seed: Any) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), 2**31 - 1)  # apart from every key that training splits off


def evaluation_batch(env: fenv.Env, episodes: int) -> int:
    return env.unwrapped.num_envs or min(episodes, _MAX_BATCH)


def score(env: fenv.Env, policy: fenv.Policy, seed: int, episodes: int) -> dict[str, Any]:
    play = jax.jit(fenv.evaluate, static_argnames=("num_episodes", "num_envs"))
    batch = evaluation_batch(env, episodes)
    return summarize(jax.device_get(fenv.run(play, env, policy, evaluation_key(seed), episodes, num_envs=batch)))


def summarize(result: fenv.Evaluation) -> dict[str, Any]:
    """Episodes whose return is not finite are counted and left out. If they are the most, the means are NaN."""
    if unfinished := int((~result.finished).sum()):
        warnings.warn(f"{unfinished} episodes never ended, and were cut short. Set max_episode_steps.", stacklevel=1)
    sound = np.isfinite(result.returns)

    def over_sound(statistic: Any, values: Any) -> float:
        return float(statistic(values[sound], dtype=np.float64)) if sound.mean() >= 0.5 else math.nan

    scores = {
        "eval_return_mean": over_sound(np.mean, result.returns),
        "eval_return_std": over_sound(np.std, result.returns),
        "eval_length_mean": over_sound(np.mean, result.lengths),
        "eval_episodes": len(sound),
    }
    if not sound.all():
        scores["eval_nonfinite_episodes"] = int((~sound).sum())
    if result.success_once is not None:
        scores["success_once"] = over_sound(np.mean, result.success_once)
        scores["success_at_end"] = over_sound(np.mean, result.success_at_end)
    return scores
