"""Many single envs, stepped one after another, as one batched simulator."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from ..spaces import Dict, Space
from .arrays import write
from .simulator import Simulator
from .spec import allocate, narrow, shapes


class Notice(UserWarning):
    """Something that the user should hear once, however many workers met it."""


class Instance(Protocol):
    """A single env. Its values are those of a `Simulator`, without the batch axis."""

    observation_space: Space
    action_space: Space
    info_space: Dict
    max_episode_steps: int | None
    render_fps: float

    def reset(self, seed: int, first: bool) -> Any:
        """`first` is false for the episodes that follow an episode's end."""

    def split_actions(self, batch: Any) -> Sequence[Any]:
        """The argument of `step` for each row of a batch. Converting them together is faster."""

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]: ...
    def render(self) -> Any: ...
    def close(self) -> None: ...


class Instances(Simulator):
    def __init__(self, make_instance: Callable[[], Instance], num_envs: int):
        self.num_envs = num_envs
        self.instances: list[Any] = []
        try:
            self.instances.extend(make_instance() for _ in range(num_envs))
            self._adopt_description(self.instances[0])
        except BaseException:
            self.close()
            raise
        self._obs = allocate(shapes(narrow(self.observation_space)), num_envs)
        self._info = allocate(shapes(narrow(self.info_space)), num_envs)
        self._obs_rows, self._info_rows = split_rows(self._obs, num_envs), split_rows(self._info, num_envs)
        self._reward = np.zeros(num_envs, np.float32)
        self._terminated, self._truncated = np.zeros((2, num_envs), bool)
        self._failed_row: int | None = None
        self.share_progress(0, np.zeros(num_envs, np.uint8))

    def _adopt_description(self, first: Instance) -> None:
        for name in ("observation_space", "action_space", "info_space"):
            setattr(self, name, space := getattr(first, name))
            if other := next((getattr(i, name) for i in self.instances if getattr(i, name) != space), None):
                raise ValueError(f"Every env must have the same {name}, but got {space} and {other}.")
        self.max_episode_steps, self.render_fps = first.max_episode_steps, first.render_fps

    def share_progress(self, first_row: int, busy: np.ndarray) -> None:
        """Flag the env at work in `busy`, where a pool can read it even after this process has died."""
        self._first_row, self._busy = first_row, busy.data

    def _for_each(self, rows: Iterable[int], work: Callable[[int], Any]) -> list[Any]:
        results, busy = [], self._busy
        if self._failed_row is not None:  # its flag stayed up for the pool to read
            busy[self._failed_row], self._failed_row = 0, None
        for row in rows:
            busy[row] = 1
            try:
                results.append(work(row))
            except Exception as error:
                error.add_note(f"Raised by env {self._first_row + row}.")
                self._failed_row = row
                raise
            busy[row] = 0
        return results

    def reset(self, seeds: np.ndarray) -> Any:
        return self._reset(range(self.num_envs), seeds, first=True)

    def reset_rows(self, mask: np.ndarray, seeds: np.ndarray) -> Any:
        return self._reset(mask.nonzero()[0].tolist(), seeds, first=False)

    def _reset(self, rows: Iterable[int], seeds: np.ndarray, first: bool) -> Any:
        def reset(row: int) -> None:
            write(self._obs_rows[row], self.instances[row].reset(int(seeds[row]), first), "observation")

        self._for_each(rows, reset)
        return self._obs

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        return self._step(range(self.num_envs), action)

    def step_rows(self, mask: np.ndarray, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        return self._step(mask.nonzero()[0].tolist(), action)

    def _step(self, rows: Iterable[int], action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        actions, instances, obs_rows = self.instances[0].split_actions(action), self.instances, self._obs_rows
        rewards: Any = self._reward.data  # a memoryview sets one element faster than an array does
        terminations, truncations = self._terminated.data, self._truncated.data

        has_info, is_flat = bool(self._info), type(self._obs) is np.ndarray
        dtype, shape = (self._obs.dtype, self._obs.shape[1:]) if is_flat else (None, None)

        def step(row: int) -> None:
            obs, reward, terminated, truncated, info = instances[row].step(actions[row])
            if type(obs) is np.ndarray and obs.dtype is dtype and obs.shape == shape:
                obs_rows[row][...] = obs
            else:
                write(obs_rows[row], obs, "observation")
            if has_info:
                write(self._info_rows[row], info, "info")
            rewards[row] = reward if type(reward) is float else _one_number(reward)
            terminations[row], truncations[row] = terminated, truncated

        self._for_each(rows, step)
        return self._obs, self._reward, self._terminated, self._truncated, self._info

    def render(self) -> np.ndarray:
        return np.stack(self._for_each(range(self.num_envs), lambda row: self.instances[row].render()))

    def snapshot(self) -> Any:
        if not hasattr(self.instances[0], "snapshot"):
            return super().snapshot()
        snapshots = self._for_each(range(self.num_envs), lambda row: self.instances[row].snapshot())
        return jax.tree.map(lambda *rows: np.stack(rows), *snapshots)

    def restore(self, snapshot: Any) -> None:
        snapshots = split_rows(snapshot, self.num_envs)
        self._for_each(range(self.num_envs), lambda row: self.instances[row].restore(snapshots[row]))

    def close(self) -> None:
        instances, self.instances = self.instances, []
        with contextlib.ExitStack() as stack:
            for instance in instances:
                stack.callback(instance.close)


def split_rows(batch: Any, num_envs: int) -> Sequence[Any]:
    """A view of each env's part of some nested, batched arrays."""
    leaves, structure = jax.tree.flatten(batch)
    return [jax.tree.unflatten(structure, [leaf[row, ...] for leaf in leaves]) for row in range(num_envs)]


def _one_number(reward: Any) -> float:
    try:
        return float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise ValueError(f"The env's reward is {reward!r}, but must be one number.") from None
