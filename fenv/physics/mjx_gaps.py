"""What MJX leaves out of a model, or computes in another way than MuJoCo."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np
from mujoco import mjx
from mujoco.mjx._src.collision_driver import geom_pairs

from .mjx_model import FLUID, SWITCHED, has_constraints
from .model import FIXED_FIELDS, Model, float_fields
from .parameters import changes_wrapped_geoms, value_at

# Any other float field counts as left out, so that a newer MuJoCo's features do too.
_FOLLOWED = re.compile(
    r"actuator_(actrange|biasprm|ctrlrange|dynprm|forcerange|gainprm|gear|lengthrange)"
    r"|body_(gravcomp|inertia|ipos|iquat|mass|pos|quat)|cam_(fovy|pos|quat)|site_(pos|quat)|qpos_spring"
    r"|dof_(armature|damping|frictionloss|solimp|solref)|eq_(data|solimp|solref)"
    r"|(geom|pair)_(friction|margin|solimp|solmix|solref|solreffriction)|geom_(pos|quat|size)"
    r"|jnt_(actfrcrange|axis|margin|pos|range|solimp|solref|stiffness)"
    r"|tendon_(actfrcrange|armature|damping|frictionloss|lengthspring|margin|range|sol(imp|ref)_(fri|lim)|stiffness)"
    r"|opt\.(density|gravity|impratio|ls_tolerance|magnetic|timestep|tolerance|viscosity|wind)"
)
# MJX reads the file's values, but cannot trace others.
_FOLLOWED_AS_LOADED = re.compile(r"sensor_cutoff|site_size|wrap_prm")
# These move nothing in a model that has no other gap.
NO_EFFECT = re.compile(
    r"\w+_user|light_\w+|cam_ipd|tendon_width|numeric_data|tuple_objprm|sensor_noise|actuator_cranklength"
    r"|opt\.(o_\w+|(ccd|noslip|sleep)_tolerance)"
)
_SWITCHES = ("actuator_actearly", "npluginstate", "nplugin", "nhistory", "opt.noslip_iterations", "opt.disableactuator")
_ENOUGH_ITERATIONS, _ENOUGH_LINE_SEARCH = 50, 10
_EXACT_CONTACTS = {
    *(("plane", other) for other in ("sphere", "capsule", "ellipsoid", "cylinder", "box")),
    *(("sphere", other) for other in ("sphere", "capsule", "box")),
    ("capsule", "capsule"),
}


def follows(path: str) -> bool:
    """Whether MJX can take any value of this parameter."""
    return bool(_FOLLOWED.fullmatch(path) or NO_EFFECT.fullmatch(path))


@functools.lru_cache(maxsize=64)
def first_gap(model: Model, paths: frozenset[str]) -> str | None:
    """What keeps MJX from simulating `model` as MuJoCo does, whatever values these parameters take."""
    return next(_gaps(model.mj, paths), None)


def _gaps(mj: Any, paths: frozenset[str]) -> Iterator[str]:
    yield from (f"a change of {path}" for path in sorted(paths) if not follows(path))
    if changes_wrapped_geoms(mj, paths):  # MJX decides as it loads on which side a tendon passes
        yield "a change of geoms in a model whose tendons wrap around some"
    is_simple_joint = mj.body_simple[mj.jnt_bodyid] * (mj.jnt_type != int(mujoco.mjtJoint.mjJNT_FREE)) > 0
    if paths & {"jnt_pos", "jnt_axis"} and (mj.body_dofnum[mj.jnt_bodyid[is_simple_joint]] > 1).any():
        yield "a change of joints in a model with a simple body"  # it would drop terms of the mass matrix
    yield from _left_out_fields(mj)
    yield from _contact_gaps(mj, paths)
    yield from _solver_gaps(mj, paths)
    for kind in {"rangefinder", "camprojection", "tactile"} & _words(mujoco.mjtSensor, mj.sensor_type):
        yield f"a {kind} sensor"
    integrator = _word(mujoco.mjtIntegrator, mj.opt.integrator)
    if integrator == "implicitfast":
        yield from (f"the implicitfast integrator with {gap}" for gap in _implicit_gaps(mj, paths))
    elif integrator not in ("euler", "rk4"):
        yield f"the {integrator} integrator"
    for kind in {"connect", "weld"} & _words(mujoco.mjtEq, mj.eq_type):
        yield f"a {kind} equality"
    if mj.nu != len(mj.actuator_gear):
        yield "an actuator with several inputs"
    flags = mujoco.mjtDisableBit
    if bool(mj.opt.disableflags & flags.mjDSBL_SPRING) != bool(mj.opt.disableflags & flags.mjDSBL_DAMPER):
        yield "a model with only one of the flags spring and damper off"
    try:
        mjx.put_model(mj, impl="jax")
    except NotImplementedError as error:
        yield f"this model ({str(error).rstrip('.')})"


def _left_out_fields(mj: Any) -> Iterator[str]:
    for path, value in float_fields(mj).items():
        is_known = follows(path) or _FOLLOWED_AS_LOADED.fullmatch(path) or FIXED_FIELDS.fullmatch(path)
        if value.any() and not is_known:
            yield path
    yield from (path for path in _SWITCHES if value_at(mj, path).any())


def _solver_gaps(mj: Any, paths: frozenset[str]) -> Iterator[str]:
    """The engines search in different ways, and agree only where the search has converged."""
    if not (has_constraints(mj) or SWITCHED & paths) or mj.opt.iterations >= _ENOUGH_ITERATIONS:
        return
    if mj.opt.ls_iterations < _ENOUGH_LINE_SEARCH:
        yield f"a solver with ls_iterations below {_ENOUGH_LINE_SEARCH}"
    if mj.opt.solver == mujoco.mjtSolver.mjSOL_CG:
        yield f"a CG solver with iterations below {_ENOUGH_ITERATIONS}"


def _contact_gaps(mj: Any, paths: frozenset[str]) -> Iterator[str]:
    if mj.opt.disableflags & (mujoco.mjtDisableBit.mjDSBL_CONTACT | mujoco.mjtDisableBit.mjDSBL_CONSTRAINT):
        return
    for *geoms, pair in geom_pairs(mj):
        first, second = (_word(mujoco.mjtGeom, kind) for kind in mj.geom_type[geoms])
        names = " and ".join(str(mj.geom(one).name or one) for one in geoms)
        if (first, second) not in _EXACT_CONTACTS:
            yield f"contacts of {first} with {second} (geoms {names})"
        path, rows = ("geom_margin", geoms) if pair < 0 else ("pair_margin", pair)
        if (first, second) == ("sphere", "box") and (path in paths or getattr(mj, path)[rows].any()):
            yield f"a margin between a sphere and a box (geoms {names})"
    for cap in ("max_contact_points", "max_geom_pairs"):
        if mujoco.mj_name2id(mj, mujoco.mjtObj.mjOBJ_NUMERIC, cap) >= 0:
            yield f"a model with {cap}, which MuJoCo ignores"


def _implicit_gaps(mj: Any, paths: frozenset[str]) -> Iterator[str]:
    """MuJoCo's derivative of the forces has more terms."""
    has_velocity_term = (mj.actuator_biastype != 0) | (mj.actuator_gaintype != 0)
    if (has_velocity_term & (mj.actuator_forcelimited | ("actuator_forcerange" in paths))).any():
        yield "a servo's forcerange"
    is_plain = (mj.actuator_gaintype == 0) & (mj.actuator_trntype == int(mujoco.mjtTrn.mjTRN_JOINT))
    if mj.ntendon or (has_velocity_term & ~is_plain).any():
        yield "tendons, muscles or servos that are not on a joint"
    free_bodies = mj.jnt_bodyid[mj.jnt_type == int(mujoco.mjtJoint.mjJNT_FREE)]
    if (mj.tree_dofnum[mj.body_treeid[free_bodies]] == 6).any():
        yield "a loose rigid body"
    if FLUID & paths:
        yield "a fluid"


def _word(enumeration: Any, value: int) -> str:
    """As the MJCF writes it."""
    return enumeration(int(value)).name.partition("_")[2].lower()


def _words(enumeration: Any, values: np.ndarray) -> set[str]:
    return {_word(enumeration, value) for value in values}
