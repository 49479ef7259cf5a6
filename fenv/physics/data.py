"""One simulation's state, and what follows from it."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ..engines import EngineState
from ..struct import static

INPUTS = ("time", "qpos", "qvel", "act", "ctrl", "qfrc_applied", "xfrc_applied", "mocap_pos", "mocap_quat")
DERIVED = ("sensordata", "xpos", "xquat", "xmat", "site_xpos", "site_xmat", "subtree_com")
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
    """The fields of `mujoco.MjData` that a task needs, under the same names. Rotation matrices are 3 x 3.

    `replace` changes the state or an applied force, from `time` to `mocap_quat`. The derived fields, from
    `sensordata` on, follow at the next `step` or `forward`. Once a simulation has `diverged`, its fields are NaN.
    """

    time: jax.Array
    qpos: jax.Array
    qvel: jax.Array
    act: jax.Array
    ctrl: jax.Array
    qfrc_applied: jax.Array
    xfrc_applied: jax.Array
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
    model: Any = static()

    def replace(self, **changes: Any) -> Self:
        if unknown := sorted(set(changes) - set(INPUTS)):
            raise TypeError(f"{unknown[0]} cannot be set. The fields that can are {', '.join(INPUTS)}.")
        return super().replace(**{name: as_field(name, x, getattr(self, name).shape) for name, x in changes.items()})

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


def _part(values: jax.Array, starts: np.ndarray, index: int) -> jax.Array:
    ends = [*starts[1:], None]
    return values[..., starts[index] : ends[index]]


def as_field(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    """`value` in JAX's default float type, so that it needs no new compilation."""
    try:
        array = jnp.asarray(value, jnp.result_type(float))
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {value!r}, but must be an array of shape {shape}.") from None
    if array.shape != shape:
        raise ValueError(
            f"{name} has shape {array.shape}, but this model's is {shape}. If it is a batch, map over it with jax.vmap."
        )
    return array
