"""A Stable-Baselines3 `VecEnv`. Its episodes restart in the same step, as fenv's do."""

import math
import warnings
from typing import Any

import jax
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from ..env import Env
from ..spaces import Box, MultiDiscrete, Space
from .batch import Batch, refuse_options
from .layouts import ShallowObservation, VectorAction, ZeroBased
from .numpy_values import copy_as, copy_info, gymnasium_space, row_of

_DEFAULT_ACTION_BOUND = 100.0
_NO_OBJECTS = "The rows of a fenv batch are not Python objects. Change the env with env.replace, and adapt it again."


def _with_one_action(env: Env) -> Env:
    space = env.action_space
    if isinstance(space, MultiDiscrete) or (isinstance(space, Box) and space.shape and space.dtype.kind == "f"):
        return env
    if len({isinstance(part, Box) for part in jax.tree.leaves(space.tree())}) > 1:
        raise ValueError(
            f"SB3's actions are all continuous or all discrete, but this env takes {space}. "
            "Wrap it to take one kind, or use fenv_agents.PPO."
        )
    return VectorAction(env)


def _bounded(space: Space, bound: float | None) -> Space:
    if bound is not None and not (isinstance(bound, int | float) and 0 < bound < math.inf):
        raise ValueError(f"action_bound is {bound!r}, but must be a finite number above 0.")
    if not isinstance(space, Box) or np.isfinite([space.low, space.high]).all():
        return space
    if bound is None:
        bound = _DEFAULT_ACTION_BOUND
        warnings.warn(
            f"SB3 needs finite actions, so the infinite bounds of {space} become {bound:g}. PPO only clips to "
            "them, but SAC and TD3 explore the whole range. Pass action_bound= to choose it.",
            stacklevel=4,
        )
    low, high = np.nan_to_num([space.low, space.high], posinf=bound, neginf=-bound)
    if np.any(low > high):
        raise ValueError(f"action_bound is {bound:g}, which leaves nothing of {space}. Raise it.")
    return Box(low, high, space.shape, space.dtype)


class SB3VecEnv(VecEnv):
    def __init__(self, env: Env, num_envs: int | None, action_bound: float | None):
        env = _with_one_action(ShallowObservation(ZeroBased(env)))
        self._batch = Batch(env, num_envs)
        self._actions: Any = None
        self.render_mode = "rgb_array"
        spaces = gymnasium_space(env.observation_space), gymnasium_space(_bounded(env.action_space, action_bound))
        super().__init__(self._batch.num_envs, *spaces)
        self.metadata: dict[str, Any] = {**self.metadata, "render_fps": float(env.render_fps)}

    def reset(self) -> Any:
        options, seeds = self._options, self._seeds
        self._reset_options()
        refuse_options({name for row in options for name in row})
        self._reset_seeds()
        return copy_as(self.observation_space, self._batch.reset(seeds).obs)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.array(actions)

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        timestep = self._batch.step(self._actions)
        ended = self._batch.ended.copy()
        info = copy_info(timestep.info)
        truncated = np.asarray(timestep.truncated).tolist()
        infos = [row_of(info, row) | {"TimeLimit.truncated": flag} for row, flag in enumerate(truncated)]
        for row in np.flatnonzero(ended).tolist():
            infos[row]["terminal_observation"] = copy_as(self.observation_space, timestep.final_obs, row)
        return copy_as(self.observation_space, timestep.obs), np.array(timestep.reward), ended, infos

    def get_images(self) -> list[np.ndarray]:
        return list(self._batch.render(endings=False))

    def close(self) -> None:
        self._batch.env.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        known = ("render_mode", "metadata", "observation_space", "action_space")
        if attr_name not in known:
            raise AttributeError(f"get_attr has no {attr_name!r}, only {known}. {_NO_OBJECTS}")
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        raise AttributeError(f"Cannot set {attr_name!r}. {_NO_OBJECTS}")

    def env_method(self, method_name: str, *_: Any, **__: Any) -> list[Any]:
        raise AttributeError(f"Cannot call {method_name!r}. {_NO_OBJECTS}")

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]
