"""One run on one device, or data-parallel over a mesh that may span several processes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import fenv

from ..keys import map_arrays
from ..ppo import PPO, Metrics, TrainState, restarted
from ..reductions import AxisName
from .chunks import repeat

AXIS = "devices"
SHARED, SPLIT = PartitionSpec(), PartitionSpec(AXIS)


def training_mesh(data_parallel: bool) -> Mesh | None:
    """All devices of all processes, or None for the default device alone."""
    return Mesh(np.array(jax.devices()), (AXIS,)) if data_parallel and jax.device_count() > 1 else None


def _layout(state: TrainState) -> TrainState:
    """Each device has its own envs, and a copy of all that is learnt."""
    envs = jax.tree.map(lambda _: SPLIT, (state.rollout, state.episodes))
    return jax.tree.map(lambda _: SHARED, state).replace(rollout=envs[0], episodes=envs[1])


def _on_each_device(mesh: Mesh | None, function: Callable, arguments: tuple, inputs: Any, outputs: Any) -> Any:
    if mesh is None:
        return function(None, *arguments)
    each = functools.partial(function, AXIS)
    return jax.shard_map(each, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)(*arguments)


@functools.partial(jax.jit, static_argnums=0)
def _init(mesh: Mesh | None, ppo: PPO, env: fenv.Env, key: jax.Array) -> TrainState:
    def init(axis_name: AxisName, ppo: PPO, env: fenv.Env, key: jax.Array) -> tuple[TrainState, tuple]:
        state = ppo.init(env, key, axis_name)
        return state.replace(rollout=None, episodes=None), (state.rollout, state.episodes)

    state, envs = _on_each_device(mesh, init, (ppo, env, key), SHARED, (SHARED, SPLIT))
    return state.replace(rollout=envs[0], episodes=envs[1])


@functools.partial(jax.jit, static_argnums=0)
def _advance(mesh: Mesh | None, ppo: PPO, env: fenv.Env, state: TrainState, count: int) -> tuple[TrainState, Metrics]:
    def advance(axis_name: AxisName, ppo: PPO, env: fenv.Env, state: TrainState, count: int) -> Any:
        return repeat(lambda state: ppo.update(env, state, axis_name), state, count)

    layout = _layout(state)
    return _on_each_device(mesh, advance, (ppo, env, state, count), (SHARED, SHARED, layout, SHARED), (layout, SHARED))


@functools.partial(jax.jit, static_argnums=0)
def _restart(mesh: Mesh | None, env: fenv.Env, state: TrainState) -> TrainState:
    def restart(axis_name: AxisName, env: fenv.Env, state: TrainState) -> TrainState:
        return restarted(env, state, axis_name)

    return _on_each_device(mesh, restart, (env, state), (SHARED, _layout(state)), _layout(state))


@dataclasses.dataclass(frozen=True)
class Trainer:
    """PPO's steps, compiled for `mesh`. On a mesh, every process must make the same calls in the same order."""

    ppo: PPO
    env: fenv.Env
    mesh: Mesh | None

    @property
    def is_distributed(self) -> bool:
        return self.mesh is not None and jax.process_count() > 1

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes and reports."""
        return not self.is_distributed or jax.process_index() == 0

    def init(self, seed: int) -> TrainState:
        return fenv.run(_init, self.mesh, *self._shared_inputs, self._share(jax.random.key(seed)))

    def advance(self, state: TrainState, count: int) -> tuple[TrainState, Metrics]:
        state, metrics = fenv.run(_advance, self.mesh, *self._shared_inputs, state, count)
        return state, jax.device_get(metrics)

    def check(self, state: TrainState) -> None:
        """Raise what `advance` would on being traced, without compiling or running it."""
        _advance.trace(self.mesh, *self._shared_inputs, state, 1)

    def restart(self, state: TrainState) -> TrainState:
        return fenv.run(_restart, self.mesh, self._shared_inputs[1], state)

    def spread(self, state: TrainState) -> TrainState:
        """Lay a whole state out over the mesh."""
        return state if self.mesh is None else map_arrays(self._place, state, _layout(state))

    def gathered(self, tree: Any) -> Any:
        """The whole of each array, in this process and on its default device."""

        def whole(leaf: jax.Array) -> jax.Array:
            is_here = leaf.is_fully_addressable or leaf.is_fully_replicated
            return jax.numpy.asarray(np.asarray(leaf) if is_here else multihost_utils.process_allgather(leaf, True))

        return tree if self.mesh is None else map_arrays(whole, tree)

    def largest(self, *values: int) -> list[int]:
        """Each value's maximum over the processes, on which they can then all act alike."""
        if not self.is_distributed:
            return list(values)
        return multihost_utils.process_allgather(np.array(values, np.int32)).max(axis=0).tolist()

    @functools.cached_property
    def _shared_inputs(self) -> tuple[PPO, fenv.Env]:
        # Each process puts its own env on its own devices, which is how it keeps its own simulator.
        return self._share((self.ppo, self.env))

    def _share(self, tree: Any) -> Any:
        return tree if self.mesh is None else map_arrays(lambda leaf: self._place(leaf, SHARED), tree)

    def _place(self, leaf: Any, spec: PartitionSpec) -> jax.Array:
        assert self.mesh is not None
        whole = np.asarray(jax.numpy.asarray(leaf))
        return jax.make_array_from_callback(whole.shape, NamedSharding(self.mesh, spec), lambda index: whole[index])
