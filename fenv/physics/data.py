"""One simulation's state, and what follows from it."""

import copy
import functools
import importlib
import math
from types import ModuleType
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ..checks import is_traced, require_extra, suggest
from ..engines import EngineState
from ..struct import set_fields, static
from .contacts import ContactReading, Contacts

INPUTS = (
    *("time", "qpos", "qvel", "act", "ctrl", "qfrc_applied", "xfrc_applied"),
    *("eq_active", "mocap_pos", "mocap_quat"),
)
DERIVED = ("sensordata", "xpos", "xquat", "xmat", "site_xpos", "site_xmat", "subtree_com")
# The fields that are computed when they are read. One call gives a whole group, and XLA merges equal calls.
KINEMATICS = (
    *("xipos", "xiquat", "ximat", "xanchor", "xaxis", "geom_xpos", "geom_xquat", "geom_xmat", "site_xquat"),
    *("cam_xpos", "cam_xmat", "light_xpos", "light_xdir", "cdof", "cinert", "crb", "cvel", "cdof_dot"),
    *("flexvert_xpos", "flexedge_length", "flexedge_velocity", "ten_length", "ten_velocity"),
    *("actuator_length", "actuator_velocity", "qfrc_bias", "qfrc_passive", "qfrc_spring", "qfrc_damper"),
    *("qfrc_gravcomp", "qfrc_fluid", "qfrc_adhesion"),
)
DYNAMICS = ("actuator_force", "qfrc_actuator", "act_dot", "qfrc_smooth", "qacc_smooth", "qfrc_constraint", "qacc")
FOR_SENSORS = ("cacc", "cfrc_int", "cfrc_ext", "subtree_linvel", "subtree_angmom")  # `mj_forward` may skip these
_GROUP_OF = {name: group for group in (KINEMATICS, DYNAMICS, FOR_SENSORS) for name in group}
LOST_PARAMS = (
    "This Data was last stepped with other parameters set than it was made with, and has no room to carry them out "
    "of jit, vmap or scan. Read this field straight after the step, or set the same parameters before make_data."
)
MAX_VALUE = 1e10  # MuJoCo's own sign of an unstable simulation


class Body(NamedTuple):
    xpos: jax.Array
    xquat: jax.Array
    xmat: jax.Array


class Site(NamedTuple):
    xpos: jax.Array
    xmat: jax.Array


class Joint(NamedTuple):
    qpos: jax.Array
    qvel: jax.Array


class Data(EngineState):
    """The fields of `mujoco.MjData`, under the same names. Rotation matrices are 3 x 3.

    `replace` changes the state or an applied force, from `time` to `mocap_quat`. The derived fields, from
    `sensordata` to `subtree_com`, follow at the next `step` or `forward`. Others, such as `actuator_force` and
    `geom_xpos`, are computed when they are read. Once a simulation has `diverged`, its fields are NaN.

    `replace` also sets mocap poses and `eq_active`, which switches a latch or a suction cup. A simulation whose
    contacts overflow MuJoCo's memory has diverged too, and one line gives the cure. Sparse matrices, and the few fields
    that MJX lacks, are refused by name. On MuJoCo, the fields have these costs:

    - `xpos`, `xquat`, `xmat`, `site_xpos`, `site_xmat`, `subtree_com` and `sensordata` are part of each step. A touch,
      force or acceleration sensor adds a run of the solver.
    - `geom_xpos`, `geom_xmat`, `xipos`, `xanchor`, `cvel`, `ten_length`, `qfrc_bias` and the like take one pass without
      the solver, if any is read.
    - `actuator_force`, `qfrc_actuator`, `qfrc_constraint`, `qacc` and the like take one run of the solver, if any is
      read.
    - `cacc`, `cfrc_int`, `cfrc_ext`, `subtree_linvel` and `subtree_angmom` take one run of the solver on one thread, if
      any is read. Sensors and contacts are quicker.

    The last three kinds are each a pure call, made where the field is read, so `data` carries the model's parameters.
    It has room for those that were set when it was made. If only `step` sets one, read such fields before `data` leaves
    that `jit` or loop. Later they are refused, or NaN under `jit` on MJX.
    """

    time: jax.Array
    qpos: jax.Array
    qvel: jax.Array
    act: jax.Array
    ctrl: jax.Array
    qfrc_applied: jax.Array
    xfrc_applied: jax.Array
    eq_active: jax.Array
    mocap_pos: jax.Array
    mocap_quat: jax.Array

    sensordata: jax.Array
    xpos: jax.Array
    xquat: jax.Array
    xmat: jax.Array
    site_xpos: jax.Array
    site_xmat: jax.Array
    subtree_com: jax.Array

    # On MuJoCo, the float64 bits of its whole integration state. On MJX, the solver's warm start.
    internal: jax.Array
    contact_rows: jax.Array  # means over the last step's substeps
    # The parameters of the last step, end to end. A scan fixes `layout`, so if it set others than these, they are NaN.
    packed_params: jax.Array
    layout: tuple[tuple[str, tuple[int, ...]], ...] = static()
    model: Any = static()
    contacts: Contacts = static()

    def replace(self, **changes: Any) -> Self:
        if unknown := sorted(set(changes) - set(INPUTS)):
            raise TypeError(f"{unknown[0]} cannot be set. The fields that can are {', '.join(INPUTS)}.")
        changes = {name: as_field(name, value, getattr(self, name).shape) for name, value in changes.items()}
        return self._with(**changes)

    def contact(self, name: str) -> ContactReading:
        """For each part of a `Contact`: whether it was `found` in any substep of the last step, and the `force` on it.

        That is the sum over its contacts, in the world's frame, and the mean over the substeps.

        After `make_data` or `forward`, both are those of that instant.
        """
        rows = self.contact_rows[..., self.contacts.place_of(name), :]
        return ContactReading(rows[..., 0] > 0, rows[..., 1:])

    def body(self, name: str) -> Body:
        index = self.model.find("body", name)
        return Body(self.xpos[..., index, :], self.xquat[..., index, :], self.xmat[..., index, :, :])

    def site(self, name: str) -> Site:
        index = self.model.find("site", name)
        return Site(self.site_xpos[..., index, :], self.site_xmat[..., index, :, :])

    def joint(self, name: str) -> Joint:
        index = self.model.find("joint", name)
        mj = self.model.mj
        return Joint(_part(self.qpos, mj.jnt_qposadr, index), _part(self.qvel, mj.jnt_dofadr, index))

    def sensor(self, name: str) -> jax.Array:
        return _part(self.sensordata, self.model.mj.sensor_adr, self.model.find("sensor", name))

    def shaped_like(self, other: Self) -> Self:
        if self.layout == other.layout:
            return self
        return self._with(layout=other.layout, packed_params=jnp.full_like(other.packed_params, jnp.nan))

    @property
    def engine(self) -> str:
        return "mujoco" if self.internal.dtype == np.uint32 else "mjx"

    def __getattr__(self, name: str) -> jax.Array:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _GROUP_OF:
            known = [*INPUTS, *DERIVED, *_GROUP_OF]
            raise AttributeError(f"Data does not give {name!r}.{suggest(name, known)} It gives {', '.join(known)}.")
        read = functools.partial(load(f"on_{self.engine}").read, names=_GROUP_OF[name])
        for _ in range(jnp.ndim(self.time)):
            read = jax.vmap(read)
        fields = read(self._params(), self)
        if name not in fields:
            cure = "Use engine='mujoco'." if self.engine == "mjx" else "It needs a newer MuJoCo."
            raise AttributeError(f"The engine {self.engine!r} does not compute {name}. {cure}")
        return fields[name]

    def _params(self) -> dict[str, jax.Array]:
        if "_stepped_with" in vars(self):
            return vars(self)["_stepped_with"]
        packed = self.packed_params
        if not is_traced(packed, self.diverged) and (np.isnan(packed).any(axis=-1) & ~np.asarray(self.diverged)).any():
            raise ValueError(LOST_PARAMS)
        parts = jnp.split(packed, np.cumsum([math.prod(shape) for _, shape in self.layout])[:-1], axis=-1)
        return {path: x.reshape(*x.shape[:-1], *shape) for (path, shape), x in zip(self.layout, parts, strict=True)}

    def _with(self, **fields: Any) -> Self:
        set_fields(changed := copy.copy(self), **fields)
        return changed


def layout_of(params: dict[str, jax.Array]) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple((path, params[path].shape) for path in sorted(params))


def packed(params: dict[str, jax.Array], data: Data) -> jax.Array:
    """`params`, as `data` carries them."""
    if layout_of(params) != data.layout:
        return jnp.full_like(data.packed_params, jnp.nan)
    return jnp.concatenate([params[path].ravel() for path, _ in data.layout], dtype=data.packed_params.dtype)


def remembering(params: dict[str, jax.Array], data: Data) -> Data:
    """Until JAX rebuilds `data`, it has the parameters themselves, whether or not they fit its layout."""
    return data._with(_stepped_with=params)


def field_of(source: Any, name: str) -> jax.Array:
    """A field of a `mujoco.MjData`, in the type and shape that it has in `Data`."""
    value = jnp.array(getattr(source, name), _type_of(name))
    return value.reshape(-1, 3, 3) if name.endswith(("xmat", "ximat")) else value


def _type_of(name: str) -> Any:
    return bool if name == "eq_active" else jnp.result_type(float)


@functools.cache
def load(module: str) -> ModuleType:
    """MuJoCo is optional, and MJX takes a second to import, so each waits for its first use."""
    require_extra("mujoco", "mujoco")
    return importlib.import_module(f".{module}", __package__)


def _part(values: jax.Array, starts: np.ndarray, index: int) -> jax.Array:
    ends = [*starts[1:], None]
    return values[..., starts[index] : ends[index]]


def as_field(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    """`value` in the field's own type, so that it needs no new compilation."""
    try:
        array = jnp.asarray(value, _type_of(name))
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {value!r}, but must be an array of shape {shape}.") from None
    if array.shape != shape:
        raise ValueError(
            f"{name} has shape {array.shape}, but this model's is {shape}. If it is a batch, map over it with jax.vmap."
        )
    return array
