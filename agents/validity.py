"""What counts as a valid step. Training and evaluation share this one rule."""

from typing import Any

import jax
import jax.numpy as jnp

import fenv
from fenv.spaces import Space

from .networks.actor import actor_in
from .networks.normalization import HUGE
from .networks.observations import parts_of


def replace_invalid(values: Any, space: Space, checked: set[str] | None = None) -> tuple[Any, jax.Array]:
    """`values` with invalid numbers replaced, and whether the `checked` parts had none.

    NaN is invalid. So is an infinite or huge number, unless the space allows it, as a range sensor's may.
    """
    leaves, structure = jax.tree.flatten(values)
    valid = jnp.array(True)
    for index, (part, box) in enumerate(zip(parts_of(space), jax.tree.leaves(space.tree()), strict=True)):
        if jnp.issubdtype(jnp.result_type(leaves[index]), jnp.floating) and jnp.issubdtype(box.dtype, jnp.floating):
            value = jnp.asarray(leaves[index])
            is_fine = (jnp.abs(value.astype(jnp.float32)) < HUGE) | ((box.low <= value) & (value <= box.high))
            leaves[index] = jnp.where(is_fine, value, jnp.clip(0, box.low, box.high).astype(value.dtype))
            valid &= is_fine.all() if checked is None or part.name in checked else True
    return jax.tree.unflatten(structure, leaves), valid


def checked_step(step: fenv.Steps, space: Space, policy: Any) -> tuple[fenv.Steps, jax.Array]:
    """`step` with invalid numbers replaced, and whether it was valid. Parts that no network reads do not matter."""
    read = {part.name for part in actor.roles.parts} if (actor := actor_in(policy)) else None
    obs, obs_is_valid = replace_invalid(step.obs, space, read)
    final_obs, final_is_valid = replace_invalid(step.final_obs, space, read)
    reward = step.reward.astype(jnp.float32)
    reward_is_valid = (jnp.abs(reward) < HUGE) & (jnp.abs(step.score()[0]) < HUGE)
    step = step.replace(obs=obs, final_obs=final_obs, reward=jnp.where(reward_is_valid, reward, 0))
    return step, obs_is_valid & final_is_valid & reward_is_valid


class Guarded(fenv.Policy):
    """Keeps NaN from an env out of the policy, and NaN from the policy out of a simulator that others may share."""

    policy: fenv.Policy
    env: fenv.Env

    def init(self) -> Any:
        return self.policy.init()

    def __call__(self, carry: Any, key: jax.Array, obs: Any) -> tuple[Any, ...]:
        carry, action, *extras = self.policy(carry, key, replace_invalid(obs, self.env.observation_space)[0])
        space = self.env.action_space
        return carry, replace_invalid(space.cast(action, "action"), space)[0], *extras
