"""Wrappers that prepare a policy for a real robot: noisy sensors, late commands and smooth motion. Over any env."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import spaces
from ..checks import check_count, is_traced, suggest
from ..env import Env, StatefulWrapper, TimeStep, Wrapper, layers
from ..keys import fast_key, split
from ..spaces import Box, Dict, Space
from ..struct import Struct, as_arrays, select, set_fields, static
from .actions import with_reward_term
from .observations import with_observation_wrapper

_LAST_ACTION = "last_action"
_NO_PREVIOUS = np.finfo(np.float32).max
# The groups that an actor and a critic read by default. They would not see a part beside these.
_GROUPS = (("policy", "critic"), ("state", "privileged_state"))


class HardwareState(Struct):
    inner: Any
    own: Any


def _own_key(wrapper: Wrapper, key: jax.Array) -> jax.Array:
    """The env keeps `key`, so it plays the episodes that it would unwrapped. Each layer gets its own stream."""
    return jax.random.fold_in(key, 2**30 + len(layers(wrapper.env)))


def _is_float(space: Space) -> bool:
    return isinstance(space, Box) and jnp.issubdtype(space.dtype, jnp.floating)


def _is_vector(space: Space) -> bool:
    return _is_float(space) and len(space.shape) == 1


def _checked_amount(name: str, value: Any) -> Any:
    if is_traced(value):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or not np.all((array >= 0) & np.isfinite(array)):
        raise ValueError(f"{name} is {value!r}, but must be a finite number of at least 0.")
    return array.astype(np.float32) if array.ndim else float(array)


def _checked_std(std: Any) -> Any:
    if isinstance(std, Mapping):
        return {name: _checked_std(part) for name, part in std.items()}
    return _checked_amount("std", std)


class ObservationNoise(StatefulWrapper):
    """Add Gaussian noise of deviation `std` to the observation's float parts, which then have no bounds.

    `std` is a number or an array. For a Dict it may also be a dict that names the noisy parts, such as
    `{"policy": 0.01}`, so that a critic's stay exact.
    """

    std: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, std=_checked_std(self.std))
        if all(std is None for std in self._deviations()):
            raise ValueError(f"ObservationNoise needs float observations, but got {self.env.observation_space}.")

    def _deviations(self) -> list[Any]:
        return list(_deviations(self.env.observation_space.tree(), self.std))

    @property
    def observation_space(self) -> Space:
        deviations = iter(self._deviations())
        return self.env.observation_space.map(lambda x: x if next(deviations) is None else spaces.unbounded_like(x))

    def _noisy(self, obs: Any, key: jax.Array) -> Any:
        leaves, structure = jax.tree.flatten(obs)
        for index, std in enumerate(self._deviations()):
            if std is not None:
                noise = jax.random.normal(jax.random.fold_in(fast_key(key), index), leaves[index].shape, jnp.float32)
                leaves[index] = leaves[index] + (jnp.broadcast_to(std, noise.shape) * noise).astype(leaves[index].dtype)
        return jax.tree.unflatten(structure, leaves)

    def reset(self, key: jax.Array) -> tuple[HardwareState, TimeStep]:
        inner, timestep = self.env.reset(key)
        next_key, noise_key = split(_own_key(self, key))
        obs = self._noisy(timestep.obs, noise_key)
        return HardwareState(inner, next_key), timestep.replace(obs=obs, final_obs=obs)

    def step(self, state: HardwareState, action: Any) -> tuple[HardwareState, TimeStep]:
        inner, timestep = self.env.step(state.inner, action)
        next_key, final_key, start_key = split(state.own, 3)
        obs = final_obs = self._noisy(timestep.final_obs, final_key)
        if self.auto_resets:
            obs = select(timestep.done, self._noisy(timestep.obs, start_key), final_obs)
        return HardwareState(inner, next_key), timestep.replace(obs=obs, final_obs=final_obs)


def _deviations(parts: Any, std: Any, name: Any = "obs") -> Iterator[Any]:
    """That of each part of an observation, or None if it stays exact."""
    known = list(parts) if isinstance(parts, dict) else []
    if isinstance(std, Mapping) and (unknown := [key for key in std if key not in known]):
        close = suggest(str(unknown[0]), map(str, known))
        raise ValueError(f"std names {unknown[0]!r}, but the observation's parts are {known}.{close}")
    if isinstance(parts, dict | tuple):
        for key in known or range(len(parts)):
            yield from _deviations(parts[key], std.get(key) if isinstance(std, Mapping) else std, key)
    elif std is None or not _is_float(parts) or name == "action_mask":
        yield None
    elif np.shape(std) == parts.shape[len(parts.shape) - np.ndim(std) :]:
        yield std
    else:
        raise ValueError(f"std has shape {np.shape(std)}, but {name} has shape {parts.shape}.")


class DelayState(Struct):
    actions: Any  # newest first
    delay: jax.Array  # negative, as ~delay, while `actions` waits to be filled
    key: jax.Array


class ActionDelay(StatefulWrapper):
    """Apply each action some steps late. Every episode draws its delay, from `min_steps` to `max_steps` inclusive.

    The steps before anything has arrived get the episode's first action, so that a held pose stays. If an action is
    known to do nothing, such as zero torque, give it as `initial_action`, and they get that.
    """

    min_steps: int = static()
    max_steps: int | None = static(default=None)
    initial_action: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        least = check_count("min_steps", self.min_steps, least=0, most=4096)
        most = least if self.max_steps is None else check_count("max_steps", self.max_steps, least=least, most=4096)
        set_fields(self, min_steps=least, max_steps=most, initial_action=_whole_action(self, self.initial_action))

    def _fresh(self, key: jax.Array) -> DelayState:
        assert self.max_steps is not None
        length = self.max_steps + 1
        next_key, delay_key = split(key)
        delay = spaces.Discrete(length - self.min_steps, self.min_steps).sample(delay_key)
        initial = self.initial_action
        if initial is None:
            initial = _whole_action(self, 0)
            delay = ~delay
        actions = jax.tree.map(lambda part: jnp.broadcast_to(part, (length, *part.shape)), as_arrays(initial))
        return DelayState(actions, delay, next_key)

    def reset(self, key: jax.Array) -> tuple[HardwareState, TimeStep]:
        inner, timestep = self.env.reset(key)
        return HardwareState(inner, self._fresh(_own_key(self, key))), timestep

    def step(self, state: HardwareState, action: Any) -> tuple[HardwareState, TimeStep]:
        own = state.own
        action = self.action_space.cast(action, "action")
        is_first = own.delay < 0

        def push(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.concatenate([new[None], jnp.where(is_first, new[None], old[:-1])])

        own = DelayState(jax.tree.map(push, action, own.actions), jnp.where(is_first, ~own.delay, own.delay), own.key)
        inner, timestep = self.env.step(state.inner, jax.tree.map(lambda actions: actions[own.delay], own.actions))
        return HardwareState(inner, select(timestep.done & self.auto_resets, self._fresh(own.key), own)), timestep


def _whole_action(env: Env, action: Any) -> Any:
    """An `initial_action` as the env takes it. One number stands for every entry."""
    if action is None:
        return None
    if isinstance(action, int | float):
        action = jax.tree.map(lambda part: np.full(part.shape, action, part.dtype), env.action_space.tree())
    return env.action_space.cast(action, "initial_action")


def _no_action(env: Env) -> jax.Array:
    space = env.action_space
    return jnp.zeros_like(jax.eval_shape(lambda: space.flatten(space.sample(jax.random.key(0)))))


class LastAction(Wrapper):
    """Show the action that led to each observation, as a float32 vector in which choices are one-hot.

    It is appended to an observation that is a vector, or to the groups `policy` and `critic`, or `state` and
    `privileged_state`. Any other Dict gains the part `last_action`, and anything else becomes the part `observation`.
    An episode's first observation shows zeros.
    """

    _changes = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(space := self.env.observation_space, Dict) and _LAST_ACTION in space.spaces:
            raise ValueError(f"This observation already has a part {_LAST_ACTION}. Leave LastAction out.")

    def _joined(self, obs: Any, action: Any, append: Any) -> Any:
        """The rule above, for values, spaces and layouts alike."""
        parts = self.env.observation_space.tree()
        if not isinstance(parts, dict):
            return append(obs, action) if _is_vector(parts) else {"observation": obs, _LAST_ACTION: action}
        for actor, critic in _GROUPS:
            names = [name for name in (actor, critic) if name in parts]
            if actor in parts and (actor == "policy" or critic in parts) and all(_is_vector(parts[x]) for x in names):
                return obs | {name: append(obs[name], action) for name in names if name in obs}
        return obs | {_LAST_ACTION: action}

    def _with(self, obs: Any, action: jax.Array) -> Any:
        return self._joined(obs, action, lambda vector, action: jnp.concatenate([vector, action.astype(vector.dtype)]))

    def _apart(self, obs: Any) -> tuple[Any, jax.Array]:
        """What `_with` was given."""
        parts, size = self.env.observation_space.tree(), len(_no_action(self))
        if _is_vector(parts):
            return obs[:-size], obs[-size:]
        if _LAST_ACTION in obs:
            inner = {name: obs[name] for name in parts} if isinstance(parts, dict) else obs["observation"]
            return inner, obs[_LAST_ACTION]
        inner = self._joined(obs, None, lambda vector, _: vector[:-size])
        return inner, next(obs[name][-size:] for name in obs if obs[name] is not inner[name])

    @property
    def observation_space(self) -> Space:
        def append(vector: Box, action: Box) -> Box:
            low, high = ([getattr(box, bound) for box in (vector, action)] for bound in ("low", "high"))
            join = jnp.concatenate if is_traced(low, high) else np.concatenate
            return Box(join(low), join(high), dtype=vector.dtype)

        action = Box(-np.inf, np.inf, _no_action(self).shape)
        return spaces.from_tree(self._joined(self.env.observation_space.tree(), action, append))

    def reset(self, key: jax.Array) -> tuple[Any, TimeStep]:
        state, timestep = self.env.reset(key)
        obs = self._with(timestep.obs, _no_action(self))
        return state, timestep.replace(obs=obs, final_obs=obs)

    def step(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        state, timestep = self.env.step(state, action)
        vector = self.action_space.flatten(action)
        obs = self._with(timestep.obs, jnp.where(timestep.done & self.auto_resets, 0, vector))
        return state, timestep.replace(obs=obs, final_obs=self._with(timestep.final_obs, vector))

    def mirror(self, obs: Any, action: Any) -> tuple[Any, Any]:
        if not _is_float(space := self.action_space):
            raise NotImplementedError(f"LastAction mirrors a Box of float actions, but this env takes {space}.")
        obs, last = self._apart(obs)
        mirrored_last = self.env.mirror(obs, last.reshape(space.shape))[1].ravel()
        obs, action = self.env.mirror(obs, action)
        return self._with(obs, jnp.where(last.any(), mirrored_last, 0)), action  # an episode starts with zeros

    def describe(self) -> dict[str, Any]:
        description = super().describe()
        action = [(_LAST_ACTION, len(_no_action(self)))]
        if layout := description.pop("observation", None):
            is_dict = isinstance(self.env.observation_space, Dict)
            layout = self._joined(layout if is_dict else layout.get("obs", []), action, lambda old, new: [*old, *new])
            description["observation"] = layout if isinstance(layout, dict) else {"obs": layout}
        value = "the action that led to this observation, as a vector with choices one-hot"
        return with_observation_wrapper(description, "LastAction", episode_start="zeros", value=value)


class ActionRatePenalty(StatefulWrapper):
    """Subtract from the reward `weight` times the squared distance between each action and the one before.

    An episode's first action is free, unless `initial_action` gives the one before it. The term is logged as
    `log/reward/action_rate`.
    """

    weight: Any
    initial_action: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, weight=_checked_amount("weight", self.weight))
        if not all(map(_is_float, jax.tree.leaves(self.action_space.tree()))):
            raise ValueError(f"ActionRatePenalty needs continuous actions, but this env takes {self.action_space}.")
        if np.shape(self.weight) not in ((), (size := _no_action(self).shape)):
            raise ValueError(f"weight has shape {np.shape(self.weight)}, but must be a number or have shape {size}.")
        set_fields(self, initial_action=_whole_action(self, self.initial_action))

    def _at_start(self) -> jax.Array:
        if self.initial_action is None:
            return jnp.full_like(_no_action(self), _NO_PREVIOUS)
        return self.action_space.flatten(self.initial_action)

    def reset(self, key: jax.Array) -> tuple[HardwareState, TimeStep]:
        inner, timestep = self.env.reset(key)
        return HardwareState(inner, self._at_start()), with_reward_term(timestep, "action_rate", 0)

    def step(self, state: HardwareState, action: Any) -> tuple[HardwareState, TimeStep]:
        inner, timestep = self.env.step(state.inner, action)
        vector = self.action_space.flatten(action)
        change = jnp.where(state.own == _NO_PREVIOUS, 0, vector - state.own)
        term = -jnp.sum(self.weight * jnp.square(change)).astype(timestep.reward.dtype)
        previous = jnp.where(timestep.done & self.auto_resets, self._at_start(), vector)
        timestep = with_reward_term(timestep, "action_rate", term)
        return HardwareState(inner, previous), timestep.replace(reward=timestep.reward + term)
