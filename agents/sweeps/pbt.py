"""The step of population-based training that replaces a population's worst members."""

import math
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp

import fenv

from ..agent import Agent, Metrics, envs_in, without_envs
from ..settings import settings_of
from ..training.programs import Population
from .plan import Plan
from .space import Range, Space
from .waves import Wave

_FACTORS = (0.8, 1.25)
_FIRST_STEP = 0.05  # from 0, as a share of the way to the farther bound


class PopulationBasedTraining(fenv.Struct):
    """Select after `every` updates, up to `last_update`. `bounds` has the lowest and highest of each setting.

    The first episodes to end are the short ones, so a selection is put off until each member has ended `episodes`.
    A discount is perturbed by its distance from 1. A setting at 0 moves a twentieth of the way to its farther bound.
    """

    every: int
    last_update: int
    episodes: int
    bounds: dict[str, tuple[float, float]]
    key: jax.Array

    @classmethod
    def of(cls, space: Space, plan: Plan, waves: list[Wave], waits: bool) -> Self:
        wave, points = waves[0], plan.points
        agent, env = wave.members[0].agent, wave.members[0].env
        evolving = [name for name, one in settings_of(type(agent)).items() if one.may_evolve]
        if fixed := [name for name in points[0] if name not in evolving]:
            raise ValueError(f"Population-based training cannot evolve {fixed}, only {evolving}.")
        if len(waves) > 1 or wave.size != len(wave.members) or wave.size < 2:
            raise ValueError(
                f"Population-based training needs 2 or more members that fill one wave, but a wave holds {wave.size} "
                f"of the {len(points) * len(plan.seeds)}. Change the population, num_envs or max_members."
            )
        every = max(1, round((plan.pbt_every or 0) / math.prod(agent.batch_shape(env))))
        if every >= agent.num_updates(env):
            raise ValueError(f"pbt_every is {plan.pbt_every:,}, but must be below total_steps for any replacement.")
        bounds = {}
        for name in points[0]:
            given = space[name] if isinstance(space, Mapping) else None
            values = (given.low, given.high) if isinstance(given, Range) else [point[name] for point in points]
            if min(values) == max(values) and waits:
                raise ValueError(f"{name} has one value, so it cannot evolve. Give a range, or set it on the agent.")
            bounds[name] = float(min(values)), float(max(values))
        episodes = agent.batch_shape(env)[1] if waits else 0
        return cls(every, agent.num_updates(env), episodes, bounds, jax.random.key(plan.search_seed))

    def step(self, population: Population, metrics: Metrics) -> tuple[Population, Metrics]:
        """The population to go on with. The metrics gain its settings, and whose weights each member now has."""
        update, own = population.state.update_count[0], population.state
        is_due = (update % self.every == 0) & (update < self.last_update)
        learnt, key = population.replace(state=without_envs(own)), jax.random.fold_in(self.key, update)
        unchanged = learnt, jnp.arange(len(population.diverged), dtype=jnp.int32)
        population, parents = jax.lax.cond(is_due, lambda: self._select(learnt, key), lambda: unchanged)
        settings = {f"setting/{name}": getattr(population.agent, name) for name in self.bounds}
        # A child keeps its own envs and its own randomness.
        return population.with_state(key=own.key, **envs_in(own)), metrics | settings | {"parent": parents}

    def _select(self, population: Population, key: jax.Array) -> tuple[Population, jax.Array]:
        parent_key, *keys = jax.random.split(key, 1 + len(self.bounds))
        is_lost = population.with_nan_diverged().diverged | (population.stalled >= self.every)
        is_ready = jnp.all(is_lost | (population.episodes >= self.episodes))
        fitness = jnp.where(is_lost, -jnp.inf, population.returns / population.episodes)
        parents = choose_parents(jnp.where(is_ready, fitness, jnp.nan), parent_key)
        population, is_child = jax.tree.map(lambda leaf: leaf[parents], population), parents != jnp.arange(len(parents))
        perturbed = {
            name: jnp.where(is_child, self._perturbed(population.agent, name, key), getattr(population.agent, name))
            for name, key in zip(self.bounds, keys, strict=True)
        }
        sums = {name: jnp.where(is_ready, 0, getattr(population, name)) for name in ("returns", "episodes")}
        return population.replace(agent=population.agent.replace(**perturbed), **sums), parents

    def _perturbed(self, agent: Agent, name: str, key: jax.Array) -> jax.Array:
        origin, values = float(settings_of(type(agent))[name].perturb == "complement"), getattr(agent, name)
        below, above = (bound - origin for bound in self.bounds[name])
        distance = jnp.where(values == origin, _FIRST_STEP * jnp.where(above > -below, above, below), values - origin)
        factors = jax.random.choice(key, jnp.array(_FACTORS, values.dtype), values.shape)
        return jnp.clip(origin + distance * factors, *self.bounds[name]).astype(values.dtype)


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
