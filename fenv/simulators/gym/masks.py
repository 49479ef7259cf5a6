"""Moving an action mask from `info`, or from a method of the env, into the observation, where policies look."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from ...bridge.introspection import class_names, layers, parts, takes_no_arguments
from ...bridge.plain_spaces import PlainSpace, box, dict_of, notify

MASK = "action_mask"
USUAL_NAMES = ("action_masks", MASK, "legal_action_mask")


def find_method(env: Any, names: tuple[str, ...]) -> tuple[Any, Any]:
    """The name of the method that gives the mask, and the method. Both are None if there is none."""
    for layer in layers(env):
        for name in names:
            # Not `hasattr`, which old wrappers pass on to the env with a warning.
            if name in dir(layer) and callable(method := getattr(layer, name)) and takes_no_arguments(method):
                return name, method
    return None, None


def mask_in_info(info: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    return next((info[name] for name in names if name in info), None)


def mask_in_observation(obs: Any) -> Any:
    """The part named `action_mask`, at any depth of an observation or of its space, or None."""
    nested = obs if isinstance(obs, dict) else dict(enumerate(obs)) if isinstance(obs, tuple) else parts(obs) or {}
    if MASK in nested:
        return nested[MASK]
    return next((mask for mask in map(mask_in_observation, nested.values()) if mask is not None), None)


def choice_sizes(space: Any) -> list[int]:
    """How many values each discrete choice of an action has. Dict keys are taken in sorted order."""
    names = class_names(space)
    if (nested := parts(space)) is not None:
        return [size for key in sorted(nested) for size in choice_sizes(nested[key])]
    if "MultiBinary" in names:
        return [2] * int(np.prod(space.shape))
    return [int(space.n)] if "Discrete" in names else space.nvec.ravel().tolist() if "MultiDiscrete" in names else []


def as_flags(mask: Any) -> np.ndarray:
    """One flag for each value of each choice, from a mask that is flat, or nested as `space.sample` takes it."""
    if isinstance(mask, Mapping):
        mask = [mask[key] for key in sorted(mask)]
    if isinstance(mask, (tuple, list)) and not all(map(np.isscalar, mask)):
        return np.concatenate([np.zeros(0, bool), *(as_flags(part) for part in mask if part is not None)])
    return np.asarray(mask).astype(bool).ravel()


class ActionMask:
    """Adds the mask to a Dict observation with text keys. Any other observation becomes the part `observation`."""

    def __init__(self, observation_space: Any, size: int):
        self._size = size
        is_dict = "Dict" in class_names(observation_space)
        self._joins_dict = is_dict and all(isinstance(key, str) for key in observation_space.spaces)

    def added_to(self, space: PlainSpace) -> PlainSpace:
        flags = box((self._size,), np.int8, 0, 1)
        return dict_of(self.join(space["spaces"] if self._joins_dict else space, flags))

    def join(self, obs: Any, flags: Any) -> dict[str, Any]:
        return {**obs, MASK: flags} if self._joins_dict else {"observation": obs, MASK: flags}

    def flags(self, mask: Any) -> np.ndarray:
        """Where the env gives no mask, every action is allowed."""
        flags = np.ones(self._size, bool) if mask is None else as_flags(mask)
        if flags.size != self._size:
            raise ValueError(
                f"The env's action mask has {flags.size} flags, but needs {self._size}: one for each value of each "
                "discrete choice. To train without it, pass action_mask=False."
            )
        return flags.astype(np.int8)


def choose_mask(
    options: Any, observation_space: Any, action_space: Any, after_reset: Any, after_step: Any
) -> ActionMask | None:
    """What the `action_mask` of some `EnvOptions` asks for, given the masks that a trial saw."""
    option = options.action_mask
    is_required = option not in (False, "auto")
    size = sum(choice_sizes(action_space))
    if option is False or mask_in_observation(observation_space) is not None or not (size or is_required):
        return None
    example = after_step if after_reset is None else after_reset
    if example is None:
        if is_required:
            raise ValueError(
                f"action_mask is {option!r}, but the env has no info key or method named "
                f"{' or '.join(options.mask_names)}. Give the mask's name as action_mask=, or leave the option out."
            )
        return None
    mask = ActionMask(observation_space, size)
    mask.flags(example)  # refuses a wrong size before any step
    if after_reset is None:
        notify(
            "The env gives an action mask after a step but not after a reset, so an episode's first action is not "
            "masked. Return the mask in reset's info too, or from an action_masks() method."
        )
    return mask
