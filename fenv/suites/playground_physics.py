"""A Playground task's model with changed parameters, as if it had been compiled with them."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from ..checks import is_traced
from ..physics.mjx_gaps import follows
from ..physics.mjx_model import FLUID, SWITCHED, put_with_switches_on, with_parameters, without_idle_rows
from ..physics.parameters import GEOMETRY, as_compiled
from .layers import copy_of, rebuilt

# Beyond what `fenv.physics.MuJoCo` takes. A constant that is given is not derived.
_ALSO_FOLLOWED = re.compile(r"qpos0|geom_(pos|quat|size|rgba)|hfield_data|\w+_(invweight0|subtreemass|acc0)")
# Warp sizes its buffers, and places what never moves, by the model as it was loaded.
_FIXED_ON_WARP = re.compile(r"(body|geom)_(pos|quat|size)|\w+_margin|hfield_data")


def float_fields(model: Any) -> dict[str, jax.Array]:
    """MJX holds what may be traced in JAX arrays, and what sets a shape in NumPy's."""
    owners = {"": model, "opt.": model.opt}
    values = {
        prefix + field.name: getattr(owner, field.name)
        for prefix, owner in owners.items()
        for field in dataclasses.fields(owner)
    }
    return {name: x for name, x in values.items() if isinstance(x, jax.Array) and x.size and x.dtype.kind == "f"}


def is_on_warp(task: Any) -> bool:
    return task.mjx_model.impl.value == "warp"


def refusal(task: Any, path: str) -> str | None:
    """Why MJX would not follow this change, if it would not."""
    mj = task.mj_model
    scales_friction = path == "dof_frictionloss" and mj.dof_frictionloss.any()
    if not (follows(path) or _ALSO_FOLLOWED.fullmatch(path)):
        return "MJX ignores it"
    if is_on_warp(task) and (_FIXED_ON_WARP.fullmatch(path) or path in SWITCHED) and not scales_friction:
        return "Warp keeps what it loaded. Pass impl='jax'"
    if path in FLUID and mj.opt.integrator == mujoco.mjtIntegrator.mjINT_IMPLICITFAST:
        return "MJX has no fluids under the implicitfast integrator"
    if path in GEOMETRY and np.isin(mj.eq_type, [int(mujoco.mjtEq.mjEQ_CONNECT), int(mujoco.mjtEq.mjEQ_WELD)]).any():
        return "the anchors of the model's equalities would not follow"
    if path == "geom_size" and (
        mj.nhfield or mujoco.mj_name2id(mj, mujoco.mjtObj.mjOBJ_NUMERIC, "max_geom_pairs") >= 0
    ):
        return "MJX looks for this model's contacts within bounds that it fixed as it loaded"
    return None


def misplacement(task: Any, path: str, value: Any) -> str | None:
    """Why the task itself would undo this change, if it would."""
    mj = task.mj_model
    if path in ("body_pos", "body_quat") and not is_traced(value):
        is_placed = (mj.body_mocapid >= 0) | (mj.body_dofnum == 6)
        if not np.allclose(np.asarray(value)[is_placed], getattr(mj, path)[is_placed]):
            return "the task's reset places its free and mocap bodies"
    return None


def changed_task(task: Any, params: Mapping[str, Any]) -> Any:
    if not params:
        return task
    mj = task.mj_model
    model = task.mjx_model
    values = as_compiled(mj, {path: jnp.asarray(value) for path, value in params.items()})
    if (paths := frozenset(SWITCHED & params.keys())) and not is_on_warp(task):
        mj, switched, _ = put_with_switches_on(mj, paths, jnp.result_type(float))
        model = switched.tree_replace(float_fields(model))
        values = without_idle_rows(mj, values)
    return with_models(task, mj, with_parameters(model, task.mj_model, values))


def with_models(task: Any, mj: Any, model: Any) -> Any:
    changed = rebuilt(task, lambda env: copy_of(env, _mj_model=mj, _mjx_model=model))
    if changed.mjx_model is not model or changed.mj_model is not mj:
        raise TypeError("A task's physics can change only if its models are its attributes _mj_model and _mjx_model.")
    return changed


def for_step(task: Any, changed: Any, data: Any) -> Any:
    """`data` with the workspace that the `changed` task needs."""
    if is_on_warp(task):
        sizes = {name: task._config.get(name) for name in ("naconmax", "naccdmax", "njmax")}
        return data.replace(_impl=mjx.make_data(task.mj_model, impl="warp", **sizes)._impl)
    return data if changed.mj_model is task.mj_model else _laid_out_for(changed.mj_model, data)


def for_state(task: Any, changed: Any, data: Any) -> Any:
    """`data` in one layout for all parameters. A batch shares Warp's buffers, so no one state can hold them."""
    if is_on_warp(task):
        return data.replace(_impl=None)
    return data if changed.mj_model is task.mj_model else _laid_out_for(task.mj_model, data)


def _laid_out_for(mj: Any, data: Any) -> Any:
    """The constraint rows that do not fit are dropped. A step fills them before it reads them."""
    own, blank = dict(jax.tree.leaves_with_path(data._impl)), mjx.make_data(mj, impl="jax")._impl
    return data.replace(
        _impl=jax.tree.map_with_path(lambda path, x: own[path] if own[path].shape == x.shape else x, blank)
    )
