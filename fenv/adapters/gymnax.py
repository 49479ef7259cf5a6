"""A fenv env with gymnax's interface. It restarts its own episodes, so no trainer has to select between states."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import environment, spaces

from ..env import Env
from ..spaces import Box, Discrete
from ..struct import Struct

_HAS_TWO_FLAGS = hasattr(environment.Environment, "is_truncated")  # from gymnax 1.0
_MAX_STEPS = 100_000  # for the evaluators of an env with no known limit


class Params(Struct):
    """`env` holds the physics, which can be replaced and swept."""

    env: Env
    max_steps_in_episode: int


class GymnaxAdapter(environment.Environment):
    def __init__(self, env: Env):
        if not isinstance(env.action_space, Box | Discrete):
            raise ValueError(f"gymnax's trainers take a Box or a Discrete action, but this env has {env.action_space}.")
        self._params = Params(env, int(getattr(env, "max_episode_steps", None) or _MAX_STEPS))

    @property
    def default_params(self) -> Params:
        return self._params

    @property
    def name(self) -> str:
        return type(self._params.env.unwrapped).__name__

    @property
    def num_actions(self) -> int:
        space: Any = self._params.env.action_space
        return space.n if isinstance(space, Discrete) else int(np.prod(space.shape))

    def reset(self, key: jax.Array, params: Params | None = None) -> tuple[jax.Array, Any]:
        env = (params or self._params).env
        state, timestep = env.reset(key)
        return _as_array(env, timestep.obs), state

    def step(self, key: jax.Array, state: Any, action: Any, params: Params | None = None) -> tuple[Any, ...]:
        """`key` is unused, since a fenv state holds its own randomness."""
        env = (params or self._params).env
        space: Any = env.action_space
        state, ts = env.step(state, jnp.reshape(action, space.shape) + getattr(space, "start", 0))
        flags = (ts.terminated, ts.truncated) if _HAS_TWO_FLAGS else (ts.done,)
        ends = {
            "terminated": ts.terminated,
            "truncated": ts.truncated,
            "final_observation": _as_array(env, ts.final_obs),
        }
        return _as_array(env, ts.obs), state, ts.reward, *flags, ts.info | ends

    def action_space(self, params: Params | None = None) -> Any:
        space: Any = (params or self._params).env.action_space
        return (
            spaces.Discrete(space.n) if isinstance(space, Discrete) else spaces.Box(space.low, space.high, space.shape)
        )

    def observation_space(self, params: Params | None = None) -> Any:
        env = (params or self._params).env
        if isinstance(space := env.observation_space, Box):
            return spaces.Box(space.low, space.high, space.shape)
        example = jax.eval_shape(lambda: _as_array(env, space.sample(jax.random.key(0))))
        return spaces.Box(-np.inf, np.inf, example.shape)


def _as_array(env: Env, obs: Any) -> jax.Array:
    """These trainers take one float array."""
    space = env.observation_space
    return jnp.asarray(obs, jnp.float32) if isinstance(space, Box) else space.flatten(obs)
