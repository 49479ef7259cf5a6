"""The same step on MJX, which XLA compiles for any device, and which has gradients."""

import functools
import itertools
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx
from mujoco.mjx._src import collision_driver, collision_primitive, math

from .data import DERIVED, INPUTS, MAX_VALUE, Data
from .mjx_gaps import NO_EFFECT
from .mjx_model import put_with_switches_on, with_parameters, without_idle_rows
from .numerics import physics_numerics
from .parameters import Parameters, as_compiled

_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))


def initial_internal(mj: Any, *_: Any) -> jax.Array:
    return jnp.zeros(mj.nv)


@collision_primitive.collider(ncon=4)
def _plane_box(plane: Any, box: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The four lowest corners, as in MuJoCo. MJX's own leaves out those that are a millimetre above the lowest."""
    normal, corners = plane.mat[:, 2], box.pos + (_CORNERS * box.size) @ box.mat.T
    depths, lowest = jax.lax.top_k((plane.pos - corners) @ normal, 4)
    frames = jnp.tile(math.make_frame(normal), (4, 1, 1))
    return -depths, corners[lowest] + depths[:, None] * normal / 2, frames


@functools.partial(jax.jit, static_argnums=2)
def advance(params: Parameters, data: Data, substeps: int) -> Data:
    given = {path: value for path, value in params.items() if not NO_EFFECT.fullmatch(path)}
    colliders = {(mjx.GeomType.PLANE, mjx.GeomType.BOX): _plane_box}
    with physics_numerics(), mock.patch.dict(collision_driver._COLLISION_FUNC, colliders):
        return _advance(as_compiled(data.model.mj, given), data, substeps)


def _advance(values: Parameters, data: Data, substeps: int) -> Data:
    _, model, blank = put_with_switches_on(data.model.mj, frozenset(values), jnp.result_type(float))
    model = with_parameters(model, data.model.mj, without_idle_rows(data.model.mj, values))
    state = {name: getattr(data, name) for name in INPUTS} | {"qacc_warmstart": data.internal}

    def substep(state: dict[str, jax.Array], _: None) -> tuple[dict[str, jax.Array], None]:
        stepped = mjx.step(model, blank.replace(**state))
        return {name: getattr(stepped, name) for name in state}, None

    state = jax.lax.scan(substep, state, length=substeps)[0] if substeps else state
    # XLA drops the solver from this if no sensor needs it.
    current = mjx.forward(model, blank.replace(**state))
    if data.model.needs_forces:  # `forward` leaves these out of a model that has no constraints
        current = mjx.sensor_acc(model, current)

    fields = {name: state[name] for name in INPUTS} | {name: getattr(current, name) for name in DERIVED}
    diverged = data.diverged | ~jnp.all(jnp.array([jnp.all(jnp.abs(x) <= MAX_VALUE) for x in state.values()]))
    fields = {name: jnp.where(diverged, jnp.nan, x.reshape(getattr(data, name).shape)) for name, x in fields.items()}
    return Data(diverged=diverged, internal=state["qacc_warmstart"], model=data.model, **fields)
