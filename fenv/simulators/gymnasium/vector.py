"""An existing Gymnasium `VectorEnv`, in any of its three auto-reset modes."""

import copy
import functools
from typing import Any

import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from ...bridge import plain_spaces
from ...bridge.arrays import to_numpy, write
from ...bridge.instances import notify, split_rows
from ...bridge.introspection import layers, takes_no_arguments
from ...bridge.simulator import Simulator
from ...spaces import from_json
from .. import gym_spaces
from ..gym import global_rngs, masks
from ..gym.actions import action_converter
from ..gym.info import SUCCESS_KEYS
from ..gym.options import EnvOptions, Findings
from ..gym.success import writes_success
from ..gym.trial import Seen, Trial
from .members import check_wrappers, identify_vector, keep_final_observations, one_env_of, share_memory

_ADVICE = "Build it with vectorization_mode='sync', or use fenv.make('gymnasium/<id>'), which is faster."
_OVERWRITES = "This VectorEnv writes the next start over its info['final_obs']. Make it give a copy."
_GLOBAL_RNG_ADVICE = "If its envs draw from np.random or random, pass from_gymnasium their factory and num_workers."


class VectorSimulator(Simulator):
    """Ended rows are reset by mask, which cancels the dummy step of next-step mode.

    In same-step mode they have reset already, and the observation that they began with is kept instead.
    """

    _is_borrowed = True

    def __init__(self, env: Any, options: EnvOptions, ends_early: bool):
        self._env, self._mode, self._options = env, _mode_of(env), options
        self.num_envs = env.num_envs
        self.action_space = gym_spaces.action_space(env.single_action_space)
        self.render_fps = float(env.metadata.get("render_fps") or 30)
        plain_spaces.of_observation(env.single_observation_space, [])  # refuses one without arrays
        self._read = plain_spaces.reader(env.single_observation_space)
        self._convert_actions = action_converter(env.action_space)
        self._has_single_envs = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        # Its own resets take no options, so with options they are done again.
        self._keeps_own_resets = self._mode == AutoresetMode.SAME_STEP and options.reset_options is None
        self._mask_names = masks.mask_names(options.action_mask)
        self._ended = np.zeros(self.num_envs, bool)
        self._obs: Any = None
        self._was_overwritten = False
        with global_rngs.restored():
            with one_env_of(env.unwrapped) as one:
                check_wrappers(env, one)
                trial = Trial(env.single_action_space, writes_success(env) or writes_success(one))
                self._identity = identify_vector(env, one)
                self._mask_method = self._find_mask_method(one)
                if self._mode == AutoresetMode.SAME_STEP:
                    keep_final_observations(env.unwrapped, one)
            self._why_no_masked_reset = self._try_masked_reset()
            if self._why_no_masked_reset and (not self._keeps_own_resets or ends_early):
                raise ValueError(f"{self._why_no_masked_reset} {_ADVICE}")
            trial.play(self._trial_reset, self._trial_step, options.trial_steps)
        if self._was_overwritten:
            raise ValueError(_OVERWRITES)
        findings = Findings(options, trial, env.single_observation_space, env.single_action_space)
        self._info, self._mask = findings.info, findings.mask
        self.observation_space = from_json(findings.observation_space)
        self.info_space = gym_spaces.info_space(self._info.pick({}))
        self._streams = global_rngs.PrivateStreams(findings.generators)
        self._reset_env, self._step_env = self._streams.around(self._reset_env_with), self._streams.around(env.step)
        notify(findings.notices)
        if options.trial_steps and trial.error is None:
            self._check_seeding()

    def reset(self, seeds: np.ndarray) -> Any:
        self._streams.seed(int(seeds[0]))
        self._ended[:] = False
        return self._observe(*self._reset_env(seed=seeds.tolist() if self._has_single_envs else int(seeds[0])))

    def reset_rows(self, mask: np.ndarray, seeds: np.ndarray) -> Any:
        if self._keeps_own_resets:
            mask = mask & ~self._ended
        if mask.any() and self._why_no_masked_reset:
            raise ValueError(
                f"Envs {np.flatnonzero(mask).tolist()} turned NaN or huge, and cannot be restarted. "
                f"{self._why_no_masked_reset} {_ADVICE} With reset_nonfinite=False, they run on."
            )
        if mask.any():
            write(self._obs, self._observe(*self._reset_env(rows=mask)), "observation", mask)
        return self._obs

    def step_rows(self, mask: np.ndarray, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._mode == AutoresetMode.DISABLED and self._ended.any():
            self._reset_env(rows=self._ended.copy())  # it refuses to step an ended row
        return self.step(action)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self._step_env(self._convert_actions(action))
        self._obs = final_obs = _copy(self._observe(obs, info))
        self._ended = to_numpy(terminated) | to_numpy(truncated)
        chosen = self._columns(info, self._info.defaults)
        if self._mode == AutoresetMode.SAME_STEP and self._ended.any():
            final_obs = self._final_obs(obs, info)
            final_info = self._columns(info.get("final_info", {}), self._info.defaults)
            # A key that a vector wrapper added lies outside final_info, and stays as it is.
            moved = {name: chosen[name] for name in chosen if name in info.get("final_info", ())}
            write(moved, final_info, "final_info", self._ended)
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

    def _reach(self, *request: Any) -> list[Any]:
        operation, name, args, kwargs = request
        base = self._env.unwrapped
        if operation in ("describe", "identify") or not isinstance(base, AsyncVectorEnv):
            return super()._reach(*request)
        if not all(base.call("has_wrapper_attr", name)):  # an error in its workers would end them
            raise AttributeError(f"The envs of {base} have no attribute {name!r}.")
        if operation.startswith("set"):
            return base.set_attr(name, list(args) if operation == "set_each" else args[0]) or []
        return list(
            base.call("get_wrapper_attr", name) if operation == "get_attr" else base.call(name, *args, **kwargs)
        )

    def close(self) -> None:
        self._env.close()

    def _reset_env_with(self, seed: Any = None, rows: np.ndarray | None = None) -> tuple[Any, dict[str, Any]]:
        options = copy.deepcopy(self._options.reset_options)
        if rows is not None:
            options = {**(options or {}), "reset_mask": rows}
        return self._env.reset(seed=seed, options=options)

    def _observe(self, obs: Any, info: dict[str, Any]) -> Any:
        if self._mask is None:
            return self._read(obs)
        return self._mask.join(self._read(obs), np.stack([self._mask.flags(mask) for mask in self._masks(info)]))

    def _find_mask_method(self, one: Any) -> Any:
        """A function that gives every env's mask, or None if they are in `info`. `one` is like its single envs."""
        for name in self._mask_names:
            for layer in layers(self._env):
                if callable(method := getattr(layer, name, None)) and takes_no_arguments(method):
                    return method
        method_name = masks.mask_method_name(one, self._mask_names)
        return method_name and functools.partial(self._env.unwrapped.call, method_name)

    def _masks(self, info: dict[str, Any]) -> list[Any]:
        if self._mask_method is not None:
            return list(self._mask_method())
        found = _only(info, self._mask_names)
        return [masks.mask_in_info(_row_of(found, row), self._mask_names) for row in range(self.num_envs)]

    def _step_info(self, info: dict[str, Any], row: int) -> dict[str, Any]:
        """What one env's step reported. In same-step mode, an ended env's is moved into `final_info`."""
        own = _row_of(info, row)
        return own.get("final_info", own)

    def _success(self, info: dict[str, Any]) -> dict[str, Any]:
        final_info = _only(info.get("final_info", {}), SUCCESS_KEYS)
        if not (found := _only(info, SUCCESS_KEYS)) and not final_info:
            return {"success": np.zeros(self.num_envs, bool)} if self._info.adds_success else {}
        found |= {**_only(info, ("final_info",)), "final_info": final_info} if "final_info" in info else {}
        picked = [self._info.pick(self._step_info(found, row)) for row in range(self.num_envs)]
        return {"success": np.array([row["success"] for row in picked])} if self._info.adds_success else {}

    def _overwrites_final_obs(self, obs: Any, info: dict[str, Any], ended: np.ndarray) -> bool:
        if self._has_single_envs or "final_obs" not in info or not ended.any():
            return False
        return share_memory(self._read(info["final_obs"][ended.argmax()]), self._read(obs))

    def _final_obs(self, batch: Any, info: dict[str, Any]) -> Any:
        if "final_obs" not in info:
            raise ValueError(f"This VectorEnv ended an episode without giving info['final_obs']. {_ADVICE}")
        if self._overwrites_final_obs(batch, info, self._ended):
            raise ValueError(_OVERWRITES)
        final_obs = _copy(self._obs)
        for row in np.flatnonzero(self._ended):
            target = jax.tree.map(lambda leaf: leaf[row, ...], final_obs)  # noqa: B023
            obs = self._read(info["final_obs"][row])
            if self._mask is not None:
                mask = masks.mask_in_info(self._step_info(info, int(row)), self._mask_names)
                obs = self._mask.join(obs, self._mask.flags(mask))
            write(target, obs, "final_obs")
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

    def _trial_reset(self, seed: int | None) -> list[Seen]:
        obs, info = self._reset_env_with(seed)
        return self._seen(obs, info, np.zeros(self.num_envs, bool))

    def _trial_step(self, actions: list[Any]) -> list[Seen]:
        batch = create_empty_array(space := self._env.single_action_space, self.num_envs)
        obs, _, terminated, truncated, info = self._env.step(concatenate(space, actions, batch))
        ended = to_numpy(terminated) | to_numpy(truncated)
        self._was_overwritten |= self._overwrites_final_obs(obs, info, ended)
        return self._seen(obs, info, ended)

    def _seen(self, obs: Any, info: dict[str, Any], ended: np.ndarray) -> list[Seen]:
        rows = split_rows(jax.tree.map(to_numpy, self._read(obs)), self.num_envs)
        infos = [_row_of(info, row) | self._step_info(info, row) for row in range(self.num_envs)]
        return list(map(Seen, rows, infos, self._masks(info), ended.tolist()))

    def _check_seeding(self) -> None:
        """The global generators of an AsyncVectorEnv's processes are out of reach."""
        if isinstance(self._env.unwrapped, AsyncVectorEnv):
            first, second = (_copy(self.reset(np.arange(self.num_envs))) for _ in range(2))
            if not jax.tree.all(jax.tree.map(np.array_equal, first, second)):
                notify([f"{self._env} starts differently from the same seeds. {_GLOBAL_RNG_ADVICE}"])

    def _try_masked_reset(self) -> str | None:
        """Why single rows cannot be reset, if so. Some vector envs and wrappers restart them all, mid-episode."""
        base = self._env.unwrapped
        if isinstance(base, AsyncVectorEnv) and not base.shared_memory and self._mode == AutoresetMode.NEXT_STEP:
            return "With shared_memory=False, AsyncVectorEnv resets a second time."
        if self._env is base and self._has_single_envs:
            return None
        trial = Trial(self._env.single_action_space)
        stepped = self._trial_step([trial.action(seen) for seen in self._trial_reset(0)])
        before = jax.tree.map(lambda *rows: np.stack(rows), *(seen.obs for seen in stepped))
        try:
            after = _copy(self._read(self._reset_env_with(rows=np.arange(self.num_envs) == 0)[0]))
            same = jax.tree.map(lambda old, new: np.array_equal(old[1:], new[1:]), before, after)
        except Exception as error:
            return f"{self._env} cannot reset single envs: {error}"
        return None if jax.tree.all(same) else f"{self._env} ignores reset_mask, so it cannot reset single envs."


def _mode_of(env: Any) -> AutoresetMode:
    # Sync and Async envs may share one metadata dict with their env class, so their attribute comes first.
    declared = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if declared is None:
        raise ValueError(f"{env} does not say how it resets. Set its metadata['autoreset_mode'].")
    return AutoresetMode(declared)


def _only(info: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {key: info[key] for name in names for key in (name, f"_{name}") if key in info}


def _row_of(info: dict[Any, Any], row: int) -> dict[Any, Any]:
    """One env's part of a batched info. Gymnasium marks the rows that have a key under `_key`."""
    return {
        key: _row_of(value, row) if isinstance(value, dict) else value[row]
        for key, value in info.items()
        if (isinstance(value, dict) or getattr(value, "ndim", 0) > 0)
        and not str(key).startswith("_")
        and (f"_{key}" not in info or info[f"_{key}"][row])
    }


def _copy(batch: Any) -> Any:
    return jax.tree.map(lambda leaf: np.array(to_numpy(leaf)), batch)
