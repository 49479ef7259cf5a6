"""A population, and the step of population-based training that replaces its worst members."""

from typing import Any

import jax
import jax.numpy as jnp

import fenv

from ..ppo import PPO, Metrics, TrainState
from ..storage.runs import learnt

# The settings that take effect in the middle of a run, and so can evolve.
EVOLVABLE = (
    *("learning_rate", "gamma", "gae_lambda", "clip_range", "entropy_coef", "value_coef", "max_grad_norm"),
    *("target_kl", "adaptive_kl"),
)
_FACTORS = (0.8, 1.25)


class Population(fenv.Struct):
    """Every leaf has a row for each member. `returns` and `episodes` are sums since the last selection."""

    ppo: PPO
    state: TrainState
    diverged: jax.Array
    returns: jax.Array
    episodes: jax.Array

    def after(self, state: TrainState, metrics: Metrics) -> "Population":
        return self.replace(
            state=state,
            diverged=self.diverged | (metrics["nonfinite_gradients"] > 0),
            returns=self.returns + jnp.nan_to_num(metrics["episode_return"]) * metrics["episodes"],
            episodes=self.episodes + metrics["episodes"],
        )


class Evolution(fenv.Struct):
    """Select after `every` updates, up to `last_update`. `bounds` has the lowest and highest of each setting."""

    every: int
    last_update: int
    bounds: dict[str, tuple[float, float]]
    key: jax.Array

    def step(self, population: Population) -> tuple[Population, jax.Array]:
        """The population to go on with, and whose weights each member now has."""
        update = population.state.update_count[0]
        is_due = (update % self.every == 0) & (update < self.last_update)
        unchanged = population, jnp.arange(len(population.diverged), dtype=jnp.int32)
        return jax.lax.cond(
            is_due, lambda: self._select(population, jax.random.fold_in(self.key, update)), lambda: unchanged
        )

    def _select(self, population: Population, key: jax.Array) -> tuple[Population, jax.Array]:
        parent_key, *factor_keys = jax.random.split(key, 1 + len(self.bounds))
        fitness = jnp.where(population.diverged, -jnp.inf, population.returns / population.episodes)
        parents = choose_parents(fitness, parent_key)
        is_child = parents != jnp.arange(len(parents))

        # A child keeps its own envs and its own randomness.
        own = population.state
        ppo, state, diverged = jax.tree.map(
            lambda leaf: leaf[parents], (population.ppo, learnt(own), population.diverged)
        )
        state = state.replace(rollout=own.rollout, episodes=own.episodes, key=own.key)
        mutated = {
            name: jnp.where(is_child, jnp.clip(_nudged(name, getattr(ppo, name), key), *bounds), getattr(ppo, name))
            for (name, bounds), key in zip(self.bounds.items(), factor_keys, strict=True)
        }
        sums = jax.tree.map(jnp.zeros_like, (population.returns, population.episodes))
        return Population(ppo.replace(**mutated), state, diverged, *sums), parents


def choose_parents(fitness: jax.Array, key: jax.Array) -> jax.Array:
    """The worst quarter each take one of the best quarter; the others are their own parents.

    A member with no finished episode has NaN, and is left out on both sides.
    """
    members = jnp.arange(len(fitness), dtype=jnp.int32)
    order, known = jnp.argsort(fitness).astype(jnp.int32), jnp.sum(~jnp.isnan(fitness))  # NaN sorts last
    quarter = jnp.maximum(known // 4, 1)
    donors = order[known - 1 - jax.random.randint(key, members.shape, 0, quarter)]
    is_worst = (jnp.argsort(order) < quarter) | jnp.isneginf(fitness)
    return jnp.where(is_worst & (fitness[donors] > fitness), donors, members)


def _nudged(name: str, values: jax.Array, key: jax.Array) -> Any:
    factors = jax.random.choice(key, jnp.array(_FACTORS, values.dtype), values.shape)
    # What matters in a discount is its distance from 1.
    return 1 - (1 - values) * factors if name in ("gamma", "gae_lambda") else values * factors
