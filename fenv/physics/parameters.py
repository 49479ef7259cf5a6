"""What MuJoCo's compiler would make of changed parameters, beyond `mj_setConst`. Both engines start from here.

Parameters go by their paths in `mujoco.MjModel`, such as `body_mass` and `opt.gravity`.
"""

import copy
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

Parameters = dict[str, jax.Array]
UNSET_LENGTH = -1.0  # of a tendon's spring, which then rests at its length in `qpos_spring`
_UNBOUNDED = 1e10
_UNIT_VECTORS = ("body_quat", "body_iquat", "geom_quat", "site_quat", "cam_quat", "jnt_axis")
GEOMETRY = {"body_pos", "body_quat", "jnt_pos", "jnt_axis", "site_pos", "qpos0", "qpos_spring", "wrap_prm"}
TERRAIN = ("hfield_data", "hfield_size")
LIMITS = {
    *("jnt_range", "jnt_actfrcrange", "tendon_range", "tendon_actfrcrange"),
    *("actuator_ctrlrange", "actuator_forcerange", "actuator_actrange"),
}


def value_at(model: Any, path: str) -> np.ndarray:
    return np.asarray(functools.reduce(getattr, path.split("."), model))


def subtrees(model: Any) -> np.ndarray:
    """Row `i` marks body `i` and all that hang from it."""
    members = np.eye(model.nbody, dtype=bool)
    for body in range(model.nbody - 1, 0, -1):  # parents come first
        members[model.body_parentid[body]] |= members[body]
    return members


def with_limits_on(model: Any, paths: Collection[str]) -> Any:
    """A copy that obeys each range among `paths`, also where the file gives none."""
    model = copy.copy(model)
    is_scalar = model.jnt_type >= int(mujoco.mjtJoint.mjJNT_SLIDE)
    can_have = {
        "jnt_range": model.jnt_type != int(mujoco.mjtJoint.mjJNT_FREE),
        "jnt_actfrcrange": is_scalar,
        "actuator_actrange": model.actuator_actnum > 0,
    }
    for path in LIMITS.intersection(paths):
        is_unset = ~getattr(model, path).any(axis=1)  # a range that is set but off was turned off on purpose
        getattr(model, path.replace("range", "limited"))[is_unset & can_have.get(path, True)] = True
    return model


def as_compiled(model: Any, given: Parameters) -> Parameters:
    """`given` for `with_limits_on(model)`, and the other fields that follow from it."""
    values = dict(given)
    for path in sorted(given.keys() & _UNIT_VECTORS):
        unit = given[path] / jnp.linalg.norm(given[path], axis=1, keepdims=True)
        values[path] = jnp.where(_differs(given[path], getattr(model, path)), unit, given[path])
    for path in sorted(given.keys() & LIMITS):
        values[path] = jnp.where(given[path].any(axis=1, keepdims=True), given[path], _UNBOUNDED * np.array([[-1, 1]]))
    if given.keys() & {"body_pos", "body_quat"}:
        for path in sorted({"qpos0", "qpos_spring"} - given.keys()):
            values[path] = _moved_free_bodies(model, values, getattr(model, path))
    if "eq_data" in given:
        values["eq_data"] = _keeping_given_welds(model, given["eq_data"])
    if model.ntendon and (given.keys() & GEOMETRY or changes_wrapped_geoms(model, given)):
        values |= _unset_springs(model, values)
    return values


def changes_wrapped_geoms(model: Any, paths: Collection[str]) -> bool:
    """Whether these parameters may move or resize a geom that a tendon runs around."""
    has_wraps = (model.wrap_type > int(mujoco.mjtWrap.mjWRAP_SITE)).any()
    return bool(has_wraps) and any(path in paths for path in ("geom_size", "geom_pos", "geom_quat"))


def start_of(model: Any, given: Parameters, start: mujoco.MjData) -> Parameters:
    """The `qpos` and mocap poses of `start`, in which a body that is where the file puts it moves with the body."""
    if not given.keys() & {"body_pos", "body_quat"}:
        return {}
    values = as_compiled(model, given)
    moved = {}
    if np.array_equal(start.qpos, model.qpos0):
        moved["qpos"] = values["qpos0"]
    bodies = np.flatnonzero(model.body_mocapid >= 0)
    for field, path in {"mocap_pos": "body_pos", "mocap_quat": "body_quat"}.items():
        if path in values:
            own = getattr(start, field)
            moved[field] = jnp.where(_differs(own, getattr(model, path)[bodies]), own, values[path][bodies])
    return moved


def _differs(rows: Any, defaults: np.ndarray) -> Any:
    return (rows != defaults.astype(rows.dtype)).any(axis=1, keepdims=True)


def _moved_free_bodies(model: Any, values: Parameters, qpos: np.ndarray) -> jax.Array:
    is_free = model.jnt_type == int(mujoco.mjtJoint.mjJNT_FREE)
    poses = jnp.concatenate([values.get(path, getattr(model, path)) for path in ("body_pos", "body_quat")], axis=1)
    places = model.jnt_qposadr[is_free, None] + np.arange(7)
    return jnp.asarray(qpos).at[places].set(poses[model.jnt_bodyid[is_free]])


def _keeping_given_welds(model: Any, eq_data: jax.Array) -> jax.Array:
    """`mj_setConst` overwrites the pose of a weld that has none in the file, which the last number marks."""
    is_given = _differs(eq_data[:, 3:10], model.eq_data[:, 3:10])[:, 0] & eq_data[:, 6:10].any(axis=1)
    return jnp.asarray(eq_data).at[:, 11].multiply(~is_given)


def _unset_springs(model: Any, values: Parameters) -> Parameters:
    """A spring's length that the file leaves out follows the geometry, so it is unset again."""
    data, default = mujoco.MjData(model), model.tendon_lengthspring
    data.qpos = model.qpos_spring
    mujoco.mj_fwdPosition(model, data)
    was_derived = np.isclose(data.ten_length[:, None], default).all(axis=1, keepdims=True)
    if not was_derived.any():
        return {}
    value = jnp.asarray(values.get("tendon_lengthspring", default))
    return {"tendon_lengthspring": jnp.where(was_derived & ~_differs(value, default), UNSET_LENGTH, value)}
