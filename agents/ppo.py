"""Proximal policy optimisation, with rollouts and updates in one program."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import fenv

from . import footprint
from .actor import Actor
from .advantages import generalized_advantages
from .episodes import EpisodeTotals, follow_episodes
from .experience import Decision, Experience, Explorer, collect, contained
from .networks import Network
from .normalization import Normalizer
from .rates import adapted_scale, annealing
from .reductions import AxisName, mean_where, num_devices, own_key, total
from .settings import Settings

Metrics = dict[str, jax.Array]


class TrainState(fenv.Struct):
    """`rollout` and `episodes` have a row for each env. The rest is what was learnt."""

    actor: Actor
    critic: Any
    optimizer: Any
    reward_normalizer: Normalizer
    rate_scale: jax.Array
    update_count: jax.Array
    rollout: Any
    episodes: EpisodeTotals
    key: jax.Array
    critic_network: Network = fenv.static()

    @property
    def agent(self) -> Explorer:
        return Explorer(self.actor, self.critic, self.critic_network)

    @property
    def params(self) -> tuple[Any, Any]:
        return self.actor.params, self.critic

    def with_params(self, params: tuple[Any, Any]) -> "TrainState":
        return self.replace(actor=self.actor.replace(params=params[0]), critic=params[1])


class _Samples(NamedTuple):
    decision: Decision
    done: jax.Array
    sound: jax.Array
    advantage: jax.Array


class PPO(Settings):
    """PPO for any observation and action space. See `Settings` for the hyperparameters.

    Under `shard_map`, pass the mesh's `axis_name`: each device then steps its share of `num_envs`.
    """

    def train(self, env: fenv.Env, key: jax.Array) -> tuple[TrainState, Metrics]:
        """Train from scratch. Each metric has one value per update."""
        return jax.lax.scan(lambda state, _: self.update(env, state), self.init(env, key), length=self.num_updates(env))

    def init(self, env: fenv.Env, key: jax.Array, axis_name: AxisName = None) -> TrainState:
        """Build the networks, and reset the envs."""
        _, num_envs = self.batch_shape(env, num_devices(axis_name))
        footprint.check_fits(self._footprint(env, num_envs))
        actor_key, critic_key, reset_key, key = jax.random.split(key, 4)
        agent = self._untrained(env, actor_key, critic_key)
        rollout = fenv.start_rollout(env, agent, own_key(reset_key, axis_name), num_envs)

        # The first observations give each normaliser a centre, which the first rollout replaces.
        parts, sound = jax.vmap(lambda obs: contained(agent.actor.roles.read(obs)))(rollout.obs)
        seen = _observed(agent.actor, jax.tree.map(lambda part: part[None], parts), sound[None], axis_name).normalizers
        normalizers = {name: blank.replace(mean=seen[name].mean) for name, blank in agent.actor.normalizers.items()}
        return TrainState(
            actor=agent.actor.replace(normalizers=normalizers),
            critic=agent.critic,
            optimizer=self._optimizer().init((agent.actor.params, agent.critic)),
            reward_normalizer=Normalizer.blank((), self.normalize_rewards),
            rate_scale=jnp.ones((), jnp.float32),
            update_count=jnp.zeros((), jnp.int32),
            rollout=rollout,
            episodes=EpisodeTotals.zeros(num_envs),
            key=key,
            critic_network=agent.critic_network,
        )

    def update(self, env: fenv.Env, state: TrainState, axis_name: AxisName = None) -> tuple[TrainState, Metrics]:
        """Collect one batch of experience, and learn from it."""
        key, act_key, learn_key = jax.random.split(state.key, 3)
        rollout, experience = collect(env, state.agent, own_key(act_key, axis_name), state.rollout, self.num_steps)
        state, metrics = self._learn(env, state.replace(rollout=rollout, key=key), experience, learn_key, axis_name)
        if env.is_pure:  # a simulator's envs cannot be reset singly from here
            state = restarted(env, state, axis_name, where=state.episodes.spoilt)
        return state, metrics

    def policy(self, state: TrainState, deterministic: bool = True) -> fenv.Policy:
        """The policy so far. It takes raw observations, and gives actions within the env's bounds."""
        return state.actor.replace(deterministic=deterministic)

    def value(self, state: TrainState, obs: Any) -> jax.Array:
        """The critic's estimate for one raw observation, in scaled rewards if `normalize_rewards` is on.

        A critic with memory takes it for an episode's first.
        """
        roles = state.actor.roles
        return state.agent.appraise(state.critic_network.blank_memory(), roles.read(obs, roles.critic))[1]

    def _untrained(self, env: fenv.Env, actor_key: jax.Array, critic_key: jax.Array) -> Explorer:
        actor = Actor.untrained(actor_key, self, env.observation_space, env.action_space)
        critic_network = self.network(actor.roles.critic, self.critic_encoder, outputs=1, gain=1.0)
        return Explorer(actor, actor.init_network(critic_network, critic_key), critic_network)

    def _footprint(self, env: fenv.Env, num_envs: int) -> dict[str, int]:
        agent = jax.eval_shape(lambda: self._untrained(env, jax.random.key(0), jax.random.key(0)))
        return footprint.estimate(self, env, agent, num_envs)

    def _optimizer(self) -> optax.GradientTransformation:
        clip = optax.clip_by_global_norm(jnp.asarray(self.max_grad_norm, jnp.float32))
        return optax.flatten(optax.chain(clip, optax.scale_by_adam(eps=1e-5)))

    def _learn(
        self, env: fenv.Env, state: TrainState, experience: Experience, key: jax.Array, axis_name: AxisName
    ) -> tuple[TrainState, Metrics]:
        episodes, discounted, episode_metrics = follow_episodes(state.episodes, experience, self.gamma, axis_name)
        reward_normalizer = state.reward_normalizer.updated(discounted, experience.sound, axis_name)
        samples = self._samples(experience, reward_normalizer.scale(experience.reward))
        rate = self.learning_rate * annealing(self, state.update_count, self.num_updates(env))
        minibatches = self._minibatches(own_key(key, axis_name), *experience.reward.shape)
        state, loss_metrics = self._descend(state, samples, minibatches, rate.astype(jnp.float32), axis_name)

        # The statistics move only now, so that the update saw exactly the inputs that the rollout did.
        actor = _observed(state.actor, experience.decision.parts, experience.sound, axis_name)
        state = state.replace(actor=actor, reward_normalizer=reward_normalizer, episodes=episodes)
        return state.replace(update_count=state.update_count + 1), episode_metrics | loss_metrics

    def _samples(self, experience: Experience, rewards: jax.Array) -> _Samples:
        """One row per step and env, in that order."""

        def estimate(rewards: jax.Array, steps: Experience) -> jax.Array:
            outcomes = steps.decision.value, steps.final_value, steps.terminated, steps.truncated
            settings = self.gamma, self.gae_lambda, self.bootstrap_terminations
            return generalized_advantages(rewards, *outcomes, *settings, steps.sound)

        advantages = jax.vmap(estimate, in_axes=1, out_axes=1)(rewards, experience)
        samples = _Samples(experience.decision, experience.done, experience.sound, advantages)
        return jax.tree.map(lambda leaf: leaf.reshape(rewards.size, *leaf.shape[2:]), samples)

    def _minibatches(self, key: jax.Array, num_steps: int, num_envs: int) -> jax.Array:
        """Rows of the samples, as `[gradient steps, sequences, steps of a sequence]`."""
        length = self.steps_per_sequence
        shuffle = functools.partial(jax.random.permutation, x=num_steps // length * num_envs)
        orders = jax.vmap(shuffle)(jax.random.split(key, self.num_epochs))
        stretch, env = jnp.divmod(orders.reshape(self.num_epochs * self.num_minibatches, -1, 1), num_envs)
        return (stretch * length + jnp.arange(length)[None, None]) * num_envs + env

    def _descend(
        self, state: TrainState, samples: _Samples, minibatches: jax.Array, rate: jax.Array, axis_name: AxisName
    ) -> tuple[TrainState, Metrics]:
        def step(carry: tuple, index: jax.Array) -> tuple[tuple, tuple[Metrics, jax.Array, jax.Array]]:
            (params, optimizer, scale), going = carry
            batch = jax.tree.map(lambda leaf: leaf[minibatches[index]], samples)
            loss = lambda params: self._loss(state.with_params(params).agent, batch, axis_name)  # noqa: E731
            gradients, metrics = total(jax.grad(loss, has_aux=True)(params), axis_name)
            directions, next_optimizer = self._optimizer().update(gradients, optimizer)
            # The first minibatch meets the policy that collected it, so its KL says nothing.
            next_scale = jnp.where(index == 0, scale, adapted_scale(self, scale, metrics["approx_kl"]))
            next_params = jax.tree.map(lambda old, direction: old - rate * next_scale * direction, params, directions)
            # Masked rather than branched, so that vmap can sweep target_kl.
            goes_on = going & ~(metrics["approx_kl"] > self.target_kl)
            finite = jnp.isfinite(optax.tree.norm(next_params))
            keep = functools.partial(jnp.where, goes_on & finite)
            learnt = jax.tree.map(keep, (next_params, next_optimizer, next_scale), carry[0])
            return (learnt, goes_on), (metrics, going, goes_on & ~finite)

        start, steps = (
            ((state.params, state.optimizer, state.rate_scale), jnp.array(True)),
            jnp.arange(len(minibatches)),
        )
        ((params, optimizer, scale), _), (metrics, counted, dropped) = jax.lax.scan(step, start, steps)
        means = {name: jnp.mean(values, where=counted) for name, values in metrics.items()}
        means |= {"learning_rate": rate * scale, "nonfinite_gradients": dropped.sum(dtype=jnp.int32)}
        return state.with_params(params).replace(optimizer=optimizer, rate_scale=scale), means

    def _loss(self, agent: Explorer, batch: _Samples, axis_name: AxisName) -> tuple[jax.Array, Metrics]:
        """This device's share of the loss and the metrics. The shares add up to means over the sound steps."""
        num_sound = jnp.maximum(total(batch.sound.sum(dtype=jnp.float32), axis_name), 1)
        advantages = batch.advantage - jnp.nan_to_num(mean_where(batch.advantage, batch.sound, axis_name))
        advantages /= jnp.sqrt(jnp.nan_to_num(mean_where(advantages**2, batch.sound, axis_name))) + 1e-8

        log_probs, entropies, values = jax.vmap(agent.assess)(batch.decision, batch.done)
        log_ratio = jnp.where(batch.sound, log_probs - batch.decision.log_prob, 0)
        ratio = jnp.exp(log_ratio)
        clipped = jnp.clip(ratio, 1 - self.clip_range, 1 + self.clip_range)
        terms = {
            "policy_loss": -jnp.minimum(ratio * advantages, clipped * advantages),
            "value_loss": 0.5 * jnp.square(values - (batch.decision.value + batch.advantage)),
            "entropy": entropies,
            "approx_kl": jnp.expm1(log_ratio) - log_ratio,
            "clip_fraction": jnp.abs(ratio - 1) > self.clip_range,
        }
        metrics = {
            name: jnp.sum(term, where=batch.sound, dtype=jnp.float32) / num_sound for name, term in terms.items()
        }
        loss = metrics["policy_loss"] + self.value_coef * metrics["value_loss"]
        return loss - self.entropy_coef * metrics["entropy"], metrics


def _observed(actor: Actor, parts: dict[str, jax.Array], sound: jax.Array, axis_name: AxisName) -> Actor:
    return actor.replace(
        normalizers={
            part.name: part.observe(actor.normalizers[part.name], parts[part.name], sound, axis_name)
            for part in actor.roles.parts
        }
    )


def restarted(env: fenv.Env, state: TrainState, axis_name: AxisName = None, where: Any = None) -> TrainState:
    """Start new episodes in the envs that `where` marks, or in all. Those that are cut short go unreported."""
    key = own_key(jax.random.fold_in(state.key, 2**31 - 1), axis_name)  # apart from those that `update` splits off
    num_envs = len(state.episodes.length)
    envs = fenv.start_rollout(env, state.agent, key, num_envs), EpisodeTotals.zeros(num_envs)
    if where is not None:
        choose = jax.vmap(lambda fresh, *pair: jax.tree.map(functools.partial(jnp.where, fresh), *pair))
        envs = choose(where, envs, (state.rollout, state.episodes))
    return state.replace(rollout=envs[0], episodes=envs[1])
