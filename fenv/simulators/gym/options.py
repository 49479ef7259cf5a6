"""The options that every Python env takes."""

from __future__ import annotations

from typing import Any, Mapping

from .masks import USUAL_NAMES

ENV_OPTIONS = ("info_keys", "action_mask", "reset_options", "trial_steps")


class EnvOptions:
    """Plain data, so that `vars` of it can travel to another Python."""

    def __init__(
        self,
        info_keys: Any = (),
        action_mask: Any = None,
        reset_options: Any = None,
        trial_steps: Any = 1000,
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
