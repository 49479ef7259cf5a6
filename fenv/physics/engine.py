"""`MuJoCo`: a model as a pytree, with a pure `step`."""

import dataclasses
import functools
import importlib
import logging
import os
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ..checks import check_count, is_traced, require_extra, suggest
from ..engines import Engine
from ..struct import set_fields, static
from .data import DERIVED, INPUTS, Data, as_field

_MAX_SUBSTEPS = 100_000
_FRICTION = "dof_frictionloss"
# Leaves from the start, so that changing one compiles nothing. Any other parameter becomes a leaf when it is set.
_USUAL_PARAMETERS = (
    *("gravity", "body_mass", "body_inertia", "body_ipos", "geom_friction", "jnt_stiffness"),
    *("dof_damping", "dof_armature", "dof_frictionloss", "actuator_gainprm", "actuator_biasprm", "actuator_gear"),
)


class MuJoCo(Engine):
    """A MuJoCo model for one simulation. Batches come from `jax.vmap`.

    Build one with `from_xml_path`, `from_xml_string` or `from_model`. `engine` is "mujoco", which runs on the CPU's
    threads, or "mjx". On an accelerator the default is "mjx", wherever that simulates the model as MuJoCo does. The
    fields of `mujoco.MjModel` and of its options can be read as attributes, such as `physics.nu`.
    """

    params: dict[str, jax.Array]
    model: Any = static()
    engine: str = static()
    may_leave_mjx: bool = static(default=False)  # MJX is only the default here, and was not asked for

    def __post_init__(self) -> None:
        if self.engine not in ("mujoco", "mjx"):
            raise ValueError(f"engine is {self.engine!r}, but must be 'mujoco' or 'mjx'.")
        if self.engine == "mjx" and (gap := _load("mjx_gaps").first_gap(self.model, frozenset(self._by_path()))):
            if not self.may_leave_mjx:
                raise ValueError(f"MJX does not simulate {gap} as MuJoCo does. Use engine='mujoco'.")
            _say_once(f"This model runs on MuJoCo, on the CPU, since MJX does not simulate {gap} as MuJoCo does.")
            set_fields(self, engine="mujoco", may_leave_mjx=False)

    @classmethod
    def from_xml_path(cls, path: str | os.PathLike, engine: str | None = None) -> Self:
        """Load an MJCF or URDF file."""
        path = Path(path).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path.absolute()}. Give the path of an MJCF or URDF file.")
        return cls.from_model(_compile("from_xml_path", str(path), str(path)), engine)

    @classmethod
    def from_xml_string(cls, xml: str, engine: str | None = None) -> Self:
        """Load the text of an MJCF or URDF file."""
        return cls.from_model(_compile("from_xml_string", xml, "this XML"), engine)

    @classmethod
    def from_model(cls, model: Any, engine: str | None = None) -> Self:
        """Take a copy of a `mujoco.MjModel`, and derive its constants again in case it was edited."""
        model = _load("model").Model(model)
        with jax.ensure_compile_time_eval():
            params = {
                name: jnp.array(model.default(name), float) for name in _USUAL_PARAMETERS if name in model.parameters
            }
        prefers_mjx = engine is None and jax.default_backend() != "cpu"
        return cls(params, model, "mjx" if prefers_mjx else engine or "mujoco", prefers_mjx)._without_idle_friction()

    def make_data(self, qpos: Any = None, qvel: Any = None, *, keyframe: str | None = None, **fields: Any) -> Data:
        """A simulation at the model's reference pose or at a keyframe, with any fields that `Data.replace` takes."""
        given = {name: value for name, value in {"qpos": qpos, "qvel": qvel, **fields}.items() if value is not None}
        start = self.model.data_at(keyframe)
        given = _load("parameters").start_of(self.model.mj, self._by_path(), start) | given
        internal = _load(f"on_{self.engine}").initial_internal(self.model.mj, start, given)
        defaults = {name: _field_of(start, name) for name in (*INPUTS, *DERIVED)}
        data = Data(diverged=jnp.array(False), internal=internal, model=self.model, **defaults)
        return self.forward(data.replace(**given))

    def step(self, data: Data, ctrl: Any = None, substeps: int = 1) -> Data:
        """Hold `ctrl`, or else `data.ctrl`, for `substeps` time steps. The result's derived fields are current."""
        self._check_data(data)
        data = data if ctrl is None else data.replace(ctrl=ctrl)
        return self._advance(data, check_count("substeps", substeps, most=_MAX_SUBSTEPS))

    def forward(self, data: Data) -> Data:
        """Bring the derived fields up to date after `data.replace`. No time passes."""
        self._check_data(data)
        return self._advance(data, 0)

    def render(self, data: Data, camera: str | None = None, size: tuple[int, int] | None = None) -> jax.Array:
        """A picture of `size`, which is (height, width). The default `camera` is "track", or else the model's first."""
        return _load("camera").draw_model(self.model.mj, data, self._by_path(), camera, size)

    def replace(self, **changes: Any) -> Self:
        """A copy with another `engine`, or other values of float fields, such as `body_mass` or `gravity`.

        One number sets every element, except of the vector `gravity`.
        """
        physics = self
        if "engine" in changes:
            physics = super().replace(engine=changes.pop("engine"), may_leave_mjx=False)._without_idle_friction()
        params = dict(physics.params)
        for path, value in changes.items():
            name = path.removeprefix("opt.")
            self.model.check_parameter(name)
            shape = self.model.default(name).shape
            is_number = isinstance(value, int | float) or getattr(value, "shape", None) == ()
            params[name] = as_field(name, jnp.full(shape, value) if is_number and name != "gravity" else value, shape)
        return dataclasses.replace(physics, params=params)

    def body_id(self, name: str) -> int:
        """The row of `body_mass`, `data.xpos` and the like. The other `_id` methods do the same for their kind."""
        return self.model.find("body", name)

    def joint_id(self, name: str) -> int:
        return self.model.find("joint", name)

    def geom_id(self, name: str) -> int:
        return self.model.find("geom", name)

    def site_id(self, name: str) -> int:
        return self.model.find("site", name)

    def actuator_id(self, name: str) -> int:
        return self.model.find("actuator", name)

    def parameter_names(self) -> list[str]:
        return ["engine", *dict.fromkeys([*self.model.parameters, *self.model.parameters.values()])]

    def describe(self) -> dict[str, Any]:
        return _load("model").describe_model(self.model.mj) | {"timestep": float(self.timestep)}

    def _check_data(self, data: Data) -> None:
        if not isinstance(data, Data):
            raise TypeError(f"Expected the Data that make_data or step returned, got a {type(data).__name__}.")
        if jnp.ndim(data.time) != 0 or any(x.shape != self.model.default(n).shape for n, x in self.params.items()):
            raise ValueError("This is a batch, but MuJoCo takes one simulation. Map over it with jax.vmap.")
        if data.model != self.model or (data.internal.dtype == np.uint32) != (self.engine == "mujoco"):
            raise ValueError(
                "This Data belongs to another model or engine. Use make_data(data.qpos, data.qvel). If a changed "
                "parameter has moved the model off MJX, load it with engine='mujoco'."
            )

    def _advance(self, data: Data, substeps: int) -> Data:
        return _load(f"on_{self.engine}").advance(self._by_path(), data, substeps)

    def _by_path(self) -> dict[str, jax.Array]:
        return {self.model.parameters[name]: value for name, value in self.params.items()}

    def _without_idle_friction(self) -> Self:
        """Friction that may change would give MJX a solver, which has no reverse gradient. `replace` adds it again.

        Where MJX is only the default the leaf stays, so that an env has the same leaves on every machine.
        """
        friction = self.params.get(_FRICTION)
        if self.engine != "mjx" or self.may_leave_mjx or friction is None or is_traced(friction):
            return self
        if np.any(np.asarray(friction)) or _load("mjx_model").has_constraints(self.model.mj):
            return self
        return dataclasses.replace(self, params={name: x for name, x in self.params.items() if name != _FRICTION})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("params", "model", "engine", "may_leave_mjx"):
            raise AttributeError(name)
        if name == "opt":  # so that physics.opt.timestep reads as it does in MuJoCo
            return self
        if (name := name.removeprefix("opt.")) in self.params:
            return self.params[name]
        mj = self.model.mj
        value = getattr(mj, name, getattr(mj.opt, name, None))
        if not isinstance(value, int | float | np.ndarray):
            raise AttributeError(f"The model has no field {name!r}.{suggest(name, [*dir(mj), *dir(mj.opt)])}")
        with jax.ensure_compile_time_eval():  # a constant, which can set the bounds of a space
            return jnp.array(value.copy()) if isinstance(value, np.ndarray) else value


@functools.cache
def _load(module: str) -> ModuleType:
    """MuJoCo is optional, and MJX takes a second to import, so each waits for its first use."""
    require_extra("mujoco", "mujoco")
    return importlib.import_module(f".{module}", __package__)


def _field_of(data: Any, name: str) -> jax.Array:
    value = jnp.array(getattr(data, name), jnp.result_type(float))
    return value.reshape(-1, 3, 3) if name.endswith("xmat") else value


@functools.cache
def _say_once(line: str) -> None:
    logging.getLogger("fenv").warning(line)


def _compile(method: str, source: str, name: str) -> Any:
    if not isinstance(source, str):
        raise TypeError(f"Expected the text of an MJCF file, got {source!r:.100}.")
    try:
        return getattr(_load("model").mujoco.MjModel, method)(source)
    except ValueError as error:
        raise ValueError(f"MuJoCo cannot load {name}: {' '.join(str(error).split())}") from None
