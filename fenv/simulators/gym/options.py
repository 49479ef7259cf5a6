"""The options that every Python env takes, and what they come to once a trial has shown the env."""

from __future__ import annotations

from typing import Any, Mapping

from ...bridge import plain_spaces
from .info import ChosenInfo
from .masks import USUAL_NAMES, choose_mask
from .trial import DEFAULT_TRIAL_STEPS, Trial

ENV_OPTIONS = ("info_keys", "action_mask", "reset_options", "trial_steps")


class EnvOptions:
    """Plain data, so that `vars` of it can travel to another Python."""

    def __init__(
        self,
        info_keys: Any = (),
        action_mask: Any = None,
        reset_options: Any = None,
        trial_steps: Any = DEFAULT_TRIAL_STEPS,
    ):
        if not (action_mask is None or isinstance(action_mask, (bool, str))):
            raise TypeError(
                f"action_mask is {action_mask!r}, but must be True, False, 'auto', or an info key's or method's name."
            )
        if not (reset_options is None or isinstance(reset_options, Mapping)):
            raise TypeError(f"reset_options is {reset_options!r}, but must be a dict.")
        if type(trial_steps) is not int or trial_steps < 0:
            raise ValueError(f"trial_steps is {trial_steps!r}, but must be a whole number of at least 0.")
        names = [info_keys] if isinstance(info_keys, str) else info_keys
        self.info_keys = dict(names) if isinstance(names, Mapping) else list(names)
        self.action_mask: Any = "auto" if action_mask is None else action_mask
        self.trial_steps = trial_steps
        self.reset_options = None if reset_options is None else dict(reset_options)
        if not trial_steps and self.needs_trial:
            raise ValueError("With trial_steps=0, info_keys must be a dict of values, and no action mask can be found.")

    @property
    def needs_trial(self) -> bool:
        has_bare_names = isinstance(self.info_keys, list) and bool(self.info_keys)
        return has_bare_names or self.action_mask not in (False, "auto")

    @property
    def mask_names(self) -> tuple[str, ...]:
        """The `info` keys and methods in which to look for a mask."""
        return USUAL_NAMES if self.action_mask in (True, False, "auto") else (self.action_mask,)

    @classmethod
    def taken_from(cls, keywords: dict[str, Any]) -> EnvOptions:
        return cls(**{name: keywords.pop(name) for name in ENV_OPTIONS if name in keywords})


class Findings:
    """What every env of a batch passes on."""

    def __init__(self, options: EnvOptions, trial: Trial, observation_space: Any):
        self.observation_space = plain_spaces.of_observation(observation_space)
        if trial.error is not None and trial.step_info is None and options.needs_trial:
            raise trial.error
        self.info = ChosenInfo(options.info_keys, trial.step_info or {}, trial.reports_success)
        masks = trial.mask_after_reset, trial.mask_after_step
        self.mask = choose_mask(options, observation_space, trial.action_space, *masks)
        if self.mask:
            self.observation_space = self.mask.added_to(self.observation_space)
