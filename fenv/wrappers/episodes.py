"""Wrappers that decide when a native env's episodes end and restart."""

from typing import Any

import jax
import jax.numpy as jnp

from ..checks import MAX_ENVS, check_count
from ..engines import engine_states, shaped_like
from ..env import Env, StatefulWrapper, TimeStep, Wrapper, layers, read_through
from ..keys import split
from ..struct import Struct, cast_like, select, set_fields, static
from .costly import checksum, is_costly, refreshed
from .info import LAST_SUCCESS, summed_entries

# Far from the small numbers that `split` folds in, so that the share is independent of the start.
_STAGGER_STREAM = 2**31 - 1


class Start(Struct):
    """An episode's first state and observation. `source` is a checksum of the env and the key that they came from."""

    inner: Any
    obs: Any
    source: jax.Array


class AutoResetState(Struct):
    inner: Any
    key: jax.Array
    next_start: Start | None = None  # a cache, for an env whose reset is costly


class AutoReset(StatefulWrapper):
    """Start a fresh episode in the step that ends one. `final_obs` keeps the observation it ended on.

    A batch cannot branch, so a cheap `reset` is computed on every step. A costly one is computed ahead, about once an
    episode: when an env ends with no start ready, every env that lacks one gets it.
    """

    default_batch: int | None = static(default=None)

    auto_resets = True
    num_envs = read_through("default_batch")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.env.auto_resets:
            raise ValueError(f"This {type(self.env).__name__} already resets itself. Leave AutoReset out.")
        if self.default_batch is not None:
            check_count("num_envs", self.default_batch, most=MAX_ENVS)

    def staggered(self) -> Env:
        return _Staggered(self) if _time_limits(self) else self

    def reset(self, key: jax.Array) -> tuple[AutoResetState, TimeStep]:
        next_key, inner, timestep = _start(self.env, key)
        if not is_costly(lambda key: _start(self.env, key), key):
            return AutoResetState(inner, next_key), timestep
        placeholder = jax.tree.map(jnp.copy, Start(inner, timestep.obs, jnp.zeros(2, jnp.uint32)))
        return AutoResetState(inner, next_key, placeholder), timestep

    def step(self, state: AutoResetState, action: Any) -> tuple[AutoResetState, TimeStep]:
        with _full_precision():
            inner, timestep = self.env.step(state.inner, self.action_space.cast(action, "action"))
        for simulation in engine_states(inner):
            timestep = timestep.replace(truncated=timestep.truncated | simulation.diverged.any())
        if state.next_start is None:
            start = None
            next_key, first, reset = _start(self.env, state.key)
            first_obs = reset.obs
        else:
            start = _next_start(self.env, state.key, state.next_start, timestep.done)
            next_key, first, first_obs = split(state.key)[0], start.inner, start.obs
        first = _with_kept(self.env.unwrapped._kept_across_episodes, shaped_like(first, inner), inner)
        # The key moves on only at an episode's end, so the n-th start does not depend on the actions.
        inner, key, obs = select(timestep.done, (first, next_key, first_obs), (inner, state.key, timestep.obs))
        timestep = timestep.replace(obs=obs, truncated=timestep.truncated & ~timestep.terminated)
        return AutoResetState(inner, key, start), timestep


def _full_precision() -> Any:
    """By default a GPU multiplies matrices with 10 bits, which suits a network but not physics."""
    return jax.default_matmul_precision("highest")


def _start(env: Env, key: jax.Array) -> tuple[jax.Array, Any, TimeStep]:
    """The next episode's key, and this one's first state and timestep."""
    next_key, start_key = split(key)
    with _full_precision():
        return next_key, *env.reset(start_key)


@jax.jit  # so that a loop in Python compiles it once
def _next_start(env: Env, key: jax.Array, cached: Start, is_needed: jax.Array) -> Start:
    source = jnp.stack([checksum(env), checksum(key)])

    def compute() -> Start:
        _, inner, timestep = _start(env, key)
        return cast_like(Start(shaped_like(inner, cached.inner), timestep.obs, source), cached)

    return refreshed(compute, cached, jnp.any(cached.source != source), is_needed)


def _with_kept(names: tuple[str, ...], first: Any, last: Any) -> Any:
    """`first`, but with the entries of `last` that have these names."""

    def choose(path: Any, new: Any, old: Any) -> Any:
        return old if any(getattr(part, "key", None) in names for part in path) else new

    return jax.tree.map_with_path(choose, first, last) if names else first


class EpisodeWrapper(Wrapper):
    """A wrapper that works within one episode. Given an `AutoReset`, it goes just beneath it."""

    _changes = ()

    def __new__(cls, env: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(env, AutoReset):
            return env.replace(env=cls(env.env, *args, **kwargs))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        super().__post_init__()
        name = type(self).__name__
        if self.env.unwrapped.auto_resets:
            raise ValueError(
                f"{name} cannot wrap a simulator that resets itself. For a time limit or action repeat, "
                "pass max_episode_steps= or frame_skip= when you make the env."
            )
        if self.env.auto_resets:
            raise ValueError(
                f"{name} cannot wrap this {type(self.env).__name__}, because episodes restart inside it. "
                f"Apply {name} first, straight after fenv.make."
            )

    def staggered(self) -> Env:
        return _Staggered(self) if _time_limits(self) else self


class TimeLimitState(Struct):
    inner: Any
    elapsed: jax.Array


class TimeLimit(EpisodeWrapper, StatefulWrapper):
    """Truncate an episode that has not terminated after `max_episode_steps` steps.

    An inner limit still applies. To replace one, pass `max_episode_steps` to `fenv.make`.
    """

    max_episode_steps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.max_episode_steps, jax.Array):
            set_fields(self, max_episode_steps=check_count("max_episode_steps", self.max_episode_steps))

    def reset(self, key: jax.Array) -> tuple[TimeLimitState, TimeStep]:
        inner, timestep = self.env.reset(key)
        return TimeLimitState(inner, jnp.zeros((), jnp.int32)), timestep

    def step(self, state: TimeLimitState, action: Any) -> tuple[TimeLimitState, TimeStep]:
        inner, timestep = self.env.step(state.inner, action)
        elapsed = state.elapsed + 1
        truncated = (timestep.truncated | (elapsed >= self.max_episode_steps)) & ~timestep.terminated
        return TimeLimitState(inner, elapsed), timestep.replace(truncated=truncated)


class _Staggered(Wrapper):
    """Starts the time limits beneath it part-way. Auto-resets happen beneath it too, so they start at 0."""

    def staggered(self) -> Env:
        return self

    def reset(self, key: jax.Array) -> tuple[Any, TimeStep]:
        state, timestep = self.env.reset(key)
        share = jax.random.uniform(jax.random.fold_in(key, _STAGGER_STREAM))
        return _with_time_used(state, _time_limits(self.env), share), timestep


def _time_limits(env: Env) -> list[Any]:
    """The limit of every `TimeLimit` in `env`, outermost first."""
    return [layer.max_episode_steps for layer in layers(env) if isinstance(layer, TimeLimit)]


def _with_time_used(state: Any, limits: list[Any], share: jax.Array) -> Any:
    def advance(node: Any) -> Any:
        if not isinstance(node, TimeLimitState):
            return node
        elapsed = (share * jnp.asarray(limits[0], share.dtype)).astype(jnp.int32)
        return TimeLimitState(_with_time_used(node.inner, limits[1:], share), elapsed)

    return jax.tree.map(advance, state, is_leaf=lambda node: isinstance(node, TimeLimitState)) if limits else state


class ActionRepeat(EpisodeWrapper):
    """Take each action `repeats` times, or until the episode ends.

    Rewards add up over the repeats. An `info` number keeps its last value, unless `sum_info` names it, as in
    `"cost"`, `"log"` or `"log/energy"`. A flag is true if it ever was, unless `last_info` names it.

    Where there is a `success`, `info["last_success"]` holds its value on the last repeat.
    """

    repeats: int = static()
    last_info: tuple[str, ...] = static(default=())
    sum_info: tuple[str, ...] = static(default=())

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("repeats", self.repeats)
        set_fields(self, last_info=as_names(self.last_info), sum_info=as_names(self.sum_info))

    @property
    def render_fps(self) -> float:
        return self.env.render_fps / self.repeats

    def describe(self) -> dict[str, Any]:
        return with_repeats(super().describe(), self.repeats)

    def reset(self, key: jax.Array) -> tuple[Any, TimeStep]:
        return _with_last_success(*self.env.reset(key))

    def step(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        first = _with_last_success(*self.env.step(state, action))
        is_summed = summed_entries(first[1].info, self.sum_info, self.last_info)

        def repeat(so_far: tuple[Any, TimeStep], _: None) -> tuple[tuple[Any, TimeStep], None]:
            state, total = so_far
            state, timestep = _with_last_success(*self.env.step(state, action))
            info = jax.tree.map(lambda add, old, new: old + new if add else new, is_summed, total.info, timestep.info)
            timestep = timestep.replace(reward=total.reward + timestep.reward, info=info)
            return select(total.done, so_far, (state, timestep)), None

        return jax.lax.scan(repeat, first, length=self.repeats - 1)[0]


def with_repeats(description: dict[str, Any], repeats: int) -> dict[str, Any]:
    return description | {key: description[key] / repeats for key in description.keys() & {"control_hz"}}


def _with_last_success(state: Any, timestep: TimeStep) -> tuple[Any, TimeStep]:
    success = timestep.info.get("success", timestep.info.get("is_success"))
    if success is None:
        return state, timestep
    return state, timestep.replace(info={LAST_SUCCESS: success, **timestep.info})


def as_names(names: Any) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def require_auto_reset(env: Env) -> None:
    """Loops over an env that does not restart would run on past every episode's end."""
    if not isinstance(env, Env):
        raise TypeError(f"Expected a fenv.Env, got {env!r}. Build one with fenv.make or fenv.from_gymnasium.")
    if not env.auto_resets:
        raise ValueError(
            f"This {type(env).__name__} does not restart when an episode ends. Build it with fenv.make, "
            "or wrap it: fenv.wrappers.AutoReset(fenv.wrappers.TimeLimit(env, max_episode_steps))."
        )
