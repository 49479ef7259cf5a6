"""EnvPool's C++ envs."""

import functools
import warnings
from typing import Any

import envpool
import jax
import numpy as np
from envpool.registration import registry

from .. import spaces
from ..bridge.env import from_simulator, split_options
from ..bridge.simulator import Simulator
from ..checks import suggest
from ..env import Env
from ..wrappers.episodes import check_info_names
from . import gym_spaces

_NO_LIMIT = 2**31 - 1
# EnvPool reports a failure on the last allowed step as a time-out. In these families the limit has no
# other effect, so it is lifted and the bridge applies it.
_LIMIT_ONLY_ENDS = ("classic_control", "toy_text", "box2d", "mujoco.gym")


class EnvPoolSimulator(Simulator):
    """Resets ended rows by id, which cancels the dummy step that EnvPool would take next."""

    def __init__(self, name: str, info_keys: Any, limit: int | None, kwargs: dict[str, Any], num_envs: int):
        self.num_envs = num_envs
        self._family = registry.specs[name][0].removeprefix("envpool.")
        config = envpool.make_spec(name, **{k: v for k, v in kwargs.items() if "render" not in k}).config
        if config.max_num_players != 1:
            raise ValueError(f"envpool/{name} has several players, and fenv takes one.")
        limit = limit or config.max_episode_steps
        if self._family in _LIMIT_ONLY_ENDS:
            self.max_episode_steps, limit = limit, _NO_LIMIT
        self._settings = {**kwargs, "task_id": name, "num_envs": num_envs, "max_episode_steps": limit}
        observation_space, self._action_space = self._create_pool()
        self.observation_space = _mend_bounds(gym_spaces.observation_space(observation_space))
        self.action_space = gym_spaces.action_space(self._action_space)
        self._info = gym_spaces.ChosenInfo(info_keys, self._trial_info)
        self.info_space = self._info.space
        if self._info.defaults:
            check_info_names("info_keys", tuple(self._info.defaults), self._trial_info())

    def _create_pool(self, **seeding: Any) -> tuple[Any, Any]:
        """Returns its spaces, which it builds on first use, to a remark from Gymnasium on their bounds."""
        self._pool = envpool.make(env_type="gymnasium", **self._settings, **seeding)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")
            return self._pool.observation_space, self._pool.action_space

    def reset(self, seeds: np.ndarray) -> Any:
        # A pool's seeds are fixed when it is created.
        self._pool.close()
        self._create_pool(seed=seeds.tolist())
        return self._pool.reset()[0]

    def reset_rows(self, mask: np.ndarray, seeds: np.ndarray) -> Any:
        obs, info = self._pool.reset(np.flatnonzero(mask).astype(np.int32))
        return self._spread(obs, info["env_id"])

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        return self._mend_flags(*self._pool.step(gym_spaces.to_actions(self._action_space, action)))

    def step_rows(self, mask: np.ndarray, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        rows = np.flatnonzero(mask)
        action = gym_spaces.to_actions(self._action_space, jax.tree.map(lambda leaf: leaf[rows], action))
        result = self._pool.step(action, rows)
        return self._spread(self._mend_flags(*result), result[4]["env_id"])

    def render(self) -> np.ndarray:
        if self._settings.get("render_mode") != "rgb_array":
            raise NotImplementedError("To draw an EnvPool env, make it with render_mode='rgb_array'.")
        return self._pool.render(env_ids=np.arange(self.num_envs))

    def close(self) -> None:
        self._pool.close()
        del self._pool  # its threads end when it is freed

    def _mend_flags(self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> Any:
        if self._family == "minigrid":  # it pays only as the task ends, so a paid last step is no time-out
            terminated = terminated | (truncated & (reward != 0))
        chosen = {name: info[name] for name in self._info.defaults}
        return obs, reward, terminated, truncated, self._info.pick(chosen)

    def _spread(self, values: Any, rows: np.ndarray) -> Any:
        """Full batches from the results for some rows."""

        def spread(leaf: np.ndarray) -> np.ndarray:
            batch = np.zeros((self.num_envs, *leaf.shape[1:]), leaf.dtype)
            batch[rows] = leaf
            return batch

        return jax.tree.map(spread, values)

    def _trial_info(self) -> dict[str, Any]:
        return {key: value[0] for key, value in self._pool.reset()[1].items() if isinstance(value, np.ndarray)}


def _mend_bounds(space: spaces.Space) -> spaces.Space:
    """EnvPool writes a missing lower bound as the smallest positive float."""

    def mend(part: Any) -> spaces.Space:
        if isinstance(part, spaces.Box) and part.dtype.kind == "f":
            low = np.where((part.low > 0) & (part.low < 1e-37), -np.inf, part.low)
            return spaces.Box(low, part.high, part.shape, part.dtype)
        return part

    return space.map(mend)


def make(name: str, /, info_keys: Any = (), **options: Any) -> Env:
    if name not in registry.specs:
        raise ValueError(f"EnvPool has no env {name!r}.{suggest(name, registry.specs)}")
    ours, theirs = split_options(options)
    if clash := sorted({"seed", "env_seed", "batch_size", "env_type"} & set(theirs)):
        raise ValueError(f"Leave {clash[0]} out: fenv steps the whole pool at once, and seeds it from the key.")
    if ours.get("num_workers"):
        theirs.setdefault("num_threads", 1)
    factory = functools.partial(EnvPoolSimulator, name, info_keys, ours.get("max_episode_steps"), theirs)
    return from_simulator(factory, **ours)
