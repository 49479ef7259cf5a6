"""Proximal policy optimisation, with rollouts and updates in one program."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

import fenv

from ..keys import cheap, like
from ..policy.actor import Actor
from ..policy.networks import Network
from ..policy.normalization import Normalizer
from ..reductions import AxisName, num_devices, own_key
from . import footprint
from .descent import Learner, Metrics, descend, optimizer
from .episodes import EpisodeTotals, follow_episodes
from .experience import Experience, Explorer, collect, contained
from .minibatches import minibatch_rows, samples_of
from .rates import annealing
from .settings import Settings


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
        return self.agent.params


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
        footprint.check_fits(footprint.estimate(self, env, num_envs, key))
        actor_key, critic_key, reset_key, next_key = jax.random.split(cheap(key), 4)
        agent = Explorer.untrained(self, env, actor_key, critic_key)
        rollout = fenv.start_rollout(env, agent, like(key, own_key(reset_key, axis_name)), num_envs)

        # The first observations give each normaliser a centre, which the first rollout replaces.
        parts, sound = jax.vmap(lambda obs: contained(agent.actor.roles.read(obs)))(rollout.obs)
        seen = _observed(agent.actor, jax.tree.map(lambda part: part[None], parts), sound[None], axis_name).normalizers
        normalizers = {name: blank.replace(mean=seen[name].mean) for name, blank in agent.actor.normalizers.items()}
        return TrainState(
            actor=agent.actor.replace(normalizers=normalizers),
            critic=agent.critic,
            optimizer=optimizer(self).init(ravel_pytree(agent.params)[0]),
            reward_normalizer=Normalizer.blank((), self.normalize_rewards),
            rate_scale=jnp.ones((), jnp.float32),
            update_count=jnp.zeros((), jnp.int32),
            rollout=rollout,
            episodes=EpisodeTotals.zeros(num_envs),
            key=like(key, next_key),
            critic_network=agent.critic_network,
        )

    def update(self, env: fenv.Env, state: TrainState, axis_name: AxisName = None) -> tuple[TrainState, Metrics]:
        """Collect one batch of experience, and learn from it."""
        key, act_key, learn_key = jax.random.split(cheap(state.key), 3)
        rollout, experience = collect(env, state.agent, own_key(act_key, axis_name), state.rollout, self.num_steps)
        state = state.replace(rollout=rollout, key=like(state.key, key))
        state, metrics = self._learn(env, state, experience, learn_key, axis_name)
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

    def _learn(
        self, env: fenv.Env, state: TrainState, experience: Experience, key: jax.Array, axis_name: AxisName
    ) -> tuple[TrainState, Metrics]:
        episodes, discounted, episode_metrics = follow_episodes(state.episodes, experience, self.gamma, axis_name)
        reward_normalizer = state.reward_normalizer.updated(discounted, experience.sound, axis_name)
        samples = samples_of(self, experience, reward_normalizer.scale(experience.reward))
        rate = self.learning_rate * annealing(self, state.update_count, self.num_updates(env))
        rows = minibatch_rows(self, own_key(key, axis_name), *experience.reward.shape)
        start = Learner(state.agent, state.optimizer, state.rate_scale)
        (agent, moments, rate_scale), loss_metrics = descend(self, start, samples, rows, rate, axis_name)

        # The statistics move only now, so that the update saw exactly the inputs that the rollout did.
        state = state.replace(
            actor=_observed(agent.actor, experience.decision.parts, experience.sound, axis_name),
            critic=agent.critic,
            optimizer=moments,
            reward_normalizer=reward_normalizer,
            rate_scale=rate_scale,
            update_count=state.update_count + 1,
            episodes=episodes,
        )
        return state, episode_metrics | loss_metrics


def _observed(actor: Actor, parts: dict[str, jax.Array], sound: jax.Array, axis_name: AxisName) -> Actor:
    return actor.replace(
        normalizers={
            part.name: part.observe(actor.normalizers[part.name], parts[part.name], sound, axis_name)
            for part in actor.roles.parts
        }
    )


def restarted(env: fenv.Env, state: TrainState, axis_name: AxisName = None, where: Any = None) -> TrainState:
    """Start new episodes in the envs that `where` marks, or in all. Those that are cut short go unreported."""
    key = like(state.key, own_key(jax.random.fold_in(cheap(state.key), 0), axis_name))
    num_envs = len(state.episodes.length)
    envs = fenv.start_rollout(env, state.agent, key, num_envs), EpisodeTotals.zeros(num_envs)
    if where is not None:
        choose = jax.vmap(lambda fresh, *pair: jax.tree.map(functools.partial(jnp.where, fresh), *pair))
        envs = choose(where, envs, (state.rollout, state.episodes))
    return state.replace(rollout=envs[0], episodes=envs[1])
