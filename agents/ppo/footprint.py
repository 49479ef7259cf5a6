"""How much memory training takes, worked out from shapes before anything is allocated."""

import contextlib
import math
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import fenv

from .experience import Explorer
from .settings import Settings

# Rewards, flags, advantages, episode totals and the like.
_BOOKKEEPING_BYTES = 52
# Weights, gradients, Adam's two moments, and their successors.
_WEIGHT_COPIES = 8


def estimate(settings: Settings, env: fenv.Env, num_envs: int, key: Any = None) -> dict[str, int]:
    """Bytes by purpose. Only the kind of `key` matters."""
    samples, length = settings.num_steps * num_envs, settings.steps_per_sequence
    key = jax.eval_shape(jax.random.key, 0) if key is None else key
    agent = jax.eval_shape(lambda key: Explorer.untrained(settings, env, key, key), key)
    env_state, timestep = jax.eval_shape(lambda key: env.reset(key), key)
    decision = jax.eval_shape(lambda agent, key, obs: agent(agent.init(), key, obs)[1][0], agent, key, timestep.obs)

    def kept_for_gradient(agent: Explorer, minibatch: Any) -> Any:
        return jax.vjp(lambda params: agent.with_params(params).assess(minibatch, jnp.zeros(rows, bool)), agent.params)[
            1
        ]

    final_parts = 0 if agent.appraises_each_step else _size([decision.parts[n] for n in agent.critic_network.inputs])
    rows = samples // settings.num_minibatches // length, length
    minibatch = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*rows, *leaf.shape), leaf.dtype), decision)
    return {
        "the rollout": samples * (_size(decision) + final_parts + _BOOKKEEPING_BYTES + 12 * settings.num_epochs),
        "a minibatch's activations": _size(jax.eval_shape(kept_for_gradient, agent, minibatch)),
        "the weights": _WEIGHT_COPIES * _size(agent.params),
        "the envs": num_envs * _size((env_state, timestep)),
    }


def _size(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def capacity() -> float:
    """The bytes that JAX's default device holds."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))  # a container's share
    return min(limits)


def check_fits(needs: dict[str, int], more_advice: str = "") -> None:
    if (needed := sum(needs.values())) > (available := capacity()):
        shares = ", ".join(f"{size / 2**30:.1f} for {purpose}" for purpose, size in needs.items())
        raise MemoryError(
            f"Training needs about {needed / 2**30:.1f} GiB ({shares}), but the device has {available / 2**30:.1f}. "
            "Lower num_envs or num_steps to shrink the rollout, or raise num_minibatches to shrink the activations."
            + more_advice
        )
