"""`MuJoCo.replace`: parameters by name, and what else the same edit of the file would change."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from ..checks import is_traced
from ..struct import partition
from . import refusals
from .data import as_field
from .inertia import GEOM_FIELDS, INERTIAL_FIELDS, inertials, known_bodies
from .model import GAINS, Model
from .parameters import Parameters
from .refusals import refuse
from .servos import SERVO_FIELDS, with_gains, with_inherited_ranges

# How many of a primitive's sizes count. A plane may have zeros, and other shapes take their size from an asset.
_SIZES = {"PLANE": 0, "SPHERE": 1, "CAPSULE": 2, "CYLINDER": 2, "ELLIPSOID": 3, "BOX": 3}
_NUM_SIZES = {int(getattr(mujoco.mjtGeom, f"mjGEOM_{kind}")): count for kind, count in _SIZES.items()}
_BODY_FIELDS = {*GEOM_FIELDS, *INERTIAL_FIELDS}
_NOISE = {"body_ipos": 1e-6, "body_iquat": 1e-3}  # by which two programs may differ in computing these


def changed(model: Model, params: Parameters, changes: Mapping[str, Any]) -> Parameters:
    """`params` after `changes`. Both go by name, so options may lack their `opt.`."""
    names = (path.removeprefix("opt.") for path in changes)
    given = {name: _as_parameter(model, name, value) for name, value in zip(names, changes.values(), strict=True)}
    gains, given = partition(given, GAINS)
    if gains and (both := sorted(given.keys() & SERVO_FIELDS)):
        raise ValueError(f"{min(gains)} sets a part of {both[0]}, so they cannot be given together. Leave one out.")
    if gains:
        given |= with_gains(model, _values(model, params, SERVO_FIELDS), gains)
    if given.keys() & {"jnt_range", "tendon_range"} and any(model.source.inheritrange):
        given = with_inherited_ranges(model, params, given) | given
    if "hfield_data" in given:
        given["hfield_data"] = _normalised(model, given["hfield_data"])
    if "hfield_size" in given:
        given["hfield_size"] = refuse((given["hfield_size"] <= 0).any(axis=1), given["hfield_size"])
    if given.keys() & GEOM_FIELDS:
        given |= _with_inertials(model, partition(params, _BODY_FIELDS)[0], partition(given, _BODY_FIELDS)[0])
    for name in given.keys() & {"body_ipos", "body_iquat"}:
        given[name] = refuse(_leaves_simple_body(model.mj, given[name]), given[name])
    for name, value in sorted(given.items(), reverse=True):  # a geom's own fault comes before its body's
        if name in refusals.PATHS and not is_traced(value):
            refusals.raise_if_refused(model.mj, name, np.asarray(value))
    return params | given


def _as_parameter(model: Model, name: str, value: Any) -> jax.Array:
    model.check_parameter(name)
    mj = model.mj
    shape = mj.actuator_biasprm.shape[:1] if name in GAINS else model.default(name).shape
    is_number = isinstance(value, int | float) or getattr(value, "shape", None) == ()
    if is_number and name == "hfield_data":
        raise ValueError(
            "hfield_data is one number, which would give flat ground. Give each point a height: for RandomizePhysics, "
            "the range (np.zeros((nrow, ncol)), np.ones((nrow, ncol)))."
        )
    if is_number and name != "gravity":
        value = jnp.full(shape, value)
    elif name == "hfield_data" and mj.nhfield == 1 and np.ndim(value) == 2:
        value = as_field(name, value, (int(mj.hfield_nrow[0]), int(mj.hfield_ncol[0]))).ravel()
    return as_field(name, value, shape)


def _values(model: Model, params: Parameters, names: tuple[str, ...]) -> Parameters:
    return {name: jnp.asarray(params.get(name, model.default(name)), jnp.result_type(float)) for name in names}


@functools.partial(jax.jit, static_argnums=0)
def _normalised(model: Model, elevations: jax.Array) -> jax.Array:
    """Each height field runs from 0 to 1, as the compiler has it. `hfield_size` gives its height."""
    above = [part - part.min() for part in jnp.split(elevations, model.mj.hfield_adr[1:])]
    return jnp.concatenate([part / jnp.where(part.max() > 0, part.max(), 1) for part in above])


@functools.partial(jax.jit, static_argnums=0)
def _with_inertials(model: Model, before: Parameters, given: Parameters) -> Parameters:
    """`given`, which has some of the `GEOM_FIELDS`, and the `INERTIAL_FIELDS` that follow from it."""
    mj, result = model.mj, dict(given)
    if "geom_size" in given:
        result["geom_size"] = refuse(_has_bad_size(mj, given["geom_size"]), given["geom_size"])
    if known_bodies(model).size:
        result = _followed(model, before, given) | result
    if (geoms := _geoms_of_unknown_mass(model)).size:
        old = _values(model, before, GEOM_FIELDS)
        has_moved = sum(_differs(given[name], old[name])[geoms] for name in given.keys() & GEOM_FIELDS)
        is_stale = jnp.zeros(mj.nbody).at[mj.geom_bodyid[geoms]].add(has_moved) > 0
        for name, value in _values(model, before | result, ("body_mass", "body_inertia")).items():
            result[name] = value if name in given else refuse(is_stale, value)
    return result


def _followed(model: Model, before: Parameters, given: Parameters) -> Parameters:
    """The `INERTIAL_FIELDS` for the `given` geoms. A value that the user has set before stays."""
    mj, bodies = model.mj, known_bodies(model)
    geoms = partition(before, GEOM_FIELDS)[0]
    old = inertials(model, geoms) if geoms else {name: getattr(mj, name)[bodies] for name in INERTIAL_FIELDS}
    new = inertials(model, geoms | partition(given, GEOM_FIELDS)[0])
    values = _values(model, before, INERTIAL_FIELDS)
    for name, value in values.items():
        was_set = _differs(value[bodies], old[name], _NOISE.get(name, 0)).reshape(-1, *(1,) * (value.ndim - 1))
        values[name] = value.at[bodies].set(jnp.where(was_set, value[bodies], new[name]))
    return values


def _leaves_simple_body(mj: Any, frame: jax.Array) -> jax.Array:
    """A simple body's mass matrix has no room for the terms that a moved or turned inertial frame adds."""
    return (mj.body_simple > 0) & (mj.body_dofnum > 0) & (jnp.abs(frame[:, -3:]) > 1e-6).any(axis=1)


def _geoms_of_unknown_mass(model: Model) -> np.ndarray:
    """Those that may add to the inertia of a body that moves, in a way that cannot be followed."""
    mj, source = model.mj, model.source
    is_unknown = np.array(source.is_from_geoms) & (mj.body_treeid >= 0)
    is_unknown[known_bodies(model)] = False
    return np.flatnonzero(is_unknown[mj.geom_bodyid] & (np.add(source.mass, source.density) != 0))


def _has_bad_size(mj: Any, size: jax.Array) -> jax.Array:
    counts = np.array([_NUM_SIZES.get(kind, -1) for kind in mj.geom_type.tolist()])
    is_empty = ((np.arange(3) < counts[:, None]) & (size <= 0)).any(axis=1)
    return jnp.where(counts < 0, _differs(size, mj.geom_size), is_empty)


def _differs(rows: jax.Array, others: Any, noise: float = 0) -> jax.Array:
    """By more than float32's rounding."""
    rows, others = rows.reshape(len(rows), -1), others.reshape(len(rows), -1)
    return jnp.abs(rows - others).max(axis=1) > 1e-5 * jnp.abs(others).max(axis=1) + noise
