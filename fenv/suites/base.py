"""What the suites share: one task of another library, behind the types that a scan needs."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ..checks import is_traced, suggest
from ..env import Env, TimeStep
from ..keys import as_typed
from ..physics.numerics import physics_numerics
from ..spaces import Space, unbounded_like
from ..struct import as_arrays, cast_like, static

NO_LIMIT = 2**31 - 1


class Loaded(NamedTuple):
    """An env that neither restarts nor times out, and how its suite means it to be played."""

    env: Env
    max_episode_steps: int | None
    frame_skip: int = 1


class SuiteEnv(Env):
    """`task` is the library's own object, compared by identity. `params` are its numbers that may be traced."""

    name: str = static()
    task: Any = static()
    params: dict[str, Any]

    @abc.abstractmethod
    def start(self, key: jax.Array) -> tuple[Any, Any]:
        """The suite's first state and observation, from a typed key."""

    @abc.abstractmethod
    def advance(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        """The suite's step. It may change the containers of `state` in place."""

    def default_params(self) -> Mapping[str, Any]:
        """All that `replace` can set."""
        return {}

    def _setting(self, name: str) -> Any:
        values = {**self.default_params(), **self.params}
        if name not in values:
            raise AttributeError(f"{self.name} has no parameter {name!r}.{suggest(name, values)}")
        return values[name]

    def replace(self, **changes: Any) -> Self:
        defaults = self.default_params()
        if unknown := sorted(set(changes) - set(defaults)):
            known = f"Its parameters are {sorted(defaults)}" if defaults else "It has none"
            raise TypeError(
                f"{self.name} has no parameter {unknown[0]!r} that can change.{suggest(unknown[0], defaults)} "
                f"{known}. Give other settings to fenv.make."
            )
        checked = {name: _as_param(name, value, defaults[name]) for name, value in changes.items()}
        return super().replace(params=self.params | checked)

    @property
    def observation_space(self) -> Space:
        # Several suites declare bounds and dtypes that their own observations break.
        return unbounded_like(jax.eval_shape(_start, self, jax.random.key(0))[1])

    def reset(self, key: jax.Array) -> tuple[Any, TimeStep]:
        return _reset(self, as_typed(key))

    def step(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        return _step(self, state, self.action_space.cast(action, "action"))


def _as_param(name: str, value: Any, default: Any) -> Any:
    """`value` in the type of `default`, so that it needs no new compilation."""
    like = np.asarray(default)
    given = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    is_number = given.dtype.kind in "biuf" and given.shape == like.shape
    if not (is_number and (is_traced(value) or like.dtype.kind == "f" or np.all(given == given.astype(like.dtype)))):
        kind = {"b": "True or False", "f": "a number"}.get(like.dtype.kind, "a whole number")
        wanted = f"an array of shape {like.shape}, each element {kind}" if like.shape else kind
        raise TypeError(f"{name} is {value!r}, but must be {wanted}.")
    if isinstance(default, bool | int | float) and not is_traced(value):
        return type(default)(given)
    return given.astype(jax.dtypes.canonicalize_dtype(like.dtype))


# Under jit a suite is traced once, not once for each use, and gets its own copy of every dict in the state.
@jax.jit
def _start(env: SuiteEnv, key: jax.Array) -> tuple[Any, Any]:
    with physics_numerics():
        return as_arrays(env.start(key))


@jax.jit
def _advance(env: SuiteEnv, state: Any, action: Any) -> tuple[Any, TimeStep]:
    with physics_numerics():
        return env.advance(state, action)


@jax.jit
def _reset(env: SuiteEnv, key: jax.Array) -> tuple[Any, TimeStep]:
    """A suite may start a float at the integer 0, and report `info` only from its step."""
    state, obs = _start(env, key)
    later_state, later = jax.eval_shape(_advance, env, state, jax.eval_shape(env.action_space.sample, key))
    info = jax.tree.map(jnp.zeros_like, later.info)
    return cast_like(state, later_state), TimeStep.of(obs, info=info)


@jax.jit
def _step(env: SuiteEnv, state: Any, action: Any) -> tuple[Any, TimeStep]:
    next_state, timestep = _advance(env, state, action)
    obs = env.observation_space.cast(timestep.obs, "observation")
    return cast_like(next_state, state), timestep.replace(obs=obs, final_obs=obs)


def info_of(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """A suite's metrics, where PPO logs them and evaluation finds success."""
    info: dict[str, Any] = {"log": dict(metrics)} if metrics else {}
    flags = [metrics[name] for name in ("success", "is_success", "reward/success") if name in metrics]
    return info | ({"success": jnp.asarray(flags[0]) > 0} if flags else {})
