"""The same step on MJX, which XLA compiles for any device, and which has gradients."""

import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from ..checks import import_extra
from .data import DERIVED, INPUTS, MAX_VALUE, Data
from .model import Model


def _import_mjx() -> ModuleType:
    return import_extra("mujoco.mjx", "mujoco")


def put_model(model: Model) -> tuple[Any, Any]:
    """MJX's model, and blank data for it."""
    return _put_model(model, jnp.result_type(float))


@functools.lru_cache(maxsize=16)
def _put_model(model: Model, _dtype: Any) -> tuple[Any, Any]:
    mjx = _import_mjx()
    try:
        with jax.ensure_compile_time_eval():
            both = mjx.put_model(model.mj, impl="jax"), mjx.make_data(model.mj, impl="jax")
    except NotImplementedError as error:
        raise ValueError(f"MJX cannot simulate this model: {error} Use engine='mujoco'.") from None
    return both


def initial_internal(model: Model, keyframe: str | None, given: tuple[str, ...]) -> jax.Array:
    return jnp.zeros(model.mj.nv)


@functools.partial(jax.jit, static_argnums=3)
def advance(params: dict[str, jax.Array], data: Data, _is_needed: Any, substeps: int) -> Data:
    mjx, (model, blank) = _import_mjx(), put_model(data.model)
    model = model.tree_replace({data.model.parameters[name]: value for name, value in params.items()})
    state = {name: getattr(data, name) for name in INPUTS} | {"qacc_warmstart": data.internal}

    def substep(state: dict[str, jax.Array], _: None) -> tuple[dict[str, jax.Array], None]:
        stepped = mjx.step(model, blank.replace(**state))
        return {name: getattr(stepped, name) for name in state}, None

    # MJX is written for JAX's default promotion rules, whatever the user's own code is held to.
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        state = jax.lax.scan(substep, state, length=substeps)[0] if substeps else state
        # XLA drops the solver from this if no sensor needs it.
        current = mjx.forward(model, blank.replace(**state))
        if data.model.needs_forces:  # `forward` leaves these out of a model that has no constraints
            current = mjx.sensor_acc(model, current)

    fields = {name: state[name] for name in INPUTS} | {name: getattr(current, name) for name in DERIVED}
    diverged = data.diverged | ~jnp.all(jnp.array([jnp.all(jnp.abs(x) <= MAX_VALUE) for x in state.values()]))
    fields = {name: jnp.where(diverged, jnp.nan, x.reshape(getattr(data, name).shape)) for name, x in fields.items()}
    return Data(diverged=diverged, internal=state["qacc_warmstart"], model=data.model, **fields)
