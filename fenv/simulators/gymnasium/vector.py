"""An existing Gymnasium `VectorEnv`, in any of its three auto-reset modes."""

import copy
import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from ...bridge import plain_spaces
from ...bridge.arrays import to_numpy, write
from ...bridge.instances import split_rows
from ...bridge.simulator import Simulator, StepResult
from ..gym import global_rngs, masks
from ..gym.actions import action_converter
from ..gym.info import SUCCESS_KEYS
from ..gym.options import EnvOptions
from ..gym.success import writes_success
from ..gym.trial import Seen, Trial
from .members import check_wrappers, identify_vector, keep_final_observations, one_env_of, share_memory

_ADVICE = "Build it with vectorization_mode='sync', or use fenv.make('gymnasium/<id>'), which is faster."
_GLOBAL_RNG_ADVICE = "If its envs draw from np.random or random, pass from_gymnasium their factory and num_workers."


class _Overwritten(ValueError):
    """Unlike other errors of a trial, it refuses the env at once."""


class VectorSimulator(Simulator):
    """Ended rows are reset by mask, which cancels the dummy step of next-step mode.

    In same-step mode they have reset already, and the observation that they began with is kept instead.
    """

    _is_borrowed = True

    def __init__(self, env: Any, options: EnvOptions, ends_early: bool):
        self._env = env
        self._mode = _mode_of(env)
        self._options = options
        self.num_envs = env.num_envs
        self.action_space = plain_spaces.of_action(env.single_action_space)
        self.render_fps = env.metadata.get("render_fps") or 30
        self._read = plain_spaces.reader(env.single_observation_space)
        self._convert_actions = action_converter(env.action_space)
        self._has_single_envs = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        # Its own resets take no options, so with options they are done again.
        self._keeps_own_resets = self._mode == AutoresetMode.SAME_STEP and options.reset_options is None
        with global_rngs.restored():
            self._found = self._inspect(ends_early)
        self.observation_space = self._found.observation_space
        self.info_space = plain_spaces.like(self._found.info.pick({}))
        self._streams = global_rngs.PrivateStreams(self._found.generators)
        self._reset_privately = self._streams.around(self._reset_env)
        self._step_privately = self._streams.around(self._step_env)
        if options.trial_steps and self._found.error is None:
            self._check_seeding()

    def _inspect(self, ends_early: bool) -> Trial:
        """Refuse what would give wrong results, and play a trial."""
        env = self._env
        with one_env_of(env.unwrapped) as one:
            check_wrappers(env, one)
            reports_success = writes_success(env) or writes_success(one)
            self._identity = identify_vector(env, one)
            self._mask_method = self._find_mask_method(one)
            if self._mode == AutoresetMode.SAME_STEP:
                keep_final_observations(env.unwrapped, one)
        self._why_no_masked_reset = self._try_masked_reset()
        if self._why_no_masked_reset and (not self._keeps_own_resets or ends_early):
            raise ValueError(f"{self._why_no_masked_reset} {_ADVICE}")
        trial = Trial(self, self._options, env.single_observation_space, env.single_action_space, reports_success)
        if isinstance(trial.error, _Overwritten):
            raise trial.error
        return trial

    def reset(self, seeds: np.ndarray) -> Any:
        self._streams.seed(int(seeds[0]))
        return self._observe(*self._reset_privately(seeds.tolist() if self._has_single_envs else int(seeds[0])))

    def reset_rows(self, mask: np.ndarray, seeds: np.ndarray) -> Any:
        if self._keeps_own_resets:
            mask = mask & ~self._ended
        if mask.any():
            if self._why_no_masked_reset:
                raise ValueError(
                    f"Envs {np.flatnonzero(mask).tolist()} turned NaN or huge, and cannot be restarted. "
                    f"{self._why_no_masked_reset} {_ADVICE} With reset_nonfinite=False, they run on."
                )
            write(self._obs, self._observe(*self._reset_privately(rows=mask)), "observation", mask)
        return self._obs

    def step_rows(self, mask: np.ndarray, action: Any) -> StepResult:
        if self._mode == AutoresetMode.DISABLED and self._ended.any():
            self._reset_privately(rows=self._ended)  # it refuses to step an ended row
        return self.step(action)

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = self._step_privately(self._convert_actions(action))
        self._obs = final_obs = _copy(self._observe(obs, info))
        defaults = self._found.info.defaults
        chosen = self._columns(info, defaults)
        if self._mode == AutoresetMode.SAME_STEP and self._ended.any():
            final_obs = self._final_obs(info)
            final_info = info.get("final_info", {})
            # A key that a vector wrapper added lies outside final_info, and stays as it is.
            moved = {name: chosen[name] for name in chosen if name in final_info}
            write(moved, self._columns(final_info, defaults), "final_info", self._ended)
        return final_obs, reward, terminated, truncated, chosen | self._success(info)

    def render(self) -> np.ndarray:
        if self._env.render_mode != "rgb_array":
            raise NotImplementedError("This VectorEnv cannot be drawn: build it with render_mode='rgb_array'.")
        return np.stack(self._env.render())

    def task_copies(self) -> list[Any]:
        base = self._env.unwrapped
        return base.envs if isinstance(base, SyncVectorEnv) else [self._env]

    def _identify(self) -> dict[str, Any]:
        return self._identity

    def _reach_tasks(self, operation: str, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        base = self._env.unwrapped
        if not isinstance(base, AsyncVectorEnv):
            return super()._reach_tasks(operation, name, args, kwargs)
        if not all(base.call("has_wrapper_attr", name)):  # an error in its workers would end them
            raise AttributeError(f"The envs of {base} have no attribute {name!r}.")
        if operation.startswith("set"):
            return base.set_attr(name, args if operation == "set_each" else args[0]) or []
        return base.call("get_wrapper_attr", name) if operation == "get_attr" else base.call(name, *args, **kwargs)

    def close(self) -> None:
        self._env.close()

    def _reset_env(self, seed: Any = None, rows: np.ndarray | None = None) -> tuple[Any, dict[str, Any]]:
        options = copy.deepcopy(self._options.reset_options)
        if rows is not None:
            options = {**(options or {}), "reset_mask": rows}
        return self._env.reset(seed=seed, options=options)

    def _step_env(self, actions: Any) -> StepResult:
        obs, _, terminated, truncated, info = result = self._env.step(actions)
        self._ended = to_numpy(terminated) | to_numpy(truncated)
        may_share = not self._has_single_envs and "final_obs" in info and self._ended.any()
        if may_share and share_memory(self._read(info["final_obs"][self._ended.argmax()]), self._read(obs)):
            raise _Overwritten("This VectorEnv writes the next start over its info['final_obs']. Make it give a copy.")
        return result

    def _observe(self, obs: Any, info: dict[str, Any]) -> Any:
        obs = self._read(obs)
        mask = self._found.mask
        return mask.join(obs, np.stack(list(map(mask.flags, self._masks(info))))) if mask else obs

    def _final_obs(self, info: dict[str, Any]) -> Any:
        if "final_obs" not in info:
            raise ValueError(f"This VectorEnv ended an episode without giving info['final_obs']. {_ADVICE}")
        final_obs = _copy(self._obs)
        for row in np.flatnonzero(self._ended).tolist():
            obs = self._read(info["final_obs"][row])
            if mask := self._found.mask:
                obs = mask.join(obs, mask.flags(self._mask_in(info.get("final_info", {}), row)))
            write(jax.tree.map(lambda leaf: leaf[row, ...], final_obs), obs, "final_obs")  # noqa: B023
        return final_obs

    def _columns(self, info: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
        """The chosen values for the whole batch."""
        columns: dict[str, Any] = {}
        for name, default in defaults.items():
            if isinstance(default, dict):
                columns[name] = self._columns(info.get(name, {}), default)
                continue
            columns[name] = np.repeat(default[None], self.num_envs, axis=0)
            if name in info:
                write(columns[name], info[name], f"info[{name!r}]", info.get(f"_{name}"))
        return columns

    def _success(self, info: dict[str, Any]) -> dict[str, Any]:
        success = np.zeros(self.num_envs, bool)
        if any(name in info or name in info.get("final_info", ()) for name in SUCCESS_KEYS):
            for row in range(self.num_envs):
                success[row] = self._found.info.success(self._step_info(info, row, SUCCESS_KEYS))
        return {"success": success} if self._found.info.adds_success else {}

    def _step_info(self, info: dict[str, Any], row: int, names: Iterable[str] | None = None) -> dict[str, Any]:
        """What one env's step reported. In same-step mode, an ended env's is moved into `final_info`."""
        own = info.get("final_info", info) if self._ended[row] else info
        return _row_of(own, row, names or own)

    def _find_mask_method(self, one: Any) -> Any:
        """A function that gives every env's mask, or None if they are in `info`. `one` is like its single envs."""
        _, method = masks.find_method(self._env, self._options.mask_names)
        name, _ = masks.find_method(one, self._options.mask_names)
        return method or (name and functools.partial(self._env.unwrapped.call, name))

    def _masks(self, info: dict[str, Any]) -> Any:
        return self._mask_method() if self._mask_method else [self._mask_in(info, row) for row in range(self.num_envs)]

    def _mask_in(self, info: dict[str, Any], row: int) -> Any:
        return next(iter(_row_of(info, row, self._options.mask_names).values()), None)

    def trial_reset(self, seed: int | None) -> list[Seen]:
        self._ended = np.zeros(self.num_envs, bool)
        return self._seen(*self._reset_env(seed))

    def trial_step(self, actions: list[Any]) -> list[Seen]:
        space = self._env.single_action_space
        obs, *_, info = self._step_env(concatenate(space, actions, create_empty_array(space, self.num_envs)))
        return self._seen(obs, info)

    def _seen(self, obs: Any, info: dict[str, Any]) -> list[Seen]:
        rows = split_rows(_copy(self._read(obs)), self.num_envs)
        infos = [_row_of(info, row, info) | self._step_info(info, row) for row in range(self.num_envs)]
        return list(map(Seen, rows, infos, self._masks(info), self._ended.tolist()))

    def _check_seeding(self) -> None:
        """The global generators of an AsyncVectorEnv's processes are out of reach."""
        seeds = np.arange(self.num_envs)
        if isinstance(self._env.unwrapped, AsyncVectorEnv) and not _equal(_copy(self.reset(seeds)), self.reset(seeds)):
            plain_spaces.notify(f"{self._env} starts differently from the same seeds. {_GLOBAL_RNG_ADVICE}")

    def _try_masked_reset(self) -> str | None:
        """Why single rows cannot be reset, if so. Some vector envs and wrappers restart them all, mid-episode."""
        base = self._env.unwrapped
        if isinstance(base, AsyncVectorEnv) and not base.shared_memory and self._mode == AutoresetMode.NEXT_STEP:
            return "With shared_memory=False, AsyncVectorEnv resets a second time."
        if self._env is base and self._has_single_envs:
            return None
        actions = [seen.action(self._env.single_action_space) for seen in self.trial_reset(0)]
        before = [seen.obs for seen in self.trial_step(actions)]
        try:
            obs, _ = self._reset_env(rows=np.arange(self.num_envs) == 0)
            if _equal(before[1:], split_rows(_copy(self._read(obs)), self.num_envs)[1:]):
                return None
        except Exception as error:
            return f"{self._env} cannot reset single envs: {error}"
        return f"{self._env} ignores reset_mask, so it cannot reset single envs."


def _mode_of(env: Any) -> AutoresetMode:
    # Sync and Async envs may share one metadata dict with their env class, so their attribute comes first.
    declared = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if declared is None:
        raise ValueError(f"{env} does not say how it resets. Set its metadata['autoreset_mode'].")
    return AutoresetMode(declared)


def _row_of(info: dict[Any, Any], row: int, names: Iterable[Any]) -> dict[Any, Any]:
    """One env's part of a batched info. Gymnasium marks the rows that have a key under `_key`."""
    own = {}
    for name in names:
        value: Any = info.get(name)
        if str(name).startswith("_") or (f"_{name}" in info and not info[f"_{name}"][row]):
            continue
        if isinstance(value, dict):
            own[name] = _row_of(value, row, value)
        elif getattr(value, "ndim", 0):
            own[name] = value[row]
    return own


def _copy(batch: Any) -> Any:
    return jax.tree.map(lambda leaf: np.array(to_numpy(leaf)), batch)


def _equal(one: Any, other: Any) -> bool:
    return jax.tree.all(jax.tree.map(np.array_equal, one, other))
