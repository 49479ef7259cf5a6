"""Collecting one update's experience, with whatever NaN an env emits kept out of it."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

import fenv

from ..policy.actions import ActionHead, RawAction
from ..policy.actor import Actor
from ..policy.networks import Network
from ..policy.observations import Parts
from .settings import Settings

# Beyond this a value counts as infinite, since its square would overflow a normaliser's sums.
_LARGEST = 1e15
# The steps that the critic values at once. A CPU keeps so many in its cache; an accelerator wants them large.
_CPU_ROWS, _ACCELERATOR_ROWS = 512, 2**16


class Decision(NamedTuple):
    """What the agent saw and did at one step. `memory` is the actor's and the critic's, before the step."""

    parts: Parts
    memory: tuple[Any, Any]
    action: RawAction
    log_prob: jax.Array
    value: Any


class Experience(NamedTuple):
    """`[T, N, ...]`. Of `final_obs`, only the value is kept.

    A step is `sound` if its reward and both its observations were finite. The others count for nothing.
    """

    decision: Decision
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    final_value: Any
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

    @classmethod
    def untrained(cls, settings: Settings, env: fenv.Env, actor_key: jax.Array, critic_key: jax.Array) -> Self:
        actor = settings.untrained_actor(actor_key, env.observation_space, env.action_space)
        critic_network = settings.network(actor.roles.critic, settings.critic_encoder, outputs=1, gain=1.0)
        return cls(actor, actor.init_network(critic_network, critic_key), critic_network)

    def init(self) -> tuple[Any, Any]:
        return self.actor.init(), self.critic_network.blank_memory()

    @property
    def params(self) -> tuple[Any, Any]:
        return self.actor.params, self.critic

    def with_params(self, params: tuple[Any, Any]) -> "Explorer":
        return self.replace(actor=self.actor.replace(params=params[0]), critic=params[1])

    @property
    def appraises_each_step(self) -> bool:
        """A plain critic is faster on a whole rollout afterwards. That would store each image twice."""
        sees_images = any(part.is_image for part in self.actor.roles.named(self.critic_network.inputs))
        return bool(self.critic_network.memory_size) or sees_images

    def appraise(self, memory: Any, parts: Parts) -> tuple[Any, jax.Array]:
        memory, outputs = self.critic_network.step(self.critic, memory, self.actor.inputs(self.critic_network, parts))
        return memory, outputs[0]

    def __call__(self, carry: tuple[Any, Any], key: jax.Array, obs: Any) -> tuple[Any, _Turn]:
        parts, sound = contained(self.actor.roles.read(obs))
        actor_memory, distribution = self.actor.consider(carry[0], parts)
        critic_memory, value = self.appraise(carry[1], parts) if self.appraises_each_step else ((), None)
        action = distribution.sample(key)
        decision = Decision(parts, carry, action, distribution.log_prob(action), value)
        return (actor_memory, critic_memory), _Turn(decision, sound, critic_memory)

    def assess(self, sequence: Decision, done: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The log-probabilities, entropies and values of a minibatch's decisions, by today's weights.

        With a memory they are `[sequences, steps]`. Without one they have one axis, since XLA transposes
        the activations of a product that has more.
        """
        if done.ndim == 2:
            return jax.vmap(self.assess)(sequence, done)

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
    def keep(step: fenv.Steps) -> tuple[Experience, Parts]:
        turn: _Turn = step.action
        (final_parts, reward), sound = contained((agent.actor.roles.read(step.final_obs), step.reward))
        final_value = agent.appraise(turn.critic_memory, final_parts)[1] if agent.appraises_each_step else None
        experience = Experience(
            decision=turn.decision,
            reward=reward.astype(jnp.float32),
            terminated=step.terminated,
            truncated=step.truncated,
            final_value=final_value,
            sound=sound & turn.obs_is_sound,
            success=step.success(),
            log=_scalars(step.info.get("log")),
        )
        return experience, {name: final_parts[name] for name in agent.critic_network.inputs if final_value is None}

    env = _TakesTurns(env, agent.actor.head)
    rollout, (experience, final_parts) = fenv.continue_rollout(env, agent, key, rollout, num_steps, keep=keep)
    return rollout, experience if agent.appraises_each_step else _appraised(agent, experience, final_parts)


def _appraised(agent: Explorer, experience: Experience, final_parts: Parts) -> Experience:
    """Fill in the values, a few steps at a time, so that the activations stay small."""
    num_steps, num_envs = experience.reward.shape
    most = _CPU_ROWS if jax.default_backend() == "cpu" else _ACCELERATOR_ROWS
    together = max(n for n in range(1, num_steps + 1) if num_steps % n == 0 and (n == 1 or n * num_envs <= most))

    def appraise(pieces: tuple[Parts, Parts]) -> jax.Array:
        rows = jax.tree.map(lambda *pair: jnp.concatenate(pair), *pieces)
        return jax.vmap(lambda parts: agent.appraise((), parts)[1])(rows)

    both = {name: experience.decision.parts[name] for name in final_parts}, final_parts
    pieces = jax.tree.map(lambda leaf: leaf.reshape(num_steps // together, together * num_envs, *leaf.shape[2:]), both)
    values, final_values = (
        half.reshape(num_steps, num_envs) for half in jnp.split(jax.lax.map(appraise, pieces), 2, 1)
    )
    return experience._replace(decision=experience.decision._replace(value=values), final_value=final_values)


def _scalars(log: Any) -> dict[str, jax.Array]:
    entries = log.items() if isinstance(log, dict) else ()
    return {name: value for name, value in entries if getattr(value, "shape", None) == ()}
