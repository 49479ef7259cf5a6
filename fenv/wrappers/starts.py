"""Wrappers that change how a native env's episodes begin."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ..checks import MAX_ENVS, check_count, is_traced
from ..env import Env, TimeStep
from ..keys import as_typed, is_typed, split
from ..spaces import Box
from ..struct import Struct, as_arrays, as_pytree_function, set_fields
from .episodes import EpisodeWrapper
from .info import PHYSICS


class PhysicsState(Struct):
    inner: Any
    physics: dict[str, jax.Array]


class RandomizePhysics(EpisodeWrapper):
    """Draw some of the env's fields anew for every episode. `info["physics"]` holds the values in force.

    `physics` maps field names to `(low, high)` for uniform draws, or is a function from a key to
    a dict of values.

    The spaces stay those of the original physics.
    """

    physics: Mapping[str, tuple[Any, Any]] | Callable[[jax.Array], dict[str, Any]]

    def __post_init__(self) -> None:
        super().__post_init__()
        if callable(self.physics):
            set_fields(self, physics=as_pytree_function(self.physics))
            return
        if not isinstance(self.physics, Mapping):
            raise TypeError(f"physics is {self.physics!r}, but must be a dict of (low, high) pairs, or a function.")
        for name, bounds in self.physics.items():
            if not isinstance(bounds, tuple | list) or len(bounds) != 2:
                raise ValueError(f"The range of {name} is {bounds!r}, but must be a pair (low, high).")
        for end in ("low", "high"):  # so that it fails early
            self.env.replace(**{name: getattr(_between(*bounds), end) for name, bounds in self.physics.items()})

    def replace(self, **changes: Any) -> Self:
        if redrawn := sorted(set(changes) & set(jax.eval_shape(self._draw, jax.random.key(0)))):
            raise ValueError(
                f"{redrawn[0]} is redrawn every episode, so a new value would do nothing. Change `physics`."
            )
        return super().replace(**changes)

    def _setting(self, name: str) -> Any:
        if name in jax.eval_shape(self._draw, jax.random.key(0)):
            raise AttributeError(f"{name} is redrawn every episode. Its value is in info[{PHYSICS!r}].")
        return super()._setting(name)

    def _draw(self, key: jax.Array) -> dict[str, jax.Array]:
        if callable(self.physics):
            return as_arrays(self.physics(key))
        ranges = zip(sorted(self.physics.items()), split(key, len(self.physics)), strict=True)
        return {name: _between(*bounds).sample(draw_key) for (name, bounds), draw_key in ranges}

    def reset(self, key: jax.Array) -> tuple[PhysicsState, TimeStep]:
        physics_key, start_key = split(key)
        physics = self._draw(physics_key)
        return _report(physics, *self.env.replace(**physics).reset(start_key))

    def step(self, state: PhysicsState, action: Any) -> tuple[PhysicsState, TimeStep]:
        return _report(state.physics, *self.env.replace(**state.physics).step(state.inner, action))

    def render(self, state: PhysicsState) -> jax.Array:
        return self.env.replace(**state.physics).render(state.inner)


def _between(one: Any, other: Any) -> Box:
    """In either order, since `(0.8 * x, 1.2 * x)` has its larger bound first where x is negative."""
    numpy = jnp if is_traced(one, other) else np
    one, other = numpy.asarray(one, np.float32), numpy.asarray(other, np.float32)
    return Box(numpy.minimum(one, other), numpy.maximum(one, other))


def _report(physics: dict[str, jax.Array], inner: Any, timestep: TimeStep) -> tuple[PhysicsState, TimeStep]:
    in_force = {**physics, **timestep.info.get(PHYSICS, {})}
    return PhysicsState(inner, physics), timestep.replace(info={**timestep.info, PHYSICS: in_force})


class StartPool(EpisodeWrapper):
    """Compute `size` starts once, and begin every episode from a random one of them.

    This helps where a reset costs about as much as a whole episode.
    Random keys in the state are drawn anew, so two episodes from one start still meet different noise.

    The starts keep the physics that they were computed with.
    """

    starts: tuple[Any, TimeStep]

    def __init__(self, env: Env, key: jax.Array | None = None, size: int = 1024, *, starts: Any = None):
        set_fields(self, env=env, starts=starts)
        self.__post_init__()
        if starts is None:
            if key is None:
                raise TypeError("StartPool needs a key to draw its starts: StartPool(env, key, size).")
            keys = jax.random.split(as_typed(key), check_count("size", size, most=MAX_ENVS))
            set_fields(self, starts=jax.jit(jax.vmap(env.reset))(keys))

    def reset(self, key: jax.Array) -> tuple[Any, TimeStep]:
        choice_key, noise_key = jax.random.split(as_typed(key))
        index = jax.random.randint(choice_key, (), 0, len(self.starts[1].reward))
        state, timestep = jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], self.starts)
        # Only typed keys can be told from other integers in a state.
        leaves, structure = jax.tree.flatten(state)
        leaves = [
            jax.random.split(jax.random.fold_in(noise_key, place), leaf.shape) if is_typed(leaf) else leaf
            for place, leaf in enumerate(leaves)
        ]
        return jax.tree.unflatten(structure, leaves), timestep
