"""A running Isaac Lab env, Direct or manager-based, as a `Simulator`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import gymnasium
import jax
import numpy as np
import torch

from ...bridge import plain_spaces
from ...bridge.arrays import own_copy, to_numpy, where_rows, write
from ...bridge.simulator import Simulator, StepResult
from ...bridge.spec import as_space, nearest_actions
from ...spaces import Box, Space
from .description import describe_task
from .log import Log
from .observations import observer
from .options import IsaacOptions

NO_FINAL_OBSERVATION = (
    "This task ended an episode without calling its _reset_idx, where fenv takes the final observation. "
    "Make it reset through _reset_idx: the observation after a reset cannot stand in for the final one."
)
_RESET_BY_MASK = "_reset_envs_from_buffer"


class IsaacTask(Simulator):
    """Isaac Lab resets ended envs inside `step`. This observes them just before, and keeps the new start."""

    sparse_info = ("log",)

    def __init__(self, env: Any, options: IsaacOptions, needs_main_thread: bool):
        self.env = env
        self.num_envs = env.num_envs
        self.torch_device = str(env.device)
        self.render_device = options.render_device
        self.render_fps = 1 / env.step_dt
        self.needs_main_thread = needs_main_thread
        self.has_curriculum = has_curriculum(env)
        self.action_space = as_space(plain_spaces.of_action(env.single_action_space))
        self._clip_actions = options.clip_actions
        self.cleanup = contextlib.ExitStack()  # what closes after the env
        self._log = Log(env)
        self._patches = self._step_patches()
        self._restarted = np.zeros(self.num_envs, bool)
        self._obs: Any = None
        self._final_obs: Any = None
        keys = self._log.fix_keys([*self._warm_up(), *options.log_keys])
        self.observation_space = _space_of(self._obs, env.single_observation_space)
        self.info_space = plain_spaces.like({"log": dict.fromkeys(keys, 0.0)})

    def _warm_up(self) -> list[str]:
        """Take a step, and then one that times out. Returns the keys that they logged.

        Newton captures a CUDA graph in its first step, which must not overlap JAX's work on the card.
        """
        idle = own_copy(nearest_actions(0, self.action_space, self.num_envs), self.torch_device)
        self.env.reset()
        keys = list(self._log.take())
        self._observe = observer(self.env)
        for elapsed in (0, self.env.max_episode_length - 1):
            self.env.episode_length_buf[:] = elapsed
            self._step(idle)
            keys += [*self._log.of_step, *self._log.of_reset]
        return keys

    def reset(self, seeds: np.ndarray) -> Any:
        obs, _ = self.env.reset(seed=int(seeds[0]))
        # Some tasks begin at a random step count, to spread their resets. That would cut first episodes short.
        self.env.episode_length_buf[:] = 0
        return obs

    def stagger(self, fractions: np.ndarray) -> None:
        elapsed = (fractions * self.env.max_episode_length).astype(np.int64)
        self.env.episode_length_buf[:] = torch.as_tensor(elapsed, device=self.torch_device)

    def step(self, action: Any) -> StepResult:
        reward, terminated, truncated = self._step(action)
        ended = terminated | truncated
        last_obs = self._obs
        if self._restarted.any():
            last_obs = jax.tree.map(functools.partial(where_rows, ended), self._final_obs, self._obs)
        if self.env.cfg.is_finite_horizon:  # the limit is part of the task, and nothing lies beyond it
            terminated = ended
        return last_obs, reward, terminated, truncated, {"log": self._log.columns(ended)}

    def _step(self, action: Any) -> tuple[Any, Any, Any]:
        self._final_obs = None
        self._log.take()
        self._log.of_step, self._log.of_reset = {}, {}
        action = jax.tree.map(self._as_isaac_action, self.action_space.tree(), action)
        with contextlib.ExitStack() as stack:
            for patch in self._patches:
                stack.enter_context(patch)
            self._obs, reward, terminated, truncated, _ = self.env.step(action)
        self._log.of_step = self._log.readings() | self._log.of_step | self._log.take()
        self._restarted = to_numpy(terminated | truncated)
        if self._final_obs is None and self._restarted.any():
            raise RuntimeError(NO_FINAL_OBSERVATION)
        return reward, terminated, truncated

    def _as_isaac_action(self, part: Space, action: torch.Tensor) -> torch.Tensor:
        if not isinstance(part, Box):
            return action.long().reshape(len(action), *(part.shape or (1,)))
        return action if self._clip_actions is None else action.clamp(-self._clip_actions, self._clip_actions)

    def _step_patches(self) -> list[Any]:
        """What to replace during a step, so that the env is observed once before it resets."""
        env = self.env
        resets = {"_reset_idx": lambda: True}
        # A task that overrides this resets by mask on every step, and need not call `_reset_idx`.
        if sum(_RESET_BY_MASK in vars(cls) for cls in type(env).__mro__) > 1:
            resets[_RESET_BY_MASK] = lambda: env.reset_buf.any()
        patches: list[Any] = [
            mock.patch.object(env, name, functools.partial(self._observe_and_reset, getattr(env, name), is_needed))
            for name, is_needed in resets.items()
        ]
        if getattr(env.cfg, "compute_final_obs", False):  # Isaac Lab's own look would advance histories and filters
            patches.append(mock.patch.object(env.cfg, "compute_final_obs", False))
        return patches

    def _observe_and_reset(self, reset: Callable, is_needed: Callable[[], bool], *args: Any, **kwargs: Any) -> Any:
        if self._final_obs is None and is_needed():
            self._final_obs = self._observe()
        self._log.of_step |= self._log.take()
        result = reset(*args, **kwargs)
        self._log.of_reset |= self._log.take()
        return result

    def reset_rows(self, mask: np.ndarray, seeds: np.ndarray) -> Any:
        # Still to reset: envs that the bridge's own limit or a NaN ended, or that stepped on during a frame skip.
        running = mask & ~self._restarted
        if not running.any():
            return self._obs
        obs = jax.tree.map(torch.clone, self._obs)
        rows = torch.as_tensor(np.flatnonzero(running), device=self.torch_device)
        is_version_3 = hasattr(self.env.cfg, "compute_final_obs")
        self.env._reset_idx(rows.int() if is_version_3 else rows)
        self.env.episode_length_buf[rows] = 0
        self.env.scene.write_data_to_sim()
        self.env.sim.forward()
        write(obs, self._observe(torch.as_tensor(running)), "observation", running)
        return obs

    def render(self) -> Any:
        raise NotImplementedError(
            "Isaac Lab draws one viewport, not each env. On 3.x, record it with the config's video_recorders."
        )

    def task_copies(self) -> list[Any]:
        return [self.env]

    def describe(self) -> dict[str, Any]:
        return describe_task(self.env)

    def close(self) -> None:
        with self.cleanup:
            self.env.close()


def has_curriculum(env: Any) -> bool:
    """A manager-based task declares its curriculum. In a Direct one, only a name can show it."""
    if hasattr(env, "curriculum_manager"):
        return bool(env.curriculum_manager.active_terms)
    named = [getattr(owner, name) for owner in (env, env.cfg) for name in dir(owner) if "curriculum" in name.lower()]
    is_switched_off = any(value is False for value in named)
    return not is_switched_off and any(value is not None for value in named)


def _space_of(obs: Any, declared: Any) -> Any:
    """Isaac Lab never checks a task's declared spaces, so only discrete ones are taken at their word."""
    parts = getattr(declared, "spaces", None)
    if isinstance(obs, dict):
        return plain_spaces.dict_of({key: _space_of(part, (parts or {}).get(key)) for key, part in obs.items()})
    if isinstance(obs, tuple):
        return {"type": "Tuple", "spaces": [_space_of(part, parts and parts[place]) for place, part in enumerate(obs)]}
    is_discrete = isinstance(declared, gymnasium.spaces.Discrete | gymnasium.spaces.MultiDiscrete)
    return plain_spaces.convert(declared) if is_discrete else plain_spaces.of_rows(obs)
