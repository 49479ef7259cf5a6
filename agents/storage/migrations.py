"""Reading what earlier formats stored."""

from typing import Any

import numpy as np

from fenv.spaces import Space

from ..policy.observations import parts_of
from .checkpoints import Checkpoint, quoted


def current_settings(settings: dict[str, Any], version: int, observation_space: Space) -> dict[str, Any]:
    if version > 1:
        return settings
    # Format 1 fed the whole observation to both MLPs, whatever its parts were called.
    everything = [part.name for part in parts_of(observation_space)]
    return settings | {"actor_keys": everything, "critic_keys": everything, "image_keys": [], "mask_keys": []}


def current_checkpoint(checkpoint: Checkpoint, observation_space: Space) -> Checkpoint:
    """Format 1 had one normaliser for the flattened observation, and no adaptive learning rate."""
    old = checkpoint.arrays
    if "actor.normalizer.mean" not in old:
        return checkpoint
    arrays, start = old | {"rate_scale": np.ones((), np.float32)}, 0
    for part in parts_of(observation_space):
        end = start + part.num_statistics
        for field in ("mean", "variance", "count", "enabled"):
            value = old[f"actor.normalizer.{field}"]
            arrays[quoted(f"actor.normalizers.{part.name}.{field}")] = value[start:end] if np.ndim(value) else value
        start = end
    return checkpoint._replace(arrays=arrays)
