"""Following each env's episode from one update to the next, for the episode metrics."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

import fenv

from .reductions import AxisName, count, mean_where


class EpisodeTotals(NamedTuple):
    """Each env's episode so far. One that `diverged` (had an invalid step) or is `partial` (staggered) is not reported.

    `discounted_reward` is for an agent that scales its rewards to keep up.
    """

    reward: jax.Array
    discounted_reward: jax.Array
    length: jax.Array
    success_once: jax.Array
    diverged: jax.Array
    partial: jax.Array

    @classmethod
    def zeros(cls, num_envs: int) -> Self:
        return cls(*(jnp.zeros(num_envs, dtype) for dtype in (jnp.float32, jnp.float32, jnp.int32, bool, bool, bool)))


class StepReport(NamedTuple):
    """What the metrics need of a step. The reward and the end are those without training aids."""

    reward: jax.Array
    done: jax.Array
    valid: jax.Array
    success: tuple[jax.Array, jax.Array] | None
    log: dict[str, jax.Array]

    @classmethod
    def of(cls, step: fenv.Steps, valid: jax.Array) -> Self:
        reward, done = step.score()
        return cls(jnp.where(valid, reward, 0), done, valid, step.success(), step.log())


def update_episode_stats(
    totals: EpisodeTotals, steps: StepReport, axis_name: AxisName
) -> tuple[EpisodeTotals, dict[str, Any]]:
    """The totals after `[T, N]` steps, and the metrics of the episodes that ended in them."""

    def add(totals: EpisodeTotals, step: StepReport) -> tuple[EpisodeTotals, EpisodeTotals]:
        totals = totals._replace(
            reward=totals.reward + step.reward,
            length=totals.length + 1,
            success_once=totals.success_once | (step.success[0] if step.success else False),
            diverged=totals.diverged | ~step.valid,
        )
        return jax.tree.map(lambda total: jnp.where(step.done, jnp.zeros_like(total), total), totals), totals

    totals, history = jax.lax.scan(add, totals, steps)
    ended = steps.done & ~history.diverged & ~history.partial
    results = {"episode_return": history.reward, "episode_length": history.length}
    if steps.success:
        results |= {"success_once": history.success_once, "success_at_end": steps.success[1]}
    metrics = {name: mean_where(values, ended, axis_name) for name, values in results.items()}
    metrics |= {f"log/{name}": mean_where(values, ~jnp.isnan(values), axis_name) for name, values in steps.log.items()}
    return totals, metrics | {"episodes": count(ended, axis_name), "nonfinite_steps": count(~steps.valid, axis_name)}
