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
from mujoco.batch import Batch, SimulationError

from ..bridge.callback.transports import call_pure
from .data import DERIVED, INPUTS, MAX_VALUE, Data
from .model import Model
from .parameters import UNSET_LENGTH, as_compiled, value_at, with_limits_on

Arrays = dict[str, np.ndarray]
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
    values = as_compiled(data.model.mj, params)
    results = call_pure(functools.partial(_serve, data.model, substeps), (values, inputs), fields)
    return Data(**vars(data) | results)


@advance.defjvp
def _refuse_gradients(*_: Any) -> Any:
    raise TypeError(
        "MuJoCo's C engine has no gradients. Use engine='mjx', or put jax.lax.stop_gradient around what goes in."
    )


def _serve(model: Model, substeps: int, arguments: tuple[Arrays, Arrays], outputs: Arrays) -> None:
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
        idle = _idle_workspaces(model, size, *((name, values.dtype) for name, values in params.items()))
        if len(idle) > 1:
            idle.sort(key=lambda workspace: -workspace.mismatches(params))
        workspace = idle.pop() if idle else _Workspace(model, size, params)
    with np.errstate(over="ignore", invalid="ignore"):
        workspace.run(params, inputs, substeps, outputs)
    with _LOCK:
        idle.append(workspace)


class _Workspace:
    """A `mujoco.batch.Batch`. It remembers its rows' parameters, since deriving constants costs half a step."""

    def __init__(self, model: Model, size: int, paths: Collection[str]):
        self._mj = model.mj
        self._batch = Batch(with_limits_on(model.mj, paths), size, nthread=int(size == 1))
        self._fields = {name: self._batch.bind(name) for name in (*INPUTS, *DERIVED)}
        self._batch.state[0] = np.arange(self._batch.nstate)  # so that each field shows where it lies
        places = {name: self._fields[name][0].ravel().astype(int) for name in INPUTS}
        self._columns = {name: slice(place[0], place[-1] + 1) for name, place in places.items() if place.size}
        self._stage = int(mujoco.mjtStage.mjSTAGE_ACC if model.needs_forces else mujoco.mjtStage.mjSTAGE_VEL)
        self._params: Arrays = {}
        self._written: set[str] = set()
        self._last_seen: dict[str, bytes] = {}

    def run(self, params: Arrays, inputs: Arrays, substeps: int, outputs: Arrays) -> None:
        batch = self._batch
        valid = ~inputs["diverged"] & self._set_params(params)
        batch.state[...] = inputs["internal"].view(np.float64)
        rounded = batch.state.astype(inputs["time"].dtype)
        for name, columns in self._columns.items():
            given = inputs[name].reshape(len(inputs[name]), -1)
            # An element that still has its rounded value was not changed, and keeps its float64 one.
            if (is_changed := rounded[:, columns] != given).any():
                np.copyto(batch.state[:, columns], given, where=is_changed)
                valid &= _is_bounded(given)

        # MuJoCo answers an instability by resetting the simulation, counters included, so only a change shows one.
        batch.warning[:, _INSTABILITIES, 1] = _STABLE
        try:
            batch.step(valid, substeps, self._stage) if substeps else batch.forward(valid, self._stage)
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

    def mismatches(self, params: Arrays) -> int:
        """How many numbers differ from those that this workspace last ran with."""
        return sum(int(np.sum(params[name] != known)) for name, known in self._params.items())

    def _set_params(self, params: Arrays) -> np.ndarray:
        """Give the rows their parameters. Returns which rows' parameters are finite."""
        batch = self._batch
        changed = np.zeros(batch.nsim, bool)
        finite = ~changed
        for path, values in params.items():
            if self._last_seen.get(path) == (seen := values.tobytes()):
                continue
            if path not in self._params:
                default = value_at(self._mj, path)
                self._params[path] = np.repeat(default[None], batch.nsim, axis=0).astype(values.dtype)
            is_finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
            differs = (values != self._params[path]).reshape(batch.nsim, -1).any(axis=1)
            if (rows := differs & is_finite).any():
                self._params[path][rows] = np.broadcast_to(values, self._params[path].shape)[rows]
                self._written.add(path)
            self._last_seen[path] = seen if is_finite.all() else b""
            changed |= rows
            finite &= is_finite
        if changed.any():
            for path in self._written:  # all of them, since `set_const` overwrites those that it derives
                given, default = self._params[path][changed], value_at(self._mj, path)
                batch.expand(path)[changed] = np.where(given == default.astype(given.dtype), default, given)
            try:
                batch.set_const(changed)
            except RuntimeError as error:
                raise ValueError(
                    f"MuJoCo refuses these parameters: {error}. To move a simple body's centre of mass, give it "
                    'simple="false" in the MJCF.'
                ) from None
            if "tendon_lengthspring" in self._written:
                self._rest_unset_springs(changed)
        return finite

    def _rest_unset_springs(self, rows: np.ndarray) -> None:
        """MuJoCo's compiler derives these lengths, and `set_const` does not."""
        batch, lengths = self._batch, self._batch.bind("ten_length")
        batch.reset(rows)
        batch.bind("qpos")[rows] = batch.expand("qpos_spring")[rows]
        batch.forward(rows, int(mujoco.mjtStage.mjSTAGE_POS))
        springs = batch.expand("tendon_lengthspring")
        np.copyto(springs, lengths[..., None], where=rows[:, None, None] & (springs == UNSET_LENGTH))


def _is_bounded(rows: np.ndarray) -> Any:
    """False for NaN too. The quick test of the whole batch nearly always suffices."""
    if np.vdot(rows, rows) <= MAX_VALUE**2:
        return np.True_
    return (np.abs(rows) <= MAX_VALUE).all(axis=1)


@functools.lru_cache(maxsize=16)
def _idle_workspaces(*_: Any) -> list[_Workspace]:
    return []
