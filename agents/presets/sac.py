"""SAC's presets: ManiSkill's published settings, and a wide batch for simulators on an accelerator."""

from typing import Any

import jax

from .base import Preset, read_table
from .maniskill import default_device, sensors_in

_TABLE = read_table("sac.toml")
_RECIPE = "scalar critics, with an alpha that starts at 1 (distributional critics on scaled rewards here)"
_PUBLISHED = ("PushCube-v1", "PickCube-v1")


def sac_preset(env_id: str, device: str | None, options: dict[str, Any]) -> Preset:
    prefix, _, task = env_id.partition("/")
    if prefix == "maniskill":
        device, rows = device or default_device(options), _TABLE["maniskill"]
        settings = rows[device] | (rows["cameras"] if device == "cuda" and sensors_in(options) else {})
        source = "ManiSkill's published SAC settings" + ", with smaller networks and batches for a CPU" * (
            device == "cpu"
        )
        if task in _PUBLISHED:
            return Preset(
                settings, {"ignore_terminations": True, "control_mode": "pd_ee_delta_pos"}, source, (_RECIPE,)
            )
        return Preset(
            settings | {"bootstrap_terminations": False}, {}, f"a guess: {source}, which are for {_PUBLISHED[0]}"
        )
    is_accelerated = (device or jax.default_backend()) != "cpu" and prefix in (
        "isaaclab",
        "isaacgym",
        "playground",
        "brax",
    )
    settings = dict(_TABLE["accelerated"]) if is_accelerated else {}
    return Preset(settings, {}, "a guess for an accelerator" if is_accelerated else "a guess: the defaults of SAC")
