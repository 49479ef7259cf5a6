"""Collecting one update's experience, with whatever NaN an env emits kept out of it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import fenv

from .actions import ActionHead, RawAction
from .actor import Actor
from .networks import Network
from .observations import Parts

# Beyond this a value counts as infinite, since its square would overflow a normaliser's sums.
_LARGEST = 1e15


class Decision(NamedTuple):
    """What the agent saw and did at one step. `memory` is the actor's and the critic's, before the step."""

    parts: Parts
    memory: tuple[Any, Any]
    action: RawAction
    log_prob: jax.Array
    value: jax.Array


class Experience(NamedTuple):
    """`[T, N, ...]`. `final_obs` is valued inside the loop, so that it need not be stored.

    A step is `sound` if its reward and both its observations were finite. The others count for nothing.
    """

    decision: Decision
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    final_value: jax.Array
    sound: jax.Array
    success: tuple[jax.Array, jax.Array] | None
    log: dict[str, jax.Array]

    @property
    def done(self) -> jax.Array:
        return self.terminated | self.truncated


def contained(tree: Any) -> tuple[Any, jax.Array]:
    """`tree` with 0 for each NaN or infinity, and whether there was none."""
    leaves, structure = jax.tree.flatten(tree)
    sound = jnp.array(True)
    for index, leaf in enumerate(leaves):
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            finite = jnp.abs(leaf.astype(jnp.float32)) < _LARGEST
            leaves[index], sound = jnp.where(finite, leaf, 0), sound & finite.all()
    return jax.tree.unflatten(structure, leaves), sound


class _Turn(NamedTuple):
    decision: Decision
    obs_is_sound: jax.Array
    critic_memory: Any  # after the step, and before an episode's end clears it


class Explorer(fenv.Policy):
    """The agent in training. It carries both memories, which a rollout clears at either kind of episode end."""

    actor: Actor
    critic: Any
    critic_network: Network = fenv.static()

    def init(self) -> tuple[Any, Any]:
        return self.actor.init(), self.critic_network.blank_memory()

    def appraise(self, memory: Any, parts: Parts) -> tuple[Any, jax.Array]:
        memory, outputs = self.critic_network.step(self.critic, memory, self.actor.inputs(self.critic_network, parts))
        return memory, outputs[0]

    def __call__(self, carry: tuple[Any, Any], key: jax.Array, obs: Any) -> tuple[Any, _Turn]:
        parts, sound = contained(self.actor.roles.read(obs))
        actor_memory, distribution = self.actor.consider(carry[0], parts)
        critic_memory, value = self.appraise(carry[1], parts)
        action = distribution.sample(key)
        decision = Decision(parts, carry, action, distribution.log_prob(action), value)
        return (actor_memory, critic_memory), _Turn(decision, sound, critic_memory)

    def assess(self, sequence: Decision, done: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The log-probabilities, entropies and values of one env's consecutive decisions, by today's weights."""

        def unroll(network: Network, params: Any, memories: Any) -> jax.Array:
            inputs = jax.vmap(functools.partial(self.actor.inputs, network))(sequence.parts)
            return network.unroll(params, jax.tree.map(lambda memory: memory[0], memories), inputs, done)

        def judge(outputs: jax.Array, parts: Parts, action: RawAction) -> tuple[jax.Array, jax.Array]:
            distribution = self.actor.distribution(outputs, parts)
            return distribution.log_prob(action), distribution.entropy()

        outputs = unroll(self.actor.network, self.actor.params["network"], sequence.memory[0])
        log_probs, entropies = jax.vmap(judge)(outputs, sequence.parts, sequence.action)
        return log_probs, entropies, unroll(self.critic_network, self.critic, sequence.memory[1])[:, 0]


class _TakesTurns(fenv.wrappers.Wrapper):
    """Scaling and clipping belong to the env here, so that the rollout records the action as sampled."""

    head: ActionHead

    def step(self, state: Any, action: _Turn) -> tuple[Any, fenv.TimeStep]:
        # A policy that has diverged must not break a simulator that others share.
        return self.env.step(state, self.head.to_env(contained(action.decision.action)[0]))


def collect(env: fenv.Env, agent: Explorer, key: jax.Array, rollout: Any, num_steps: int) -> tuple[Any, Experience]:
    def keep(step: fenv.Steps) -> Experience:
        turn: _Turn = step.action
        (final_parts, reward), sound = contained((agent.actor.roles.read(step.final_obs), step.reward))
        return Experience(
            decision=turn.decision,
            reward=reward.astype(jnp.float32),
            terminated=step.terminated,
            truncated=step.truncated,
            final_value=agent.appraise(turn.critic_memory, final_parts)[1],
            sound=sound & turn.obs_is_sound,
            success=step.success(),
            log=_scalars(step.info.get("log")),
        )

    return fenv.continue_rollout(_TakesTurns(env, agent.actor.head), agent, key, rollout, num_steps, keep=keep)


def _scalars(log: Any) -> dict[str, jax.Array]:
    entries = log.items() if isinstance(log, dict) else ()
    return {name: value for name, value in entries if getattr(value, "shape", None) == ()}
