"""Running a policy in a batch of envs, as one scan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .checks import MAX_ENVS, check_count
from .env import Env
from .keys import split
from .policy import Policy, require_policy
from .struct import Struct, as_arrays, field_names, select
from .wrappers.episodes import as_names, require_auto_reset
from .wrappers.info import LAST_SUCCESS


class Steps(Struct):
    """Transitions, as `[num_steps, num_envs, ...]`.

    `obs[t]` is what `action[t]` was chosen on, and `extras[t]` is what the policy returned beside the action, if
    anything. The other fields are those of the `TimeStep` that followed.
    """

    obs: Any
    action: Any
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    final_obs: Any
    info: dict[str, Any]
    extras: Any = None

    @property
    def done(self) -> jax.Array:
        return self.terminated | self.truncated

    def success(self) -> tuple[jax.Array, jax.Array] | None:
        """Whether the task was achieved during each step, and as it ended. They differ only under frame skip."""
        if "success" not in self.info:
            return None
        flags = self.info["success"], self.info.get(LAST_SUCCESS, self.info["success"])
        during, after = (flag.astype(bool).reshape(*self.reward.shape, -1).all(axis=-1) for flag in flags)
        return during, after

    def score(self) -> tuple[jax.Array, jax.Array]:
        """The reward and the episode's end without training aids, such as clipped rewards or an end at each life."""
        is_over = self.info["game_over"].astype(bool) | self.truncated if "game_over" in self.info else self.done
        return self.info.get("raw_reward", self.reward).astype(jnp.float32), is_over

    def log(self) -> dict[str, jax.Array]:
        """The scalars in `info["log"]`, such as the terms of the reward. NaN is a step without a value."""
        entries = self.info["log"].items() if isinstance(self.info.get("log"), dict) else ()
        return {name: value for name, value in entries if getattr(value, "shape", None) == self.reward.shape}


class RolloutState(Struct):
    """Where a batch of envs stands between two rollouts."""

    env_state: Any
    obs: Any
    carry: Any


Keep = Sequence[str] | Callable[[Steps], Any] | None


def rollout(
    env: Env, policy: Policy, key: jax.Array, num_envs: int | None = None, num_steps: int = 128, *, keep: Keep = None
) -> Any:
    """Reset `num_envs` envs, run `policy` in them for `num_steps` steps, and return the `Steps`.

    `num_envs` defaults to the env's own, or 1. `keep` saves memory: it lists the fields to store, or is
    a function of one env's single step whose results are stacked instead.
    """
    start_key, act_key = split(key)
    state = start_rollout(env, policy, start_key, num_envs)
    return continue_rollout(env, policy, act_key, state, num_steps, keep=keep)[1]


def start_rollout(env: Env, policy: Policy, key: jax.Array, num_envs: int | None = None) -> RolloutState:
    """Reset a batch of envs, ready for `continue_rollout`."""
    require_auto_reset(env)
    require_policy(policy)
    num_envs = check_count("num_envs", (env.num_envs or 1) if num_envs is None else num_envs, most=MAX_ENVS)

    def start(key: jax.Array) -> RolloutState:
        env_state, timestep = env.reset(key)
        return RolloutState(env_state, timestep.obs, as_arrays(policy.init()))

    # An observation is often an array of the state too, and jit cannot donate one buffer twice.
    return jax.tree.map(jnp.copy, jax.vmap(start)(split(key, num_envs)))


def continue_rollout(
    env: Env, policy: Policy, key: jax.Array, state: RolloutState, num_steps: int, *, keep: Keep = None
) -> tuple[RolloutState, Any]:
    """Like `rollout`, but go on from `state`, and return the state reached as well."""
    record = keep if callable(keep) else _keeping(keep)

    def step(state: RolloutState, key: jax.Array) -> tuple[RolloutState, Any]:
        state, transition = _act(env, policy, state, key)
        return state, record(transition)

    keys = split(key, (check_count("num_steps", num_steps), _batch_size(state)))
    return jax.lax.scan(jax.vmap(step), state, keys)


def step_batch(env: Env, policy: Policy, state: RolloutState, key: jax.Array) -> tuple[RolloutState, Steps, jax.Array]:
    """One step of every env, and the key for the next."""
    keys = split(key, 1 + _batch_size(state))
    state, transition = jax.vmap(functools.partial(_act, env, policy))(state, keys[1:])
    return state, transition, keys[0]


def _act(env: Env, policy: Policy, state: RolloutState, key: jax.Array) -> tuple[RolloutState, Steps]:
    """One env's step under `policy`."""
    carry, action, *extras = policy(state.carry, key, state.obs)
    env_state, ts = env.step(state.env_state, action)
    transition = Steps(state.obs, action, ts.reward, ts.terminated, ts.truncated, ts.final_obs, ts.info, *extras)
    return RolloutState(env_state, ts.obs, select(ts.done, policy.init(), carry)), transition


def _batch_size(state: RolloutState) -> int:
    return len(jax.tree.leaves(state)[0])


def _keeping(names: Sequence[str] | None) -> Callable[[Steps], Steps]:
    fields = field_names(Steps)
    kept = set(fields if names is None else as_names(names))
    if unknown := sorted(kept - {*fields, "done"}):
        raise ValueError(f"keep names {unknown}, but the fields of a rollout are {fields}.")
    if "done" in kept:
        kept |= {"terminated", "truncated"}
    return lambda step: step.replace(**dict.fromkeys(set(fields) - kept))
