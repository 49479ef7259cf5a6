"""Wrappers that change observations. Each maps both `obs` and `final_obs`, over any env."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import spaces
from ..checks import check_count, suggest
from ..env import StatefulWrapper, TimeStep, Wrapper
from ..spaces import Space
from ..struct import Struct, as_pytree_function, select, set_fields, static
from .episodes import as_names


def with_observation_wrapper(description: dict[str, Any], name: str, **facts: Any) -> dict[str, Any]:
    """Add to what a robot must do to its readings, in order, to get the observations that the policy learnt on."""
    earlier = description.get("observation_wrappers", [])
    return description | {"observation_wrappers": [*earlier, {"name": name, **facts}]}


class _MapObservation(Wrapper):
    _changes = ("observation",)

    @abc.abstractmethod
    def _map(self, obs: Any) -> Any: ...

    def reset(self, key: jax.Array) -> tuple[Any, TimeStep]:
        return self._mapped(*self.env.reset(key))

    def step(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        return self._mapped(*self.env.step(state, action))

    def _mapped(self, state: Any, timestep: TimeStep) -> tuple[Any, TimeStep]:
        return state, timestep.replace(obs=self._map(timestep.obs), final_obs=self._map(timestep.final_obs))

    @property
    def observation_space(self) -> Space:
        """Unbounded, with the shapes and dtypes that the mapping gives."""
        parts = self.env.observation_space.tree()
        example = jax.tree.map(lambda part: jax.ShapeDtypeStruct(part.shape, part.dtype), parts)
        return spaces.unbounded_like(jax.eval_shape(self._map, example))


class TransformObservation(_MapObservation):
    """Apply a JAX function to each observation. Without `space`, the new space is unbounded."""

    function: Callable[[Any], Any]
    space: Space | None = static(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.space, Space | None):
            raise TypeError(f"space is {self.space!r} from {type(self.space).__module__}, but must be a fenv space.")
        set_fields(self, function=as_pytree_function(self.function))

    def _map(self, obs: Any) -> Any:
        mapped = self.function(obs)
        return mapped if self.space is None else self.space.cast(mapped, "transformed observation")

    @property
    def observation_space(self) -> Space:
        return super().observation_space if self.space is None else self.space

    def describe(self) -> dict[str, Any]:
        return with_observation_wrapper(super().describe(), "TransformObservation")


class FlattenObservation(_MapObservation):
    """Give one float32 vector. Discrete parts become one-hot, and dict keys are taken in sorted order."""

    def _map(self, obs: Any) -> jax.Array:
        return self.env.observation_space.flatten(obs)

    def describe(self) -> dict[str, Any]:
        order = "parts by sorted key, each in row-major order, with choices one-hot"
        return with_observation_wrapper(super().describe(), "FlattenObservation", order=order)


class SelectObservation(_MapObservation):
    """Keep part of a Dict observation. One name gives that value, and a list gives a dict of those names.

    A slash reaches into nested dicts, as in `"sensor_data/base_camera/rgb"`.
    """

    keys: str | tuple[str, ...] = static()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.keys, str):
            set_fields(self, keys=as_names(self.keys))
        self._map(self.env.observation_space.tree())  # fails early on an unknown name

    def _map(self, obs: Any) -> Any:
        if isinstance(self.keys, str):
            return _look_up(obs, self.keys)
        return {key: _look_up(obs, key) for key in self.keys}

    @property
    def observation_space(self) -> Space:
        return spaces.from_tree(self._map(self.env.observation_space.tree()))

    def describe(self) -> dict[str, Any]:
        inner = self.env.describe().get("observation", {})
        names = {"obs": self.keys} if isinstance(self.keys, str) else {key: key for key in self.keys}
        layout = {name: inner[key] for name, key in names.items() if key in inner}
        description = with_observation_wrapper(super().describe(), "SelectObservation", keys=list(names.values()))
        return description | ({"observation": layout} if layout else {})


def _look_up(obs: Any, path: str) -> Any:
    if not isinstance(obs, dict):
        raise ValueError(f"Cannot select {path!r} from {obs}: only Dict observations have named parts.")
    if path in obs:
        return obs[path]
    head, _, rest = path.partition("/")
    if head not in obs:
        raise ValueError(f"The observation has no part {head!r}, only {list(obs)}.{suggest(head, obs)}")
    return _look_up(obs[head], rest)


class FrameStackState(Struct):
    inner: Any
    frames: Any


class FrameStack(StatefulWrapper):
    """Stack the last `size` observations on a new first axis, oldest first.

    An episode begins with its first observation repeated, so no frame crosses a boundary.
    """

    size: int = static()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("size", self.size, most=4096)

    def describe(self) -> dict[str, Any]:
        # The layout stays, since it is that of the last axis.
        facts = {"axis": "a new one, first after the batch's", "order": "oldest first"}
        facts["episode_start"] = "the first observation, repeated"
        return with_observation_wrapper(super().describe(), "FrameStack", size=int(self.size), **facts)

    def mirror(self, obs: Any, action: Any) -> tuple[Any, Any]:
        frames, actions = jax.vmap(self.env.mirror, (0, None))(obs, action)
        return frames, jax.tree.map(lambda leaf: leaf[-1], actions)

    def _filled(self, obs: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (self.size, *leaf.shape)), obs)

    def reset(self, key: jax.Array) -> tuple[FrameStackState, TimeStep]:
        inner, timestep = self.env.reset(key)
        frames = self._filled(timestep.obs)
        return FrameStackState(inner, frames), timestep.replace(obs=frames, final_obs=frames)

    def step(self, state: FrameStackState, action: Any) -> tuple[FrameStackState, TimeStep]:
        inner, timestep = self.env.step(state.inner, action)
        final = jax.tree.map(lambda old, new: jnp.concatenate([old[1:], new[None]]), state.frames, timestep.final_obs)
        frames = select(timestep.done, self._filled(timestep.obs), final) if self.auto_resets else final
        return FrameStackState(inner, frames), timestep.replace(obs=frames, final_obs=final)

    @property
    def observation_space(self) -> Space:
        def stacked(part: Any) -> Space:
            shape = (self.size, *part.shape)
            if isinstance(part, spaces.MultiDiscrete):
                return spaces.MultiDiscrete(np.broadcast_to(part.nvec, shape), part.start)
            return spaces.Box(part.low, part.high, shape, part.dtype)

        return self.env.observation_space.map(stacked)
