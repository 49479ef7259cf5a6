"""The same step on MJX, which XLA compiles for any device, and which has gradients."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx
from mujoco.mjx._src import collision_driver, support
from mujoco.mjx._src.ray import ray_geom

from .contacts import WIDTH, Contacts
from .data import DERIVED, FOR_SENSORS, INPUTS, MAX_VALUE, Data, packed
from .mjx_colliders import COLLIDERS
from .mjx_gaps import NO_EFFECT
from .mjx_model import put_with_switches_on, with_parameters, without_idle_rows
from .numerics import physics_numerics
from .parameters import Parameters, as_compiled

_UNFILLED = {"qfrc_fluid"}  # MJX has the field, and leaves it at zero
_RAY_SHAPES = ("plane", "sphere", "capsule", "ellipsoid", "box")


def initial_internal(mj: Any, *_: Any) -> jax.Array:
    return jnp.zeros(mj.nv)


@contextlib.contextmanager
def _loaded(params: Parameters, data: Data) -> Iterator[tuple[Any, Any]]:
    """MJX's model and data, and the numerics to trace them with."""
    mj = data.model.mj
    with physics_numerics(), mock.patch.dict(collision_driver._COLLISION_FUNC, COLLIDERS):
        values = as_compiled(mj, {path: value for path, value in params.items() if not NO_EFFECT.fullmatch(path)})
        _, model, blank = put_with_switches_on(mj, frozenset(values), jnp.result_type(float))
        state = {name: getattr(data, name) for name in INPUTS} | {"qacc_warmstart": data.internal}
        yield with_parameters(model, mj, without_idle_rows(mj, values)), blank.replace(**state)


@functools.partial(jax.jit, static_argnums=2)
def advance(params: Parameters, data: Data, substeps: int) -> Data:
    with _loaded(params, data) as (model, start):

        def substep(state: dict[str, jax.Array], _: None) -> tuple[dict[str, jax.Array], jax.Array]:
            stepped = solved = mjx.step(model, start.replace(**state))
            if data.contacts.rows and model.opt.integrator == mjx.IntegratorType.RK4:  # it keeps its last stage's
                solved = mjx.forward(model, start.replace(**state))
            return {name: getattr(stepped, name) for name in state}, _contact_rows(model, solved, data.contacts)

        state = {name: getattr(start, name) for name in (*INPUTS, "qacc_warmstart")}
        if substeps:
            state, rows = jax.lax.scan(substep, state, length=substeps)
        # XLA drops the solver from this if no sensor needs it.
        current = mjx.forward(model, start.replace(**state))
        if data.model.needs_forces:  # before MJX 4.2, `forward` leaves these out of a model that has no constraints
            current = mjx.sensor_acc(model, current)
        contact_rows = rows.mean(axis=0) if substeps else _contact_rows(model, current, data.contacts)

    eq_active, internal = state.pop("eq_active"), state["qacc_warmstart"]
    diverged = data.diverged | ~jnp.all(jnp.array([jnp.all(jnp.abs(x) <= MAX_VALUE) for x in state.values()]))
    fields = {name: state[name] for name in state.keys() & INPUTS} | {name: getattr(current, name) for name in DERIVED}
    fields = {
        name: jnp.where(diverged, jnp.nan, value.reshape(getattr(data, name).shape))
        for name, value in sorted((fields | {"contact_rows": contact_rows}).items())
    }
    others = {"diverged": diverged, "eq_active": eq_active, "internal": internal, "packed_params": packed(params, data)}
    return dataclasses.replace(data, **fields, **others)


def _contact_rows(model: Any, solved: Any, contacts: Contacts) -> jax.Array:
    """For each row, how many contacts it has, and their force on its first side."""
    contact = solved._impl.contact
    if not contacts.rows or not contact.dim.size:
        return jnp.zeros((len(contacts.rows), WIDTH))
    local = jnp.zeros((contact.dim.size, 3))
    for dim in np.unique(contact.dim):
        wrenches, places = support.contact_force_dim(model, solved, dim)
        local = local.at[places].set(wrenches[:, :3])
    on_second_geom = jnp.einsum("ci,cij->cj", local, contact.frame)

    sides = jnp.array([[np.isin(np.arange(model.ngeom), side.geoms) for side in row] for row in contacts.rows])
    part, other = sides[:, 0, contact.geom], sides[:, 1, contact.geom]  # by row, contact and the contact's geom
    is_match = part & other[..., ::-1] & (contact.dist < contact.includemargin)[:, None]
    signs = is_match @ jnp.array([-1.0, 1.0])
    return jnp.column_stack([is_match.any(axis=2).sum(axis=1), signs @ on_second_geom])


@functools.partial(jax.jit, static_argnames="names")
def read(params: Parameters, data: Data, names: tuple[str, ...]) -> dict[str, jax.Array]:
    """Those of a group of fields that MJX has."""
    with _loaded(params, data) as (model, start):
        current = mjx.forward(model, start)
        if names == FOR_SENSORS:
            current = mjx.subtree_vel(model, mjx.rne_postconstraint(model, current))
    fields = vars(current._impl) | vars(current)
    is_valid = ~data.diverged & jnp.isfinite(params["opt.gravity"]).all()  # lost parameters are NaN
    return {name: jnp.where(is_valid, fields[name], jnp.nan) for name in names if name in fields.keys() - _UNFILLED}


@functools.partial(jax.jit, static_argnums=4)
def ray(params: Parameters, data: Data, origins: jax.Array, directions: jax.Array, geoms: tuple[int, ...]) -> jax.Array:
    """MJX's own `ray` passes through cylinders and height fields, and through any geom that is transparent."""
    types, nearest = data.model.mj.geom_type, jnp.full(len(origins), jnp.inf)
    with _loaded(params, data) as (model, start):
        posed = mjx.kinematics(model, start)
        for kind in np.unique(types[list(geoms)]):
            shape = mujoco.mjtGeom(kind).name.removeprefix("mjGEOM_").lower()
            if shape not in _RAY_SHAPES:
                raise ValueError(f"MJX casts no ray at a {shape}. Use engine='mujoco', or exclude its body.")
            ids = np.array([geom for geom in geoms if types[geom] == kind])
            sizes = jnp.asarray(model.geom_size)[ids] * (shape != "plane")  # a plane has no end
            turns = posed.geom_xmat[ids]
            points = jnp.einsum("rgi,gij->rgj", origins[:, None] - posed.geom_xpos[ids], turns)
            vectors = jnp.einsum("ri,gij->rgj", directions, turns)
            cast = jax.vmap(functools.partial(ray_geom, geomtype=mjx.GeomType(kind)))
            nearest = jnp.minimum(nearest, jax.vmap(cast, (None, 0, 0))(sizes, points, vectors).min(axis=1))
    return jnp.where(~data.diverged & jnp.isfinite(origins + directions).all(axis=1), nearest, jnp.nan)
