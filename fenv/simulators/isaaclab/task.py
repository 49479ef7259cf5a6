"""A running Isaac Lab env, Direct or manager-based, as a `Simulator`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import jax
import numpy as np
import torch

from ... import spaces
from ...bridge.arrays import to_numpy, write
from ...bridge.simulator import Simulator
from ...bridge.spec import space_of_rows
from ...spaces import Box, Space
from .. import gym_spaces
from .log import Log
from .observations import observer

NO_FINAL_OBSERVATION = (
    "This task ended an episode without calling its _reset_idx, where fenv takes the final observation. "
    "Make it reset through _reset_idx: the observation after a reset cannot stand in for the final one."
)


class IsaacTask(Simulator):
    """Isaac Lab resets ended envs inside `step`. This observes them just before, and keeps the new start."""

    last_info = sparse_info = ("log",)

    def __init__(self, env: Any, log_keys: Sequence[str], needs_main_thread: bool, on_close: Callable[[], None]):
        self.env, self.needs_main_thread, self._on_close = env, needs_main_thread, on_close
        self.num_envs, self.torch_device = env.num_envs, str(env.device)
        self.render_fps = 1 / env.step_dt
        self.action_space = gym_spaces.action_space(env.single_action_space)
        self._log, self._reset_idx = Log(env), env._reset_idx
        self._restarted = np.zeros(self.num_envs, bool)
        self._obs: Any = None
        self._final_obs: Any = None
        keys = self._log.fix_keys([*self._warm_up(), *log_keys])
        self.observation_space = _space_of(self._obs, env.single_observation_space)
        self.info_space = spaces.Dict(log=spaces.Dict(dict.fromkeys(keys, Box(-np.inf, np.inf, ()))))

    def _warm_up(self) -> list[str]:
        """Take a step, and then one that times out. Returns the keys that they logged.

        Newton captures a CUDA graph in its first step, which must not overlap JAX's work on the card.
        """
        idle = jax.tree.map(self._idle_action, self.action_space.tree())
        self.env.reset()
        keys = list(self._log.take())
        self._observe = observer(self.env)
        for elapsed in (0, self.env.max_episode_length - 1):
            self.env.episode_length_buf[:] = elapsed
            self._step(idle)
            keys += [*self._log.of_step, *self._log.of_reset]
        return keys

    def _idle_action(self, part: Any) -> torch.Tensor:
        nearest = np.clip(0, part.low, part.high).astype(np.float32 if isinstance(part, Box) else part.dtype)
        return torch.as_tensor(np.repeat(nearest[None], self.num_envs, axis=0), device=self.torch_device)

    def reset(self, seeds: np.ndarray) -> Any:
        obs, _ = self.env.reset(seed=int(seeds[0]))
        # Some tasks begin at a random step count, to spread their resets. That would cut first episodes short.
        self.env.episode_length_buf[:] = 0
        return obs

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        reward, terminated, truncated = self._step(action)
        ended, last_obs = terminated | truncated, self._obs
        if self._restarted.any():
            last_obs = jax.tree.map(lambda final, obs: _where(ended, final, obs), self._final_obs, self._obs)
        if self.env.cfg.is_finite_horizon:  # the limit is part of the task, and nothing lies beyond it
            terminated = ended
        return last_obs, reward, terminated, truncated, {"log": self._log.columns(ended)}

    def _step(self, action: Any) -> tuple[Any, Any, Any]:
        self._final_obs = None
        self._log.take()
        self._log.of_step, self._log.of_reset = {}, {}
        self.env._reset_idx = self._observe_and_reset
        try:
            action = jax.tree.map(_as_isaac_action, self.action_space.tree(), action)
            with _without_own_final_observation(self.env):
                self._obs, reward, terminated, truncated, _ = self.env.step(action)
        finally:
            self.env._reset_idx = self._reset_idx
        self._log.of_step |= self._log.take()
        self._restarted = to_numpy(terminated | truncated)
        if self._final_obs is None and self._restarted.any():
            raise RuntimeError(NO_FINAL_OBSERVATION)
        return reward, terminated, truncated

    def _observe_and_reset(self, *args: Any, **kwargs: Any) -> Any:
        if self._final_obs is None:
            self._final_obs = self._observe()
        self._log.of_step |= self._log.take()
        result = self._reset_idx(*args, **kwargs)
        self._log.of_reset |= self._log.take()
        return result

    def reset_rows(self, mask: np.ndarray, seeds: np.ndarray) -> Any:
        # Still to reset: envs that the bridge's own limit ended, or that stepped on during a frame skip.
        running = mask & ~self._restarted
        if not running.any():
            return self._obs
        obs = jax.tree.map(torch.clone, self._obs)
        rows = torch.as_tensor(np.flatnonzero(running), device=self.torch_device)
        self._reset_idx(rows.int() if hasattr(self.env.cfg, "compute_final_obs") else rows)  # as 3.x and 2.3 pass them
        self.env.episode_length_buf[rows] = 0
        self.env.scene.write_data_to_sim()
        self.env.sim.forward()
        write(obs, self._observe(), "observation", running)
        return obs

    def render(self) -> Any:
        raise NotImplementedError(
            "Isaac Lab draws one viewport, not each env. On 3.x, record it with the config's video_recorders."
        )

    def close(self) -> None:
        try:
            self.env.close()
        finally:
            self._on_close()


def _as_isaac_action(part: Space, action: torch.Tensor) -> torch.Tensor:
    if isinstance(part, Box):
        return action
    return action.long().reshape(len(action), *(part.shape or (1,)))


def _where(rows: torch.Tensor, if_true: torch.Tensor, if_false: torch.Tensor) -> torch.Tensor:
    return torch.where(rows.to(if_true.device).reshape(-1, *[1] * (if_true.ndim - 1)), if_true, if_false)


def _space_of(obs: Any, declared: Any) -> Space:
    """Isaac Lab never checks a task's declared spaces, so only discrete ones are taken at their word."""
    parts = getattr(declared, "spaces", None)
    if isinstance(obs, dict):
        return spaces.Dict({key: _space_of(part, (parts or {}).get(key)) for key, part in obs.items()})
    if isinstance(obs, tuple):
        return spaces.Tuple(_space_of(part, parts and parts[place]) for place, part in enumerate(obs))
    if isinstance(declared, gymnasium.spaces.Discrete | gymnasium.spaces.MultiDiscrete):
        return gym_spaces.observation_space(declared)
    return space_of_rows(obs)


@contextlib.contextmanager
def _without_own_final_observation(env: Any) -> Iterator[None]:
    """Isaac Lab's extra look would advance histories and filters just before ours.

    A task that resets by mask keeps it, since only then does it call `_reset_idx`.
    """
    resets_by_mask = sum("_reset_envs_from_buffer" in vars(cls) for cls in type(env).__mro__) > 1
    if resets_by_mask or not getattr(env.cfg, "compute_final_obs", False):
        yield
        return
    env.cfg.compute_final_obs = False
    try:
        yield
    finally:
        env.cfg.compute_final_obs = True
