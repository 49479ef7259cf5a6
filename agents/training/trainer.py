"""One run on one device, or data-parallel over a mesh that may span several processes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import fenv

from ..agent import Agent, Metrics, with_envs_of, without_envs
from ..keys import map_arrays
from .loop import has_nan, repeat

AXIS = "devices"
SHARED, SPLIT = PartitionSpec(), PartitionSpec(AXIS)


def training_mesh(data_parallel: bool) -> Mesh | None:
    """All devices of all processes, or None for the default device alone."""
    return Mesh(np.array(jax.devices()), (AXIS,)) if data_parallel and jax.device_count() > 1 else None


def _layout(state: Any) -> Any:
    """Each device has its own envs, and a copy of all that is learnt."""
    return with_envs_of(jax.tree.map(lambda _: SPLIT, state), jax.tree.map(lambda _: SHARED, state))


def _on_each_device(mesh: Mesh | None, function: Callable, inputs: Any, outputs: Any) -> Callable:
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False) if mesh else function


def _averaged(tree: Any) -> Any:
    """Whatever an agent did not share between the devices, so that their copies cannot drift apart."""
    leaves, structure = jax.tree.flatten(tree)
    floats = {index: leaf for index, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.floating)}
    vector, unravel = ravel_pytree(floats)
    differs = jax.lax.pmax(vector, AXIS) != jax.lax.pmin(vector, AXIS)  # rounding must not move what is equal
    floats = unravel(jnp.where(differs, jax.lax.pmean(vector, AXIS), vector))
    return jax.tree.unflatten(structure, [floats.get(index, leaf) for index, leaf in enumerate(leaves)])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _init(mesh: Mesh | None, only: tuple[str, ...], agent: Agent, env: fenv.Env, key: jax.Array) -> Any:
    def init(agent: Agent, env: fenv.Env, key: jax.Array) -> tuple[Any, dict[str, Any]]:
        state = agent.init(env, key)
        return without_envs(state), {name: getattr(state, name) for name in ("rollout", "episodes", "buffer")}

    state, envs = _on_each_device(mesh, init, SHARED, (SHARED, SPLIT))(agent, env, key)
    return {name: envs[name] for name in only} if only else state.replace(**envs)


# A replay buffer is too large to copy at each chunk.
@functools.partial(jax.jit, static_argnums=0, donate_argnames="buffer")
def _advance(mesh: Mesh | None, agent: Agent, env: fenv.Env, state: Any, buffer: Any, count: int) -> tuple[Any, ...]:
    def advance(agent: Agent, env: fenv.Env, state: Any, count: int) -> Any:
        def update(state: Any) -> tuple[Any, Metrics]:
            state, metrics = agent.update(env, state)
            learnt, metrics = _averaged((without_envs(state), metrics)) if mesh else (state, metrics)
            return with_envs_of(state, learnt), metrics

        return repeat(update, state, count)

    layout = _layout(state := state.replace(buffer=buffer))
    each = _on_each_device(mesh, advance, (SHARED, SHARED, layout, SHARED), (layout, SHARED))
    state, metrics = each(agent, env, state, count)
    return state, metrics, has_nan(agent.policy(state))


@dataclasses.dataclass(frozen=True)
class Trainer:
    """An agent's steps, compiled for `mesh`. On a mesh, every process must make the same calls in the same order."""

    agent: Agent
    env: fenv.Env
    mesh: Mesh | None

    @property
    def is_distributed(self) -> bool:
        return self.mesh is not None and jax.process_count() > 1

    @property
    def is_primary(self) -> bool:
        """Whether this is the process that writes and reports."""
        return not self.is_distributed or jax.process_index() == 0

    def init(self, seed: int) -> Any:
        return fenv.run(_init, self.mesh, (), *self._shared_inputs, self._share(jax.random.key(seed)))

    @functools.cached_property
    def shapes(self) -> Any:
        """Of the state. This raises what training would on being traced, without compiling or running anything."""
        state = _init.eval_shape(self.mesh, (), *self._shared_inputs, self._share(jax.random.key(0)))
        _advance.trace(self.mesh, *self._shared_inputs, state.replace(buffer=None), state.buffer, 1)
        return state

    def advance(self, state: Any, count: int) -> tuple[Any, Metrics, bool]:
        """The next state, the metrics, and whether the policy now holds a NaN."""
        state, *rest = fenv.run(
            _advance, self.mesh, *self._shared_inputs, state.replace(buffer=None), state.buffer, count
        )
        return state, *jax.device_get(rest)

    def restart(self, state: Any, fields: tuple[str, ...] = ("rollout", "episodes")) -> Any:
        """With these fields made anew. Episodes that are cut short go unreported."""
        key = self._share(jax.random.fold_in(self.gathered(state.key), 0))
        return state.replace(**fenv.run(_init, self.mesh, fields, *self._shared_inputs, key))

    def spread(self, state: Any) -> Any:
        """Lay a whole state out over the mesh."""
        return state if self.mesh is None else map_arrays(self._place, state, _layout(state))

    def gathered(self, tree: Any) -> Any:
        """The whole of each array, in this process and on its default device."""

        def whole(leaf: jax.Array) -> jax.Array:
            is_here = leaf.is_fully_addressable or leaf.is_fully_replicated
            return jnp.asarray(np.asarray(leaf) if is_here else multihost_utils.process_allgather(leaf, True))

        return tree if self.mesh is None else map_arrays(whole, tree)

    def largest(self, *values: int) -> list[int]:
        """Each value's maximum over the processes, on which they can then all act alike."""
        if not self.is_distributed:
            return list(values)
        return multihost_utils.process_allgather(np.array(values, np.int32)).max(axis=0).tolist()

    @functools.cached_property
    def _shared_inputs(self) -> tuple[Agent, fenv.Env]:
        # Each process puts its own env on its own devices, which is how it keeps its own simulator.
        return self._share((self.agent.replace(axis_name=AXIS) if self.mesh else self.agent, self.env))

    def _share(self, tree: Any) -> Any:
        return tree if self.mesh is None else map_arrays(lambda leaf: self._place(leaf, SHARED), tree)

    def _place(self, leaf: Any, spec: PartitionSpec) -> jax.Array:
        assert self.mesh is not None
        whole = np.asarray(jnp.asarray(leaf))
        return jax.make_array_from_callback(whole.shape, NamedSharding(self.mesh, spec), lambda index: whole[index])
