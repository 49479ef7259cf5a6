"""The mass and inertia that MuJoCo's compiler gives a body from its geoms."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from .model import Model
from .parameters import Parameters
from .source import UNKNOWN

GEOM_FIELDS = ("geom_size", "geom_pos", "geom_quat")
INERTIAL_FIELDS = ("body_mass", "body_inertia", "body_ipos", "body_iquat")
_JACOBI_SWEEPS = 4
_ROUNDING = 1e-6


@functools.lru_cache(maxsize=16)
def known_bodies(model: Model) -> np.ndarray:
    """The bodies whose inertia comes from their geoms, in the way that `inertials` computes it."""
    mj, source = model.mj, model.source
    mass, density = np.array(source.mass), np.array(source.density)
    is_unknown = np.isin(np.arange(mj.nbody), mj.geom_bodyid[density == UNKNOWN])
    unit_inertia, volume = _solids(np, mj.geom_type, mj.geom_size)
    masses = mass + density * volume
    # The compiler may have raised either to a lower bound. The trace of an inertia is the same along any axes.
    offsets = mj.geom_pos - mj.body_ipos[mj.geom_bodyid]
    traces = masses * (unit_inertia.sum(axis=1) + 2 * (offsets**2).sum(axis=1))
    totals = [np.bincount(mj.geom_bodyid, part, mj.nbody) for part in (masses, traces)]
    agrees = np.isclose(totals, [mj.body_mass, mj.body_inertia.sum(axis=1)], rtol=1e-5, atol=0).all(axis=0)
    return np.flatnonzero(np.array(source.is_from_geoms) & ~is_unknown & agrees & (mj.body_mass > 0)).astype(np.int32)


@functools.partial(jax.jit, static_argnums=0)
def inertials(model: Model, geoms: Parameters) -> Parameters:
    """The `INERTIAL_FIELDS` of the `known_bodies`, with these `GEOM_FIELDS` in place of the file's."""
    mj, bodies = model.mj, known_bodies(model)
    mass, density = np.array(model.source.mass), np.array(model.source.density)
    ids = np.flatnonzero(np.isin(mj.geom_bodyid, bodies) & (mass + density > 0))
    owner = np.searchsorted(bodies, mj.geom_bodyid[ids])
    size, pos, quat = (jnp.asarray(geoms.get(name, getattr(mj, name)))[ids] for name in GEOM_FIELDS)
    quat = quat / jnp.linalg.norm(quat, axis=1, keepdims=True)
    unit_inertia, volume = _solids(jnp, mj.geom_type[ids], size)
    masses = mass[ids] + density[ids] * volume
    inertias = masses[:, None] * unit_inertia
    if len(ids) == len(bodies):  # each has one geom, and takes its frame
        return dict(zip(INERTIAL_FIELDS, (masses, inertias, pos, quat), strict=True))

    def per_body(values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values, owner, len(bodies), indices_are_sorted=True)

    total = per_body(masses)
    centre = per_body(masses[:, None] * pos) / total[:, None]
    axes, offset = jax.vmap(_matrix)(quat), pos - centre[owner]
    own = (axes[:, :, None] * axes[:, None] * inertias[:, None, None]).sum(axis=-1)
    shift = (offset**2).sum(axis=1)[:, None, None] * np.eye(3)[None] - offset[:, :, None] * offset[:, None]
    tensors = per_body(own + masses[:, None, None] * shift)
    _, first, count = np.unique(owner, return_index=True, return_counts=True)
    start = jnp.where(count[:, None] == 1, quat[first], mj.body_iquat[bodies])
    inertia, frame = jax.vmap(_principal_axes)(tensors, start)
    return dict(zip(INERTIAL_FIELDS, (total, inertia, centre, frame), strict=True))


def _solids(numpy: Any, kind: np.ndarray, size: Any) -> tuple[Any, Any]:
    """Each geom's inertia for a mass of 1, and its volume. Any other shape counts as a box."""
    sphere, capsule, ellipsoid, cylinder = (
        kind == int(getattr(mujoco.mjtGeom, f"mjGEOM_{name}"))
        for name in ("SPHERE", "CAPSULE", "ELLIPSOID", "CYLINDER")
    )
    is_rod, is_round = capsule | cylinder, sphere | ellipsoid
    x = size[:, 0]
    y = numpy.where(sphere | is_rod, x, size[:, 1])
    z = numpy.where(sphere, x, numpy.where(is_rod, size[:, 1], size[:, 2]))
    core = numpy.where(is_round, 4 / 3 * np.pi, numpy.where(is_rod, 2 * np.pi, 8)) * x * y * z
    caps = capsule * 4 / 3 * np.pi * x**3
    # The mean of the squared coordinate along each axis.
    across, along = np.select([is_round, is_rod], [5, 4], 3), np.where(is_round, 5, 3)
    of_core = numpy.stack([x**2 / across, y**2 / across, z**2 / along], axis=1)
    of_caps = numpy.stack([x**2 / 5, x**2 / 5, x**2 / 5 + 3 / 4 * x * z + z**2], axis=1)
    share = (caps / numpy.where(capsule, core + caps, 1))[:, None]
    moments = (1 - share) * of_core + share * of_caps
    return moments[:, [1, 0, 0]] + moments[:, [2, 2, 1]], core + caps


def _principal_axes(tensor: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Jacobi's method, from the quaternion `start`. Unlike `eigh`, it keeps axes that are principal already."""

    def seen_from(quat: jax.Array) -> jax.Array:
        axes = _matrix(quat)
        return (axes[:, :, None] * (tensor[:, :, None] * axes[None]).sum(axis=1)[:, None]).sum(axis=0)

    def turn(quat: jax.Array, axis: jax.Array) -> tuple[jax.Array, None]:
        local, i, j = seen_from(quat), (axis + 1) % 3, (axis + 2) % 3
        is_off = jnp.abs(local[i, j]) > _ROUNDING * jnp.trace(tensor)
        gap = jnp.where(is_off, local[i, i] - local[j, j], 1)
        half = jnp.where(is_off, jnp.arctan2(jnp.where(gap < 0, -2, 2) * local[i, j], jnp.abs(gap)) / 4, 0)
        return _product(quat, jnp.append(jnp.cos(half), jnp.sin(half) * (np.arange(3) == axis))), None

    quat = jax.lax.scan(turn, start, jnp.arange(3 * _JACOBI_SWEEPS) % 3)[0]
    quat = quat / jnp.linalg.norm(quat)
    return jnp.diagonal(seen_from(quat)), quat


def _matrix(quat: jax.Array) -> jax.Array:
    w, v = quat[0], quat[1:]
    return (w**2 - (v**2).sum()) * np.eye(3) + 2 * jnp.outer(v, v) + 2 * w * jnp.cross(np.eye(3), v[None])


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.append(a[0] * b[0] - (a[1:] * b[1:]).sum(), a[0] * b[1:] + b[0] * a[1:] + jnp.cross(a[1:], b[1:]))
