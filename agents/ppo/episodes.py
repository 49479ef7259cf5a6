"""Following each env's episode from one update to the next."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from ..reductions import AxisName, count, mean_where
from .experience import Experience


class EpisodeTotals(NamedTuple):
    """Each env's episode so far, in raw rewards. It is `spoilt` once a step was not sound."""

    reward: jax.Array
    discounted_reward: jax.Array
    length: jax.Array
    success_once: jax.Array
    spoilt: jax.Array

    @classmethod
    def zeros(cls, num_envs: int) -> Self:
        return cls(*(jnp.zeros(num_envs, dtype) for dtype in (jnp.float32, jnp.float32, jnp.int32, bool, bool)))


def follow_episodes(
    totals: EpisodeTotals, experience: Experience, gamma: Any, axis_name: AxisName
) -> tuple[EpisodeTotals, jax.Array, dict[str, jax.Array]]:
    """The totals to carry on, each step's discounted sum, and the metrics of the episodes that ended."""
    success, success_after = experience.success or (jnp.zeros_like(experience.done),) * 2

    def add(totals: EpisodeTotals, step: tuple) -> tuple[EpisodeTotals, EpisodeTotals]:
        reward, success, sound, done = step
        discounted = (gamma * totals.discounted_reward + reward).astype(jnp.float32)
        flags = totals.success_once | success, totals.spoilt | ~sound
        totals = EpisodeTotals(totals.reward + reward, discounted, totals.length + 1, *flags)
        return jax.tree.map(lambda total: jnp.where(done, jnp.zeros_like(total), total), totals), totals

    totals, history = jax.lax.scan(add, totals, (experience.reward, success, experience.sound, experience.done))
    ended = experience.done & ~history.spoilt
    results = {"episode_return": history.reward, "episode_length": history.length}
    if experience.success is not None:
        results |= {"success_once": history.success_once, "success_at_end": success_after}
    metrics = {name: mean_where(values, ended, axis_name) for name, values in results.items()}
    for name, values in experience.log.items():
        metrics[f"log/{name}"] = mean_where(values, ~jnp.isnan(values), axis_name)
    counts = {"episodes": count(ended, axis_name), "nonfinite_steps": count(~experience.sound, axis_name)}
    return totals, history.discounted_reward, metrics | counts
