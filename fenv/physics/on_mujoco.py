"""Real MuJoCo under jit: all the vmaps around a step become one threaded call of `mujoco.batch`.

The call is pure. Each env's whole float64 state travels in `Data.internal`, and a `Batch` is only a workspace.
"""

import copy
import functools
import math
import threading
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco.batch import SimulationError

from ..bridge.callback.transports import call_pure
from .data import DERIVED, INPUTS, MAX_VALUE, Data
from .model import Model
from .parameters import Parameters, as_compiled
from .row_models import Arrays, RowModels

NOTHING, VELOCITIES, FORCES = (int(getattr(mujoco.mjtStage, f"mjSTAGE_{x}")) for x in ("NONE", "VEL", "ACC"))
_LOCK = threading.Lock()
_WHOLE_STATE = mujoco.mjtState.mjSTATE_INTEGRATION
_INSTABILITIES = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{x}")) for x in ("QPOS", "QVEL", "QACC")]
_STABLE = 1000  # a warning count that no reset leaves behind. Above 0, MuJoCo does not write its log file either


def initial_internal(mj: Any, start: mujoco.MjData, given: Collection[str]) -> jax.Array:
    """The fields that were `given` hold NaN here, so that they count as changed whatever their values."""
    start = copy.copy(start)
    for name in set(given) & set(INPUTS):
        setattr(start, name, np.nan * getattr(start, name))
    state = np.zeros(mujoco.mj_stateSize(mj, _WHOLE_STATE))
    mujoco.mj_getState(mj, start, state, _WHOLE_STATE)
    return jnp.array(state.view(np.uint32))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
@functools.partial(jax.jit, static_argnums=2)
def advance(params: dict[str, jax.Array], data: Data, substeps: int) -> Data:
    fields = {name: value for name, value in vars(data).items() if name != "model" and value.size}
    inputs = {name: value for name, value in fields.items() if name not in DERIVED}
    stage = FORCES if data.model.needs_forces else VELOCITIES
    return Data(**vars(data) | simulate(data.model, params, inputs, fields, substeps, stage))


@advance.defjvp
def _refuse_gradients(*_: Any) -> Any:
    raise TypeError(
        "MuJoCo's C engine has no gradients. Use engine='mjx', or put jax.lax.stop_gradient around what goes in."
    )


def simulate(model: Model, params: Parameters, inputs: Any, like: Any, substeps: int, stage: int) -> dict[str, Any]:
    """The fields of `mujoco.MjData` that `like` has, after `substeps` and then the `stage` of `mj_forward`.

    Both `inputs` and `like` have `internal`, `diverged` and `time`. Other inputs overwrite their part of `internal`.
    """
    return call_pure(functools.partial(_serve, model, substeps, stage), (as_compiled(model.mj, params), inputs), like)


def _serve(model: Model, substeps: int, stage: int, arguments: tuple[Arrays, Arrays], outputs: Arrays) -> None:
    """Every array has an axis in front for each vmap. An input that a vmap does not map has length 1 there."""
    batch_shape = outputs["time"].shape
    size = math.prod(batch_shape)

    def as_rows(array: np.ndarray) -> np.ndarray:
        mapped, shape = array.shape[: len(batch_shape)], array.shape[len(batch_shape) :]
        is_partly_mapped = math.prod(mapped) not in (1, size)
        return (np.broadcast_to(array, batch_shape + shape) if is_partly_mapped else array).reshape(-1, *shape)

    if not size:
        return
    params, inputs = arguments
    if len(batch_shape) != 1:
        params, inputs, outputs = ({name: as_rows(x) for name, x in group.items()} for group in (*arguments, outputs))
    # Devices call at the same time, so there may be several workspaces. After an error, this one is dropped.
    with _LOCK:
        idle = _idle_workspaces(
            model, size, frozenset(outputs), *((name, values.dtype) for name, values in params.items())
        )
        if len(idle) > 1:
            idle.sort(key=lambda workspace: -workspace.models.mismatches(params))
        workspace = idle.pop() if idle else _Workspace(model, size, params, outputs)
    with np.errstate(over="ignore", invalid="ignore"):
        workspace.run(params, inputs, substeps, stage, outputs)
    with _LOCK:
        idle.append(workspace)


class _Workspace:
    """A `mujoco.batch.Batch` that takes each row's state and gives these `fields`."""

    def __init__(self, model: Model, size: int, paths: Collection[str], fields: Collection[str]):
        self.models = RowModels(model.mj, size, paths)
        self._batch = self.models.batch
        self._fields = {name: self._batch.bind(name) for name in {*INPUTS, *fields} - {"internal", "diverged"}}
        self._batch.state[0] = np.arange(self._batch.nstate)  # so that each field shows where it lies
        places = {name: self._fields[name][0].ravel().astype(int) for name in INPUTS}
        self._columns = {name: slice(place[0], place[-1] + 1) for name, place in places.items() if place.size}

    def run(self, params: Arrays, inputs: Arrays, substeps: int, stage: int, outputs: Arrays) -> None:
        batch = self._batch
        valid = ~inputs["diverged"] & self.models.set(params)
        batch.state[...] = inputs["internal"].view(np.float64)
        rounded = batch.state.astype(inputs["time"].dtype)
        for name in self._columns.keys() & inputs:
            columns = self._columns[name]
            given = inputs[name].reshape(len(inputs[name]), -1)
            # An element that still has its rounded value was not changed, and keeps its float64 one.
            if (is_changed := rounded[:, columns] != given).any():
                np.copyto(batch.state[:, columns], given, where=is_changed)
                valid &= _is_bounded(given)

        # MuJoCo answers an instability by resetting the simulation, counters included, so only a change shows one.
        batch.warning[:, _INSTABILITIES, 1] = _STABLE
        try:
            batch.step(valid, substeps, stage) if substeps else batch.forward(valid, stage)
        except SimulationError as error:
            if len(error.ids) == batch.nsim:
                raise
            valid[error.ids] = False
        valid &= (batch.warning[:, _INSTABILITIES, 1] == _STABLE).all(axis=1)
        valid &= _is_bounded(self._fields["qvel"])  # MuJoCo itself would notice only at the next step

        results = self._fields | {"internal": batch.state.view(np.uint32), "diverged": ~valid}
        for name, output in outputs.items():
            output[...] = results[name].reshape(output.shape)
        if not valid.all():
            for name in outputs.keys() - {"diverged"}:
                outputs[name][~valid] = 0 if name == "internal" else np.nan


def _is_bounded(rows: np.ndarray) -> Any:
    """False for NaN too. The quick test of the whole batch nearly always suffices."""
    if np.vdot(rows, rows) <= MAX_VALUE**2:
        return np.True_
    return (np.abs(rows) <= MAX_VALUE).all(axis=1)


@functools.lru_cache(maxsize=16)
def _idle_workspaces(*_: Any) -> list[_Workspace]:
    return []
