"""Many single envs, stepped one after another, as one batched simulator."""

from __future__ import annotations

from operator import itemgetter
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from . import plain_spaces
from .arrays import map_leaves, write
from .simulator import Simulator, StepResult


class Instances(Simulator):
    """A subclass sets its spaces first, and those of observations and `info` are plain ones.

    An instance has `reset(seed, first)`, `step(action)` and `render()`, whose values are those of a `Simulator` without
    the batch axis. `first` is false for the episodes that follow an episode's end.
    """

    def __init__(self, instances: Sequence[Any]):
        self.num_envs = len(instances)
        self._instances = instances
        self._obs = plain_spaces.allocate(self.observation_space, self.num_envs)
        self._info = plain_spaces.allocate(self.info_space, self.num_envs)
        self._obs_rows = split_rows(self._obs, self.num_envs)
        self._info_rows = split_rows(self._info, self.num_envs)
        self._reward = np.zeros(self.num_envs, np.float32)
        self._terminated, self._truncated = np.zeros((2, self.num_envs), bool)
        self.share_progress(0, np.zeros(self.num_envs, np.uint8))

    def split_actions(self, batch: Any) -> Sequence[Any]:
        """The argument of each instance's `step`."""
        raise NotImplementedError

    def share_progress(self, first_row: int, busy: np.ndarray) -> None:
        """Flag the env at work in `busy`, where a pool can read it even after an error or a crash."""
        self._first_row = first_row
        self._busy = busy.data

    def _for_each(self, rows: Iterable[int], work: Callable[[int], Any]) -> list[Any]:
        results = []
        busy = self._busy
        for row in rows:
            busy[row] = 1
            try:
                results.append(work(row))
            except Exception as error:
                error.__notes__ = [*getattr(error, "__notes__", ()), f"Raised by env {self._first_row + row}."]
                raise
            busy[row] = 0
        return results

    def reset(self, seeds: np.ndarray) -> Any:
        return self._reset(range(self.num_envs), seeds, first=True)

    def reset_rows(self, mask: np.ndarray, seeds: np.ndarray) -> Any:
        return self._reset(mask.nonzero()[0].tolist(), seeds, first=False)

    def _reset(self, rows: Iterable[int], seeds: np.ndarray, first: bool) -> Any:
        def reset(row: int) -> None:
            write(self._obs_rows[row], self._instances[row].reset(int(seeds[row]), first), "observation")

        self._for_each(rows, reset)
        return self._obs

    def step(self, action: Any) -> StepResult:
        return self._step(range(self.num_envs), action)

    def step_rows(self, mask: np.ndarray, action: Any) -> StepResult:
        return self._step(mask.nonzero()[0].tolist(), action)

    def _step(self, rows: Iterable[int], action: Any) -> StepResult:
        actions = self.split_actions(action)
        rewards: Any = self._reward.data  # a memoryview sets one element faster than an array does
        terminations = self._terminated.data
        truncations = self._truncated.data
        # The usual observation needs no conversion, and this loop is the hot path.
        dtype = getattr(self._obs, "dtype", None)
        shape = getattr(self._obs_rows[0], "shape", None)

        def step(row: int) -> None:
            obs, reward, terminated, truncated, info = self._instances[row].step(actions[row])
            if type(obs) is np.ndarray and obs.dtype is dtype and obs.shape == shape:
                self._obs_rows[row][...] = obs
            else:
                write(self._obs_rows[row], obs, "observation")
            if self._info:
                write(self._info_rows[row], info, "info")
            rewards[row] = reward if type(reward) is float else _one_number(reward)
            terminations[row] = terminated
            truncations[row] = truncated

        self._for_each(rows, step)
        return self._obs, self._reward, self._terminated, self._truncated, self._info

    def render(self) -> np.ndarray:
        return np.stack(self._for_each(range(self.num_envs), lambda row: self._instances[row].render()))


def common(name: str, values: Iterable[Any]) -> Any:
    """The one value that every env has."""
    first, *others = values
    for other in others:
        if other != first:
            raise ValueError(f"Every env must have the same {name}, but got {first} and {other}.")
    return first


def split_rows(batch: Any, num_envs: int) -> Sequence[Any]:
    """A view of each env's part of some nested, batched arrays."""
    return [map_leaves(itemgetter((row, ...)), batch) for row in range(num_envs)]


def _one_number(reward: Any) -> float:
    try:
        return float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise ValueError(f"The env's reward is {reward!r}, but must be one number.") from None
