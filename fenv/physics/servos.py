"""A servo's `kp` and `kv`, which MuJoCo spreads over `actuator_gainprm` and `actuator_biasprm`, and its range."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from .model import Model
from .parameters import Parameters
from .refusals import refuse

SERVO_FIELDS = ("actuator_gainprm", "actuator_biasprm")


def gain(model: Model, name: str, biasprm: jax.Array) -> jax.Array:
    """`actuator_kp` or `actuator_kv`. It is 0 for an actuator that has none."""
    has_kp, has_kv = _servos(model.mj)
    return jnp.where(has_kp, -biasprm[..., 1], 0) if name == "actuator_kp" else jnp.where(has_kv, -biasprm[..., 2], 0)


@functools.partial(jax.jit, static_argnums=0)
def with_gains(model: Model, fields: Parameters, gains: Parameters) -> Parameters:
    """The `SERVO_FIELDS` with these `gains`."""
    mj = model.mj
    gainprm, biasprm = (fields[name] for name in SERVO_FIELDS)
    has_kp, has_kv = _servos(mj)
    old_kp, old_kv = -biasprm[:, 1], -biasprm[:, 2]
    kp = gains.get("actuator_kp", gain(model, "actuator_kp", biasprm))
    kv = gains.get("actuator_kv", gain(model, "actuator_kv", biasprm))
    is_refused = jnp.zeros(len(kp), bool)
    for name, has_it in {"actuator_kp": has_kp, "actuator_kv": has_kv}.items():
        if name in gains:
            is_refused |= jnp.where(has_it, gains[name] < 0, gains[name] != 0)

    file_kp, file_kv = -mj.actuator_biasprm[:, 1], -mj.actuator_biasprm[:, 2]
    if "actuator_kv" not in gains and any(model.source.has_dampratio):
        # The file's damping ratio holds, unless the user has set kv before.
        scale = file_kv / np.sqrt(np.where(has_kp, file_kp, 1))
        follows = np.array(model.source.has_dampratio) & jnp.isclose(old_kv, scale * jnp.sqrt(old_kp), atol=0)
        kv = jnp.where(follows, scale * jnp.sqrt(jnp.where(follows, kp, 1)), kv)

    # The gain on the target keeps its ratio to the feedback. That is 1, unless the file gives targets in other units.
    ratio = mj.actuator_gainprm[:, 0] / np.select([has_kp, has_kv], [file_kp, file_kv], 1)
    is_coupled = np.where(has_kp, "actuator_kp" in gains, has_kv & ("actuator_kv" in gains))
    is_coupled &= mj.actuator_gaintype == int(mujoco.mjtGain.mjGAIN_FIXED)  # a PID keeps its ki there
    gainprm = gainprm.at[:, 0].set(jnp.where(is_coupled, ratio * jnp.where(has_kp, kp, kv), gainprm[:, 0]))
    biasprm = biasprm.at[:, 1].set(-jnp.where(has_kp, kp, old_kp)).at[:, 2].set(-jnp.where(has_kv, kv, old_kv))
    return {"actuator_gainprm": gainprm, "actuator_biasprm": refuse(is_refused, biasprm)}


def with_inherited_ranges(model: Model, before: Parameters, given: Parameters) -> Parameters:
    """The ranges that servos take from their joints or tendons. One that the user has set before stays."""
    mj, result = model.mj, dict[str, jax.Array]()
    for actuator in np.flatnonzero(model.source.inheritrange):
        source = "tendon_range" if mj.actuator_trntype[actuator] == int(mujoco.mjtTrn.mjTRN_TENDON) else "jnt_range"
        is_integrated = mj.actuator_dyntype[actuator] == int(mujoco.mjtDyn.mjDYN_INTEGRATOR)
        name = "actuator_actrange" if is_integrated else "actuator_ctrlrange"
        row = actuator if is_integrated else mj.actuator_ctrladr[actuator]
        target, share = mj.actuator_trnid[actuator, 0], model.source.inheritrange[actuator]
        old, new = (_share(x.get(source, model.default(source))[target], share) for x in (before, before | given))
        ranges = jnp.asarray((before | result).get(name, model.default(name)), float)
        result[name] = ranges.at[row].set(jnp.where(jnp.allclose(ranges[row], old, atol=1e-6), new, ranges[row]))
    return result


def _share(bounds: Any, share: float) -> jax.Array:
    return jnp.mean(bounds) + share * (bounds - jnp.mean(bounds))


def _servos(mj: Any) -> tuple[np.ndarray, np.ndarray]:
    """Which actuators feed back their length, and which may feed back their velocity."""
    offset, by_length, by_velocity = mj.actuator_biasprm[:, :3].T
    kinds = [int(kind) for name, kind in mujoco.mjtGain.__members__.items() if name in ("mjGAIN_FIXED", "mjGAIN_PID")]
    is_affine = mj.actuator_biastype == int(mujoco.mjtBias.mjBIAS_AFFINE)
    may_be_servo = np.isin(mj.actuator_gaintype, kinds) & is_affine & (offset == 0)
    has_kp = may_be_servo & (by_length < 0)
    return has_kp, has_kp | (may_be_servo & (by_length == 0) & (by_velocity < 0))
