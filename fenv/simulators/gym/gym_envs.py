"""A batch of envs of any Gym, or of Gymnasium."""

from __future__ import annotations

import contextlib
import importlib
import math
import warnings
from typing import Any, Iterator

import numpy as np
from fenv_guest import values


class GymEnvs:
    def __init__(
        self, num_envs: int, package: str, env_id: str, keywords: dict[str, Any], info_keys: Any, lifts_limit: bool
    ):
        self._gym = importlib.import_module(package)
        registrar, _, env_id = env_id.rpartition(":")
        if registrar:  # Gym 0.23 lost this form of id
            importlib.import_module(registrar)
        version = tuple(int(part) for part in self._gym.__version__.split(".")[:2])
        self._is_old = package == "gym" and version < (0, 26)
        self._info_defaults = self._choose_info(info_keys, env_id, keywords)
        self._envs = [self._gym.make(env_id, **keywords) for _ in range(num_envs)]
        for env in self._envs if lifts_limit else ():
            _lift_limit(env)
        first = self._envs[0]
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self.render_fps = first.metadata.get("render_fps") or first.metadata.get("video.frames_per_second") or 30
        info = {key: values.box(np.shape(value), value.dtype) for key, value in self._pick({}).items()}
        self.info_space = {"type": "Dict", "spaces": info}
        spaces, _ = values.describe_simulator(self)
        self._obs, self._info = (values.allocate(spaces[name], num_envs) for name in ("obs", "info"))
        self._obs_rows, self._info_rows = (
            [values.map_leaves(lambda leaf, row=row: leaf[row, ...], batch) for row in range(num_envs)]
            for batch in (self._obs, self._info)
        )
        self._reward = np.zeros(num_envs)
        self._terminated, self._truncated = np.zeros((2, num_envs), bool)
        self._everyone, self._has_reset = np.ones(num_envs, bool), False
        self.busy = np.zeros(num_envs, np.uint8)

    def _choose_info(self, info_keys: Any, env_id: str, keywords: dict[str, Any]) -> dict[str, np.ndarray]:
        """Each key's value on steps that omit it. Bare names are read off one step of a spare env."""
        if info_keys and not isinstance(info_keys, dict):
            with contextlib.closing(self._gym.make(env_id, **keywords)) as spare:
                self._reset_env(spare, 0)
                spare.action_space.seed(0)
                seen = spare.step(spare.action_space.sample())[-1]
            for key in set(info_keys) - set(seen):
                raise ValueError(
                    f"info_keys names {key!r}, but a step's info has {list(seen)}. For a key that only some steps "
                    f"have, give the value of the others: info_keys={{{key!r}: 0.0}}."
                )
            info_keys = {key: 0.0 if type(seen[key]) is int else np.zeros_like(seen[key]) for key in info_keys}
        defaults = {key: np.asarray(value) for key, value in dict(info_keys).items()}
        for key in (key for key, value in defaults.items() if value.dtype.kind not in "biuf"):
            raise TypeError(f"info[{key!r}] is no number or array, so it cannot reach JAX.")
        return defaults

    def _pick(self, info: dict[str, Any]) -> dict[str, Any]:
        chosen = {key: info.get(key, default) for key, default in self._info_defaults.items()}
        if "is_success" in chosen:
            chosen.setdefault("success", np.asarray(chosen["is_success"], bool))
        return chosen

    def _rows(self, mask: np.ndarray) -> Iterator[int]:
        """The rows of `mask`, each flagged meanwhile, so that the parent can name the one that fails."""
        self.busy[:] = 0
        for row in mask.nonzero()[0].tolist():
            self.busy[row] = 1
            yield row
            self.busy[row] = 0

    def _reset_env(self, env: Any, seed: int | None) -> Any:
        if not self._is_old:
            return env.reset(seed=seed)[0]
        if seed is not None:
            with warnings.catch_warnings():  # deprecated from 0.22, when many envs took no other seed
                warnings.simplefilter("ignore")
                env.seed(seed)
        return env.reset()

    def reset(self, seeds: np.ndarray) -> Any:
        for row in self._rows(self._everyone):
            values.write(self._obs_rows[row], self._reset_env(self._envs[row], int(seeds[row])), "observation")
        self._has_reset = True
        return self._obs

    def reset_rows(self, mask: np.ndarray, seeds: np.ndarray) -> Any:
        for row in self._rows(mask):
            values.write(self._obs_rows[row], self._reset_env(self._envs[row], None), "observation")
        return self._obs

    def step(self, action: Any) -> tuple[Any, ...]:
        return self.step_rows(self._everyone, action)

    def step_rows(self, mask: np.ndarray, action: Any) -> tuple[Any, ...]:
        for row in self._rows(mask):
            result = self._envs[row].step(_action_of(self.action_space, action, row))
            obs, reward, terminated, truncated, info = _five_values(*result) if len(result) == 4 else result
            values.write(self._obs_rows[row], obs, "observation")
            values.write(self._info_rows[row], self._pick(info), "info")
            self._reward[row] = reward.item() if isinstance(reward, np.ndarray) else reward
            self._terminated[row], self._truncated[row] = terminated, truncated
        return self._obs, self._reward, self._terminated, self._truncated, self._info

    def render(self) -> np.ndarray:
        if not self._has_reset:
            self.reset(np.zeros(len(self._envs), int))
        frames = [env.render(mode="rgb_array") if self._is_old else env.render() for env in self._envs]
        if not isinstance(frames[0], np.ndarray):
            raise NotImplementedError(
                "This env drew no picture. From Gym 0.26 on, make it with render_mode='rgb_array'."
            )
        return np.stack(frames)[..., :3]

    def close(self) -> None:
        for env in self._envs:
            env.close()


def _five_values(obs: Any, reward: Any, done: Any, info: dict[str, Any]) -> tuple[Any, ...]:
    """Old Gym's time limit sets its key to false when the task itself ended on the last step."""
    truncated = bool(done) and bool(info.get("TimeLimit.truncated"))
    return obs, reward, bool(done) and not truncated, truncated, info


def _action_of(space: Any, batch: Any, row: int) -> Any:
    if isinstance(batch, dict):
        return {key: _action_of(part, batch[key], row) for key, part in space.spaces.items()}
    if isinstance(batch, tuple):
        return tuple(_action_of(part, leaf, row) for part, leaf in zip(space.spaces, batch))
    return batch[row].item() if batch.ndim == 1 and batch.dtype.kind == "i" else batch[row].astype(space.dtype)


def _lift_limit(env: Any) -> None:
    while "env" in vars(env):
        if type(env).__name__ == "TimeLimit":
            env._max_episode_steps = math.inf
        env = env.env
