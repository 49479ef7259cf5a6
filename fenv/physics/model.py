"""A compiled MuJoCo model as a static value: its names, its fields, and which of those may change."""

import copy
import functools
import hashlib
import re
from typing import Any

import mujoco
import numpy as np

from ..checks import suggest
from .parameters import TERRAIN, value_at
from .source import read_source

# Starting poses, and constants that MuJoCo derives.
FIXED_FIELDS = re.compile(r"key_\w+|\w+(0|_aabb|_rbound|_subtreemass)|dof_length|body_margin")
GAINS = ("actuator_kp", "actuator_kv")  # these stand for parts of other fields


class Model:
    """Equal models share their compiled programs."""

    def __init__(self, model: Any):
        """From a `mujoco.MjModel`, or an `MjSpec`, which also tells how the masses follow from the geoms."""
        spec = model.copy() if isinstance(model, mujoco.MjSpec) else None  # compiling may edit it
        if spec:
            model = spec.compile()
        if not isinstance(model, mujoco.MjModel):
            raise TypeError(
                f"Expected a mujoco.MjModel or MjSpec, got {model!r}. For a file, use MuJoCo.from_xml_path."
            )
        if model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_SLEEP:
            raise ValueError("This model lets bodies sleep, which its state does not record. Turn the sleep flag off.")
        self.mj = copy.copy(model)  # the caller may go on editing theirs
        # A model that was edited has stale constants, which the first change of a parameter would derive again.
        mujoco.mj_setConst(self.mj, mujoco.MjData(self.mj))
        for name in ("center", "extent", "meansize"):  # these only frame a picture, and the file may have set them
            setattr(self.mj.stat, name, getattr(model.stat, name))
        saved = np.zeros(mujoco.mj_sizeModel(self.mj), np.uint8)
        mujoco.mj_saveModel(self.mj, None, saved)
        self._digest = hashlib.sha256(saved.data).hexdigest()
        self.source = read_source(self.mj, spec)
        # Touch, force and acceleration sensors take a run of the solver, which other models are spared.
        self.needs_forces = bool((model.sensor_needstage == mujoco.mjtStage.mjSTAGE_ACC).any())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and (self._digest, self.source) == (other._digest, other.source)

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Model({self._digest[:12]})"

    def find(self, kind: str, name: str) -> int:
        names = _names(self.mj, kind)
        if not name or name not in names:
            known = [name for name in names if name]
            raise ValueError(f"The model has no {kind} {name!r}.{suggest(str(name), known)} It has {known}.")
        return names.index(name)

    @functools.cached_property
    def parameters(self) -> dict[str, str]:
        """MuJoCo's path to each float field that may differ between envs. Options go without their `opt.`."""
        paths = [path for path in float_fields(self.mj) if not FIXED_FIELDS.fullmatch(path)]
        return {path.removeprefix("opt."): path for path in [*paths, *(TERRAIN if self.mj.nhfield else ())]}

    @functools.cached_property
    def parameter_names(self) -> list[str]:
        """All that `check_parameter` may accept, and the options with their `opt.` too."""
        return list(dict.fromkeys([*self.parameters, *self.parameters.values(), *(GAINS if self.mj.nu else ())]))

    def default(self, parameter: str) -> np.ndarray:
        return value_at(self.mj, self.parameters[parameter])

    def data_at(self, keyframe: str | None) -> mujoco.MjData:
        """MuJoCo's data at a keyframe, or else at the reference pose."""
        data = mujoco.MjData(self.mj)
        if keyframe is not None:
            mujoco.mj_resetDataKeyframe(self.mj, data, self.find("keyframe", keyframe))
        return data

    def check_parameter(self, name: str) -> None:
        if FIXED_FIELDS.fullmatch(name) and hasattr(self.mj, name):
            raise TypeError(f"{name} cannot change, since MuJoCo fixes or derives it as it compiles. Edit the MJCF.")
        if name == "sensor_noise":
            raise TypeError("MuJoCo adds no noise, whatever sensor_noise is. Use fenv.wrappers.ObservationNoise.")
        if name in ("actuator_delay", "sensor_delay", "sensor_interval") and not self._has_history(name):
            raise TypeError(f"{name} cannot change unless each has a history. Give them `nsample` in the MJCF.")
        if name.endswith("_springyield") and (getattr(self.mj, name.replace("springyield", "plasticadr")) < 0).any():
            raise TypeError(f"{name} cannot change unless each spring can yield. Give them `springyield` in the MJCF.")
        if name == "wrap_capstan":
            raise TypeError("wrap_capstan cannot change, since MuJoCo lays out a tendon's bends by it. Edit the MJCF.")
        if name in TERRAIN and not self.mj.nhfield:
            raise TypeError(f"{name} cannot change, since the model has no height field. Add an <hfield> to the MJCF.")
        if name == "hfield_size" and self._has_mass_from_terrain():
            raise TypeError("hfield_size cannot change, since a moving body's mass may follow it. Add an <inertial>.")
        if name not in self.parameter_names:
            raise TypeError(
                f"The model has no parameter {name!r}.{suggest(name, self.parameter_names)} Parameters are the float "
                "fields of mujoco.MjModel and of its options, such as body_mass and gravity."
            )

    def _has_mass_from_terrain(self) -> bool:
        bodies = self.mj.geom_bodyid[self.mj.geom_type == int(mujoco.mjtGeom.mjGEOM_HFIELD)]
        return any(self.source.is_from_geoms[body] and self.mj.body_treeid[body] >= 0 for body in bodies)

    def _has_history(self, name: str) -> bool:
        return bool(getattr(self.mj, f"{name.partition('_')[0]}_history")[:, 0].all())


def float_fields(model: Any) -> dict[str, np.ndarray]:
    """Those that `model` has any elements of, by path."""
    from mujoco.batch import MODEL_FIELDS  # Brax and Playground also run on a MuJoCo without it

    values = {path: value_at(model, path) for path in sorted(MODEL_FIELDS)}
    return {path: value for path, value in values.items() if value.dtype == np.float64 and value.size}


def _names(model: Any, kind: str) -> list[str]:
    """The names of a `mujoco.MjModel`'s objects of one kind, in order. An unnamed one's is empty."""
    counts = {"joint": model.njnt, "actuator": len(model.actuator_gear), "keyframe": model.nkey}
    count = counts[kind] if kind in counts else getattr(model, f"n{kind}")
    return [getattr(model, kind)(index).name for index in range(count)]


def describe_model(model: Any) -> dict[str, Any]:
    """The joints in the order of qpos, and the actuators in that of ctrl. One with several inputs is repeated."""
    actuators = np.repeat(_names(model, "actuator"), getattr(model, "actuator_ctrlnum", 1)).tolist()
    return {"joints": _names(model, "joint"), "actuators": actuators}
