"""Evaluations as the figures that summaries and tables report."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fenv

from ..networks.actions import without_bounds
from ..validity import Guarded, checked_step

MAX_EPISODES, MAX_SEED = 1_000_000, 2**31 - 1
_MAX_BATCH = 4096
_MAX_STEPS = 30_000  # of an episode with no known time limit. Atari's own limit is 27,000


class _InfiniteIfInvalid(fenv.wrappers.Wrapper):
    """A step that training would leave out makes its episode's return infinite."""

    policy: fenv.Policy

    def reset(self, key: jax.Array) -> tuple[Any, fenv.TimeStep]:
        state, timestep = self.env.reset(key)
        return (state, timestep.obs), timestep

    def step(self, state: Any, action: Any) -> tuple[Any, fenv.TimeStep]:
        inner, obs = state
        inner, ts = self.env.step(inner, action)
        step = fenv.Steps(obs, action, ts.reward, ts.terminated, ts.truncated, ts.final_obs, ts.info)
        reward = jnp.where(checked_step(step, self.observation_space, self.policy)[1], step.score()[0], jnp.inf)
        return (inner, ts.obs), ts.replace(info=ts.info | {"raw_reward": reward})


class _Clipped(fenv.wrappers.Wrapper):
    def step(self, state: Any, action: Any) -> tuple[Any, fenv.TimeStep]:
        def clipped(part: Any, value: jax.Array) -> jax.Array:
            return jnp.clip(value, part.low, part.high) if isinstance(part, fenv.spaces.Box) else value

        return self.env.step(state, jax.tree.map(clipped, self.action_space.tree(), action))


def evaluation_key(seed: Any) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), 2**31 - 1)  # apart from every key that training splits off


def play(env: fenv.Env, policy: fenv.Policy, seed: Any, index: int, size: int, max_steps: int) -> fenv.Evaluation:
    """One batch of an evaluation's episodes."""
    key = jax.random.fold_in(evaluation_key(seed), index) if index else evaluation_key(seed)
    env, policy = _InfiniteIfInvalid(env, policy), Guarded(policy, env)
    return fenv.evaluate(env, policy, key, size, num_envs=size, max_steps=max_steps, interruptible=True)


def play_all(play: Callable[..., Any], envs: list[fenv.Env], episodes: int, size: int | None) -> fenv.Evaluation:
    """Batches of `size`, which a native env may leave open. It stops after one in which no episode ended."""
    size, batches = size or min(episodes, _MAX_BATCH), list[fenv.Evaluation]()
    limits = (getattr(one, "max_episode_steps", 0) for env in envs for one in (env, env.unwrapped))
    max_steps = max(_MAX_STEPS, *(int(limit or 0) for limit in limits))
    while len(batches) * size < episodes and (not batches or batches[-1].finished.any()):
        batches.append(jax.device_get(fenv.run(play, len(batches), size, max_steps)))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=-1)[..., :episodes], *batches)


def score(env: fenv.Env, policy: fenv.Policy, seed: int, episodes: int) -> dict[str, Any]:
    return summarize(play_all(functools.partial(play, env, policy, seed), [env], episodes, env.unwrapped.num_envs))


def summarize(result: fenv.Evaluation) -> dict[str, Any]:
    """Episodes whose return is not finite are counted and left out. If they are the most, the means are NaN."""
    valid = np.isfinite(result.returns)

    def over_valid(statistic: Any, values: Any) -> float:
        return float(statistic(values[valid], dtype=np.float64)) if valid.mean() >= 0.5 else math.nan

    scores = {
        "eval_return_mean": over_valid(np.mean, result.returns),
        "eval_return_std": over_valid(np.std, result.returns),
    }
    scores |= {"eval_length_mean": over_valid(np.mean, result.lengths), "eval_episodes": len(valid)}
    if cut := int((~result.finished).sum()):
        scores["eval_unfinished_episodes"], steps = cut, result.lengths.max()
        warnings.warn(f"{cut} episodes were cut short after {steps:,} steps. Set max_episode_steps.", stacklevel=1)
    if not valid.all():
        scores["eval_nonfinite_episodes"] = int((~valid).sum())
    if result.success_once is not None:
        scores |= {name: over_valid(np.mean, getattr(result, name)) for name in ("success_once", "success_at_end")}
    for name, sums in result.log_sums.items():  # the mean over steps, as in training
        steps = result.log_counts[name][valid].sum()
        scores[f"eval_log/{name}"] = over_valid(np.sum, sums) / int(steps) if steps else math.nan
    return scores


def check_spaces(env: fenv.Env, trained_on: Any, whose: str = "The env's") -> None:
    for name in ("observation_space", "action_space"):
        given, trained = getattr(env, name), getattr(trained_on, name)
        if without_bounds(given) != without_bounds(trained):
            raise ValueError(f"{whose} {name} is {given}, but the policy was trained on {trained}.")


def within_bounds(env: fenv.Env, trained_on: Any) -> fenv.Env:
    """In an env with other bounds, a policy takes the same actions as far as those allow, as with `init_from`."""
    return env if env.action_space == trained_on.action_space else _Clipped(env)
