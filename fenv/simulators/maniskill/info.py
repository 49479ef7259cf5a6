"""A ManiSkill task's `info` as arrays of fixed shapes, with its scalars gathered under `log`."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ...bridge import plain_spaces

Path = tuple[str, ...]
_REPORTED_ELSEWHERE = {("success",), ("elapsed_steps",)}


class TaskInfo:
    """Keeps the numbers that one trial step reported, at any depth, and warns of any value that it cannot keep.

    Attributes:
        space: Of one env's values.
    """

    def __init__(self, trial: Mapping[str, Any], num_envs: int, device: Any):
        self._num_envs = num_envs
        self._device = device
        values = {path: self._as_batch(value) for path, value in _leaves(trial)}
        self._known = set(values)
        kept = {path: value for path, value in values.items() if value is not None}
        scalars = [path for path, value in kept.items() if value.numel() == num_envs]
        self._logged = {_log_name(path): path for path in scalars if path not in _REPORTED_ELSEWHERE}
        # What stands in on a step that omits a value. The log's means leave NaN out.
        self._absent = {path: torch.zeros_like(value) for path, value in kept.items() if path[0] != "log"}
        self._unlogged = torch.full((num_envs,), torch.nan, device=device)
        _warn_dropped(
            self._known - {*self._absent, *self._logged.values()},
            "Only a number, or an array with a row for each env, can reach JAX; under 'log', one number for each env.",
        )
        self.space = plain_spaces.of_rows(self.pick(trial))

    def pick(self, info: Mapping[str, Any]) -> dict[str, Any]:
        values: dict[Path, Any] = {path: self._as_batch(value) for path, value in _leaves(info)}
        if new := values.keys() - self._known:
            self._known |= new
            _warn_dropped(new, "JAX fixes the keys of info at the first step, which had no such key.")
        values = {path: value for path, value in values.items() if value is not None}
        picked: dict[str, Any] = {}
        for path, absent in self._absent.items():
            parent = picked
            for key in path[:-1]:
                parent = parent.setdefault(key, {})
            parent[path[-1]] = values.get(path, absent)
        if self._logged:
            log = {name: values.get(path, self._unlogged) for name, path in self._logged.items()}
            picked["log"] = {name: value.reshape(-1).float() for name, value in log.items()}
        return picked

    def _as_batch(self, value: Any) -> torch.Tensor | None:
        """`value` with a row for each env, or None if it has no such form. One number counts for every env."""
        if isinstance(value, list | tuple) and all(isinstance(one, numbers.Real | np.bool_) for one in value):
            value = np.asarray(value)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            value = torch.as_tensor(value)
        elif isinstance(value, numbers.Real):  # an int says little: a task may write 0 now and 0.5 later
            number = value if isinstance(value, bool) else float(value)
            return torch.full((self._num_envs,), number, device=self._device)
        if not torch.is_tensor(value):
            return None
        if value.ndim == 0:
            return value.expand(self._num_envs)
        return value if len(value) == self._num_envs else None


def _leaves(info: Mapping[Any, Any], parents: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, (*parents, str(key)))
        else:
            yield (*parents, str(key)), value


def _log_name(path: Path) -> str:
    return "/".join(path).removeprefix("log/")


def _warn_dropped(paths: Iterable[Path], reason: str) -> None:
    if names := sorted("info" + "".join(f"[{key!r}]" for key in path) for path in paths):
        plain_spaces.notify(f"Dropped {', '.join(names)}. {reason}")
