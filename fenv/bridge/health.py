"""Finding the envs that have blown up."""

from __future__ import annotations

from typing import Any

import numpy as np

from .arrays import leaves

HUGE = 1e15  # from here on, training leaves a step out as it does an infinite one


def excuse_missing(first_obs: Any, limits: dict[int, tuple[Any, ...]]) -> None:
    """An entry that is NaN as every env starts marks a missing reading, which no restart would cure."""
    parts = leaves(first_obs)
    for place, (_, _, is_excused) in limits.items():
        is_excused[...] = (parts[place] != parts[place]).all(0)


def is_plainly_healthy(reward: Any, obs: Any) -> bool:
    """A quick look that spares most steps `unhealthy_rows`. Tensors get none, since it would wait for the GPU."""
    if type(reward) is not np.ndarray or not float(np.vdot(reward, reward)) < HUGE**2:
        return False
    if type(obs) is np.ndarray:
        return obs.dtype.kind != "f" or float(np.vdot(obs, obs)) < HUGE**2
    return all(float(np.vdot(part, part)) < HUGE**2 for part in leaves(obs) if part.dtype.kind == "f")


def unhealthy_rows(reward: Any, obs: Any, limits: dict[int, tuple[Any, ...]]) -> Any:
    """Which envs have a NaN or huge reward, or an observation beyond `limits`.

    Those are, for each float part by its place: its least and greatest sane values, and where NaN is one.
    """
    healthy = abs(reward) < HUGE
    parts = leaves(obs)
    for place, (low, high, is_excused) in limits.items():
        is_sane = ((parts[place] >= low) & (parts[place] <= high)) | is_excused
        healthy &= is_sane.reshape(len(reward), -1).all(1)
    return ~healthy
