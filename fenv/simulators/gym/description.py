"""What an env of any Gym or Gymnasium says about its robot. See `Env.describe`."""

from __future__ import annotations

import numbers
from typing import Any

from .introspection import class_names, layers

# Wrappers that leave observations, actions and the rate of steps alone.
_TRANSPARENT = {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "ClipAction"}


def describe_env(env: Any) -> dict[str, Any]:
    *wrappers, base = layers(env)
    model: Any = getattr(base, "model", None)
    description: dict[str, Any] = {}
    is_mujoco = "MjModel" in class_names(model) and hasattr(model, "joint")
    if is_mujoco:
        description["joints"] = [model.joint(index).name for index in range(model.njnt)]
        description["actuators"] = [model.actuator(index).name for index in range(len(model.actuator_gear))]
    if not all(type(wrapper).__name__ in _TRANSPARENT for wrapper in wrappers):
        return description
    dt = getattr(base, "dt", None)
    if isinstance(dt, numbers.Real) and float(dt) > 0:
        description["control_hz"] = 1 / float(dt)
    sizes = getattr(base, "observation_structure", None)
    if is_mujoco and isinstance(sizes, dict):
        layout = [(name, int(size)) for name, size in sizes.items() if size and name != "skipped_qpos"]
        if (sum(size for _, size in layout),) == env.observation_space.shape:
            description["observation"] = {"obs": layout}
    # Only Gymnasium's own tasks are known to pass an action straight on.
    if is_mujoco and type(base).__module__.startswith("gymnasium.envs.mujoco"):
        meaning = "force or torque of each actuator = offset + scale * action"
        scale = (model.actuator_gear[:, 0] * model.actuator_gainprm[:, 0]).tolist()
        description["action"] = {"meaning": meaning, "offset": [0.0] * model.nu, "scale": scale}
    return description
