"""A few trial episodes, which show what an env does not declare: its info, its mask, and its random generators."""

from __future__ import annotations

import contextlib
import time
from typing import Any, Iterator, Mapping, NamedTuple

import numpy as np

from ...bridge import plain_spaces
from ...bridge.introspection import class_names, parts
from . import global_rngs
from .info import ChosenInfo, success_in
from .masks import as_flags, choice_sizes, choose_mask, mask_in_observation
from .options import EnvOptions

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

    def action(self, space: Any, rng: Any = None) -> Any:
        """One that the env allows next."""
        sizes = choice_sizes(space)
        flags = np.ones(sum(sizes), bool)
        for mask in (self.mask, mask_in_observation(self.obs)):
            with contextlib.suppress(TypeError, ValueError):  # `choose_mask` reports one that does not fit
                if mask is not None:
                    flags = as_flags(mask).reshape(sum(sizes))
        return _mild_action(space, iter(np.split(flags, np.cumsum(sizes, dtype=int))), rng)


class Trial:
    """Plays until the env reports success, or has ended some episodes without doing so.

    Args:
        player: Its `trial_reset` takes a seed or None, and its `trial_step` an action for each env. Both give a `Seen`
            for each env.

    Attributes:
        observation_space, info, mask: What every env of the batch passes on.
        generators: The global ones that the env draws from. Without a trial, all of them.
        error: What ended the trial early. Real use will meet it again, and name the env.
    """

    def __init__(
        self, player: Any, options: EnvOptions, observation_space: Any, action_space: Any, reports_success: bool
    ):
        self.observation_space = plain_spaces.of_observation(observation_space)
        self.error: Exception | None = None
        self._step_info: Any = None
        self._mask_after_reset = self._mask_after_step = None
        self._reports_success = reports_success

        def play() -> None:
            try:
                self._play(player, action_space, options.trial_steps)
            except Exception as error:
                self.error = error

        self.generators = global_rngs.used_by(play) if options.trial_steps else global_rngs.global_generators()
        if self.error is not None and self._step_info is None and options.needs_trial:
            raise self.error
        self.info = ChosenInfo(options.info_keys, self._step_info or {}, self._reports_success)
        self.mask = choose_mask(options, observation_space, action_space, self._mask_after_reset, self._mask_after_step)
        if self.mask:
            self.observation_space = self.mask.added_to(self.observation_space)

    def _play(self, player: Any, action_space: Any, limit: int) -> None:
        deadline = time.monotonic() + _MAX_SECONDS
        rng = np.random.RandomState(0)
        episodes = 0
        batch = player.trial_reset(0)
        self._mask_after_reset = batch[0].mask
        for count in range(1, limit + 1):
            actions = [seen.action(action_space, rng if count > _IDLE_STEPS else None) for seen in batch]
            batch = player.trial_step(actions)
            if self._step_info is None:
                self._step_info = dict(batch[0].info)
            if self._mask_after_step is None:
                self._mask_after_step = batch[0].mask
            saw_success = any(success_in(seen.info) is not None for seen in batch)
            self._reports_success |= saw_success
            ended = any(seen.ended for seen in batch)
            episodes += ended
            is_enough = count >= _ENOUGH_STEPS and episodes >= _ENOUGH_EPISODES
            if is_enough or (saw_success and count >= _IDLE_STEPS) or time.monotonic() > deadline:
                return
            if ended:
                batch = player.trial_reset(None)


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
