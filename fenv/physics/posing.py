"""A copy of a model that takes on the pose and the parameters of one scene after another."""

from typing import Any

import mujoco
import numpy as np

from .parameters import value_at
from .refusals import raise_if_refused
from .scenes import Scene


class PosedModel:
    """`model` is a copy of `original`, and is changed in place."""

    def __init__(self, original: Any, model: Any):
        self.original = original
        self.model = model
        self.data = mujoco.MjData(model)
        self._params: dict[str, Any] = {}

    def show(self, scene: Scene) -> set[str]:
        """Returns the parameters that differ from the last scene's."""
        old, new = self._params, scene.params
        changed = {path for path in old.keys() | new.keys() if not np.array_equal(old.get(path, ()), new.get(path, ()))}
        if changed:
            self._change(new)
        mujoco.mj_resetData(self.model, self.data)
        for name, value in scene.pose.items():
            setattr(self.data, name, value)
        mujoco.mj_forward(self.model, self.data)
        return changed

    def _change(self, params: dict[str, Any]) -> None:
        model, original = self.model, self.original
        for path, value in params.items():
            raise_if_refused(original, path, value)
        for path in params.keys() | self._params.keys():
            default = value_at(original, path)
            value = params.get(path, default)
            is_changed = np.isfinite(value) & (value != default.astype(value.dtype))
            getattr(model, path)[:] = np.where(is_changed, value, default)
        self._params = {path: np.array(value) for path, value in params.items()}
        # Playground's tasks may move what MuJoCo cannot, and it hardly shows.
        is_simple = original.body_simple > 0
        model.body_ipos[is_simple] = original.body_ipos[is_simple]
        mujoco.mj_setConst(model, self.data)
