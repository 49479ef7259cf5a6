"""PPO's loss, and the gradient steps of one update."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from ..reductions import AxisName, total
from .experience import Explorer
from .minibatches import Samples
from .rates import adapted_scale
from .settings import Settings

Metrics = dict[str, jax.Array]
_TERMS = ("approx_kl", "clip_fraction", "entropy", "policy_loss", "value_loss")


class Learner(NamedTuple):
    """What gradient steps change."""

    agent: Explorer
    optimizer: Any
    rate_scale: jax.Array


class _Statistics(NamedTuple):
    """Of a minibatch's sound samples, on all devices: their number, and their advantages' mean and deviation."""

    size: jax.Array
    mean: jax.Array
    deviation: jax.Array


def optimizer(settings: Settings) -> optax.GradientTransformation:
    """It takes all the weights as one vector, so a step is a few kernels however many layers there are."""
    clip = optax.clip_by_global_norm(jnp.asarray(settings.max_grad_norm, jnp.float32))
    return optax.chain(clip, optax.scale_by_adam(eps=1e-5))


def descend(
    settings: Settings, learner: Learner, samples: Samples, rows: jax.Array, rate: jax.Array, axis_name: AxisName
) -> tuple[Learner, Metrics]:
    """One gradient step on each minibatch of `rows`. A step that gives a NaN or an infinity is dropped."""
    weights, as_params = ravel_pytree(learner.agent.params)
    rate = rate.astype(jnp.float32)

    def step(carry: tuple, minibatch: tuple) -> tuple[tuple, jax.Array]:
        (weights, moments, scale), going = carry
        rows, statistics, is_first = minibatch
        batch = jax.tree.map(
            lambda leaf: leaf.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False), samples
        )
        loss = lambda params: _loss(settings, learner.agent.with_params(params), batch, statistics)  # noqa: E731
        gradients, terms = jax.grad(loss, has_aux=True)(as_params(weights))
        gradients, terms = total((ravel_pytree(gradients)[0], terms), axis_name)
        directions, next_moments = optimizer(settings).update(gradients, moments)
        kl = terms[_TERMS.index("approx_kl")]
        # The first minibatch meets the policy that collected it, so its KL says nothing.
        next_scale = jnp.where(is_first, scale, adapted_scale(settings, scale, kl))
        next_weights = weights - rate * next_scale * directions
        # Masked rather than branched, so that vmap can sweep target_kl.
        goes_on, finite = going & ~(kl > settings.target_kl), jnp.isfinite(next_weights @ next_weights)
        keep = functools.partial(jnp.where, goes_on & finite)
        learnt = jax.tree.map(keep, (next_weights, next_moments, next_scale), carry[0])
        return (learnt, goes_on), jnp.append(terms, jnp.array([going, goes_on & ~finite], jnp.float32))

    start = (weights, learner.optimizer, learner.rate_scale), jnp.array(True)
    minibatches = rows, _statistics(samples, rows.reshape(len(rows), -1), axis_name), jnp.arange(len(rows)) == 0
    ((weights, moments, scale), _), log = jax.lax.scan(step, start, minibatches)
    *sums, counted, dropped = jnp.sum(log, axis=0, where=log[:, -2:-1] > 0)
    metrics = {name: value / counted for name, value in zip(_TERMS, sums, strict=True)}
    metrics |= {"learning_rate": rate * scale, "nonfinite_gradients": dropped.astype(jnp.int32)}
    return Learner(learner.agent.with_params(as_params(weights)), moments, scale), metrics


def _statistics(samples: Samples, rows: jax.Array, axis_name: AxisName) -> _Statistics:
    """For all minibatches at once, which keeps these sums out of the loop."""
    advantages, sound = samples.advantage[rows], samples.sound[rows]
    size, sums = total((sound.sum(1, dtype=jnp.float32), advantages.sum(1, where=sound)), axis_name)
    size = jnp.maximum(size, 1)
    squares = total(jnp.square(advantages - (sums / size)[:, None]).sum(1, where=sound), axis_name)
    return _Statistics(size, sums / size, jnp.sqrt(squares / size))


def _loss(settings: Settings, agent: Explorer, batch: Samples, statistics: _Statistics) -> tuple[jax.Array, jax.Array]:
    """This device's share of the loss and of `_TERMS`. The shares add up to means over the sound steps."""
    advantages = (batch.advantage - statistics.mean) / (statistics.deviation + 1e-8)
    log_probs, entropies, values = agent.assess(batch.decision, batch.done)
    log_ratio = jnp.where(batch.sound, log_probs - batch.decision.log_prob, 0)
    ratio = jnp.exp(log_ratio)
    clipped = jax.lax.stop_gradient(jnp.clip(ratio, 1 - settings.clip_range, 1 + settings.clip_range))
    terms = {
        "policy_loss": -jnp.where(clipped * advantages < ratio * advantages, clipped, ratio) * advantages,
        "value_loss": 0.5 * jnp.square(values - (batch.decision.value + batch.advantage)),
        "entropy": entropies,
        "approx_kl": jnp.expm1(log_ratio) - log_ratio,
        "clip_fraction": (clipped != ratio).astype(jnp.float32),
    }

    def share(values: jax.Array) -> jax.Array:
        return jnp.sum(values, where=batch.sound, dtype=jnp.float32) / statistics.size

    loss = terms["policy_loss"] + settings.value_coef * terms["value_loss"] - settings.entropy_coef * terms["entropy"]
    return share(loss), jax.vmap(share)(jax.lax.stop_gradient(jnp.stack([terms[name] for name in _TERMS])))
