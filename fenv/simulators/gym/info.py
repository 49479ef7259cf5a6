"""Which of an env's `info` values reach JAX."""

from __future__ import annotations

import difflib
import numbers
import warnings
from typing import Any, Mapping

import numpy as np

from ...bridge.arrays import by_path, is_tensor, map_leaves

SUCCESS_KEYS = ("success", "is_success")


class ChosenInfo:
    """The keys that the user asked for, each with the value that stands in when a step omits it, and `success`.

    Args:
        info_keys: Names, whose shapes are read off `example`, or a dict from names to stand-ins.
        example: One step's `info`.
        reports_success: Whether the env is known to report success on some steps.
    """

    def __init__(self, info_keys: Any, example: Mapping[str, Any], reports_success: bool):
        if not isinstance(info_keys, Mapping):
            info_keys = {name: _zero_like(name, example) for name in info_keys}
        self.defaults = {name: _as_numbers(name, value) for name, value in info_keys.items()}
        self.adds_success = "success" not in self.defaults and (reports_success or "is_success" in self.defaults)
        self._watches_success = not (self.adds_success or "success" in self.defaults)

    def pick(self, info: Mapping[str, Any]) -> dict[str, Any]:
        chosen = {name: info.get(name, default) for name, default in self.defaults.items()} if self.defaults else {}
        if self.adds_success:
            chosen["success"] = self.success(info)
        elif self._watches_success and info and ("success" in info or "is_success" in info):
            self.success(info)
        return chosen

    def success(self, info: Mapping[str, Any]) -> bool:
        """It warns, once, of a report that is not kept."""
        flag = success_in(info)
        if self._watches_success and flag is not None:
            self._watches_success = False
            name = next(name for name in SUCCESS_KEYS if name in info)
            warnings.warn(
                f"The env reported info[{name!r}], which neither its code nor its trial showed, so no success rate "
                f"is kept. To keep one, make the env with info_keys={{{name!r}: False}}.",
                stacklevel=1,
            )
        return bool(flag)


def success_in(info: Mapping[str, Any]) -> bool | None:
    """Whether one env's `info` reports success, or None if it does not say. All of several flags must be set."""
    for name in SUCCESS_KEYS:
        value = info.get(name)
        if isinstance(value, (bool, np.bool_)):
            return bool(value)
        if value is not None and (flags := np.asarray(value)).dtype.kind in "biuf":
            return bool((flags > 0).all())
    return None


def scalars_in(extras: Mapping[str, Any], num_envs: int) -> dict[str, Any]:
    """What a batched task reports as one number, or as one for each env, by its path."""
    return {
        path: value
        for path, value in by_path(extras)
        if isinstance(value, numbers.Real)
        or ((is_tensor(value) or isinstance(value, np.ndarray)) and value.shape in ((), (1,), (num_envs,)))
    }


def _zero_like(name: str, info: Mapping[str, Any]) -> Any:
    if name not in info:
        close = "".join(f" Did you mean {key!r}?" for key in difflib.get_close_matches(name, map(str, info), n=1))
        raise ValueError(
            f"info_keys names {name!r}, but a step's info has {list(info)}.{close} For a key that only some steps "
            f"have, give the value of the others: info_keys={{{name!r}: 0.0}}."
        )
    # A Python int says little: envs write 0 on one step and 0.5 on the next.
    return map_leaves(np.zeros_like, _as_numbers(name, 0.0 if type(info[name]) is int else info[name]))


def _as_numbers(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_numbers(f"{name}/{key}", part) for key, part in value.items()}
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"info[{name!r}] is {value!r}, but only numbers and arrays can reach JAX.")
    return array
