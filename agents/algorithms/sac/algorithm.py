"""One update of SAC, from top to bottom: collect, store, and then steps of the critics, the actor and alpha."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import fenv

from ...agent import Metrics, TrainState, Trajectory, with_envs_of, without_envs
from ...keys import cheap
from ...networks.actor import Actor
from ...networks.observations import Parts
from ...reductions import num_devices, total
from .replay import Sample, Step
from .settings import ACTION, SACSettings


class Optimizers(NamedTuple):
    actor: Any
    critics: Any


class SACState(TrainState):
    actor: Actor
    critics: tuple[Any, Any]
    targets: tuple[Any, Any]
    log_alpha: jax.Array
    optimizer: Optimizers


class _Exploring(fenv.Policy):
    """Samples an action, and reports it on the scale from -1 to 1, as the critics see it."""

    actor: Actor

    def __call__(self, carry: Any, key: jax.Array, obs: Any) -> tuple[Any, Any, jax.Array]:
        sample = self.actor.distribution(self.actor.outputs(carry, obs)[1]).sample(key)
        return carry, self.actor.head.to_env(sample), jnp.tanh(sample.continuous)


class SAC(SACSettings):
    """Soft actor-critic for bounded continuous actions, with its replay buffer on the device."""

    def init(self, env: fenv.Env, key: jax.Array) -> SACState:
        actor_key, critic_key = jax.random.split(cheap(key), 4)[:2]
        actor = self.untrained_actor(actor_key, env.observation_space, env.action_space)
        common, network = self.start(env, actor, key), self.critic_network(actor)
        inputs = actor.example_inputs(network) | {ACTION: jnp.zeros_like(actor.head.low)}
        first, second = (network.init(jax.random.fold_in(critic_key, index), inputs) for index in range(2))
        critics, log_alpha = (first, second), jnp.log(jnp.float32(self.initial_alpha))
        optimizer = Optimizers(self._optimizer.init((actor.params, log_alpha)), self._optimizer.init(critics))
        learnt: dict[str, Any] = {"actor": actor, "critics": critics, "targets": critics, "log_alpha": log_alpha}
        return SACState(**common, **learnt, optimizer=optimizer, buffer=self.empty_buffer(env, actor))

    def update(self, env: fenv.Env, state: SACState) -> tuple[SACState, Metrics]:
        (draw_key, noise_key), read = jax.random.split(self.update_key(state)), state.actor.roles.read

        def keep(step: Trajectory) -> tuple[Step, Parts, jax.Array]:
            stored = Step(read(step.obs), step.extras, step.reward, step.terminated, step.valid)
            return stored, read(step.final_obs), step.done

        restarted = state.episodes.length == 0
        state, (steps, final_obs, done), metrics = self.collect(env, state, _Exploring(state.actor), keep)
        # The buffer holds raw values, and each sample is normalised by the statistics of its own time.
        actor, outliers = state.actor.observe_parts(steps.obs, steps.valid, self.axis_name)
        buffer = state.buffer.added(steps, final_obs, done, restarted)
        stored = total(buffer.size.sum(dtype=jnp.float32), self.axis_name)
        is_ready = (stored >= self.learning_starts) | (
            total(buffer.size.min(), self.axis_name) >= buffer.capacity * num_devices(self.axis_name)
        )

        def step(learner: SACState, inputs: tuple) -> tuple[SACState, Metrics]:
            index, envs, rows, key = inputs
            batch, (critic_key, actor_key) = buffer.windows(envs, rows, self.n_steps, self.gamma), jax.random.split(key)
            learner, critic_metrics = self._critic_step(learner, batch, critic_key)
            actor_step = lambda: self._actor_step(learner, batch, actor_key)  # noqa: E731
            nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(actor_step)[1])
            learner, actor_metrics = jax.lax.cond(
                index % self.policy_delay == 0, actor_step, lambda: (learner, nothing)
            )
            return learner, critic_metrics | actor_metrics

        count, start = self.steps_per_update(env), without_envs(state.replace(actor=actor))
        draws = buffer.draw(draw_key, (count, -(-self.batch_size // num_devices(self.axis_name))))
        learner, log = jax.lax.scan(step, start, (jnp.arange(count), *draws, jax.random.split(noise_key, count)))
        # Masked rather than branched: under vmap, a branch would copy the buffer.
        learner = jax.tree.map(lambda new, old: jnp.where(is_ready, new, old), learner, start)

        metrics |= {name: log[name].mean() for name in ("critic_loss", "q_value")}
        metrics |= {name: log[name][:: self.policy_delay].mean() for name in ("actor_loss", "entropy")}
        dropped = is_ready * (log["critics_dropped"].sum(dtype=jnp.int32) + log["actor_dropped"].sum(dtype=jnp.int32))
        metrics |= {"alpha": jnp.exp(learner.log_alpha), "nonfinite_gradients": dropped, "outliers": outliers}
        return with_envs_of(state, learner).replace(buffer=buffer), metrics

    def _critic_step(self, state: SACState, batch: Sample, key: jax.Array) -> tuple[SACState, Metrics]:
        """Both critics move towards one target: the rewards, and the lower soft value of what follows."""
        next_action, log_prob = _sampled(state.actor, batch.next_obs, key)
        next_value = jnp.minimum(*self._values(state.actor, state.targets, batch.next_obs, next_action))
        has_future = jnp.logical_or(~batch.terminated, self.bootstrap_terminations)
        future = jnp.where(has_future, batch.discount * (next_value - jnp.exp(state.log_alpha) * log_prob), 0)
        target = (self.reward_scale * batch.reward + future).astype(jnp.float32)

        def loss(critics: Any) -> tuple[jax.Array, jax.Array]:
            first, second = self._values(state.actor, critics, batch.obs, batch.action)
            return _mean(0.5 * ((first - target) ** 2 + (second - target) ** 2), batch), _mean(first, batch)

        (value, q_value), gradients = jax.value_and_grad(loss, has_aux=True)(state.critics)
        critics, moments, dropped = self.gradient_step(
            self._optimizer, gradients, state.critics, state.optimizer.critics
        )
        targets = optax.incremental_update(critics, state.targets, jnp.float32(self.tau))
        state = state.replace(critics=critics, targets=targets, optimizer=state.optimizer._replace(critics=moments))
        return state, {"critic_loss": value, "q_value": q_value, "critics_dropped": dropped}

    def _actor_step(self, state: SACState, batch: Sample, key: jax.Array) -> tuple[SACState, Metrics]:
        """The actor climbs the lower soft value, and alpha moves the entropy towards its target."""

        def loss(params: tuple[Any, jax.Array]) -> tuple[jax.Array, Metrics]:
            weights, log_alpha = params
            action, log_prob = _sampled(state.actor.replace(params=weights), batch.obs, key)
            value = jnp.minimum(*self._values(state.actor, state.critics, batch.obs, action))
            actor_loss, entropy = _mean(jnp.exp(state.log_alpha) * log_prob - value, batch), -_mean(log_prob, batch)
            excess = jax.lax.stop_gradient(entropy) - jnp.float32(self.entropy_per_dimension) * action.shape[-1]
            return actor_loss + log_alpha * excess, {"actor_loss": actor_loss, "entropy": entropy}

        gradients, metrics = jax.grad(loss, has_aux=True)(params := (state.actor.params, state.log_alpha))
        (weights, log_alpha), moments, dropped = self.gradient_step(
            self._optimizer, gradients, params, state.optimizer.actor
        )
        state = state.replace(actor=state.actor.replace(params=weights), log_alpha=log_alpha)
        return state.replace(optimizer=state.optimizer._replace(actor=moments)), metrics | {"actor_dropped": dropped}

    def _values(self, actor: Actor, critics: Any, obs: Parts, action: jax.Array) -> list[jax.Array]:
        network = self.critic_network(actor)

        def value(params: Any, obs: Parts, action: jax.Array) -> jax.Array:
            return network.step(params, (), network.encode(params, actor.inputs(network, obs) | {ACTION: action}))[1][0]

        return [jax.vmap(value, (None, 0, 0))(params, obs, action) for params in critics]

    def q_values(self, state: SACState, obs: Any, action: Any) -> jax.Array:
        """Both critics' estimates for one raw observation and one of the env's actions."""
        inputs = state.actor.roles.read(obs, state.actor.roles.critic), state.actor.head.from_env(action).continuous
        return jnp.concatenate(self._values(state.actor, state.critics, *jax.tree.map(lambda x: x[None], inputs)))

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        return optax.adam(jnp.float32(self.learning_rate))


def _sampled(actor: Actor, obs: Parts, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An action from -1 to 1 for each of a batch of observations, and its log-probability."""

    def sample(obs: Parts, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        distribution = actor.distribution(actor.network.step(actor.params["network"], (), actor.features(obs))[1])
        drawn = distribution.continuous.sample(key)
        return jnp.tanh(drawn), distribution.continuous.log_prob(drawn)

    return jax.vmap(sample)(obs, jax.random.split(key, len(jax.tree.leaves(obs)[0])))


def _mean(values: jax.Array, batch: Sample) -> jax.Array:
    return jnp.sum(values, where=batch.valid) / jnp.maximum(batch.valid.sum(dtype=jnp.float32), 1)
