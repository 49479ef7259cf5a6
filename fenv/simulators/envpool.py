"""EnvPool's C++ envs."""

import contextlib
import ctypes
import functools
import warnings
from typing import Any

# On Linux, its MuJoCo tasks draw only if the system's EGL was loaded before the copy that EnvPool brings.
with contextlib.suppress(OSError):
    ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)

import envpool
import jax
import numpy as np
from envpool.registration import registry

from .. import spaces
from ..bridge import plain_spaces
from ..bridge.arrays import write
from ..bridge.env import from_simulator, split_options
from ..bridge.simulator import Simulator, StepResult
from ..bridge.spec import as_space, nearest_actions
from ..checks import suggest
from ..env import Env
from .gym import masks
from .gym.actions import action_converter
from .gym.description import frame_stack
from .gym.info import SUCCESS_KEYS, ChosenInfo, success_in
from .gym.options import EnvOptions
from .gym.training_aids import RAW_SCORE_INFO

_NO_LIMIT = 2**31 - 1
# EnvPool reports a failure on the last allowed step as a time-out. In these families the limit has no
# other effect, so it is lifted and the bridge applies it.
_LIMIT_ONLY_ENDS = ("classic_control", "toy_text", "box2d", "mujoco.gym")


class EnvPoolSimulator(Simulator):
    """Resets ended rows by id, which cancels the dummy step that EnvPool would take next."""

    def __init__(self, name: str, options: EnvOptions, limit: int | None, kwargs: dict[str, Any], num_envs: int):
        self.num_envs = num_envs
        self._family = registry.specs[name][0].removeprefix("envpool.")
        config = envpool.make_spec(name, **{k: v for k, v in kwargs.items() if "render" not in k}).config
        if config.max_num_players != 1:
            raise ValueError(f"envpool/{name} has several players, and fenv takes one.")
        self._stack_size = getattr(config, "stack_num", getattr(config, "frame_stack", 1))
        limit = limit or config.max_episode_steps
        if self._family in _LIMIT_ONLY_ENDS:
            self.max_episode_steps = limit
            limit = _NO_LIMIT
        self._settings = {**kwargs, "task_id": name, "num_envs": num_envs, "max_episode_steps": limit}
        observation_space, action_space = self._create_pool()
        self.action_space = as_space(plain_spaces.of_action(action_space))
        self._convert_actions = action_converter(action_space)
        # A pool's info has the same keys after a reset as after every step.
        example = {key: value[0] for key, value in self._pool.reset()[1].items() if isinstance(value, np.ndarray)}
        self._info = ChosenInfo(options.info_keys, example, success_in(example) is not None)
        if unknown := sorted(self._info.defaults.keys() - example.keys()):
            raise ValueError(f"info_keys names {unknown}, but the keys of info are {sorted(example)}.")
        self._success_key = next((key for key in SUCCESS_KEYS if key in example and self._info.adds_success), None)

        self._mask_names = options.mask_names
        mask = masks.mask_in_info(example, self._mask_names)
        self._mask = masks.choose_mask(options, observation_space, action_space, mask, mask)
        plain = plain_spaces.of_observation(observation_space)
        self.observation_space = spaces.from_json(self._mask.added_to(plain) if self._mask else plain).map(_mend_bounds)

        self._has_lives = bool(getattr(config, "episodic_life", False))
        self._lost_life = np.zeros(num_envs, bool)
        has_aids = self._has_lives or getattr(config, "reward_clip", False)
        self._reports_raw_score = has_aids and {"reward", "terminated"} <= set(example)
        if has_aids and not self._reports_raw_score:
            self.close()
            raise ValueError(
                f"envpool/{name} does not report its whole game's score, which episodic_life and reward_clip would "
                "change. Make it without them."
            )
        self.info_space = plain_spaces.like(self._info.pick({}) | (RAW_SCORE_INFO if self._reports_raw_score else {}))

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
        self._lost_life[:] = False
        return self._observe(*self._pool.reset())

    def reset_rows(self, mask: np.ndarray, seeds: np.ndarray) -> Any:
        goes_on = mask & self._lost_life
        if not goes_on.any():
            return self._new_games(mask)
        # A reset would start a new game. The dummy step starts the next life, and ignores its action.
        rows = np.flatnonzero(goes_on)
        obs, *_, info = self._pool.step(self._convert_actions(nearest_actions(0, self.action_space, len(rows))), rows)
        next_lives = self._spread(self._observe(obs, info), info["env_id"])
        if (is_over := mask & ~goes_on).any():
            write(next_lives, self._new_games(is_over), "observation", is_over)
        return next_lives

    def _new_games(self, mask: np.ndarray) -> Any:
        obs, info = self._pool.reset(np.flatnonzero(mask).astype(np.int32))
        return self._spread(self._observe(obs, info), info["env_id"])

    def step(self, action: Any) -> StepResult:
        return self._report(*self._pool.step(self._convert_actions(action)))

    def step_rows(self, mask: np.ndarray, action: Any) -> StepResult:
        rows = np.flatnonzero(mask)
        result = self._pool.step(self._convert_actions(jax.tree.map(lambda leaf: leaf[rows], action)), rows)
        return self._spread(self._report(*result), result[4]["env_id"])

    def render(self) -> np.ndarray:
        if self._settings.get("render_mode") != "rgb_array":
            raise NotImplementedError("To draw an EnvPool env, make it with render_mode='rgb_array'.")
        return self._pool.render(env_ids=np.arange(self.num_envs))

    def _reach_tasks(self, *_: Any) -> list[Any]:
        raise NotImplementedError("EnvPool's tasks are C++, and out of reach. Use a gymnasium/ id, or make a new env.")

    def describe(self) -> dict[str, Any]:
        return {"observation_wrappers": [frame_stack(self._stack_size)]} if self._stack_size > 1 else {}

    def _identify(self) -> dict[str, Any]:
        return {"id": self._settings["task_id"]}

    def close(self) -> None:
        self._pool.close()
        del self._pool  # its threads end when it is freed

    def _observe(self, obs: Any, info: dict[str, Any]) -> Any:
        if self._mask is None:
            return obs
        flags = masks.mask_in_info(info, self._mask_names)
        return self._mask.join(obs, flags.reshape(len(flags), -1).astype(np.int8))

    def _report(self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> Any:
        if self._family == "minigrid":  # it pays only as the task ends, so a paid last step is no time-out
            terminated = terminated | (truncated & (reward != 0))
        chosen = {name: info[name] for name in self._info.defaults}
        if self._success_key:
            chosen["success"] = (info[self._success_key] > 0).reshape(len(reward), -1).all(axis=1)
        if self._reports_raw_score:
            chosen |= {"raw_reward": info["reward"], "game_over": (info["terminated"] != 0) | truncated}
        if self._has_lives:
            self._lost_life[info["env_id"]] = terminated & ~chosen.get("game_over", truncated)
        return self._observe(obs, info), reward, terminated, truncated, chosen

    def _spread(self, values: Any, rows: np.ndarray) -> Any:
        """Full batches from the results for some rows."""

        def spread(leaf: np.ndarray) -> np.ndarray:
            batch = np.zeros((self.num_envs, *leaf.shape[1:]), leaf.dtype)
            batch[rows] = leaf
            return batch

        return jax.tree.map(spread, values)


def _mend_bounds(part: Any) -> spaces.Space:
    """EnvPool writes a missing lower bound as the smallest positive float."""
    if part.dtype.kind != "f":
        return part
    return spaces.Box(
        np.where((part.low > 0) & (part.low < 1e-37), -np.inf, part.low), part.high, part.shape, part.dtype
    )


def make(name: str, /, info_keys: Any = (), action_mask: Any = None, **options: Any) -> Env:
    if name not in registry.specs:
        raise ValueError(f"EnvPool has no env {name!r}.{suggest(name, registry.specs)}")
    ours, theirs = split_options(options)
    if clash := sorted({"seed", "env_seed", "batch_size", "env_type"} & set(theirs)):
        raise ValueError(f"Leave {clash[0]} out: fenv steps the whole pool at once, and seeds it from the key.")
    if "reset_options" in theirs:
        raise ValueError("EnvPool's reset takes no options. Leave reset_options out, or use a gymnasium/ id.")
    if ours.get("num_workers"):
        theirs.setdefault("num_threads", 1)
    env_options = EnvOptions(info_keys, action_mask)
    factory = functools.partial(EnvPoolSimulator, name, env_options, ours.get("max_episode_steps"), theirs)
    return from_simulator(factory, **ours)
