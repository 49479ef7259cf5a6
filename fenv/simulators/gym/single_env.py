"""One env of any Gym or Gymnasium, old or new, with one interface."""

from __future__ import annotations

import copy
import warnings
from typing import Any, Callable

import numpy as np

from ...bridge import plain_spaces
from ...bridge.introspection import class_names
from ...bridge.simulator import StepResult
from . import global_rngs, masks, training_aids
from .options import EnvOptions
from .trial import Seen, Trial


def make_env(make: Callable[..., Any], env_id: Any, keywords: dict[str, Any]) -> Any:
    """`make(env_id, **keywords)`. An env that takes no `render_mode` may still draw once it is built."""
    try:
        return make(env_id, **keywords)
    except TypeError as error:
        if keywords.get("render_mode") != "rgb_array" or "argument 'render_mode'" not in str(error):
            raise
    return make(env_id, **{name: value for name, value in keywords.items() if name != "render_mode"})


class GymnasiumApi:
    """Calls an env that has the interface of Gymnasium, or of Gym from 0.26 on."""

    def __init__(self, env: Any, options: EnvOptions):
        self.env = env
        self._options = options
        _, self._mask_method = masks.find_method(env, options.mask_names)
        self._switched_mode = False

    def _reset_keywords(self) -> dict[str, Any]:
        # A copy, since envs pop their options.
        options = copy.deepcopy(self._options.reset_options)
        return {} if options is None else {"options": options}

    def reset(self, seed: int | None) -> tuple[Any, Any]:
        result = self.env.reset(**({} if seed is None else {"seed": seed}), **self._reset_keywords())
        if not (isinstance(result, tuple) and len(result) == 2):
            raise _wrong_result(result, "reset", "obs, info")
        return result

    def step(self, action: Any) -> StepResult:
        result = self.env.step(action)
        if result is None or len(result) != 5:
            raise _wrong_result(result, "step", "obs, reward, terminated, truncated, info")
        return result

    def mask(self, info: Any, ended: bool = False) -> Any:
        """None where the env gives none."""
        try:
            return self._mask_method() if self._mask_method else masks.mask_in_info(info, self._options.mask_names)
        except Exception:
            if not ended:  # trainers never ask for a mask once the episode is over, so envs need not have one
                raise
            return None

    def trial_reset(self, seed: int | None) -> list[Seen]:
        obs, info = self.reset(seed)
        return [Seen(obs, info, self.mask(info))]

    def trial_step(self, actions: list[Any]) -> list[Seen]:
        obs, _, terminated, truncated, info = self.step(actions[0])
        ended = bool(terminated or truncated)
        return [Seen(obs, info, self.mask(info, ended), ended)]

    def render(self) -> Any:
        base = getattr(self.env, "unwrapped", self.env)
        metadata = getattr(base, "metadata", {})
        mode = getattr(base, "render_mode", None)
        if mode is None and "rgb_array" in metadata.get("render_modes", metadata.get("render.modes", ())):
            base.render_mode = "rgb_array"
            self._switched_mode = True
        elif mode != "rgb_array":
            raise NotImplementedError(f"{base} cannot be drawn: it needs render_mode='rgb_array'.")
        try:
            return self._draw()
        except Exception as error:
            lacks_package = isinstance(error, ImportError) or "DependencyNotInstalled" in class_names(error)
            if lacks_package or not self._switched_mode:
                raise
            raise NotImplementedError(
                f"{base} was built without a render mode, and drawing it raised {error!r}. Build it with "
                "render_mode='rgb_array': pass that to fenv.make, or to the env inside your factory."
            ) from error

    def _draw(self, **keywords: Any) -> Any:
        frame = self.env.render(**keywords)
        if frame is None:
            raise NotImplementedError(f"{self.env} cannot be drawn: its render returned None.")
        return frame

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


class OldGymApi(GymnasiumApi):
    """Calls an env of Gym before 0.26."""

    def reset(self, seed: int | None) -> tuple[Any, Any]:
        if seed is not None:
            with warnings.catch_warnings():  # deprecated from 0.22, when many envs took no other seed
                warnings.simplefilter("ignore")
                self.env.seed(seed)
        return self.env.reset(**self._reset_keywords()), {}

    def step(self, action: Any) -> StepResult:
        result = self.env.step(action)
        if len(result) == 5:
            return result
        obs, reward, done, info = result
        # The time limit sets its key to false when the task itself ended on the last step.
        truncated = bool(done) and bool(info.get("TimeLimit.truncated"))
        return obs, reward, bool(done) and not truncated, truncated, info

    def render(self) -> Any:
        return self._draw(mode="rgb_array")


def _wrong_result(result: Any, method: str, fields: str) -> TypeError:
    given = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
    return TypeError(f"The env's {method} returned {given}, but must return ({fields}), as in Gymnasium.")


class SingleEnv:
    """Gives the observation with its mask, and only the chosen `info`."""

    def __init__(self, api: GymnasiumApi, trial: Trial):
        self._api = api
        self._has_reset = False
        self._streams = global_rngs.PrivateStreams(trial.generators)
        self._reset, self._step, self._get_mask = map(self._streams.around, (api.reset, api.step, api.mask))
        self._read = plain_spaces.reader(api.env.observation_space)
        self._pick = trial.info.pick
        self._mask = trial.mask
        inner = training_aids.beneath_training_aids(api.env)
        self._score = None if inner is None else training_aids.RawScore(api.env, inner)
        self.info_example = {**self._pick({}), **(training_aids.RAW_SCORE_INFO if self._score else {})}

    def reset(self, seed: int, first: bool) -> Any:
        """After the first, the env's own generator decides the start, as Gymnasium intends."""
        if first:
            self._streams.seed(seed)
        if self._score:
            self._score.before_reset(starts_over=first)
        obs, info = self._reset(seed if first else None)
        self._has_reset = True
        obs = self._read(obs)
        return self._mask.join(obs, self._mask.flags(self._get_mask(info))) if self._mask else obs

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = self._step(action)
        obs = self._read(obs)
        chosen = self._pick(info) if info or self.info_example else {}
        if self._score:
            chosen.update(self._score.after_step(terminated, truncated))
        if self._mask:
            obs = self._mask.join(obs, self._mask.flags(self._get_mask(info, terminated or truncated)))
        return obs, reward, terminated, truncated, chosen

    def render(self) -> np.ndarray:
        if not self._has_reset:
            self.reset(0, first=True)
        with global_rngs.restored():  # so that drawing changes neither the episode nor the user's numbers
            return np.asarray(self._api.render())
