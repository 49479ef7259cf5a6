"""The compiled programs of a wave: an agent's own functions, under vmap and spread over the local devices."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

import fenv

from ..agent import Agent, Metrics
from ..training import scoring
from ..training.loop import repeat
from ..training.trainer import AXIS, SHARED, SPLIT
from .population import Population, PopulationBasedTraining
from .waves import Wave


def _stacked(values: Any) -> np.ndarray:
    # A Python float takes on the precision of what it meets, which is float32.
    return np.array(values, np.float32 if any(isinstance(value, float) for value in values) else None)


class Members(fenv.Struct):
    """A wave's envs and seeds. Only those leaves of the env that differ between members are batched."""

    env: fenv.Env
    env_leaves: dict[int, Any]
    seeds: Any
    mesh: Mesh | None = fenv.static()

    @classmethod
    def of(cls, wave: Wave) -> Self:
        columns = zip(*(jax.tree.leaves(slot.env) for slot in wave.slots), strict=True)
        swept = {index: _stacked(column) for index, column in enumerate(columns) if index in wave.swept_env_leaves}
        mesh = Mesh(np.array(jax.local_devices()[: wave.num_devices]), (AXIS,)) if wave.num_devices > 1 else None
        return cls(wave.members[0].env, swept, np.array([slot.seed for slot in wave.slots], np.int32), mesh)

    def each(self, function: Callable, *rows: Any) -> Any:
        """`function(env, seed, *row)` for every member."""

        def one(env: fenv.Env, swept: dict[int, Any], *arguments: Any) -> Any:
            leaves, structure = jax.tree.flatten(env)
            own = [swept.get(index, leaf) for index, leaf in enumerate(leaves)]
            return function(jax.tree.unflatten(structure, own), *arguments)

        def some(env: fenv.Env, rows: tuple) -> Any:
            return jax.vmap(functools.partial(one, env))(*rows)

        if self.mesh is not None:
            some = jax.shard_map(some, mesh=self.mesh, in_specs=(SHARED, SPLIT), out_specs=SPLIT, check_vma=False)
        return some(self.env, (self.env_leaves, self.seeds, *rows))

    def spread(self, population: Any) -> Any:
        """Under jit. Without it, a program's results could come back in another layout, which recompiles."""
        if self.mesh is None:
            return population
        return jax.lax.with_sharding_constraint(population, NamedSharding(self.mesh, SPLIT))


def stacked_agents(wave: Wave) -> Agent:
    return jax.tree.map(lambda *values: _stacked(values), *(slot.agent for slot in wave.slots))


@jax.jit
def init(members: Members, agent: Agent) -> Population:
    state = members.each(lambda env, seed, agent: agent.init(env, jax.random.key(seed)), agent)
    zeros = (jnp.zeros(len(members.seeds), dtype) for dtype in (bool, jnp.int32, jnp.float32, jnp.int32))
    return members.spread(Population(agent, state, *zeros))


@functools.partial(jax.jit, donate_argnames="buffer")
def advance(
    members: Members, pbt: PopulationBasedTraining | None, population: Population, buffer: Any, count: int
) -> tuple[Population, Metrics]:
    sizes = math.prod(population.agent.batch_shape(members.env)), population.agent.num_updates(members.env)

    def update(population: Population) -> tuple[Population, Metrics]:
        state, metrics = members.each(lambda env, _, agent, s: agent.update(env, s), population.agent, population.state)
        population = population.after(state, metrics, *sizes)
        if pbt is None:
            return population, metrics
        population, parents = pbt.step(population)
        settings = {f"setting/{name}": getattr(population.agent, name) for name in pbt.bounds}
        return population, metrics | settings | {"parent": parents}

    population, metrics = repeat(update, population.replace(state=population.state.replace(buffer=buffer)), count)
    return members.spread(population.with_nan_diverged()), metrics


@functools.partial(jax.jit, static_argnames="fields")
def restart(members: Members, agent: Agent, keys: jax.Array, fields: tuple[str, ...]) -> dict[str, Any]:
    """These fields of the state, made anew."""
    fresh = members.each(lambda env, _, agent, key: agent.init(env, jax.random.fold_in(key, 0)), agent, keys)
    return members.spread({name: getattr(fresh, name) for name in fields})


def play(members: Members, population: Population, deterministic: bool, *batch: int) -> fenv.Evaluation:
    """It drives its own compiled steps, which `shard_map` cannot hold, so it uses one device."""

    def one(env: fenv.Env, seed: jax.Array, agent: Agent, state: Any) -> fenv.Evaluation:
        return scoring.play(env, agent.policy(state, deterministic), seed, *batch)

    return members.replace(mesh=None).each(one, population.agent, population.state)
