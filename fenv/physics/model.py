"""A compiled MuJoCo model as a static value: its names, its fields, and which of those may change."""

import copy
import functools
import hashlib
from types import ModuleType
from typing import Any

import numpy as np

from ..checks import import_extra, suggest

# MuJoCo computes a geom's collision bounds from these when it compiles a model, and never again.
_FIXED_BY_COMPILING = ("geom_size", "geom_pos", "geom_quat")


def import_mujoco() -> ModuleType:
    return import_extra("mujoco", "mujoco")


class Model:
    """Equal models share their compiled programs."""

    def __init__(self, model: Any):
        mujoco = import_mujoco()
        if not isinstance(model, mujoco.MjModel):
            raise TypeError(f"Expected a mujoco.MjModel, got {model!r}. For a file, use MuJoCo.from_xml_path.")
        if model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_SLEEP:
            raise ValueError("This model lets bodies sleep, which its state does not record. Turn the sleep flag off.")
        self.mj = copy.copy(model)  # the caller may go on editing theirs
        saved = np.zeros(mujoco.mj_sizeModel(model), np.uint8)
        mujoco.mj_saveModel(model, None, saved)
        self._digest = hashlib.sha256(saved.data).hexdigest()
        # Touch, force and acceleration sensors take a run of the solver, which other models are spared.
        self.needs_forces = bool((model.sensor_needstage == mujoco.mjtStage.mjSTAGE_ACC).any())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Model({self._digest[:12]})"

    def names(self, kind: str) -> list[str]:
        return names_in(self.mj, kind)

    def find(self, kind: str, name: str) -> int:
        names = self.names(kind)
        if not name or name not in names:
            known = [name for name in names if name]
            raise ValueError(f"The model has no {kind} {name!r}.{suggest(str(name), known)} It has {known}.")
        return names.index(name)

    @functools.cached_property
    def parameters(self) -> dict[str, str]:
        """MuJoCo's path to each float field that may differ between envs. Options go without their `opt.`."""
        paths = sorted(import_extra("mujoco.batch", "mujoco").MODEL_FIELDS - set(_FIXED_BY_COMPILING))
        floats = [path for path in paths if self._at(path).dtype == np.float64 and self._at(path).size]
        return {path.removeprefix("opt."): path for path in floats}

    def default(self, parameter: str) -> np.ndarray:
        return self._at(self.parameters[parameter])

    def check_parameter(self, name: str) -> None:
        if name in _FIXED_BY_COMPILING:
            raise TypeError(f"{name} cannot change, since collisions depend on it as compiled. Edit the MJCF.")
        if name not in self.parameters:
            raise TypeError(
                f"The model has no parameter {name!r}.{suggest(name, self.parameters)} Parameters are the float "
                "fields of mujoco.MjModel and of its options, such as body_mass and gravity."
            )

    def _at(self, path: str) -> np.ndarray:
        return np.asarray(functools.reduce(getattr, path.split("."), self.mj))


def names_in(model: Any, kind: str) -> list[str]:
    """The names of a `mujoco.MjModel`'s objects of one kind, in order. An unnamed one's is empty."""
    counts = {"joint": "njnt", "actuator": "nu", "keyframe": "nkey", "camera": "ncam"}
    return [getattr(model, kind)(index).name for index in range(getattr(model, counts.get(kind, f"n{kind}")))]


def describe_model(model: Any) -> dict[str, Any]:
    """The joints in the order of qpos, and the actuators in that of ctrl."""
    return {"joints": names_in(model, "joint"), "actuators": names_in(model, "actuator")}
