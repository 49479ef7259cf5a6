"""A fenv env with Brax's interface, whose episodes start afresh under Brax's own training wrappers.

At an episode's end those wrappers put back the first `pipeline_state` and `info["first_obs"]`. So `pipeline_state` is
only a flag that says "start an episode now", the real state travels in `info`, and `first_obs` is kept up to date.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.envs import base

from ..env import Env
from ..keys import split
from ..spaces import Box, Dict
from ..struct import select

_OWN = "fenv"
_PAST_ANY_LIMIT = 2.0**31
_GROUPS = {"policy": "state", "critic": "privileged_state"}


class BraxAdapter(base.Env):
    backend = "fenv"

    def __init__(self, env: Env):
        space = env.action_space
        if not (isinstance(space, Box) and space.dtype.kind == "f"):
            raise ValueError(f"Brax's trainers take a Box of float actions, but this env has {space}.")
        is_bounded = space.high / 2 - space.low / 2 < 1e7
        low = np.where(is_bounded, space.low, -1)
        high = np.where(is_bounded, space.high, 1)
        self._env = env
        self._space = space
        self._center = high / 2 + low / 2
        self._scale = high / 2 - low / 2

    @property
    def action_size(self) -> int:
        return self._center.size

    @property
    def observation_size(self) -> Any:
        obs = jax.eval_shape(self.reset, jax.random.PRNGKey(0)).obs
        return jax.tree.map(lambda leaf: leaf.shape, obs) if isinstance(obs, dict) else len(obs)

    def reset(self, rng: jax.Array) -> Any:
        inner, timestep = self._env.reset(rng)
        zero = jnp.zeros((), jnp.float32)
        return base.State(jnp.array(True), self._observe(timestep.obs), zero, zero, {}, {_OWN: (inner, rng)})

    def step(self, state: Any, action: jax.Array) -> Any:
        inner, start_key = state.info[_OWN]
        started = self._env.reset(start_key)[0], split(jax.random.fold_in(start_key, 1))[0]
        inner, start_key = select(state.pipeline_state, started, (inner, start_key))
        scaled = self._center + self._scale * action.reshape(self._center.shape)
        inner, timestep = self._env.step(inner, jnp.clip(scaled, self._space.low, self._space.high))

        # Under Brax's action_repeat, steps go on after an end. They count for nothing.
        is_over = (state.done > 0) | (state.info.get("steps", 0) >= _PAST_ANY_LIMIT)
        info = state.info | {_OWN: (inner, start_key)}
        done = timestep.done
        # Brax calls an end a time-out only at its own limit. Its evaluator, which adds "reward", needs the true count.
        if "steps" in info and "reward" not in state.metrics:
            info["steps"] = jnp.where(timestep.truncated & ~is_over, _PAST_ANY_LIMIT, info["steps"])
            done = timestep.terminated
        if "first_obs" in info:
            info["first_obs"] = self._observe(self._env.reset(start_key)[1].obs)
        outcome = self._observe(timestep.final_obs), timestep.reward, done.astype(jnp.float32)
        obs, reward, done = select(is_over, (state.obs, jnp.zeros_like(timestep.reward), state.done), outcome)
        return state.replace(pipeline_state=jnp.array(False), obs=obs, reward=reward, done=done, info=info)

    def _observe(self, obs: Any) -> Any:
        """One vector, or a vector for each group under the names that Brax's networks look for."""
        space = self._env.observation_space
        if isinstance(space, Dict) and space.spaces.keys() & {"policy", "state"}:
            return {_GROUPS.get(name, name): part.flatten(obs[name]) for name, part in space.spaces.items()}
        return space.flatten(obs)
