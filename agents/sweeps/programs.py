"""The compiled programs of a wave: PPO's own functions, under vmap and spread over the local devices."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

import fenv

from ..ppo import PPO, Metrics, TrainState, restarted
from ..training.chunks import repeat
from ..training.scoring import evaluation_key
from ..training.trainer import AXIS, SHARED, SPLIT
from .evolution import Evolution, Population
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

    def spread(self, population: Population) -> Population:
        """Under jit. Without it, a program's results could come back in another layout, which recompiles."""
        if self.mesh is None:
            return population
        return jax.lax.with_sharding_constraint(population, NamedSharding(self.mesh, SPLIT))


def stacked_settings(wave: Wave) -> PPO:
    return jax.tree.map(lambda *values: _stacked(values), *(slot.ppo for slot in wave.slots))


@jax.jit
def init(members: Members, ppo: PPO) -> Population:
    state = members.each(lambda env, seed, ppo: ppo.init(env, jax.random.key(seed)), ppo)
    zeros = (jnp.zeros(len(members.seeds), dtype) for dtype in (bool, jnp.float32, jnp.int32))
    return members.spread(Population(ppo, state, *zeros))


@jax.jit
def advance(
    members: Members, evolution: Evolution | None, population: Population, count: int
) -> tuple[Population, Metrics]:
    def update(population: Population) -> tuple[Population, Metrics]:
        state, metrics = members.each(
            lambda env, _, ppo, state: ppo.update(env, state), population.ppo, population.state
        )
        population = population.after(state, metrics)
        if evolution is None:
            return population, metrics
        population, parents = evolution.step(population)
        settings = {f"setting/{name}": getattr(population.ppo, name) for name in evolution.bounds}
        return population, metrics | settings | {"parent": parents}

    population, metrics = repeat(update, population, count)
    return members.spread(population), metrics


@jax.jit
def restart(members: Members, population: Population) -> Population:
    state = members.each(lambda env, _, state: restarted(env, state), population.state)
    return members.spread(population.replace(state=state))


@functools.partial(jax.jit, static_argnames=("episodes", "num_envs"))
def evaluate(members: Members, population: Population, episodes: int, num_envs: int) -> fenv.Evaluation:
    def play(env: fenv.Env, seed: jax.Array, state: TrainState, diverged: jax.Array) -> fenv.Evaluation:
        # A diverged member has no score. Its actions might be NaN, which a shared simulator must not get.
        params = jax.tree.map(lambda leaf: jnp.where(diverged, 0, leaf), state.actor.params)
        return fenv.evaluate(env, state.actor.replace(params=params), evaluation_key(seed), episodes, num_envs=num_envs)

    return members.each(play, population.state, population.diverged)
