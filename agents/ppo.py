"""Proximal policy optimisation, with rollouts and updates in one program."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import fenv

from .actions import RawAction
from .actor import Actor
from .advantages import generalized_advantages
from .experience import EpisodeTotals, Experience, collect, follow_episodes
from .networks import apply_mlp, init_mlp
from .normalization import Normalizer
from .settings import Settings

Metrics = dict[str, jax.Array]


class TrainState(fenv.Struct):
    actor: Actor
    critic: Any
    optimizer: Any
    reward_normalizer: Normalizer
    update_count: jax.Array
    rollout: Any
    episodes: EpisodeTotals
    key: jax.Array


class _Samples(NamedTuple):
    features: jax.Array
    action: RawAction
    log_prob: jax.Array
    advantage: jax.Array
    target: jax.Array


class PPO(Settings):
    """PPO for any action space. See `Settings` for the hyperparameters."""

    def train(self, env: fenv.Env, key: jax.Array) -> tuple[TrainState, Metrics]:
        """Train from scratch. Each metric has one value per update."""
        return jax.lax.scan(lambda state, _: self.update(env, state), self.init(env, key), length=self.num_updates(env))

    def init(self, env: fenv.Env, key: jax.Array) -> TrainState:
        """Build the networks, and reset the envs."""
        _, num_envs = self.batch_shape(env)
        actor_key, critic_key, reset_key, key = jax.random.split(key, 4)
        spaces = env.observation_space, env.action_space
        actor = Actor.untrained(actor_key, *spaces, self.hidden_sizes, self.activation, self.initial_log_std)
        rollout = fenv.start_rollout(env, actor, reset_key, num_envs)
        typical = jax.vmap(actor.observation_layout.flatten)(rollout.obs).mean(axis=0)
        critic = init_mlp(critic_key, len(typical), self.hidden_sizes, 1, gain=1.0)
        return TrainState(
            actor=actor.replace(normalizer=Normalizer.centred_on(typical, self.normalize_observations)),
            critic=critic,
            optimizer=self._optimizer().init((actor.params, critic)),
            reward_normalizer=Normalizer.centred_on(jnp.zeros((), jnp.float32), self.normalize_rewards),
            update_count=jnp.zeros((), jnp.int32),
            rollout=rollout,
            episodes=EpisodeTotals.zeros(num_envs),
            key=key,
        )

    def update(self, env: fenv.Env, state: TrainState) -> tuple[TrainState, Metrics]:
        """Collect one batch of experience, and learn from it."""
        key, act_key, shuffle_key = jax.random.split(state.key, 3)
        value_of = functools.partial(self._value, state.critic)
        rollout, experience = collect(env, state.actor, value_of, act_key, state.rollout, self.num_steps)
        episodes, discounted, episode_metrics = follow_episodes(state.episodes, experience, self.gamma)
        state = state.replace(reward_normalizer=state.reward_normalizer.updated(discounted))

        progress = jnp.minimum(state.update_count.astype(jnp.float32) / float(self.num_updates(env)), 1)
        rate = (self.learning_rate * jnp.where(self.anneal_learning_rate, 1 - progress, 1)).astype(jnp.float32)
        state, loss_metrics = self._learn(state, self._samples(state, experience), rate, shuffle_key)

        # The statistics move only now, so that the update saw exactly the inputs that the rollout did.
        actor = state.actor.replace(normalizer=state.actor.normalizer.updated(experience.flat_obs))
        state = state.replace(
            actor=actor, update_count=state.update_count + 1, rollout=rollout, episodes=episodes, key=key
        )
        return state, {**episode_metrics, **loss_metrics, "learning_rate": rate}

    def policy(self, state: TrainState, deterministic: bool = True) -> fenv.Policy:
        """The policy so far. It takes raw observations, and gives actions within the env's bounds."""
        return state.actor.replace(deterministic=deterministic)

    def value(self, state: TrainState, obs: Any) -> jax.Array:
        """The critic's estimate for one raw observation, in scaled rewards if `normalize_rewards` is on."""
        return self._value(state.critic, state.actor.features(obs))

    def _value(self, critic: Any, features: jax.Array) -> jax.Array:
        return apply_mlp(critic, self.activation, features)[..., 0]

    def _optimizer(self) -> optax.GradientTransformation:
        clip = optax.clip_by_global_norm(jnp.asarray(self.max_grad_norm, jnp.float32))
        return optax.flatten(optax.chain(clip, optax.scale_by_adam(eps=1e-5)))

    def _samples(self, state: TrainState, experience: Experience) -> _Samples:
        features = jax.vmap(jax.vmap(state.actor.normalizer.standardize))(experience.flat_obs)
        values = self._value(state.critic, features)
        estimate = functools.partial(
            generalized_advantages,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            bootstrap_terminations=self.bootstrap_terminations,
        )
        rewards = state.reward_normalizer.scale(experience.reward)
        advantages = jax.vmap(estimate, in_axes=1, out_axes=1)(
            rewards, values, experience.final_value, experience.terminated, experience.truncated
        )
        samples = _Samples(features, experience.action, experience.log_prob, advantages, advantages + values)
        return jax.tree.map(lambda leaf: leaf.reshape(math.prod(leaf.shape[:2]), *leaf.shape[2:]), samples)

    def _learn(
        self, state: TrainState, samples: _Samples, rate: jax.Array, key: jax.Array
    ) -> tuple[TrainState, Metrics]:
        def descend(carry: tuple, rows: jax.Array) -> tuple[tuple, tuple[Metrics, jax.Array]]:
            params, optimizer, going = carry
            minibatch = jax.tree.map(lambda leaf: leaf[rows], samples)
            gradients, metrics = jax.grad(self._loss, has_aux=True)(params, state.actor, minibatch)
            directions, next_optimizer = self._optimizer().update(gradients, optimizer)
            next_params = jax.tree.map(lambda param, direction: param - rate * direction, params, directions)
            # Masked rather than branched, so that vmap can sweep target_kl.
            goes_on = going & ~(metrics["approx_kl"] > self.target_kl)
            keep = functools.partial(jnp.where, goes_on)
            return (*jax.tree.map(keep, (next_params, next_optimizer), (params, optimizer)), goes_on), (metrics, going)

        size = len(samples.target)
        orders = jax.vmap(lambda key: jax.random.permutation(key, size))(jax.random.split(key, self.num_epochs))
        start = (state.actor.params, state.critic), state.optimizer, jnp.array(True)
        ((params, critic), optimizer, _), (metrics, counted) = jax.lax.scan(
            descend, start, orders.reshape(self.num_epochs * self.num_minibatches, -1)
        )
        state = state.replace(actor=state.actor.replace(params=params), critic=critic, optimizer=optimizer)
        return state, {name: jnp.mean(values, where=counted) for name, values in metrics.items()}

    def _loss(self, params: tuple[Any, Any], actor: Actor, batch: _Samples) -> tuple[jax.Array, Metrics]:
        actor = actor.replace(params=params[0])

        def assess(features: jax.Array, action: RawAction) -> tuple[jax.Array, ...]:
            distribution = actor.distribution(features)
            return distribution.log_prob(action), distribution.entropy(), self._value(params[1], features)

        log_probs, entropies, values = jax.vmap(assess)(batch.features, batch.action)
        log_ratio = log_probs - batch.log_prob
        ratio = jnp.exp(log_ratio)
        advantages = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
        clipped = jnp.clip(ratio, 1 - self.clip_range, 1 + self.clip_range)
        metrics = {
            "policy_loss": -jnp.minimum(ratio * advantages, clipped * advantages).mean(),
            "value_loss": 0.5 * jnp.square(values - batch.target).mean(),
            "entropy": entropies.mean(),
            "approx_kl": (jnp.expm1(log_ratio) - log_ratio).mean(),
            "clip_fraction": jnp.mean(jnp.abs(ratio - 1) > self.clip_range, dtype=jnp.float32),
        }
        loss = metrics["policy_loss"] + self.value_coef * metrics["value_loss"]
        return loss - self.entropy_coef * metrics["entropy"], metrics
