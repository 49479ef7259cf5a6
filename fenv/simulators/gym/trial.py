"""A few trial episodes, which show what an env does not declare: its info, its mask, and its random generators."""

from __future__ import annotations

import contextlib
import time
from typing import Any, Callable, Iterator, Mapping, NamedTuple

import numpy as np

from ...bridge.introspection import class_names, parts
from . import global_rngs
from .info import success_in
from .masks import as_flags, choice_sizes, mask_in_observation

DEFAULT_TRIAL_STEPS = 1000
_IDLE_STEPS = 16
_ENOUGH_STEPS = 64
_ENOUGH_EPISODES = 2
_MAX_SECONDS = 10.0


class Seen(NamedTuple):
    """What one env reported after a reset or a step."""

    obs: Any
    info: Mapping[str, Any]
    mask: Any
    ended: bool = False


class Trial:
    """Plays until the env reports success, or has ended some episodes without doing so.

    An error ends the trial. It is kept in `error`, since real use will meet it again, and name the env.
    """

    def __init__(self, action_space: Any, reports_success: bool = False):
        self.action_space = action_space
        self.step_info: Mapping[str, Any] | None = None
        self.mask_after_reset: Any = None
        self.mask_after_step: Any = None
        self.reports_success = reports_success
        self.error: Exception | None = None
        self.generators = global_rngs.global_generators()  # until a trial shows which are unused

    def play(self, reset: Callable, step: Callable, max_steps: int) -> None:
        """`reset` takes a seed or None, and `step` an action for each env. Both give a `Seen` for each env."""

        def work() -> None:
            try:
                self._play(reset, step, max_steps)
            except Exception as error:
                self.error = error

        if max_steps:
            self.generators = global_rngs.used_by(work)

    def _play(self, reset: Callable, step: Callable, limit: int) -> None:
        deadline = time.monotonic() + _MAX_SECONDS
        rng = np.random.RandomState(0)
        episodes = 0
        batch = reset(0)
        self.mask_after_reset = batch[0].mask
        for count in range(1, limit + 1):
            batch = step([self.action(seen, rng if count > _IDLE_STEPS else None) for seen in batch])
            if self.step_info is None:
                self.step_info = dict(batch[0].info)
            if self.mask_after_step is None:
                self.mask_after_step = batch[0].mask
            saw_success = any(success_in(seen.info) is not None for seen in batch)
            self.reports_success |= saw_success
            ended = any(seen.ended for seen in batch)
            episodes += ended
            is_enough = count >= _ENOUGH_STEPS and episodes >= _ENOUGH_EPISODES
            if is_enough or (saw_success and count >= _IDLE_STEPS) or time.monotonic() > deadline:
                return
            if ended:
                batch = reset(None)

    def action(self, seen: Seen, rng: Any = None) -> Any:
        sizes = choice_sizes(self.action_space)
        flags = np.ones(sum(sizes), bool)
        for mask in (seen.mask, mask_in_observation(seen.obs)):
            with contextlib.suppress(TypeError, ValueError):  # `choose_mask` reports one that does not fit
                if mask is not None:
                    flags = as_flags(mask).reshape(sum(sizes))
        return _mild_action(self.action_space, iter(np.split(flags, np.cumsum(sizes, dtype=int))), rng)


def _mild_action(space: Any, masks: Iterator[np.ndarray], rng: Any) -> Any:
    """An allowed action, small even where the bounds are huge. Without `rng`, it is zero or the first choice."""
    if (nested := parts(space)) is not None:
        chosen = {key: _mild_action(nested[key], masks, rng) for key in sorted(nested)}
        return {key: chosen[key] for key in nested} if "Dict" in class_names(space) else tuple(chosen.values())
    if "Box" in class_names(space):
        noise = np.zeros(space.shape) if rng is None else rng.standard_normal(space.shape)
        return np.asarray(np.clip(noise, space.low, space.high)).astype(space.dtype)
    allowed = [np.flatnonzero(next(masks)).tolist() or [0] for _ in choice_sizes(space)]
    choices = [values[0 if rng is None else rng.randint(len(values))] for values in allowed]
    action = np.asarray(np.reshape(choices, space.shape) + getattr(space, "start", 0)).astype(space.dtype)
    return action if space.shape else int(action)
