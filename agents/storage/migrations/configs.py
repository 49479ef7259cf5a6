"""The config.json of earlier run formats. Formats 1 and 2 held only PPO."""

from typing import Any

import fenv

from ...networks.observations import layout_of, parts_of

_ACTOR = ("hidden_sizes", "activation", "memory_size", "actor_encoder")
_ROLES = ("actor_keys", "critic_keys", "image_keys", "image_layout", "mask_keys", "raw_keys")


def current_config(config: dict[str, Any]) -> dict[str, Any]:
    if config["format_version"] > 2:
        return config
    settings, parts = dict(config["ppo"]), parts_of(fenv.spaces.from_json(config["observation_space"]))
    if config["format_version"] == 1:  # both MLPs saw the whole observation, whatever its parts were called
        everything = [part.name for part in parts]
        settings |= {"actor_keys": everything, "critic_keys": everything, "image_keys": [], "mask_keys": []}
    settings |= {name: {"code": settings[name]} for name in ("actor_encoder", "critic_encoder") if settings.get(name)}
    images = {part.name: part.space.shape for part in parts if part.name in settings["image_keys"]}
    settings["image_layout"] = [f"{name}={layout_of(len(shape), _row_axis(shape))}" for name, shape in images.items()]
    policy = {name: settings[name] for name in _ACTOR + _ROLES if name in settings}
    return config | {"agent": "ppo", "settings": settings, "policy": policy, "metadata": {"may_be_a_subclass": True}}


def _row_axis(shape: tuple[int, ...]) -> int:
    return max(range(len(shape) - 1), key=lambda axis: min(shape[axis : axis + 2]))
