"""The batch of a function that builds one Gymnasium env."""

from collections.abc import Callable
from typing import Any

import gymnasium

from ...bridge.instances import notify
from ...bridge.simulator import Simulator
from ...spaces import from_json
from ..gym.batch import GymBatch
from ..gym.options import EnvOptions


class GymnasiumBatch(GymBatch, Simulator):
    def __init__(self, factory: Callable[[], Any], options: EnvOptions, num_envs: int):
        super().__init__(_checked(factory), options, num_envs)
        for name in ("observation_space", "action_space", "info_space"):
            setattr(self, name, from_json(getattr(self, name)))
        notify(self.notices)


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
