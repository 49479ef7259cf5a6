"""The compiled programs of training: an agent's own functions, for one run or for every member of a wave."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import fenv

from ..agent import Agent, Metrics, envs_in, without_envs

AXIS = "devices"
SHARED, SPLIT = PartitionSpec(), PartitionSpec(AXIS)
MAX_CHUNK = 256
_MAX_STALLED_UPDATES = 10


class Population(fenv.Struct):
    """Those who train, and how they fare. A sweep's has a row for each member in every leaf, and a run's has none.

    `returns` and `episodes` are sums since population-based training last selected.
    """

    agent: Agent
    state: Any
    diverged: jax.Array
    stalled: jax.Array  # updates in a row that had no valid step, or dropped a gradient step
    returns: jax.Array
    episodes: jax.Array

    @classmethod
    def of(cls, agent: Agent, state: Any) -> Self:
        zeros = (jnp.zeros(state.update_count.shape, dtype) for dtype in (bool, jnp.int32, jnp.float32, jnp.int32))
        return cls(agent, state, *zeros)

    def with_state(self, **fields: Any) -> Self:
        return self.replace(state=self.state.replace(**fields))

    def after(self, state: Any, metrics: Metrics, env: fenv.Env) -> Self:
        had_no_valid_step = metrics["nonfinite_steps"] == math.prod(self.agent.batch_shape(env))
        stalled = jnp.where(had_no_valid_step | (metrics.get("nonfinite_gradients", 0) > 0), self.stalled + 1, 0)
        return self.replace(
            state=state,
            diverged=self.diverged | (stalled >= min(_MAX_STALLED_UPDATES, self.agent.num_updates(env))),
            stalled=stalled,
            returns=self.returns + jnp.nan_to_num(metrics["episode_return"]) * metrics["episodes"],
            episodes=self.episodes + metrics["episodes"],
        )

    def with_nan_diverged(self) -> Self:
        has_nan = jax.vmap(_has_nan) if self.diverged.ndim else _has_nan
        return self.replace(diverged=self.diverged | has_nan(self.agent, self.state))


def _has_nan(agent: Agent, state: Any) -> jax.Array:
    return jnp.any(jnp.array([jnp.isnan(leaf).any() for leaf in _floats(agent.policy(state)).values()]))


def _floats(tree: Any) -> dict[int, jax.Array]:
    leaves = enumerate(jax.tree.leaves(tree))
    return {index: leaf for index, leaf in leaves if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)}


class Members(fenv.Struct):
    """Where they train. A run has one seed, and splits its envs over the mesh. A sweep splits its array of seeds.

    `env_leaves` has, by their place, those leaves of the env that differ between members.
    """

    env: fenv.Env
    env_leaves: dict[int, Any]
    seeds: Any
    mesh: Mesh | None = fenv.static()

    def each(self, function: Callable, own: Any, envs: Any = None) -> tuple[Any, Any]:
        """`function(env, seed, own, envs)` for every member. It returns a like pair: `envs` has a row for each env."""

        def one(env: fenv.Env, swept: dict[int, Any], *arguments: Any) -> Any:
            leaves, structure = jax.tree.flatten(env)
            leaves = [swept.get(index, leaf) for index, leaf in enumerate(leaves)]
            return function(jax.tree.unflatten(structure, leaves), *arguments)

        some = jax.vmap(one, (None, 0, 0, 0, 0)) if jnp.ndim(self.seeds) else one
        if self.mesh is not None:
            inputs = (SHARED, self._own, self._own, self._own, SPLIT)
            some = jax.shard_map(some, mesh=self.mesh, in_specs=inputs, out_specs=(self._own, SPLIT), check_vma=False)
        return some(self.env, self.env_leaves, self.seeds, own, envs)

    def shardings(self, population: Population) -> Population:
        assert self.mesh is not None
        own, split = NamedSharding(self.mesh, self._own), NamedSharding(self.mesh, SPLIT)
        envs = jax.tree.map(lambda _: split, envs_in(population.state))
        return jax.tree.map(lambda _: own, population).with_state(**envs)

    def constrained(self, population: Population) -> Population:
        """Without this, a program's results could come back in another layout, which recompiles."""
        if self.mesh is None:
            return population
        return jax.lax.with_sharding_constraint(population, self.shardings(population))

    @property
    def _own(self) -> PartitionSpec:
        return SPLIT if jnp.ndim(self.seeds) else SHARED


@functools.partial(jax.jit, static_argnames="only")
def init(members: Members, agent: Agent, keys: jax.Array, only: tuple[str, ...] = ()) -> Any:
    """A new population, or `only` some fields of its envs."""

    def one(env: fenv.Env, _seed: jax.Array, own: tuple[Agent, jax.Array], _: None) -> tuple[Any, Any]:
        state = own[0].init(env, own[1])
        return without_envs(state), envs_in(state)

    learnt, envs = members.each(one, (agent, keys))
    population = members.constrained(Population.of(agent, learnt.replace(**envs)))
    return {name: getattr(population.state, name) for name in only} if only else population


# A replay buffer is too large to copy at each chunk.
@functools.partial(jax.jit, donate_argnames="buffer")
def advance(members: Members, pbt: Any, population: Population, buffer: Any, count: int) -> tuple[Population, Metrics]:
    def one(env: fenv.Env, _seed: jax.Array, own: tuple[Agent, Any], envs: dict[str, Any]) -> tuple[Any, Any]:
        agent, learnt = own
        state, metrics = agent.update(env, learnt.replace(**envs))
        results = without_envs(state), metrics
        return _averaged(results) if agent.axis_name else results, envs_in(state)

    def update(population: Population) -> tuple[Population, Metrics]:
        state = population.state
        (learnt, metrics), envs = members.each(one, (population.agent, without_envs(state)), envs_in(state))
        population = population.after(learnt.replace(**envs), metrics, members.env)
        return pbt.step(population, metrics) if pbt else (population, metrics)

    population, metrics = _repeat(update, population.with_state(buffer=buffer), count)
    return members.constrained(population.with_nan_diverged()), metrics


def _averaged(tree: Any) -> Any:
    """Whatever an agent did not share between the devices, so that their copies cannot drift apart."""
    leaves, structure = jax.tree.flatten(tree)
    vector, unravel = ravel_pytree(_floats(tree))
    differs = jax.lax.pmax(vector, AXIS) != jax.lax.pmin(vector, AXIS)  # rounding must not move what is equal
    floats = unravel(jnp.where(differs, jax.lax.pmean(vector, AXIS), vector))
    return jax.tree.unflatten(structure, [floats.get(index, leaf) for index, leaf in enumerate(leaves)])


def _repeat(update: Callable[[Any], tuple[Any, Any]], state: Any, count: Any) -> tuple[Any, Any]:
    """Scan `update` a traced number of times, so that chunks of any length share one compilation.

    Only the first `count` rows of the metrics are filled.
    """
    update = jax.jit(update)  # traced once, for the shapes and for the loop
    shapes = jax.eval_shape(update, state)[1]
    log = jax.tree.map(lambda metric: jnp.zeros((MAX_CHUNK, *metric.shape), metric.dtype), shapes)

    def logged_update(index: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        state, log = carry
        state, metrics = update(state)
        return state, jax.tree.map(lambda column, value: column.at[index].set(value), log, metrics)

    return jax.lax.fori_loop(0, count, logged_update, (state, log))
