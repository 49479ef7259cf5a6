"""Real MuJoCo under jit: all the vmaps around a step become one threaded call of `mujoco.batch`.

The call is pure. Each env's whole float64 state travels in `Data.internal`, and a `Batch` is only a workspace.
"""

import copy
import dataclasses
import functools
import logging
import math
import re
import threading
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco.batch import DATA_FIELDS, SimulationError

from ..bridge.callback.transports import call_pure
from .contacts import WIDTH
from .data import DERIVED, DYNAMICS, FOR_SENSORS, INPUTS, KINEMATICS, LOST_PARAMS, MAX_VALUE, Data, field_of, packed
from .model import Model
from .parameters import Parameters, as_compiled
from .row_models import Arrays, RowModels

NOTHING, VELOCITIES, FORCES = (int(getattr(mujoco.mjtStage, f"mjSTAGE_{x}")) for x in ("NONE", "VEL", "ACC"))
_LOCK = threading.Lock()
_WHOLE_STATE = mujoco.mjtState.mjSTATE_INTEGRATION
_INSTABILITIES = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{x}")) for x in ("QPOS", "QVEL", "QACC")]
_FULL_ARENA = [int(getattr(mujoco.mjtWarning, f"mjWARN_{x}FULL")) for x in ("CONTACT", "CNSTR")]
_OUT_OF_MEMORY = re.compile("out of memory|stack overflow|arena")
_STABLE = 1000  # a warning count that no reset leaves behind. Above 0, MuJoCo does not write its log file either
_MEAN = "mean_sensordata"  # over the substeps: one more field that `simulate` can give
_STAGES = {KINEMATICS: VELOCITIES, DYNAMICS: FORCES, FOR_SENSORS: NOTHING}


def initial_internal(mj: Any, start: mujoco.MjData, given: Collection[str]) -> jax.Array:
    """The fields that were `given` hold NaN here, so that they count as changed whatever their values."""
    start = copy.copy(start)
    for name in set(given) & set(INPUTS) - {"eq_active"}:  # flags are never rounded
        setattr(start, name, np.nan * getattr(start, name))
    state = np.zeros(mujoco.mj_stateSize(mj, _WHOLE_STATE))
    mujoco.mj_getState(mj, start, state, _WHOLE_STATE)
    return jnp.array(state.view(np.uint32))


@functools.partial(jax.jit, static_argnums=2)
def advance(params: Parameters, data: Data, substeps: int) -> Data:
    inputs = _inputs_of(data)
    like = inputs | {name: getattr(data, name) for name in DERIVED if getattr(data, name).size}
    stage = FORCES if data.model.needs_forces else VELOCITIES
    if data.contacts.rows:
        fields = _with_contacts(params, data, like, substeps, stage if substeps else FORCES)
    else:
        fields = simulate(data.model, params, inputs, like, substeps, stage)
    return dataclasses.replace(data, packed_params=packed(params, data), **fields)


def _with_contacts(params: Parameters, data: Data, like: Any, substeps: int, stage: int) -> dict[str, Any]:
    """Simulate the model that has the contacts' sensors, and take their part out of `sensordata`."""
    sensed, own = data.contacts.sensed, len(data.sensordata)
    for path in [path for path in params if path.startswith("sensor_")]:
        params = params | {path: jnp.concatenate([params[path], getattr(sensed.mj, path)[len(params[path]) :]])}
    like = like | dict.fromkeys(("sensordata", _MEAN), jnp.zeros(sensed.mj.nsensordata, data.time.dtype))
    fields = simulate(sensed, params, _inputs_of(data), like, substeps, stage)
    rows = fields.pop(_MEAN)[own:].reshape(-1, WIDTH)
    if sensed.mj.geom_gap.any() or sensed.mj.pair_gap.any() or params.keys() & {"geom_gap", "pair_gap"}:
        rows = rows.at[:, 0].multiply(rows[:, 1:].any(axis=1))  # the sensor also counts what is only within the gap
    return fields | {"sensordata": fields["sensordata"][:own], "contact_rows": rows.at[:, 1:].multiply(-1)}


@functools.partial(jax.jit, static_argnames="names")
def read(params: Parameters, data: Data, names: tuple[str, ...]) -> dict[str, jax.Array]:
    """Those of a group of fields that this MuJoCo has."""
    blank = data.model.data_at(None)
    fields = {name: field_of(blank, name) for name in names if name in DATA_FIELDS}
    like = {name: value for name, value in fields.items() if value.size} | {"time": data.time}

    def job(workspace: _Workspace, params: Arrays, inputs: Arrays, outputs: Arrays) -> None:
        if (np.isnan(params["opt.gravity"][:, 0]) & ~inputs["diverged"]).any():
            raise ValueError(LOST_PARAMS)
        workspace.run(params, inputs, outputs, 0, _STAGES[names])

    return fields | _call(job, data.model, params, _inputs_of(data), like)


@functools.partial(jax.jit, static_argnums=4)
def ray(params: Parameters, data: Data, origins: jax.Array, directions: jax.Array, geoms: tuple[int, ...]) -> jax.Array:
    if "geom_size" in params:
        params = params | {"geom_size": jnp.where(_plane_extents(data.model.mj), 0, params["geom_size"])}
    is_ray = jnp.isfinite(origins + directions).all(axis=1, keepdims=True)  # MuJoCo raises an error for others
    inputs = _inputs_of(data) | {
        "origins": jnp.where(is_ray, origins, 0),
        "directions": jnp.where(is_ray, directions, 1),
    }
    like = {"time": data.time, "distances": origins[:, 0]}
    distances = _call(_Workspace.cast_rays, _seen_by_rays(data.model, geoms), params, inputs, like)["distances"]
    return jnp.where(is_ray[:, 0], jnp.where(distances < 0, jnp.inf, distances), jnp.nan)


@functools.lru_cache(maxsize=16)
def _seen_by_rays(model: Model, geoms: tuple[int, ...]) -> Model:
    """MuJoCo picks geoms by their group, skips those that are transparent, and ends a plane where its picture does."""
    mj = copy.copy(model.mj)
    mj.geom_group[:] = ~np.isin(np.arange(mj.ngeom), geoms)
    mj.geom_matid[:] = -1
    mj.geom_rgba[:] = 1
    mj.geom_size[_plane_extents(mj)] = 0
    return Model(mj)


def _plane_extents(mj: Any) -> np.ndarray:
    """Where they are in `geom_size`."""
    return np.outer(mj.geom_type == int(mujoco.mjtGeom.mjGEOM_PLANE), [True, True, False])


def _inputs_of(data: Data) -> dict[str, jax.Array]:
    return {name: getattr(data, name) for name in ("diverged", "internal", *INPUTS) if getattr(data, name).size}


def simulate(model: Model, params: Parameters, inputs: Any, like: Any, substeps: int, stage: int) -> dict[str, Any]:
    """The fields of `mujoco.MjData` that `like` has, after `substeps` and then the `stage` of `mj_forward`.

    Both `inputs` and `like` have `internal`, `diverged` and `time`. Other inputs overwrite their part of `internal`.
    Those in `FOR_SENSORS` are current at any `stage`, and cost an `mj_forward` for each row, on one thread.
    """
    if unknown := like.keys() - (DATA_FIELDS - {"qfrc_inverse"}) - {"internal", "diverged", _MEAN}:
        raise ValueError(f"A step of MuJoCo does not compute {min(unknown)}.")
    return _call(functools.partial(_Workspace.run, substeps=substeps, stage=stage), model, params, inputs, like)


def _call(job: Callable[..., None], model: Model, params: Parameters, inputs: Any, like: Any) -> dict[str, Any]:
    """Arrays like `like`, which `job(workspace, params, inputs, outputs)` writes for all rows at once."""
    shapes = {name: jax.ShapeDtypeStruct(value.shape, value.dtype) for name, value in like.items()}
    call = jax.custom_jvp(lambda *arguments: call_pure(functools.partial(_serve, job, model), arguments, shapes))
    call.defjvp(_refuse_gradients)
    return call(as_compiled(model.mj, params), inputs)


def _refuse_gradients(*_: Any) -> Any:
    raise TypeError(
        "MuJoCo's C engine has no gradients. Use engine='mjx', or impl='jax' for a Playground task, or put "
        "jax.lax.stop_gradient around what goes in."
    )


def _serve(job: Callable[..., None], model: Model, arguments: tuple[Arrays, Arrays], outputs: Arrays) -> None:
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
        types = [(path, values.dtype) for path, values in params.items()]
        idle = _idle_workspaces(model, size, frozenset(outputs), *types)
        if len(idle) > 1:
            idle.sort(key=lambda workspace: -workspace.models.mismatches(params))
        workspace = idle.pop() if idle else _Workspace(model, size, params, outputs)
    with np.errstate(over="ignore", invalid="ignore"):
        job(workspace, params, inputs, outputs)
    with _LOCK:
        idle.append(workspace)


class _Workspace:
    """A `mujoco.batch.Batch` that takes each row's state and gives these `fields`."""

    def __init__(self, model: Model, size: int, paths: Collection[str], fields: Collection[str]):
        self.models = RowModels(model.mj, size, paths)
        self._batch = self.models.batch
        bound = DATA_FIELDS.intersection({*INPUTS, *fields}).difference(FOR_SENSORS)
        self._fields = {name: self._batch.bind(name) for name in bound}
        self._batch.state[0] = np.arange(self._batch.nstate)  # so that each field shows where it lies
        places = {name: self._fields[name][0].ravel().astype(int) for name in INPUTS}
        self._columns = {name: slice(place[0], place[-1] + 1) for name, place in places.items() if place.size}

    def run(self, params: Arrays, inputs: Arrays, outputs: Arrays, substeps: int, stage: int) -> None:
        batch = self._batch
        valid = self._load(params, inputs)
        results = self._fields | {"internal": batch.state.view(np.uint32)}
        # MuJoCo answers an instability by resetting the simulation, counters included, so only a change shows one.
        batch.warning[:, :, 1] = _STABLE
        if substeps and _MEAN in outputs:
            records = {"sensordata": np.zeros((valid.sum(), substeps, outputs[_MEAN].shape[1]))}
            results[_MEAN] = np.zeros(outputs[_MEAN].shape)
            rows = valid.copy()
            self._attempt(valid, lambda: batch.rollout(substeps, record=["sensordata"], ids=rows, out=records))
            results[_MEAN][rows] = records["sensordata"].mean(axis=1)
            valid &= (batch.warning[:, :, 1] == _STABLE).all(axis=1)  # any warning stops a rollout
            substeps = 0
        elif _MEAN in outputs:
            results[_MEAN] = results["sensordata"]
        self._attempt(valid, lambda: batch.step(valid, substeps, stage) if substeps else batch.forward(valid, stage))
        if (batch.warning[:, _FULL_ARENA, 1] > _STABLE).any():
            _report_full_arena(batch.model.narena)
        valid &= (batch.warning[:, _INSTABILITIES + _FULL_ARENA, 1] == _STABLE).all(axis=1)
        valid &= _is_bounded(self._fields["qvel"])  # MuJoCo itself would notice only at the next step
        if names := outputs.keys() & FOR_SENSORS:
            results |= self._for_sensors(valid, names)
        _write(results, valid, outputs)

    def cast_rays(self, params: Arrays, inputs: Arrays, outputs: Arrays) -> None:
        valid = self._load(params, inputs)
        origins, directions = (x[valid] if len(x) > 1 else x for x in (inputs["origins"], inputs["directions"]))
        distances = np.zeros(outputs["distances"].shape)
        distances[valid] = self._batch.ray(origins, directions, np.arange(mujoco.mjNGROUP) == 0, ids=valid)[0]
        _write(self._fields | {"distances": distances}, valid, outputs)

    def _attempt(self, valid: np.ndarray, call: Callable[[], Any]) -> None:
        """Clear `valid` where MuJoCo raises an error. One that every row has is the model's, and is passed on."""
        try:
            call()
        except SimulationError as error:
            if any(_OUT_OF_MEMORY.search(self._batch.error(row)) for row in error.ids):
                _report_full_arena(self._batch.model.narena)
            elif len(error.ids) == self._batch.nsim:
                raise
            valid[error.ids] = False

    def _for_sensors(self, valid: np.ndarray, names: Collection[str]) -> Arrays:
        """Unless a sensor needs these, a batch leaves another row's values in them. So each row is run again."""
        batch, models = self._batch, self._batch.models
        model, data = self._scratch
        fields = {name: np.zeros((batch.nsim, *getattr(data, name).shape)) for name in names}
        for row in np.flatnonzero(valid):
            own = models[row] if models else batch.get_model(row, model)
            mujoco.mj_setState(own, data, batch.state[row], _WHOLE_STATE)
            for compute in (mujoco.mj_forward, mujoco.mj_rnePostConstraint, mujoco.mj_subtreeVel):
                compute(own, data)
            for name, rows in fields.items():
                rows[row] = getattr(data, name)
        return fields

    @functools.cached_property
    def _scratch(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        return copy.copy(self._batch.model), mujoco.MjData(self._batch.model)

    def _load(self, params: Arrays, inputs: Arrays) -> np.ndarray:
        """Give the rows their parameters and states. Returns which of them can be simulated."""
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
        return valid


def _write(results: Arrays, valid: np.ndarray, outputs: Arrays) -> None:
    results = results | {"diverged": ~valid}
    for name, output in outputs.items():
        output[...] = results[name].reshape(output.shape)
    if not valid.all():
        for name in outputs.keys() - {"diverged"}:
            outputs[name][~valid] = np.nan if outputs[name].dtype.kind == "f" else 0


@functools.cache
def _report_full_arena(size: int) -> None:
    logging.getLogger("fenv").warning(
        f"A simulation's contacts did not fit in its {size:,} bytes of memory, so it counts as diverged. In the MJCF, "
        f'give it more, as in <size memory="{math.ceil(4 * size / 2**20)}M"/>, and remove any nconmax and njmax.'
    )


def _is_bounded(rows: np.ndarray) -> Any:
    """False for NaN too. The quick test of the whole batch nearly always suffices."""
    if np.vdot(rows, rows) <= MAX_VALUE**2:
        return np.True_
    return (np.abs(rows) <= MAX_VALUE).all(axis=1)


@functools.lru_cache(maxsize=32)
def _idle_workspaces(*_: Any) -> list[_Workspace]:
    return []
