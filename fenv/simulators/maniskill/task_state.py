"""What a task keeps outside the physics: the step count, goals, and flags such as "has touched the ball"."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

Path = tuple[Any, ...]
# ManiSkill's own attributes that a reset or a step writes, and that decide nothing that follows.
_NOT_STATE = ("_last_obs", "_init_raw_obs", "_main_seed", "_episode_seed", "_reconfig_counter")
_POSE = "raw_pose"


class TaskState:
    """The numbers among a task's attributes that an episode writes, also inside dicts, lists and poses.

    A shape cannot tell a constant 3-vector from one number for each of 3 envs, so this watches a `reset` and a `step`.
    """

    def __init__(self, env: Any, reset: Callable[[], object], step: Callable[[], object]):
        self._env = env
        before = {
            path: (value, getattr(value, "_version", None), self._as_tensor(value).clone())
            for path, value in self._values().items()
        }
        written: dict[Path, None] = {}
        for advance in (reset, step):
            advance()
            values = self._values()
            if passing := values.keys() ^ before.keys():
                raise _refusal(min(passing, key=str), "comes and goes within an episode")
            written |= {path: None for path, value in values.items() if self._is_written(value, *before[path])}
        self._paths = {"/".join(map(str, path)): path for path in written}
        if env.num_envs > 1 and (shared := [path for path in written if not self._has_rows(values[path])]):
            raise _refusal(shared[0], "changes within an episode, and all the envs share it")

    def snapshot(self) -> dict[str, torch.Tensor]:
        values = {name: self._read(path) for name, path in self._paths.items()}
        return {
            name: self._as_tensor(x) if self._has_rows(x) else self._as_tensor(x)[None] for name, x in values.items()
        }

    def restore(self, snapshot: dict[str, torch.Tensor]) -> None:
        for name, (attribute, *keys) in self._paths.items():
            setattr(self._env, attribute, _replaced(getattr(self._env, attribute), keys, snapshot[name]))

    def _values(self) -> dict[Path, Any]:
        own = {name: value for name, value in vars(self._env).items() if name not in _NOT_STATE}
        return dict(_numbers(own, ()))

    def _read(self, path: Path) -> Any:
        value = vars(self._env)
        for key in path:
            value = _children(value)[key]
        return value

    def _has_rows(self, value: Any) -> bool:
        return getattr(value, "shape", ())[:1] == (self._env.num_envs,)

    def _as_tensor(self, value: Any) -> torch.Tensor:
        if isinstance(value, int) and not isinstance(value, bool):  # a sum may start as 0
            value = float(value)
        return value if torch.is_tensor(value) else torch.tensor(copy.copy(value), device=self._env.device)

    def _is_written(self, value: Any, old: Any, version: int | None, old_values: torch.Tensor) -> bool:
        if not (torch.is_tensor(value) and self._has_rows(value)):
            return not np.array_equal(self._as_tensor(value).cpu(), old_values.cpu(), equal_nan=True)
        if value is old:
            return value._version != version
        # A constant that every episode builds anew has the same values, which differ along its first axis.
        return not torch.equal(old_values, value) or bool((value == value[:1]).all())


def _children(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if type(value) in (list, tuple):
        return dict(enumerate(value))
    return {_POSE: value.raw_pose} if type(value).__name__ == "Pose" and hasattr(value, _POSE) else {}


def _numbers(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    if is_array or isinstance(value, torch.Tensor | int | float):
        yield path, value
    for key, child in _children(value).items():
        yield from _numbers(child, (*path, key))


def _replaced(old: Any, keys: list[Any], saved: torch.Tensor) -> Any:
    """A copy of `old`, with the saved numbers at `keys`, in the form that they have there."""
    if keys:
        children = _children(old) | {keys[0]: _replaced(_children(old)[keys[0]], keys[1:], saved)}
        if isinstance(old, dict):
            return children
        return type(old)(children.values()) if isinstance(old, list | tuple) else type(old)(**children)
    if torch.is_tensor(old):
        return saved.to(old.dtype).reshape(old.shape)
    if isinstance(old, np.ndarray):
        return saved.cpu().numpy().astype(old.dtype).reshape(old.shape)
    number = saved.item()
    return type(old)(number) if type(old)(number) == number else number


def _refusal(path: Path, problem: str) -> ValueError:
    name = path[0] + "".join(f"[{key!r}]" for key in path[1:])
    return ValueError(
        f"rewind cannot restore this task's self.{name}, which {problem}. "
        "Keep it in a tensor with a row for each env, or leave rewind out."
    )
