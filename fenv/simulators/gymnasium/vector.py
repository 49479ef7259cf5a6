"""An existing Gymnasium `VectorEnv`, in any of its three auto-reset modes."""

from typing import Any

import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from ...bridge.arrays import to_numpy, write
from ...bridge.simulator import Simulator
from .. import gym_spaces

_ADVICE = "Build it with vectorization_mode='sync', or use fenv.make('gymnasium/<id>'), which is faster."


class VectorSimulator(Simulator):
    """Ended rows are reset by mask, which cancels the dummy step of next-step mode.

    In same-step mode they have reset already, and the observation that they began with is kept instead.
    """

    def __init__(self, env: Any, info_keys: Any, ends_early: bool):
        self._env, self._mode = env, _mode_of(env)
        self._read = gym_spaces.observation_reader(env.single_observation_space)
        self.num_envs = env.num_envs
        self.observation_space = gym_spaces.observation_space(env.single_observation_space)
        self.action_space = gym_spaces.action_space(env.single_action_space)
        self.render_fps = float(env.metadata.get("render_fps") or 30)
        self._takes_seed_list = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self._ended = np.zeros(self.num_envs, bool)
        self._obs: Any = None
        if self._mode != AutoresetMode.SAME_STEP or ends_early:
            self._check_masked_reset()
        self._info = gym_spaces.ChosenInfo(info_keys, self._trial_info)
        self.info_space = self._info.space

    def reset(self, seeds: np.ndarray) -> Any:
        obs, _ = self._env.reset(seed=seeds.tolist() if self._takes_seed_list else int(seeds[0]))
        self._ended[:] = False
        return self._read(obs)

    def reset_rows(self, mask: np.ndarray, seeds: np.ndarray) -> Any:
        if self._mode == AutoresetMode.SAME_STEP:
            mask = mask & ~self._ended
        if mask.any():
            write(self._obs, self._reset_masked(mask), "observation", mask)
        return self._obs

    def step_rows(self, mask: np.ndarray, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._mode == AutoresetMode.DISABLED and self._ended.any():
            self._reset_masked(self._ended.copy())  # it refuses to step an ended row
        return self.step(action)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        action = gym_spaces.to_actions(self._env.action_space, action)
        obs, reward, terminated, truncated, info = self._env.step(action)
        self._obs = final_obs = _copy(self._read(obs))
        self._ended = to_numpy(terminated) | to_numpy(truncated)
        chosen = self._columns(info, self._info.defaults)
        if self._mode == AutoresetMode.SAME_STEP and self._ended.any():
            final_obs = self._final_obs(info)
            final_info = self._columns(info.get("final_info", {}), self._info.defaults)
            # A key that a vector wrapper added lies outside final_info, and stays as it is.
            moved = {name: chosen[name] for name in chosen if name in info.get("final_info", ())}
            write(moved, final_info, "final_info", self._ended)
        return final_obs, reward, terminated, truncated, self._info.pick(chosen)

    def render(self) -> np.ndarray:
        if self._env.render_mode != "rgb_array":
            raise NotImplementedError("This VectorEnv cannot be drawn: build it with render_mode='rgb_array'.")
        return np.stack(self._env.render())[..., :3]

    def close(self) -> None:
        self._env.close()

    def _reset_masked(self, mask: np.ndarray) -> Any:
        return self._read(self._env.reset(options={"reset_mask": mask})[0])

    def _final_obs(self, info: dict[str, Any]) -> Any:
        if "final_obs" not in info:
            raise ValueError(f"This VectorEnv ended an episode without giving info['final_obs']. {_ADVICE}")
        final_obs = _copy(self._obs)
        for row in np.flatnonzero(self._ended):
            target = jax.tree.map(lambda leaf: leaf[row, ...], final_obs)  # noqa: B023
            write(target, self._read(info["final_obs"][row]), "final_obs")
        return final_obs

    def _columns(self, info: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
        """The chosen values for the whole batch. Gymnasium marks the rows that have a key under `_key`."""
        columns: dict[str, Any] = {}
        for name, default in defaults.items():
            if isinstance(default, dict):
                columns[name] = self._columns(info.get(name, {}), default)
                continue
            columns[name] = np.repeat(default[None], self.num_envs, axis=0)
            if name in info:
                write(columns[name], info[name], f"info[{name!r}]", info.get(f"_{name}"))
        return columns

    def _trial_step(self) -> tuple[Any, dict[str, Any]]:
        self._env.reset(seed=0)
        obs, *_, info = self._env.step(self._env.action_space.sample())
        return _copy(self._read(obs)), info

    def _trial_info(self) -> dict[str, Any]:
        info = self._trial_step()[1]
        info = {**info.get("final_info", {}), **info}
        return {key: value[0] for key, value in info.items() if isinstance(value, np.ndarray) and key[0] != "_"}

    def _check_masked_reset(self) -> None:
        """Some vector envs and wrappers ignore the mask and restart every row, mid-episode."""
        base = self._env.unwrapped
        if isinstance(base, AsyncVectorEnv) and not base.shared_memory and self._mode == AutoresetMode.NEXT_STEP:
            raise ValueError(f"With shared_memory=False, AsyncVectorEnv resets a second time. {_ADVICE}")
        if self._env is base and self._takes_seed_list:
            return
        before, _ = self._trial_step()
        try:
            after = self._reset_masked(np.arange(self.num_envs) == 0)
            same = jax.tree.map(lambda old, new: np.array_equal(old[1:], new[1:]), before, after)
        except Exception as error:
            raise ValueError(f"{self._env} cannot reset single envs: {error} {_ADVICE}") from error
        if not jax.tree.all(same):
            raise ValueError(f"{self._env} ignores reset_mask, so it cannot reset single envs. {_ADVICE}")


def _mode_of(env: Any) -> AutoresetMode:
    # Sync and Async envs may share one metadata dict with their env class, so their attribute comes first.
    declared = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if declared is None:
        raise ValueError(f"{env} does not say how it resets. Set its metadata['autoreset_mode'].")
    return AutoresetMode(declared)


def _copy(batch: Any) -> Any:
    return jax.tree.map(lambda leaf: np.array(to_numpy(leaf)), batch)
