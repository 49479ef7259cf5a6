"""Wrappers that change the action taken or the reward for it, over any env."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..checks import is_traced
from ..env import TimeStep, Wrapper
from ..spaces import Box
from ..struct import as_pytree_function, set_fields


def _continuous_actions(wrapper: Wrapper) -> Box:
    space = wrapper.env.action_space
    if not (isinstance(space, Box) and space.dtype.kind == "f"):
        raise ValueError(f"{type(wrapper).__name__} needs a Box of float actions, but this env takes {space}.")
    return space


class ClipAction(Wrapper):
    """Clip each action to the bounds of the action space. `low` and `high` narrow that space first."""

    low: Any = None
    high: Any = None
    _changes = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.action_space  # noqa: B018  (checks the space and the bounds)

    @property
    def action_space(self) -> Box:
        space = _continuous_actions(self)
        if self.low is None and self.high is None:
            return space
        clip = jnp.clip if is_traced(self.low, self.high, space.low, space.high) else np.clip
        low, high = (
            clip(np.ones(space.shape, space.dtype) * (own if given is None else given), space.low, space.high)
            for given, own in ((self.low, space.low), (self.high, space.high))
        )
        return Box(low, high, space.shape, space.dtype)

    def step(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        space = self.action_space
        return self.env.step(state, jnp.clip(space.cast(action, "action"), space.low, space.high))


class RescaleAction(Wrapper):
    """Take actions between `low` and `high`, and map them linearly onto the env's own bounds."""

    low: Any = -1.0
    high: Any = 1.0
    _changes = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for space in (_continuous_actions(self), self.action_space):
            if not is_traced(space.low, space.high) and not np.isfinite([space.low, space.high]).all():
                raise ValueError(f"RescaleAction needs finite bounds, but got {space}.")
        if not is_traced(self.low, self.high) and np.any(np.equal(self.low, self.high)):
            raise ValueError(f"RescaleAction needs low < high, but got {self.low} and {self.high}.")

    @property
    def action_space(self) -> Box:
        inner = _continuous_actions(self)
        return Box(self.low, self.high, inner.shape, inner.dtype)

    def step(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        outer, inner = self.action_space, _continuous_actions(self)
        share = (outer.cast(action, "action") - outer.low) / (outer.high - outer.low)
        scaled = inner.low * (1 - share) + inner.high * share
        # Rounding must not carry an action across a bound. One that was outside already stays so.
        is_inside = (share >= 0) & (share <= 1)
        overshoot = jnp.where(is_inside, scaled - jnp.clip(scaled, inner.low, inner.high), 0)
        return self.env.step(state, scaled - jax.lax.stop_gradient(overshoot))

    def mirror(self, obs: Any, action: Any) -> tuple[Any, Any]:
        outer, inner = self.action_space, _continuous_actions(self)
        factor = (inner.high - inner.low) / (outer.high - outer.low)
        obs, action = self.env.mirror(obs, inner.low + (action - outer.low) * factor)
        return obs, outer.low + (action - inner.low) / factor

    def describe(self) -> dict[str, Any]:
        description, outer, inner = super().describe(), self.action_space, _continuous_actions(self)
        action = description.pop("action", {})
        if layouts := description.get("observation"):  # an action that is fed back is in the inner env's units
            description["observation"] = {
                part: [("rescaled_" * (name == "last_action") + name, size) for name, size in layout]
                for part, layout in layouts.items()
            }
        if {"offset", "scale"} <= action.keys():
            factor = ((inner.high - inner.low) / (outer.high - outer.low)).ravel()
            offset = action["offset"] + action["scale"] * (inner.low.ravel() - outer.low.ravel() * factor)
            description["action"] = action | {"offset": offset.tolist(), "scale": (action["scale"] * factor).tolist()}
        return description


def with_reward_term(timestep: TimeStep, name: str, term: Any) -> TimeStep:
    """Log what a wrapper adds to the reward, so that the logged terms still add up to it."""
    log, key = timestep.info.get("log", {}), f"reward/{name}"
    total = log.get(key, 0) + jnp.asarray(term, timestep.reward.dtype)
    return timestep.replace(info=timestep.info | {"log": log | {key: total}})


class TransformReward(Wrapper):
    """Apply a JAX function to each step's reward. Beside any logged reward terms, it logs the change that it made."""

    function: Callable[[jax.Array], jax.Array]
    _changes = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, function=as_pytree_function(self.function))

    def reset(self, key: jax.Array) -> tuple[Any, TimeStep]:
        state, timestep = self.env.reset(key)
        return state, _with_reward(timestep, timestep.reward)

    def step(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        state, timestep = self.env.step(state, action)
        return state, _with_reward(timestep, jnp.asarray(self.function(timestep.reward), timestep.reward.dtype))


def _with_reward(timestep: TimeStep, reward: jax.Array) -> TimeStep:
    if any(name.startswith("reward") for name in timestep.info.get("log", ())):
        timestep = with_reward_term(timestep, "transform", reward - timestep.reward)
    return timestep.replace(reward=reward)
