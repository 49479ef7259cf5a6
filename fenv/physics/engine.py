"""`MuJoCo`: a model as a pytree, with a pure `step`."""

import dataclasses
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ..checks import check_count, is_traced, suggest
from ..engines import Engine
from ..struct import set_fields, static
from .contacts import WIDTH, Contact, Contacts, colliding_geoms, rows_of, with_sensors
from .data import DERIVED, INPUTS, Data, field_of, layout_of, load, remembering

_MAX_SUBSTEPS = 100_000
_FRICTION = "dof_frictionloss"
# Leaves from the start, so that changing one compiles nothing. Any other parameter becomes a leaf when it is set.
_USUAL_PARAMETERS = (
    *("gravity", "body_mass", "body_inertia", "body_ipos", "geom_friction", "jnt_stiffness"),
    *("dof_damping", "dof_armature", "dof_frictionloss", "actuator_gainprm", "actuator_biasprm", "actuator_gear"),
)


class Keyframe(NamedTuple):
    time: jax.Array
    qpos: jax.Array
    qvel: jax.Array
    act: jax.Array
    ctrl: jax.Array
    mpos: jax.Array
    mquat: jax.Array


class MuJoCo(Engine):
    """A MuJoCo model for one simulation. Batches come from `jax.vmap`.

    Build one with `from_xml_path`, `from_xml_string` or `from_model`. `engine` is "mujoco", which runs on the CPU's
    threads, or "mjx". On an accelerator the default is "mjx", wherever that simulates the model as MuJoCo does. The
    fields of `mujoco.MjModel` and of its options can be read as attributes, such as `physics.nu`. `contacts` names
    what `data.contact` reports.

    The usual features that keep a model off MJX are:

    - contacts of meshes, height fields, or two boxes, and of a cylinder or an ellipsoid with anything but a plane;
    - delays, an actuator's `damping` or `armature`, `connect` and `weld` equalities, rangefinders and plugins;
    - the `implicit` integrator, and `implicitfast` with a servo's `forcerange`, a tendon or a loose body;
    - a solver that is cut short with `ls_iterations` below 10, which the engines would leave at different points.

    One difference stays: two capsules that are exactly parallel touch at two points on MuJoCo, and at one on MJX.
    """

    params: dict[str, jax.Array]
    model: Any = static()
    engine: str = static()
    may_leave_mjx: bool = static(default=False)  # MJX is only the default here, and was not asked for
    contacts: Contacts = static(default=Contacts())

    def __post_init__(self) -> None:
        if self.engine not in ("mujoco", "mjx"):
            raise ValueError(f"engine is {self.engine!r}, but must be 'mujoco' or 'mjx'.")
        if self.engine == "mjx" and (gap := load("mjx_gaps").first_gap(self.model, frozenset(self._by_path()))):
            if not self.may_leave_mjx:
                raise ValueError(f"MJX does not simulate {gap} as MuJoCo does. Use engine='mujoco'.")
            _say_once(f"This model runs on MuJoCo, on the CPU, since MJX does not simulate {gap} as MuJoCo does.")
            set_fields(self, engine="mujoco", may_leave_mjx=False)

    @classmethod
    def from_xml_path(
        cls, path: str | os.PathLike, engine: str | None = None, *, contacts: Mapping[str, Contact] | None = None
    ) -> Self:
        """Load an MJCF or URDF file."""
        path = Path(path).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path.absolute()}. Give the path of an MJCF or URDF file.")
        return cls._of(*_compile("from_file", str(path), str(path)), engine, contacts)

    @classmethod
    def from_xml_string(
        cls, xml: str, engine: str | None = None, *, contacts: Mapping[str, Contact] | None = None
    ) -> Self:
        """Load the text of an MJCF or URDF file."""
        return cls._of(*_compile("from_string", xml, "this XML"), engine, contacts)

    @classmethod
    def from_model(
        cls, model: Any, engine: str | None = None, *, contacts: Mapping[str, Contact] | None = None
    ) -> Self:
        """Take a copy of a `mujoco.MjSpec` or `MjModel`. Only a spec takes `contacts`, or lets masses follow geoms."""
        return cls._of(model, load("model").Model(model), engine, contacts)

    @classmethod
    def _of(cls, source: Any, model: Any, engine: str | None, contacts: Mapping[str, Contact] | None) -> Self:
        named = _named_contacts(model, source, contacts) if contacts else Contacts()
        with jax.ensure_compile_time_eval():
            params = {
                name: jnp.array(model.default(name), float) for name in _USUAL_PARAMETERS if name in model.parameters
            }
        prefers_mjx = engine is None and jax.default_backend() != "cpu"
        engine = "mjx" if prefers_mjx else engine or "mujoco"
        return cls(params, model, engine, prefers_mjx, named)._without_idle_friction()

    def make_data(self, qpos: Any = None, qvel: Any = None, *, keyframe: str | None = None, **fields: Any) -> Data:
        """A simulation at the model's reference pose or at a keyframe, with any fields that `Data.replace` takes."""
        given = {name: value for name, value in {"qpos": qpos, "qvel": qvel, **fields}.items() if value is not None}
        start = self.model.data_at(keyframe)
        given = load("parameters").start_of(self.model.mj, self._by_path(), start) | given
        internal = load(f"on_{self.engine}").initial_internal(self.model.mj, start, given)
        data = Data(
            diverged=jnp.array(False),
            internal=internal,
            contact_rows=jnp.zeros((len(self.contacts.rows), WIDTH)),
            packed_params=jnp.zeros(sum(value.size for value in self.params.values())),
            layout=layout_of(self._by_path()),
            model=self.model,
            contacts=self.contacts,
            **{name: field_of(start, name) for name in (*INPUTS, *DERIVED)},
        )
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

    def ray(
        self, data: Data, origins: Any, directions: Any, *, exclude: str | Sequence[str] = (), visual: bool = False
    ) -> jax.Array:
        """The distance along each ray to the nearest geom that collides, or infinity if it hits none.

        `origins` and `directions` are in the world's frame, end in an axis of 3, and are broadcast together. Rays pass
        through each body in `exclude` and all that hang from it. With `visual`, they also hit what does not collide.

        MJX refuses rays that could hit a cylinder, a mesh or a height field.
        """
        self._check_data(data)
        origins, directions = _as_rays(origins, directions)
        geoms = tuple(np.flatnonzero((colliding_geoms(self.model.mj) | visual) & ~self._geoms_under(exclude)).tolist())
        rays = origins.reshape(-1, 3), directions.reshape(-1, 3)
        return load(f"on_{self.engine}").ray(self._by_path(), data, *rays, geoms).reshape(origins.shape[:-1])

    def keyframe(self, name: str) -> Keyframe:
        """The `time`, `qpos`, `qvel`, `act`, `ctrl`, `mpos` and `mquat` that the file gives it."""
        index = self.model.find("keyframe", name)
        with jax.ensure_compile_time_eval():
            own = {field: getattr(self, f"key_{field}")[index] for field in Keyframe._fields}
            moved = load("parameters").start_of(self.model.mj, self._by_path(), self.model.data_at(name))
            return Keyframe(**own | {field.replace("mocap_", "m"): x.ravel() for field, x in moved.items()})

    def render(self, data: Data, camera: str | None = None, size: tuple[int, int] | None = None) -> jax.Array:
        """A picture of `size`, which is (height, width). The default `camera` follows a robot that can travel.

        If the model has a camera called `track`, that is the default instead. The picture has coarser meshes than the
        model.
        """
        return load("camera").draw_model(self.model.mj, data, self._by_path(), camera, size)

    def replace(self, **changes: Any) -> Self:
        """A copy with another `engine`, or other values of float fields, such as `body_mass` or `gravity`.

        One number sets every element, except of the vector `gravity`.

        - Geoms take `geom_size`, `geom_pos` and `geom_quat`. The mass and inertia of a body of solid primitives follow,
          if the model came from a file or an `MjSpec`. Otherwise pass `body_mass` and `body_inertia` too. A mesh keeps
          its size. To move the geom of a loose object, give its body `simple="false"`.
        - Terrain is `hfield_data`, flat or as `(nrow, ncol)`, from -y and -x. As in the file, it is scaled to run from
          0 to 1, and `hfield_size` gives its height. Keep the grid small, since each step reads and copies it.
        - Servo gains are `actuator_kp` and `actuator_kv`. They set `actuator_gainprm` and `actuator_biasprm` together,
          so a target is still reached. A servo with `inheritrange` follows its joint's or tendon's range.
        - What the compiler made of `dampratio`, `springdamper` and an automatic `lengthrange` does not follow a changed
          mass. The simulation follows constants such as `dof_invweight0` and `geom_rbound`, but `physics` shows those
          it loaded.
        """
        physics = self
        if "engine" in changes:
            physics = super().replace(engine=changes.pop("engine"), may_leave_mjx=False)._without_idle_friction()
        return dataclasses.replace(physics, params=load("changes").changed(self.model, physics.params, changes))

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

    def equality_id(self, name: str) -> int:
        return self.model.find("eq", name)

    def parameter_names(self) -> list[str]:
        return ["engine", *self.model.parameter_names]

    def describe(self) -> dict[str, Any]:
        return load("model").describe_model(self.model.mj) | {"timestep": float(self.timestep)}

    def _check_data(self, data: Data) -> None:
        if not isinstance(data, Data):
            raise TypeError(f"Expected the Data that make_data or step returned, got a {type(data).__name__}.")
        if jnp.ndim(data.time) != 0 or any(x.shape != self.model.default(n).shape for n, x in self.params.items()):
            raise ValueError("This is a batch, but MuJoCo takes one simulation. Map over it with jax.vmap.")
        if (data.model, data.contacts, data.engine) != (self.model, self.contacts, self.engine):
            raise ValueError(
                "This Data belongs to another model or engine. Use make_data(data.qpos, data.qvel). If a changed "
                "parameter has moved the model off MJX, load it with engine='mujoco'."
            )

    def _advance(self, data: Data, substeps: int) -> Data:
        params = self._by_path()
        return remembering(params, load(f"on_{self.engine}").advance(params, data, substeps))

    def _geoms_under(self, bodies: str | Sequence[str]) -> np.ndarray:
        """A mask of the geoms of these bodies, and of all that hang from them."""
        ids = [self.body_id(name) for name in ([bodies] if isinstance(bodies, str) else bodies)]
        return load("parameters").subtrees(self.model.mj)[ids].any(axis=0)[self.model.mj.geom_bodyid]

    def _by_path(self) -> dict[str, jax.Array]:
        return {self.model.parameters[name]: value for name, value in self.params.items()}

    def _without_idle_friction(self) -> Self:
        """Friction that may change would give MJX a solver, which has no reverse gradient. `replace` adds it again.

        Where MJX is only the default the leaf stays, so that an env has the same leaves on every machine.
        """
        friction = self.params.get(_FRICTION)
        if self.engine != "mjx" or self.may_leave_mjx or friction is None or is_traced(friction):
            return self
        if np.any(np.asarray(friction)) or load("mjx_model").has_constraints(self.model.mj):
            return self
        return dataclasses.replace(self, params={name: x for name, x in self.params.items() if name != _FRICTION})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("params", "model", "engine", "may_leave_mjx", "contacts"):
            raise AttributeError(name)
        if name == "opt":  # so that physics.opt.timestep reads as it does in MuJoCo
            return self
        if (name := name.removeprefix("opt.")) in self.params:
            return self.params[name]
        if name in load("model").GAINS and self.nu:
            return load("servos").gain(self.model, name, self.actuator_biasprm)
        mj = self.model.mj
        if name == "qpos0" and self.params.keys() & {"body_pos", "body_quat"}:
            return load("parameters").as_compiled(mj, self._by_path())[name]
        if name == "body_subtreemass":
            return jnp.where(load("parameters").subtrees(mj), self.body_mass[..., None, :], 0).sum(axis=-1)
        value = getattr(mj, name, getattr(mj.opt, name, None))
        if not isinstance(value, int | float | np.ndarray):
            others = {*dir(mj), *dir(mj.opt), *dir(type(self))} - {name}
            raise AttributeError(f"The model has no field {name!r}.{suggest(name, sorted(others))}")
        with jax.ensure_compile_time_eval():  # a constant, which can set the bounds of a space
            return jnp.array(value.copy()) if isinstance(value, np.ndarray) else value


def _named_contacts(model: Any, spec: Any, contacts: Mapping[str, Contact]) -> Contacts:
    rows = rows_of(model.mj, contacts)
    if not isinstance(spec, load("model").mujoco.MjSpec):
        raise TypeError("contacts add sensors, which an MjModel cannot take. Give its mujoco.MjSpec, or an .xml file.")
    if model.mj.opt.disableflags & int(load("model").mujoco.mjtDisableBit.mjDSBL_SENSOR):
        raise ValueError('contacts are measured by sensors, but the model has sensor="disable". Remove that flag.')
    return Contacts(tuple(contacts.items()), rows, load("model").Model(with_sensors(spec, rows)))


def _as_rays(origins: Any, directions: Any) -> Sequence[jax.Array]:
    """Both in one shape, with directions of length 1."""
    origins, directions = jnp.asarray(origins, float), jnp.asarray(directions, float)
    sizes = zip(origins.shape[::-1], directions.shape[::-1], strict=False)
    if {origins.shape[-1:], directions.shape[-1:]} != {(3,)} or any(a != b and 1 not in (a, b) for a, b in sizes):
        raise ValueError(
            f"origins have shape {origins.shape} and directions {directions.shape}, but each must end in 3, "
            "and they must broadcast together."
        )
    return jnp.broadcast_arrays(origins, directions / jnp.linalg.norm(directions, axis=-1, keepdims=True))


@functools.cache
def _say_once(line: str) -> None:
    logging.getLogger("fenv").warning(line)


def _compile(method: str, source: str, name: str) -> tuple[Any, Any]:
    """A file's `mujoco.MjSpec`, and its `Model`."""
    if not isinstance(source, str):
        raise TypeError(f"Expected the text of an MJCF file, got {source!r:.100}.")
    mujoco = load("model").mujoco
    try:
        if method == "from_file" and Path(source).suffix not in (".xml", ".urdf"):  # a spec goes by the suffix
            return None, load("model").Model(mujoco.MjModel.from_xml_path(source))
        spec = getattr(mujoco.MjSpec, method)(source)
        return spec, load("model").Model(spec)
    except ValueError as error:
        raise ValueError(f"MuJoCo cannot load {name}: {' '.join(str(error).split())}") from None
