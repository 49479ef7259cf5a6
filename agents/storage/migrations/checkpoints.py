"""The arrays that earlier formats of runs and sweeps stored."""

import itertools
from typing import Any

import numpy as np

from fenv.physics import Data
from fenv.spaces import Space

from ...networks.observations import parts_of
from ..checkpoints import Arrays, Checkpoint, by_name, under

_NORMALIZER_FIELDS = ("mean", "variance", "count", "enabled", "min_std", "assumed_unit")
_RENAMED = {"episodes.spoilt": "episodes.diverged", "carry.0": "carry.actor", "carry.1": "carry.critic"}


def current_checkpoint(checkpoint: Checkpoint, observation_space: Space) -> Checkpoint:
    """The content tells a checkpoint's format, since a resumed folder has a new config beside old checkpoints."""
    checkpoint = _as_format_3(checkpoint, observation_space)
    added = _added_in_format_4(checkpoint.arrays)
    if updates := len(checkpoint.arrays.get("log.seconds", ())):  # a wave's log had no steps in sweep format 1
        added["log.env_steps"] = np.arange(1, updates + 1, dtype=np.int64) * (checkpoint.env_steps // updates)
    return checkpoint._replace(arrays=added | checkpoint.arrays)


def with_current_robots(checkpoint: Checkpoint, name: str, template: Any) -> Checkpoint:
    """`Data` used to hold neither its parameters, which the next step writes, nor its equalities' switches."""
    added = {}
    for path, data in by_name({name: template}, lambda node: isinstance(node, Data)).items():
        if isinstance(data, Data) and f"{path}.packed_params" not in checkpoint.arrays:
            added[f"{path}.packed_params"] = np.full(data.packed_params.shape, np.nan)
            added[f"{path}.eq_active"] = np.broadcast_to(data.model.mj.eq_active0, data.eq_active.shape)
    return checkpoint._replace(arrays=added | checkpoint.arrays)


def _added_in_format_4(old: Arrays) -> Arrays:
    """Values with which an older run goes on as it did: in units of 1, with its rewards clipped and none rare."""
    added = {}
    for name in [name for name in old if name.endswith(".min_std")]:
        zeros = np.zeros_like(old[name])
        added[f"{name.removesuffix('min_std')}assumed_unit"] = np.ones_like(zeros)
        if name.endswith("state.reward_normalizer.min_std"):
            state = name.removesuffix("reward_normalizer.min_std")
            added[f"{state}largest_return"] = zeros
            for normalizer, field in itertools.product(("rewards", "advantages"), _NORMALIZER_FIELDS):
                added[f"{state}rare_rewards.{normalizer}.{field}"] = zeros
    return added


def _as_format_3(checkpoint: Checkpoint, observation_space: Space) -> Checkpoint:
    old = checkpoint.arrays
    if "population.ppo.gamma" in old:
        arrays = {name.replace("population.ppo.", "population.agent."): value for name, value in old.items()}
        added = {"log.outliers": 0 * old["log.episodes"], "population.stalled": 0 * old["population.episodes"]}
        arrays = _current_state(arrays) | added
        return checkpoint._replace(arrays=arrays | _policy_in(arrays, "population.state.actor."))
    if not any(name.startswith("actor.") for name in old):
        return checkpoint
    arrays = _current_state(_split_normalizer(old, observation_space) if "actor.normalizer.mean" in old else old)
    state = {f"state.{name}": value for name, value in arrays.items()}
    return checkpoint._replace(arrays=state | _policy_in(arrays, "actor."))


def _policy_in(arrays: Arrays, prefix: str) -> Arrays:
    return {f"policy.{name}": value for name, value in under(prefix, arrays).items()}


def _split_normalizer(old: Arrays, observation_space: Space) -> Arrays:
    """Format 1 had one normaliser for the flattened observation, and no adaptive learning rate."""
    arrays, end = old | {"rate_scale": np.ones((), np.float32)}, 0
    for part in parts_of(observation_space):
        start, end = end, end + part.num_statistics
        for field in ("mean", "variance", "count", "enabled"):
            value = old[f"actor.normalizer.{field}"]
            arrays[f"actor.normalizers.{part.name}.{field}"] = value[start:end] if np.ndim(value) else value
    return arrays


def _current_state(old: Arrays) -> Arrays:
    arrays = dict(old)
    for name, value in old.items():
        stem = name.rpartition(".")[0]
        arrays |= {name.replace(*pair): value for pair in _RENAMED.items() if name.endswith(pair[0])}
        if name.endswith("episodes.spoilt"):
            arrays[f"{stem}.partial"] = np.zeros_like(value)
        if name.endswith(".enabled"):  # constant inputs were amplified
            arrays[f"{stem}.min_std"] = np.zeros_like(value, np.float32)
        if name.endswith("head.low"):  # any two finite bounds set the scale
            is_bounded = np.isfinite(value) & np.isfinite(old[f"{stem}.high"])
            low, high = np.where(is_bounded, value, -1), np.where(is_bounded, old[f"{stem}.high"], 1)
            arrays |= {f"{stem}.center": high / 2 + low / 2, f"{stem}.scale": high / 2 - low / 2}
    return arrays
