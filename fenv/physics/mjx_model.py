"""MJX's model with changed parameters. MJX itself fixes its switches as it loads one, and derives no constant again."""

import copy
import functools
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx
from mujoco.mjx._src import constraint, smooth

from ..struct import partition
from .parameters import LIMITS, UNSET_LENGTH, Parameters, subtrees, with_limits_on

_TINY = 1e-15
# MJX leaves out each of these effects unless the model that it loads has some.
_SWITCHES = ("dof_frictionloss", "tendon_frictionloss", "body_gravcomp")
FLUID = {"opt.density", "opt.viscosity", "opt.wind"}
SWITCHED = {*_SWITCHES, *FLUID, *LIMITS}
_IMPEDANCES = {"dof_frictionloss": "dof_solimp", "tendon_frictionloss": "tendon_solimp_fri"}
_SET_CONSTANTS = {
    *("body_mass", "body_inertia", "body_ipos", "body_iquat", "body_pos", "body_quat", "jnt_pos", "jnt_axis"),
    *("site_pos", "site_quat", "qpos0", "qpos_spring", "dof_armature", "tendon_armature", "tendon_lengthspring"),
    "actuator_gear",
}


def has_constraints(model: Any) -> bool:
    return constraint.make_efc_type(model).size > 0


@functools.lru_cache(maxsize=16)
def put_with_switches_on(mj: Any, paths: frozenset[str], _dtype: Any) -> tuple[Any, Any, Any]:
    """A copy of `mj` that has whatever any values of these parameters need, and MJX's model and blank data for it."""
    mj = with_limits_on(mj, paths)
    for path in paths.intersection(_SWITCHES):
        getattr(mj, path)[getattr(mj, path) == 0] = _TINY
    if FLUID & paths:
        mj.opt.viscosity = mj.opt.viscosity or _TINY
    mujoco.mj_setConst(mj, mujoco.MjData(mj))
    return mj, *_put(mj)


def _put(mj: Any) -> tuple[Any, Any]:
    with jax.ensure_compile_time_eval():
        return mjx.put_model(mj, impl="jax"), mjx.make_data(mj, impl="jax")


def with_parameters(model: Any, mj: Any, values: Parameters) -> Any:
    """MJX's `model` of `mj`, with the `values` of `as_compiled` and the constants that follow from them."""
    inputs, others = partition(values, _SET_CONSTANTS)
    if inputs:
        skeleton, blank = _skeleton(mj, jnp.result_type(float))
        inputs |= _constants(mj, skeleton.tree_replace(inputs), blank)
    return model.tree_replace({path: value for path, value in (inputs | others).items() if value.size})


@functools.lru_cache(maxsize=16)
def _skeleton(mj: Any, _dtype: Any) -> tuple[Any, Any]:
    """MJX's model and data to derive constants on. Without contacts and sensors, JAX takes what else needs Warp."""
    bare = copy.copy(mj)
    bare.geom_contype[:] = bare.geom_conaffinity[:] = 0
    bare.sensor_type[:] = mujoco.mjtSensor.mjSENS_CLOCK
    bare.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONSTRAINT
    return _put(bare)


def without_idle_rows(mj: Any, values: Parameters) -> Parameters:
    """MJX takes a friction row with no friction for an equality. The least impedance keeps it from the solver too."""
    values = dict(values)
    for path, impedance_path in _IMPEDANCES.items():
        if path in values:
            impedance = jnp.asarray(values.get(impedance_path, getattr(mj, impedance_path)))
            values[impedance_path] = jnp.where(values[path][:, None] > 0, impedance, impedance.at[:, :2].set(0))
            values[path] = jnp.maximum(values[path], _TINY)
    return values


def _constants(mj: Any, model: Any, blank: Any) -> Parameters:
    """Those that MJX reads, of all that `mj_setConst` derives."""
    constants = {"body_subtreemass": subtrees(mj) @ model.body_mass}
    if not mj.nv:
        return constants
    model = model.replace(**constants)
    data = _posed(mj, model, blank, model.qpos0)
    data = mjx.transmission(model, mjx.factor_m(model, mjx.tendon_armature(model, mjx.crb(model, data))))
    inverse = jax.vmap(lambda force: smooth.solve_m(model, data, force))(jnp.eye(mj.nv))

    def weights(jacobians: jax.Array) -> jax.Array:
        return jnp.sum(jacobians @ inverse * jacobians, axis=-1)

    jacobians = jax.vmap(lambda point, body: jnp.stack(mjx.jac(model, data, point, body)))(
        data.xipos, np.arange(mj.nbody)
    )
    body_weights = weights(jacobians.swapaxes(-1, -2)).mean(axis=-1)
    # MuJoCo takes the weight of a body that only slides from its mass alone.
    slides = mj.body_simple == 2
    by_mass = 1 / jnp.where(slides, model.body_mass, 1)
    spring_length = _posed(mj, model, blank, model.qpos_spring).ten_length[:, None]
    is_unset = (model.tendon_lengthspring == UNSET_LENGTH).all(axis=1, keepdims=True)
    moment = data._impl.actuator_moment
    return constants | {
        "body_invweight0": jnp.where(slides[:, None], by_mass[:, None] * np.array([1, 0]), body_weights),
        "dof_invweight0": jnp.where(slides[mj.dof_bodyid], by_mass[mj.dof_bodyid], _dof_means(mj) @ jnp.diag(inverse)),
        "tendon_invweight0": weights(data._impl.ten_J),
        "tendon_length0": data.ten_length,
        "tendon_lengthspring": jnp.where(is_unset, spring_length, model.tendon_lengthspring),
        "actuator_acc0": jnp.sqrt(jnp.sum((moment @ inverse) ** 2, axis=1) + _TINY),
    }


def _posed(mj: Any, model: Any, blank: Any, qpos: jax.Array) -> Any:
    mocap = np.flatnonzero(mj.body_mocapid >= 0)
    data = blank.replace(qpos=qpos, mocap_pos=model.body_pos[mocap], mocap_quat=model.body_quat[mocap])
    return mjx.tendon(model, mjx.com_pos(model, mjx.kinematics(model, data)))


def _dof_means(mj: Any) -> np.ndarray:
    """Averages over the three axes of a ball joint, and over each half of a free joint."""
    first = mj.jnt_dofadr[mj.dof_jntid]
    group = first + (np.arange(mj.nv) - first) // 3 * 3
    together = group[:, None] == group
    return together / together.sum(axis=1, keepdims=True)
