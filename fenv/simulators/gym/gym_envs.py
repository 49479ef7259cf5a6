"""A batch of envs of any Gym, or of Gymnasium, in a worker under another Python."""

from __future__ import annotations

import importlib
import math
from typing import Any, Iterator

import numpy as np
from fenv_guest import values

from .actions import action_converter, split_actions
from .introspection import class_names, layers
from .options import EnvOptions
from .single_env import EnvBatch, GymnasiumApi, OldGymApi, make_env


class GymEnvs:
    def __init__(
        self, num_envs: int, package: str, env_id: str, keywords: dict[str, Any], options: Any, lifts_limit: bool
    ):
        gym = importlib.import_module(package)
        registrar, _, env_id = env_id.rpartition(":")
        if registrar:  # Gym 0.23 lost this form of id
            importlib.import_module(registrar)
        is_old = package == "gym" and tuple(int(part) for part in gym.__version__.split(".")[:2]) < (0, 26)

        def build() -> Any:
            env = make_env(gym.make, env_id, keywords)
            for layer in layers(env) if lifts_limit else ():
                if "TimeLimit" in class_names(layer):
                    layer._max_episode_steps = math.inf
            return env

        self._batch = EnvBatch(build, num_envs, EnvOptions(**options), OldGymApi if is_old else GymnasiumApi)
        self._envs, self.render_fps = self._batch.envs, self._batch.render_fps
        self.observation_space = self._envs[0].observation_space(gym.spaces)
        self.action_space = self._envs[0].env.action_space
        self.info_space = _space_of(self._envs[0].info_example)
        spaces, dropped = values.describe_simulator(self)
        self.notices = [*values.dropped_notice(dropped), *self._batch.notices]
        self._read, self.observation_space = values.reader(self.observation_space), spaces["obs"]
        self._convert_actions = action_converter(self.action_space)
        self._obs, self._info = (values.allocate(spaces[name], num_envs) for name in ("obs", "info"))
        self._obs_rows, self._info_rows = (
            [values.map_leaves(lambda leaf, row=row: leaf[row, ...], batch) for row in range(num_envs)]
            for batch in (self._obs, self._info)
        )
        self._reward = np.zeros(num_envs)
        self._terminated, self._truncated = np.zeros((2, num_envs), bool)
        self._everyone = np.ones(num_envs, bool)
        self.busy = np.zeros(num_envs, np.uint8)

    def _rows(self, mask: np.ndarray) -> Iterator[int]:
        """The rows of `mask`, each flagged meanwhile, so that the parent can name the one that fails."""
        self.busy[:] = 0
        for row in mask.nonzero()[0].tolist():
            self.busy[row] = 1
            yield row
            self.busy[row] = 0

    def reset(self, seeds: np.ndarray) -> Any:
        for row in self._rows(self._everyone):
            values.write(self._obs_rows[row], self._read(self._envs[row].reset(int(seeds[row]))), "observation")
        return self._obs

    def reset_rows(self, mask: np.ndarray, seeds: np.ndarray) -> Any:
        for row in self._rows(mask):
            values.write(self._obs_rows[row], self._read(self._envs[row].reset(None)), "observation")
        return self._obs

    def step(self, action: Any) -> tuple[Any, ...]:
        return self.step_rows(self._everyone, action)

    def step_rows(self, mask: np.ndarray, action: Any) -> tuple[Any, ...]:
        actions = split_actions(self._convert_actions(action))
        for row in self._rows(mask):
            obs, reward, terminated, truncated, info = self._envs[row].step(actions[row])
            values.write(self._obs_rows[row], self._read(obs), "observation")
            values.write(self._info_rows[row], info, "info")
            self._reward[row] = reward.item() if isinstance(reward, np.ndarray) else reward
            self._terminated[row], self._truncated[row] = terminated, truncated
        return self._obs, self._reward, self._terminated, self._truncated, self._info

    def render(self) -> np.ndarray:
        return np.stack([env.render() for env in self._envs])

    def task_copies(self) -> list[Any]:
        return [one.env for one in self._envs]

    def describe(self) -> dict[str, Any]:
        return self._batch.describe()

    def _identify(self) -> dict[str, Any]:
        return self._batch.identify()

    def close(self) -> None:
        self._batch.close()


def _space_of(example: Any) -> dict[str, Any]:
    if isinstance(example, dict):
        return {"type": "Dict", "spaces": {key: _space_of(part) for key, part in example.items()}}
    return values.box(np.shape(example), np.asarray(example).dtype)
