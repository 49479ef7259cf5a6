"""Playground's task code on real MuJoCo. While fenv traces a task, its calls of MJX come here instead.

That holds in the tracing thread alone. A first trace finds which fields the task reads, and only those travel.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx
from mujoco_playground._src import mjx_env

from ..engines import EngineState
from ..keys import with_ordinary_keys, with_unrolled_keys
from ..physics import on_mujoco
from ..physics.changes import changed
from ..physics.data import INPUTS, field_of
from ..physics.inertia import GEOM_FIELDS
from ..physics.model import Model
from ..physics.numerics import physics_numerics
from .playground_model import as_mjx_has_it, fields_of, recompiled
from .playground_physics import with_models

# Pictures need the pose, and every step writes `ctrl`. Other fields travel only with a task that uses them.
_ALWAYS = frozenset({"time", "qpos", "qvel", "ctrl", "mocap_pos", "mocap_quat"})
_LEFT_OUT = {"history", "qacc_warmstart", "plugin_state", "plastic", "userdata", "qfrc_inverse"}
_FIELDS = frozenset(field.name for field in dataclasses.fields(mjx.Data)) - _LEFT_OUT - {"_impl"}
_ONLY_ON_MJX = {"_impl", "impl", "bind", "where", *_LEFT_OUT, *mjx._src.types.DataJAX.__dataclass_fields__}
# This thread's `TaskPhysics`. It is in the key of jit's cache, or a task's own jit would reuse another engine's trace.
_TRACED = jax.make_user_context(None)


class NeedsMjx(NotImplementedError):
    """The task's code uses a part of MJX that has no counterpart here."""


class TaskData(EngineState):
    """What a task takes for `mjx.Data`. As there, the derived fields are a substep old after a step."""

    values: dict[str, jax.Array]
    internal: jax.Array

    def __getattr__(self, name: str) -> jax.Array:
        if name in _ONLY_ON_MJX:
            raise NeedsMjx(f"uses data.{name}, itself or through a function of MJX")
        if name not in _FIELDS or name not in self.values:
            raise AttributeError(f"The data has no field {name!r}. On MuJoCo, it has only those that the task uses.")
        if physics := _TRACED.value:
            physics.used.add(name)
        return self.values[name]

    def replace(self, **changes: Any) -> Self:
        like = {name: getattr(self, name) for name in changes}
        given = {name: jnp.asarray(changes[name], old.dtype) for name, old in like.items()}
        return dataclasses.replace(self, values=self.values | given)

    def tree_replace(self, changes: dict[str, Any]) -> Self:
        return self.replace(**changes)


@dataclasses.dataclass(eq=False)
class TaskPhysics:
    """One task's model, and the fields of its data. Until those are known, it offers all and simulates nothing."""

    task: Any
    model: Model
    loaded: dict[str, Any]  # the fields of the MJX model that `model` stands for. A task may swap its own later.
    fields: frozenset[str] = _FIELDS
    used: set[str] = dataclasses.field(default_factory=set)

    def run(self, call: Callable[[Any, Any], Any], params: dict[str, Any], argument: Any) -> Any:
        """`call(task, argument)`. Other threads still get MJX. `physics_numerics` lets one patch at a time."""
        task = self.task
        if params:
            task = with_models(task, task.mj_model, task.mjx_model.tree_replace(jax.tree.map(jnp.asarray, params)))
        with (
            physics_numerics(),
            mock.patch.multiple(mjx, make_data=_make_data, forward=_forward, step=_step),
            mock.patch.object(mjx_env, "step", _steps),
            mock.patch.object(jax.random, "poisson", _poisson),
            _TRACED(self),
        ):
            return with_ordinary_keys(call(task, with_unrolled_keys(argument)))

    def make_data(self) -> TaskData:
        """As in MJX, the derived fields are zero until the first `forward`."""
        start = self.model.data_at(None)
        values = {name: field_of(start, name) for name in self.fields}
        values |= {name: jnp.zeros_like(value) for name, value in values.items() if name not in INPUTS}
        return TaskData(jnp.array(False), values, on_mujoco.initial_internal(self.model.mj, start, ()))

    def advance(self, mjx_model: Any, data: TaskData, substeps: int) -> TaskData:
        """A randomiser, or the task itself, may hand over a model in which some arrays were replaced."""
        changes = {path: x for path, x in fields_of(mjx_model).items() if not _is_same(x, self.loaded[path])}
        if refused := sorted(path for path in changes if not _may_change(self.model, path)):
            raise NeedsMjx(f"changes its model's {refused[0]} as it runs")
        return data if self.fields is _FIELDS else _advance(*self.changed(changes), data, substeps)

    def changed(self, changes: dict[str, Any]) -> tuple[Model, dict[str, jax.Array]]:
        """The model to simulate and its parameters, or the error of `MuJoCo.replace`."""
        is_simple = self.model.mj.dof_simplenum.any()
        needs_file = changes.keys() & GEOM_FIELDS or (is_simple and changes.keys() & {"body_ipos", "body_iquat"})
        model = self._recompiled if needs_file else self.model
        moving = {path: x for path, x in changes.items() if not _is_for_pictures(path) and path != "qpos0"}
        params = {model.parameters[name]: x for name, x in changed(model, {}, moving).items()}
        return model, params | ({"qpos0": jnp.asarray(changes["qpos0"], float)} if "qpos0" in changes else {})

    @functools.cached_property
    def _recompiled(self) -> Model:
        return recompiled(self.task, self.model)


@functools.lru_cache(maxsize=64)
def physics_of(task: Any, _has_float64: bool) -> TaskPhysics:
    """One trace of the task shows which fields it uses, and whether it can run here."""
    physics = TaskPhysics(task, Model(as_mjx_has_it(task)), fields_of(task.mjx_model))

    def first_step(task: Any, key: jax.Array) -> Any:
        return task.step(task.reset(key), jnp.zeros(task.action_size))

    state = jax.eval_shape(lambda key: physics.run(first_step, {}, key), jax.random.key(0))
    if not isinstance(state.data, TaskData):
        raise NeedsMjx("does not make its data from its own model, with mjx.make_data or mjx_env.make_data")
    return dataclasses.replace(physics, fields=_ALWAYS | physics.used)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _advance(model: Model, params: dict[str, jax.Array], data: TaskData, substeps: int) -> TaskData:
    own = {"internal": data.internal, "diverged": data.diverged}
    values = {name: value for name, value in data.values.items() if value.size}
    inputs = {name: value for name, value in values.items() if name in INPUTS}
    stage = on_mujoco.NOTHING if substeps else on_mujoco.FORCES
    results = on_mujoco.simulate(model, params, inputs | own, values | own, substeps, stage)
    diverged, internal = results.pop("diverged"), results.pop("internal")
    return TaskData(diverged, data.values | results, internal)


def _make_data(model: Any, *arguments: Any, _library: Callable = mjx.make_data, **options: Any) -> Any:
    physics = _TRACED.value
    if physics and model.names == physics.model.mj.names:
        return physics.make_data()
    return _library(model, *arguments, **options)


def _forward(m: Any, d: Any, _library: Callable = mjx.forward) -> Any:
    return physics.advance(m, d, 0) if (physics := _physics_for(d)) else _library(m, d)


def _step(m: Any, d: Any, _library: Callable = mjx.step) -> Any:
    return physics.advance(m, d, 1) if (physics := _physics_for(d)) else _library(m, d)


def _steps(model: Any, data: Any, action: Any, n_substeps: int = 1, _library: Callable = mjx_env.step) -> Any:
    if n_substeps and (physics := _physics_for(data)):
        return physics.advance(model, data.replace(ctrl=action), n_substeps)
    return _library(model, data, action, n_substeps)


def _poisson(key: jax.Array, *arguments: Any, _library: Callable = jax.random.poisson, **options: Any) -> jax.Array:
    """It alone takes no other kind of key."""
    return _library(with_ordinary_keys(key), *arguments, **options)


def _physics_for(data: Any) -> TaskPhysics | None:
    return _TRACED.value if isinstance(data, TaskData) else None


def _is_same(value: Any, loaded: Any) -> bool:
    return value is loaded or (not isinstance(value, jax.core.Tracer) and np.array_equal(value, loaded))


def _is_for_pictures(path: str) -> bool:
    return path.endswith("_rgba") or path.startswith("light_")


def _may_change(model: Model, path: str) -> bool:
    return path == "qpos0" or _is_for_pictures(path) or path in model.parameters.values()
