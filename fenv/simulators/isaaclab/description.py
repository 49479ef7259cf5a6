"""What an Isaac Lab task says about its robot. See `Env.describe`. A Direct task keeps most of it in its code."""

import math
from typing import Any

import torch

from ..gym.description import frame_stack

_LINEAR_TERMS = ("JointPositionAction", "RelativeJointPositionAction", "JointVelocityAction", "JointEffortAction")


def describe_task(env: Any) -> dict[str, Any]:
    description: dict[str, Any] = {"control_hz": 1 / float(env.step_dt)}
    if robot := getattr(env.scene, "articulations", {}).get("robot"):
        description["joints"] = list(robot.joint_names)
    if manager := getattr(env, "observation_manager", None):
        description["observation"] = {
            group: [(name, math.prod(map(int, dims))) for name, dims in zip(names, shapes, strict=True)]
            for group, names in manager.active_terms.items()
            for shapes in [manager.group_obs_term_dim[group]]
            if manager.group_obs_concatenate[group] and all(len(dims) == 1 for dims in shapes)
        }
        histories = [
            frame_stack(buffer.max_length) | {"part": group, "term": term}
            for group, buffers in manager._group_obs_term_history_buffer.items()
            for term, buffer in buffers.items()
        ]
        description |= {"observation_wrappers": histories} if histories else {}
    if manager := getattr(env, "action_manager", None):
        description["action"] = _action({name: manager.get_term(name) for name in manager.active_terms})
    return description


def _action(terms: dict[str, Any]) -> dict[str, Any]:
    parts = [
        {"name": name, "size": int(term.action_dim), "controller": type(term).__name__}
        | {"joints": list(getattr(term, "_joint_names", ()))}
        for name, term in terms.items()
    ]
    if not all(part["controller"] in _LINEAR_TERMS for part in parts):
        return {"meaning": "the inputs of these action terms, in order", "parts": parts}

    def of_first_env(name: str) -> list[float]:
        rows = [torch.as_tensor(getattr(term, name)).expand_as(term.raw_actions)[0] for term in terms.values()]
        return [value for row in rows for value in row.tolist()]

    meaning = "each term's command to its joints = offset + scale * action"
    return {"meaning": meaning, "offset": of_first_env("_offset"), "scale": of_first_env("_scale"), "parts": parts}
