"""What a ManiSkill task says about its robot. See `Env.describe`."""

from typing import Any

import numpy as np

from ...bridge.arrays import by_path


def describe_task(env: Any, observation_shape: Any) -> dict[str, Any]:
    description: dict[str, Any] = {"control_hz": float(env.control_freq)}
    is_flat = not isinstance(observation_shape, dict)
    if env.obs_mode_struct.state:
        readings = by_path(env._get_obs_state_dict(env.get_info()))  # in the order in which ManiSkill flattens them
        layout = [(name, int(np.prod(np.shape(value)[1:]))) for name, value in readings]
        if (sum(size for _, size in layout),) == (observation_shape if is_flat else observation_shape.get("state")):
            description["observation"] = {"obs" if is_flat else "state": layout}
    if robot := getattr(env.agent, "robot", None):  # a team of robots has none
        description["joints"] = [joint.name for joint in robot.active_joints]
        if hasattr(env.agent.controller, "action_mapping"):
            description["action"] = _action(env.control_mode, env.agent.controller.controllers)
    return description


def _action(mode: str, controllers: dict[str, Any]) -> dict[str, Any]:
    offset: list[float] = []
    scale: list[float] = []
    parts = []
    for name, controller in controllers.items():
        size = controller.single_action_space.shape[0]
        bounds = getattr(controller, "_original_single_action_space", None)  # only where actions are normalised
        low, high = (bounds.low, bounds.high) if bounds else (-np.ones(size), np.ones(size))
        offsets = (high + low) / 2
        scales = (high - low) / 2
        if type(controller).__name__ == "PDEEPoseController" and bounds:  # it scales a rotation by its lower bound
            offsets[3:] = 0
            scales[3:] = controller.config.rot_lower
        offset += offsets.tolist()
        scale += scales.tolist()
        joints = [joint.name for joint in controller.joints]
        parts.append({"name": name, "size": size, "controller": type(controller).__name__, "joints": joints})
    meaning = f"input of the {mode} controllers = offset + scale * action"
    return {"meaning": meaning, "offset": offset, "scale": scale, "parts": parts}
