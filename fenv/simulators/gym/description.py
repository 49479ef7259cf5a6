"""What an env of any Gym or Gymnasium says about its robot and its task. See `Env.describe`."""

from __future__ import annotations

import numbers
from typing import Any

from ...bridge import own_code
from ...bridge.introspection import class_names, layers

# Wrappers that leave observations, actions and the rate of steps alone.
_TRANSPARENT = {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "ClipAction"}
_CHECKERS = {"OrderEnforcing", "PassiveEnvChecker"}


def identify_env(env: Any) -> dict[str, Any]:
    """What tells one task from another, as plain data that is the same in every process."""
    chain = [layer for layer in layers(env) if type(layer).__name__ not in _CHECKERS]
    spec = getattr(chain[-1], "spec", None)
    keywords = getattr(spec, "kwargs", None) or getattr(spec, "_kwargs", {})
    limits = [getattr(layer, "__dict__", {}).get("_max_episode_steps") for layer in chain]
    plain = {name: value for name, value in keywords.items() if isinstance(value, (bool, int, float, str))}
    return {
        "id": getattr(spec, "id", None),
        "layers": [type(layer).__name__ for layer in chain],
        "time_limits": [int(limit) for limit in limits if isinstance(limit, numbers.Integral)],
        "kwargs": {name: value for name, value in plain.items() if name != "render_mode"},
        **own_code.identify(env),
    }


def frame_stack(size: int, padding: str = "reset") -> dict[str, Any]:
    """An entry of `observation_wrappers`, in the words of fenv's own FrameStack."""
    filling = "zeros" if padding == "zero" else "the wrapper's padding value"
    start = "the first observation, repeated" if padding == "reset" else f"{filling}, then the first observation"
    return {"name": "FrameStack", "size": int(size), "order": "oldest first", "episode_start": start}


def describe_env(env: Any) -> dict[str, Any]:
    *wrappers, base = layers(env)
    model: Any = getattr(base, "model", None)
    description: dict[str, Any] = {}
    is_mujoco = "MjModel" in class_names(model) and hasattr(model, "joint")
    if is_mujoco:
        description["joints"] = [model.joint(index).name for index in range(model.njnt)]
        description["actuators"] = [model.actuator(index).name for index in range(len(model.actuator_gear))]
    if stacks := [wrapper for wrapper in reversed(wrappers) if "FrameStackObservation" in class_names(wrapper)]:
        description["observation_wrappers"] = [frame_stack(one.stack_size, one.padding_type) for one in stacks]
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
