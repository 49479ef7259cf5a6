"""The numbers in Isaac Lab's `extras`. Those of `extras["log"]`, which goes stale, are given as fresh or NaN."""

import numbers
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ..gym.info import scalars_in

_NO_METRICS = ("log", "final_obs", "observations", "time_outs")


class Log:
    def __init__(self, env: Any):
        self._env = env
        self._keys: dict[str, int] = {}
        self._dropped: set[str] = set()
        self.of_step: dict[str, Any] = {}
        self.of_reset: dict[str, Any] = {}

    def take(self) -> dict[str, Any]:
        """The numbers written since the last call. The dict itself stays, since tasks write into it."""
        log = self._env.extras.get("log", {})
        fresh = {key: value for key, value in log.items() if torch.is_tensor(value) or isinstance(value, numbers.Real)}
        log.clear()
        return fresh

    def readings(self) -> dict[str, Any]:
        """The latest numbers outside `extras["log"]`. They stay in place, since a task may read them back."""
        extras = {key: value for key, value in self._env.extras.items() if key not in _NO_METRICS}
        return scalars_in(extras, self._env.num_envs)

    def fix_keys(self, keys: Iterable[str]) -> list[str]:
        self._keys = {key: place for place, key in enumerate(sorted(set(keys)))}
        return list(self._keys)

    def columns(self, ended: torch.Tensor) -> dict[str, torch.Tensor]:
        """A value per key and env. What a reset logs is a mean over the envs that ended, so it goes to those."""
        keys = self._keys
        table = torch.full((2, len(keys), 1), torch.nan, device=ended.device)
        for side, values in enumerate((self.of_step, self.of_step | self.of_reset)):
            for key, value in values.items():
                if key in keys:
                    table[side, keys[key]] = (
                        value.detach().float().mean() if torch.is_tensor(value) else float(np.mean(value))
                    )
                elif key not in self._dropped:
                    self._dropped.add(key)
                    warnings.warn(
                        f"The task logged {key!r} only after its trial steps, too late for JAX, so it is dropped. "
                        f"To keep it, make the env with log_keys=[{key!r}].",
                        stacklevel=1,
                    )
        return dict(zip(keys, torch.where(ended, table[1], table[0]), strict=True))
