"""Any env with gymnax's interface, old or new, such as Craftax. gymnax itself need not be installed."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import spaces
from ..env import TimeStep
from ..physics.numerics import physics_numerics
from ..struct import Struct, partition
from .base import NO_LIMIT, Loaded, SuiteEnv, info_of
from .layers import check_single_agent, copy_of, layers, rebuilt

_LIMITS = ("max_steps_in_episode", "max_timesteps")
_SAID_ELSEWHERE = ("discount", "terminated", "truncated", "final_observation")


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """`stepper` is `env` without its auto-reset, and `limit` names the parameter that is its time limit."""

    env: Any
    defaults: Any
    stepper: Any = None
    limit: str | None = _LIMITS[0]


class GymnaxState(Struct):
    inner: Any
    key: jax.Array


class GymnaxLike(SuiteEnv):
    def default_params(self) -> Mapping[str, Any]:
        """Those that are plain numbers or arrays. A default such as `speed: float = 1` becomes a float."""
        defaults = self.task.defaults
        leaves = {}
        for field in dataclasses.fields(defaults) if hasattr(defaults, "replace") else ():
            value = getattr(defaults, field.name)
            is_leaf = field.metadata.get("pytree_node", True) and field.name != self.task.limit
            if is_leaf and isinstance(value, int | float | np.ndarray | jax.Array):
                leaves[field.name] = float(value) if field.type is float and isinstance(value, int) else value
        return leaves

    def _suite_params(self) -> Any:
        return self.task.defaults.replace(**self.params) if self.params else self.task.defaults

    @property
    def observation_space(self) -> spaces.Space:
        declared = self.task.env.observation_space(self.task.defaults)
        return _convert(declared) if type(declared).__name__ == "Discrete" else super().observation_space

    @property
    def action_space(self) -> spaces.Space:
        with jax.ensure_compile_time_eval():
            return _convert(self.task.env.action_space(self._suite_params()))

    def start(self, key: jax.Array) -> tuple[GymnaxState, Any]:
        key, start_key = jax.random.split(key)
        obs, inner = self.task.env.reset(start_key, self._suite_params())
        return GymnaxState(inner, key), obs

    def advance(self, state: GymnaxState, action: Any) -> tuple[GymnaxState, TimeStep]:
        key, step_key = jax.random.split(state.key)
        inner, timestep = self._transition(step_key, state.inner, action, self._suite_params())
        return GymnaxState(inner, key), timestep

    def _transition(self, key: jax.Array, state: Any, action: Any, params: Any) -> tuple[Any, TimeStep]:
        step = functools.partial(self.task.stepper.step, key, state, action)
        obs, state, reward, *flags, info = step(params)
        if self.task.limit:  # One flag may mean either kind of end. Only the task's own still comes without a limit.
            flags = [*map(jnp.logical_and, flags, step(with_limit(params, self.task.limit, NO_LIMIT))[3:-1])]
        return state, timestep_of(obs, reward, flags[0], jnp.any(jnp.array(flags)), info)


def timestep_of(obs: Any, reward: Any, terminated: Any, truncated: Any, info: Mapping[str, Any]) -> TimeStep:
    reward, terminated, truncated = (jnp.reshape(value, ()) for value in (reward, terminated, truncated))
    _, metrics = partition(info, _SAID_ELSEWHERE)
    return TimeStep.of(obs, reward, terminated, jnp.logical_and(truncated, ~terminated.astype(bool)), info_of(metrics))


def _convert(space: Any) -> spaces.Space:
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if hasattr(space, "low"):
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if isinstance(space.spaces, Mapping):
        return spaces.Dict({name: _convert(part) for name, part in space.spaces.items()})
    return spaces.Tuple(map(_convert, space.spaces))


def with_limit(params: Any, name: str | None, limit: int | None) -> Any:
    """The time limit keeps its type, which some tasks' arrays take."""
    return params.replace(**{name: type(getattr(params, name))(limit)}) if name and limit else params


def _without_auto_reset(env: Any, reached: list[Any]) -> Any:
    """A copy whose `step` "resets" to the state that it has just reached, so wrappers see the final observation."""
    twin = copy_of(env)

    def step_env(*arguments: Any, **keywords: Any) -> Any:
        reached[:] = [None, type(env).step_env(twin, *arguments, **keywords)]  # the first stays, as a trace of the call
        return reached[1]

    vars(twin).update(step_env=step_env, reset_env=lambda *_, **__: reached.pop(1)[:2])
    return twin


def _stepper(env: Any, params: Any) -> Any:
    """`env` without the auto-reset, which is in the outermost layer whose own `step_env` a step calls."""

    def step(stepper: Any, key: jax.Array) -> Any:
        action = _convert(space).sample(key)
        return stepper.step(key, env.reset(key, params)[1], action, params)

    space = env.action_space(params)
    for layer in (layer for layer in layers(env) if hasattr(type(layer), "step_env")):
        reached: list[Any] = []
        stepper = rebuilt(env, functools.partial(_without_auto_reset, reached=reached), at=layer)
        with physics_numerics():
            jax.eval_shape(functools.partial(step, stepper), jax.random.key(0))
        if reached:
            return stepper
    raise ValueError(
        f"{type(env).__name__}.step reaches no step_env that fenv can find, so final observations would be lost. "
        "A wrapper must keep its env in the attribute _env."
    )


def adopt(env: Any, params: Any, max_episode_steps: int | None) -> Loaded:
    check_single_agent(env, "from_gymnax", ("step_env", "reset_env", "action_space"))
    params = env.default_params if params is None else params
    name = next((name for name in _LIMITS if hasattr(params, name)), None)
    params = with_limit(params, name, max_episode_steps)
    task = Task(env, params, _stepper(env, params), name)
    limit = max_episode_steps or (name and int(getattr(params, name)))
    return Loaded(GymnaxLike(type(env).__name__, task, {}), limit or None)
