"""A batch of Gymnasium envs from a factory, in this process."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium

from ...bridge.instances import Instances
from ...bridge.workers.guest import own_code, values
from .. import gym_spaces
from ..gym.actions import action_converter, split_actions
from ..gym.options import EnvOptions
from ..gym.single_env import EnvBatch, GymnasiumApi, SingleEnv


class GymnasiumBatch(Instances):
    def __init__(self, factory: Callable[[], Any], options: EnvOptions, num_envs: int):
        self._batch = batch = EnvBatch(_checked(factory), num_envs, options, GymnasiumApi)
        envs = iter(batch.envs)
        super().__init__(lambda: _Instance(next(envs), batch), num_envs)
        gym_spaces.warn(batch.notices)

    def task_copies(self) -> list[Any]:
        return [one.env for one in self._batch.envs]

    def describe(self) -> dict[str, Any]:
        return self._batch.describe()

    def _identify(self) -> dict[str, Any]:
        return self._batch.identify() | own_code.identify(self.task_copies()[0])

    def close(self) -> None:
        self._batch.close()


def _checked(factory: Callable[[], Any]) -> Callable[[], Any]:
    made: list[Any] = []

    def make_env() -> Any:
        env = factory()
        if isinstance(env, gymnasium.vector.VectorEnv):
            env.close()
            raise TypeError("The factory returned a VectorEnv. Pass that VectorEnv itself to from_gymnasium.")
        if hasattr(env, "possible_agents"):
            raise ValueError("This is a multi-agent or turn-based env, and fenv supports neither.")
        if not all(hasattr(env, name) for name in ("reset", "step", "observation_space", "action_space")):
            raise TypeError(f"The factory returned {env!r}, but must return a Gymnasium env.")
        if any(getattr(env, "unwrapped", env) is other for other in made[-1:]):
            raise ValueError("The factory returned the same env twice. It must build a new one on each call.")
        made.append(getattr(env, "unwrapped", env))
        return env

    return make_env


class _Instance:
    max_episode_steps: int | None = None

    def __init__(self, env: SingleEnv, batch: EnvBatch):
        self._env, self.render, self.render_fps = env, env.render, batch.render_fps
        observation_space = env.observation_space(gymnasium.spaces)
        self.observation_space = gym_spaces.observation_space(observation_space, notify=env is batch.envs[0])
        self.action_space = gym_spaces.action_space(env.env.action_space)
        self.info_space = gym_spaces.info_space(env.info_example)
        self._read = values.reader(observation_space)
        self._convert_actions = action_converter(env.env.action_space)
        is_nested = isinstance(observation_space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple)
        self.step = self._step_nested if is_nested else env.step

    def reset(self, seed: int, first: bool) -> Any:
        return self._read(self._env.reset(seed if first else None))

    def split_actions(self, batch: Any) -> Sequence[Any]:
        return split_actions(self._convert_actions(batch))

    def _step_nested(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self._env.step(action)
        return self._read(obs), reward, terminated, truncated, info

    def close(self) -> None:
        """The batch closes its envs."""
