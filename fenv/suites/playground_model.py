"""The model that real MuJoCo simulates for a Playground task."""

import copy
import re
from typing import Any

import jax
import mujoco
import numpy as np
from mujoco.batch import MODEL_FIELDS

from ..physics.model import Model
from ..physics.parameters import value_at

_NOT_EDITED = re.compile(r"(opt\.)?_|(mesh|tex|bvh)_")  # private, or far too large to compare
_MASS_MATRIX_LAYOUT = re.compile(r"M_\w+|map\w2\w|body_simple|dof_simplenum")


def fields_of(model: Any) -> dict[str, Any]:
    """The arrays and numbers of an MJX model and of its options, by path."""
    values = vars(model) | {f"opt.{name}": value for name, value in vars(model.opt).items()}
    kinds = jax.Array | np.ndarray | int | float
    return {path: x for path, x in values.items() if isinstance(x, kinds) and not _NOT_EDITED.match(path)}


def as_mjx_has_it(task: Any) -> Any:
    """A task may edit either of its models after it has made the one from the other. MJX's is the one that moves."""
    mj = task.mj_model
    for path, value in fields_of(task.mjx_model).items():
        given = np.asarray(value)
        own = np.asarray(getattr(*_place(mj, path), given))
        if given.size == own.size and not np.array_equal(given.ravel(), own.ravel().astype(given.dtype)):
            mj = copy.copy(mj) if mj is task.mj_model else mj
            _write(mj, path, given.reshape(own.shape))
    return mj


def recompiled(task: Any, model: Model) -> Model:
    """`model`, but with centres of mass that can move, and with its file's word on how masses follow from geoms.

    A task that did not make its model from that file alone keeps `model`, which refuses such changes.
    """
    try:
        spec = mujoco.MjSpec.from_file(task.xml_path, include=task.model_assets, assets=task.model_assets)
        for body in spec.bodies:
            body.simple = False
        mj = spec.compile()
    except (AttributeError, NotImplementedError, ValueError):
        return model
    values = {path: value_at(model.mj, path) for path in MODEL_FIELDS if not _MASS_MATRIX_LAYOUT.fullmatch(path)}
    if mj.names != model.mj.names or any(value_at(mj, path).shape != x.shape for path, x in values.items()):
        return model
    for path, value in (values | {"hfield_data": model.mj.hfield_data}).items():  # the task's own edits
        _write(mj, path, value)
    return Model(mj, spec)


def _place(mj: Any, path: str) -> tuple[Any, str]:
    return mj.opt if path.startswith("opt.") else mj, path.removeprefix("opt.")


def _write(mj: Any, path: str, value: np.ndarray) -> None:
    setattr(*_place(mj, path), value if value.ndim else value.item())
