"""A Gymnasium `Env`, a `VectorEnv` in each of the three auto-reset modes, and fenv's ids in Gymnasium's registry."""

import re
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from .. import registry
from ..env import Env
from .batch import Batch, check_seed, refuse_options
from .numpy_values import copy_as, copy_info, gymnasium_space, row_of

RENDER_MODES = ["rgb_array"]
_NO_LIMIT = 2**31 - 1


def _metadata(env: Env, render_mode: str | None) -> dict[str, Any]:
    if render_mode not in (None, *RENDER_MODES):
        raise ValueError(
            f"render_mode is {render_mode!r}, but must be 'rgb_array' or None. For a window, "
            "put gymnasium.wrappers.HumanRendering around 'rgb_array'."
        )
    return {"render_modes": list(RENDER_MODES), "render_fps": float(env.render_fps)}


class GymnasiumEnv(gymnasium.Env):
    def __init__(self, env: Env, render_mode: str | None):
        self.metadata = _metadata(env, render_mode)
        self.render_mode = render_mode
        self._batch = Batch(env, 1)
        self._action_parts = env.action_space.tree()
        self.observation_space = gymnasium_space(env.observation_space)
        self.action_space = gymnasium_space(env.action_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        refuse_options(options)
        seed = None if seed is None else check_seed(seed)
        super().reset(seed=seed)
        return copy_as(self.observation_space, self._batch.reset([seed]).obs, 0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._batch.require_reset_after_end()
        timestep = self._batch.step(jax.tree.map(lambda _, part: np.asarray(part)[None], self._action_parts, action))
        reward, terminated, truncated = (
            np.asarray(value).item() for value in (timestep.reward, timestep.terminated, timestep.truncated)
        )
        obs = copy_as(self.observation_space, timestep.final_obs, 0)
        return obs, reward, terminated, truncated, row_of(copy_info(timestep.info), 0)

    def render(self) -> np.ndarray | None:
        return self._batch.render(endings=True)[0] if self.render_mode else None

    def close(self) -> None:
        self._batch.env.close()


class GymnasiumVectorEnv(VectorEnv):
    def __init__(self, env: Env, num_envs: int | None, autoreset_mode: Any, render_mode: str | None):
        modes = [mode.value for mode in AutoresetMode]
        if not isinstance(autoreset_mode, AutoresetMode) and autoreset_mode not in modes:
            raise ValueError(f"autoreset_mode is {autoreset_mode!r}, but must be an AutoresetMode, or one of {modes}.")
        self._mode = AutoresetMode(autoreset_mode)
        self.metadata = _metadata(env, render_mode) | {"autoreset_mode": self._mode}
        self.render_mode = render_mode
        self._batch = Batch(env, num_envs)
        if self._mode == AutoresetMode.NEXT_STEP and self._batch.moves_as_one:
            raise ValueError(
                "Next-step mode holds an ended env still for a step, but a simulator moves its whole batch at once. "
                "Pass autoreset_mode='SameStep' or 'Disabled', or make the env with rewind=True."
            )
        self.num_envs = self._batch.num_envs
        self.single_observation_space = gymnasium_space(env.observation_space)
        self.single_action_space = gymnasium_space(env.action_space)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        options = dict(options or {})  # wrappers read the mask again afterwards
        rows = options.pop("reset_mask", np.ones(self.num_envs, bool))
        if not (isinstance(rows, np.ndarray) and rows.dtype == bool and rows.shape == (self.num_envs,)):
            raise ValueError(f"reset_mask is {rows!r}, but must be a NumPy array of {self.num_envs} bools.")
        refuse_options(options)
        if seed is not None and not np.ndim(seed):
            first = check_seed(seed)
            super().reset(seed=first)
            seed = range(first, first + self.num_envs)
        self._batch.reset(None if seed is None else list(seed), rows)
        return self._observations(), {}

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if self._mode == AutoresetMode.DISABLED:
            self._batch.require_reset_after_end()
        moving = ~(self._batch.ended & (self._mode == AutoresetMode.NEXT_STEP))
        timestep = self._batch.step(actions, moving)
        if not moving.all():  # only now, so that a refused action leaves the reset still to come
            timestep = self._batch.reset(rows=~moving)
        info = copy_info(timestep.info)
        ended = self._batch.ended
        if self._mode == AutoresetMode.SAME_STEP and ended.any():
            info = _masked(info, ~ended) | _masked({"final_info": info}, ended)
            info |= {"final_obs": self._final_observations(), "_final_obs": ended.copy()}
        else:
            info = _masked(info, moving)
        flags = np.array(timestep.terminated), np.array(timestep.truncated)
        return self._observations(), np.array(timestep.reward, np.float64), *flags, info

    def render(self) -> tuple[np.ndarray, ...] | None:
        return tuple(self._batch.render(endings=self._mode != AutoresetMode.SAME_STEP)) if self.render_mode else None

    def close_extras(self, **_: Any) -> None:
        self._batch.env.close()

    def __del__(self) -> None:
        """Some versions of Gymnasium close here, but the caller may still be using the env."""

    def _observations(self) -> Any:
        timestep = self._batch.timestep
        shown = timestep.obs if self._mode == AutoresetMode.SAME_STEP else timestep.final_obs
        return copy_as(self.single_observation_space, shown)

    def _final_observations(self) -> np.ndarray:
        each = np.full(self.num_envs, None, object)
        for row in np.flatnonzero(self._batch.ended).tolist():
            each[row] = copy_as(self.single_observation_space, self._batch.timestep.final_obs, row)
        return each


def _masked(info: dict[str, Any], rows: np.ndarray) -> dict[str, Any]:
    """Gymnasium's layout: `_key` marks the rows that have `key`, and the other rows are zero."""

    def keep(values: np.ndarray) -> np.ndarray:
        kept = np.zeros_like(values)
        kept[rows] = values[rows]
        return kept

    masked = {}
    for key, value in info.items():
        masked[key] = _masked(value, rows) if isinstance(value, dict) else jax.tree.map(keep, value)
        masked[f"_{key}"] = rows.copy()
    return masked


def register_all() -> list[str]:
    ids = [env_id for env_id in registry.registered() if not env_id.endswith("/")]
    names = ["fenv/" + re.sub(r"[^\w.-]", "-", env_id) for env_id in ids]
    for name, env_id in zip(names, ids, strict=True):
        gymnasium.registry.pop(name, None)  # a second call brings the entries up to date, without a warning
        gymnasium.register(
            name,
            entry_point=f"{__name__}:make_one",
            vector_entry_point=f"{__name__}:make_vector",
            max_episode_steps=registry._find(env_id).max_episode_steps,
            kwargs={"env_id": env_id},
        )
    return names


def make_one(env_id: str, render_mode: str | None = None, **options: Any) -> GymnasiumEnv:
    """`gymnasium.make` keeps `max_episode_steps` for its own wrapper. A limit inside would override a longer one."""
    return GymnasiumEnv(registry.make(env_id, max_episode_steps=_NO_LIMIT, **options), render_mode)


# From this, `gymnasium.make` derives the modes "human" and "rgb_array_list".
make_one.metadata = {"render_modes": RENDER_MODES}  # type: ignore[attr-defined]


def make_vector(
    env_id: str,
    num_envs: int,
    max_episode_steps: int | None = None,
    autoreset_mode: Any = AutoresetMode.NEXT_STEP,
    render_mode: str | None = None,
    **options: Any,
) -> GymnasiumVectorEnv:
    """As under `gymnasium.make`, the limit counts calls of `step`, and -1 lifts it."""
    limit = _NO_LIMIT if max_episode_steps in (None, -1) else max_episode_steps * options.get("frame_skip", 1)
    env = registry.make(env_id, num_envs=num_envs, max_episode_steps=limit, **options)
    return GymnasiumVectorEnv(env, num_envs, autoreset_mode, render_mode)
