"""The one trainer of runs and sweeps. It calls the compiled programs, and moves their arrays on and off the devices."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

import fenv

from ..agent import Agent, Metrics
from ..keys import map_arrays
from . import programs
from .programs import AXIS, SHARED, Members, Population


def training_mesh(data_parallel: bool) -> Mesh | None:
    """All devices of all processes, or None for the default device alone."""
    return Mesh(np.array(jax.devices()), (AXIS,)) if data_parallel and jax.device_count() > 1 else None


@dataclasses.dataclass(frozen=True)
class Trainer:
    """For a sweep, `seeds` is an array, and the leaves of `agent` and `env_leaves` have a row for each.

    On a mesh, every process must make the same calls in the same order.
    """

    agent: Agent
    env: fenv.Env
    mesh: Mesh | None = None
    seeds: Any = 0
    env_leaves: dict[int, Any] = dataclasses.field(default_factory=dict)
    pbt: Any = None

    @property
    def is_distributed(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def is_primary(self) -> bool:
        """Whether this is the process that writes and reports."""
        return not self.is_distributed or jax.process_index() == 0

    def init(self) -> Population:
        return fenv.run(programs.init, self._members, self._share(self._agent), self._first_keys)

    @functools.cached_property
    def shapes(self) -> Population:
        """This raises what training would on being traced, without compiling or running anything."""
        shapes = programs.init.eval_shape(self._members, self._share(self._agent), self._first_keys)
        programs.advance.trace(self._members, self.pbt, shapes.with_state(buffer=None), shapes.state.buffer, 1)
        return shapes

    def advance(self, population: Population, count: int) -> tuple[Population, Metrics]:
        inputs = population.with_state(buffer=None), population.state.buffer, count
        return fenv.run(programs.advance, self._members, self.pbt, *inputs)

    def restart(self, population: Population, fields: tuple[str, ...] = ("rollout", "episodes")) -> Population:
        """With these fields of the state made anew. Episodes that are cut short go unreported."""
        if not fields:
            return population
        keys = self._for_each(lambda key: jax.random.fold_in(key, 0), self.gathered(population.state.key))
        return population.with_state(**fenv.run(programs.init, self._members, population.agent, keys, fields))

    def starting_at(self, state: Any) -> Population:
        return self.spread(Population.of(self._agent, state))

    def spread(self, population: Population) -> Population:
        """Lay whole arrays out over the mesh."""
        return map_arrays(_place, population, self._members.shardings(population)) if self.mesh else population

    def gathered(self, tree: Any) -> Any:
        """The whole of each array, in this process and on its default device."""

        def whole(leaf: jax.Array) -> jax.Array:
            is_here = leaf.is_fully_addressable or leaf.is_fully_replicated
            return jnp.asarray(np.asarray(leaf) if is_here else multihost_utils.process_allgather(leaf, True))

        return tree if self.mesh is None else map_arrays(whole, tree)

    def max_over_processes(self, *values: int) -> list[int]:
        """So that all can then act alike."""
        if not self.is_distributed:
            return list(values)
        return multihost_utils.process_allgather(np.array(values, np.int32)).max(axis=0).tolist()

    @functools.cached_property
    def _members(self) -> Members:
        # Each process puts its own env on its own devices, which is how it keeps its own simulator.
        return self._share(Members(self.env, self.env_leaves, np.int32(self.seeds), self.mesh))

    @property
    def _agent(self) -> Agent:
        is_data_parallel = self.mesh is not None and not np.ndim(self.seeds)
        return self.agent.replace(axis_name=AXIS) if is_data_parallel else self.agent

    @property
    def _first_keys(self) -> jax.Array:
        return self._for_each(jax.random.key, np.int32(self.seeds))

    def _for_each(self, function: Any, values: Any) -> Any:
        return self._share((jax.vmap(function) if np.ndim(self.seeds) else function)(values))

    def _share(self, tree: Any) -> Any:
        if self.mesh is None:
            return tree
        return map_arrays(functools.partial(_place, sharding=NamedSharding(self.mesh, SHARED)), tree)


def _place(leaf: Any, sharding: NamedSharding) -> jax.Array:
    whole = np.asarray(jnp.asarray(leaf))
    return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index])
