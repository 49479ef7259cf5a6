"""One update of SAC, from top to bottom: collect, store, and then steps of the critics, the actor and alpha."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fenv
from fenv.spaces import Box, Space

from ..agent import Metrics, TrainState, Trajectory, envs_in, without_envs
from ..keys import to_fast_key
from ..memory import size_of
from ..networks.actor import Actor
from ..networks.networks import Module, Network
from ..networks.normalization import Normalizer
from ..networks.observations import Parts
from ..reductions import largest, mean_where, num_devices
from ..settings import setting
from .base import MAX_SIZE, ActorAgent, Keys, critic_sizes
from .replay import ReplayBuffer, Sample, Step
from .returns import update_return_stats

ACTION = "the action"  # a critic's input, beside the parts of the observation
_MAX_AUTOMATIC_STEPS = 32
_WEIGHT_COPIES = 8  # weights, targets, gradients, Adam's two moments, and their successors
Draws = tuple[jax.Array, jax.Array, jax.Array]  # for each gradient step: envs, their rows, and a key
_NO_STEP = {"actor_loss": np.float32(0), "entropy": np.float32(0), "dropped": np.False_, "taken": np.False_}
# A value is a distribution over evenly spaced atoms, as in C51. Rewards are scaled so that returns fit the atoms.
NUM_ATOMS, LIMIT = 101, 5.0
ATOMS = np.linspace(-LIMIT, LIMIT, NUM_ATOMS, dtype=np.float32)


class Optimizers(NamedTuple):
    actor: Any  # and alpha's
    critics: Any


class SACState(TrainState):
    actor: Actor
    critics: tuple[Any, Any]
    targets: tuple[Any, Any]
    log_alpha: jax.Array
    optimizer: Optimizers
    return_normalizer: Normalizer
    largest_return: jax.Array

    @property
    def reward_unit(self) -> jax.Array:
        """Rewards are divided by this, so that every return seen so far fits the atoms."""
        return jnp.maximum(jnp.sqrt(self.return_normalizer.variance), self.largest_return / LIMIT) + 1e-20


class _Exploring(fenv.Policy):
    """Samples an action, and reports it on the scale from -1 to 1, as the critics see it."""

    actor: Actor

    def __call__(self, carry: Any, key: jax.Array, obs: Any) -> tuple[Any, Any, jax.Array]:
        sample = self.actor.distribution(self.actor.outputs(carry, obs)[1]).sample(key)
        return carry, self.actor.head.to_env(sample), jnp.tanh(sample.continuous)


class SAC(ActorAgent):
    """Soft actor-critic for bounded continuous actions, with distributional critics and a buffer on the device.

    An n-step window stops at an episode's end, at an invalid step, and at the newest row of the buffer. The untrained
    actor plays the steps before `learning_starts`. A member of a sweep that goes on as a run starts with an empty
    buffer.

    Each critic predicts a distribution over 101 atoms, and rewards are scaled to fit them. The buffer stores each
    observation once, in its own dtype, and a time-out bootstraps from its true successor. A buffer of the default size
    grows when a run is resumed for longer. Resumed with another `buffer_size`, it keeps its newest rows. With
    `init_from`, the policy cannot reach beyond its old action bounds, so wider ones are refused.
    """

    total_steps: int = 100_000
    num_steps: int = 8
    _: dataclasses.KW_ONLY
    hidden_sizes: tuple[int, ...] = (256, 256)
    activation: str = "relu"
    learning_rate: float = 1e-3

    # Replay
    gradient_steps: int | None = setting(
        None, "Gradient steps per step of all envs. By default one for each env, up to 32.", low=1, resumable=True
    )
    batch_size: int = setting(256, "Samples per gradient step.", low=1, high=2**20, resumable=True)
    buffer_size: int | None = setting(
        None, "Rows in the replay buffer. By default total_steps, up to 1,000,000.", low=1, resumable=True
    )
    learning_starts: int = setting(1000, "Env steps to collect before the first gradient step.", low=0, resumable=True)
    policy_delay: int = setting(2, "The critics' gradient steps for each one of the actor.", low=1, resumable=True)

    # Targets
    gamma: float = setting(0.99, "The discount.", low=0, high=1, perturb="complement", search=5)
    bootstrap_terminations: bool = setting(False, "Bootstrap after a termination too, as ManiSkill's baselines do.")
    n_steps: int = setting(
        1, "The steps whose rewards a target sums before it bootstraps.", low=1, high=256, resumable=True
    )
    tau: float = setting(
        0.01, "The share of the way to the critics that their targets move at each step.", low=0, high=1, search=4
    )
    initial_alpha: float = setting(0.01, "The first weight of the entropy bonus.", low=1e-8, resumable=False)
    entropy_per_dimension: float = setting(-0.478, "Alpha adapts to hold the entropy at this, times the action's size.")

    # Networks
    critic_keys: Keys = setting(None, "The parts of the observation that the critic sees.")
    critic_hidden_sizes: tuple[int, ...] | None = setting(
        None, "The critic's layers. By default hidden_sizes.", low=1, high=MAX_SIZE
    )
    critic_encoder: Module | None = setting(None, "A Flax module from a dict of inputs to the critic's features.")

    presets = "sac"
    not_transferred = ("optimizer", "return_normalizer", "largest_return")  # the scale of returns is the new task's
    critic_fields = ("critics", "targets")
    default_num_envs: ClassVar[int] = 4

    def init(self, env: fenv.Env, key: jax.Array) -> SACState:
        actor_key, critic_key = jax.random.split(to_fast_key(key), 4)[:2]
        actor = self.untrained_actor(actor_key, env.observation_space, env.action_space)
        common, network = self.start(env, actor, key), self.critic_network(actor)
        inputs = actor.example_inputs(network) | {ACTION: jnp.zeros_like(actor.head.low)}
        both = jax.vmap(lambda key: network.init(key, inputs))(jax.random.split(critic_key))
        critics = jax.tree.map(lambda pair: pair[0], both), jax.tree.map(lambda pair: pair[1], both)
        log_alpha = jnp.log(jnp.float32(self.initial_alpha))
        return SACState(
            **common,
            actor=self.centered(env, actor, common["rollout"].obs),
            critics=critics,
            targets=critics,
            log_alpha=log_alpha,
            optimizer=Optimizers(self._optimizer.init((actor.params, log_alpha)), self._optimizer.init(critics)),
            return_normalizer=Normalizer.create((), True),
            largest_return=jnp.zeros((), jnp.float32),
            buffer=self.empty_buffer(env, actor),
        )

    def update(self, env: fenv.Env, state: SACState) -> tuple[SACState, Metrics]:
        draw_key, noise_key = jax.random.split(self.update_key(state))
        state, metrics = self._collect_and_store(env, state)
        buffer, start, (_, num_envs) = state.buffer, without_envs(state), self.batch_shape(env)

        count = self.steps_per_update(env)
        envs, rows = buffer.draw(draw_key, (count, -(-self.batch_size // num_devices(self.axis_name))))
        draws = envs, rows, jax.random.split(noise_key, count)
        learner, critic_log, actor_log = self._gradient_steps(start, buffer, draws)
        # Masked rather than branched: under vmap, a branch would copy the buffer.
        is_ready = largest(buffer.size.max(), self.axis_name) >= min(self.learning_starts // num_envs, buffer.capacity)
        learner = optax.tree.where(is_ready, learner, start)

        metrics |= {name: critic_log[name].mean() for name in ("critic_loss", "q_value")}
        metrics |= {name: mean_where(actor_log[name], actor_log["taken"], None) for name in ("actor_loss", "entropy")}
        dropped = jnp.sum(is_ready & jnp.append(critic_log["dropped"], actor_log["dropped"]), dtype=jnp.int32)
        metrics |= {"alpha": jnp.exp(learner.log_alpha), "nonfinite_gradients": dropped}
        return learner.replace(**envs_in(state)), metrics

    def _gradient_steps(self, state: SACState, buffer: ReplayBuffer, draws: Draws) -> tuple[SACState, Metrics, Metrics]:
        """A step of the critics on each of `draws`, and of the actor on the last of every `policy_delay`.

        The loop is over such rounds, and holds no branch, since a GPU waits for the host at each one.
        """

        def critic_step(state: SACState, draw: Draws) -> tuple[SACState, Metrics]:
            return self._critic_step(state, windows(draw), jax.random.split(draw[2])[0])

        def windows(draw: Draws) -> Sample:
            return buffer.windows(draw[0], draw[1], self.n_steps, self.gamma)

        def one_round(state: SACState, draws: Draws, actor_step: Any = self._actor_step) -> tuple[SACState, Any]:
            state, critic_log = jax.lax.scan(critic_step, state, draws)
            last = _sliced(draws, -1)
            state, actor_log = actor_step(state, windows(last), jax.random.split(last[2])[1])
            return state, (critic_log, actor_log)

        count, delay = len(draws[0]), self.policy_delay
        num_rounds, left_over = divmod(count, delay)
        logs = []
        if num_rounds:
            whole = _sliced(draws, slice(num_rounds * delay))
            rounds = jax.tree.map(lambda leaf: leaf.reshape(num_rounds, delay, *leaf.shape[1:]), whole)
            state, log = jax.lax.scan(one_round, state, rounds)
            logs.append(log)
        if left_over:  # a short last round trains the actor just often enough to keep the ratio
            is_due = -left_over * (state.update_count % delay) % delay < left_over

            def step_if_due(state: SACState, batch: Sample, key: jax.Array) -> tuple[SACState, Metrics]:
                return jax.lax.cond(is_due, self._actor_step, lambda state, *_: (state, _NO_STEP), state, batch, key)

            state, log = one_round(state, _sliced(draws, slice(-left_over, None)), step_if_due)
            logs.append(log)
        critic_log, actor_log = _joined(*logs)
        return state, critic_log, actor_log

    def _collect_and_store(self, env: fenv.Env, state: SACState) -> tuple[SACState, Metrics]:
        """The buffer holds raw values. Each sample is normalised by the statistics of the time when it is drawn."""
        read, before = state.actor.roles.read, state.episodes

        def keep(step: Trajectory) -> tuple[Step, Parts, jax.Array]:
            stored = Step(read(step.obs), step.extras, step.reward, step.terminated, step.valid)
            return stored, read(step.final_obs), step.done

        state, (steps, final_obs, done), metrics = self.collect(env, state, _Exploring(state.actor), keep)
        actor, outliers = state.actor.observe_parts(steps.obs, steps.valid, self.axis_name)
        # The sums run on past any end that the critics bootstrap through, so that they grow as large as the values.
        ends = steps.terminated & ~jnp.asarray(self.bootstrap_terminations)
        returns = update_return_stats(
            state.return_normalizer,
            state.largest_return,
            before.discounted_reward,
            steps,
            ends,
            self.gamma,
            self.axis_name,
        )
        state = state.replace(
            actor=actor,
            buffer=state.buffer.added(steps, final_obs, done, restarted=before.length == 0),
            episodes=state.episodes._replace(discounted_reward=returns.running),
            return_normalizer=returns.normalizer,
            largest_return=returns.largest,
        )
        return state, metrics | {"outliers": outliers + returns.outliers}

    def _critic_step(self, state: SACState, batch: Sample, key: jax.Array) -> tuple[SACState, Metrics]:
        """Both critics learn one target: the rewards, plus the soft return of the target critic with the lower mean."""
        next_action, log_prob = _sampled(state.actor, batch.next_obs, key)
        first, second = map(jax.nn.softmax, self._logits(state.actor, state.targets, batch.next_obs, next_action))
        lower = jnp.where((first @ ATOMS < second @ ATOMS)[:, None], first, second)
        discount = jnp.where(jnp.logical_or(~batch.terminated, self.bootstrap_terminations), batch.discount, 0)
        # XLA stores a quotient of two arrays. Anything cheaper it would work out again for each atom, draws included.
        unit = jnp.where(batch.valid, state.reward_unit, 1)
        shift = (batch.reward - unit * discount * jnp.exp(state.log_alpha) * log_prob) / unit
        target = jax.vmap(projected)(lower, shift[:, None] + discount[:, None] * ATOMS[None])

        def loss(critics: Any) -> jax.Array:
            logits = self._logits(state.actor, critics, batch.obs, batch.action)
            return _mean(sum(optax.softmax_cross_entropy(one, target) for one in logits), batch)

        value, gradients = jax.value_and_grad(loss)(state.critics)
        critics, moments, dropped = self.gradient_step(
            self._optimizer, gradients, state.critics, state.optimizer.critics
        )
        targets = optax.incremental_update(critics, state.targets, jnp.float32(self.tau))
        metrics = {
            "critic_loss": value,
            "q_value": state.reward_unit * _mean(target @ ATOMS, batch),
            "dropped": dropped,
        }
        optimizer = state.optimizer._replace(critics=moments)
        return state.replace(critics=critics, targets=targets, optimizer=optimizer), metrics

    def _actor_step(self, state: SACState, batch: Sample, key: jax.Array) -> tuple[SACState, Metrics]:
        """The actor climbs the lower soft value, and alpha moves the entropy towards its target."""

        def loss(params: tuple[Any, jax.Array]) -> tuple[jax.Array, Metrics]:
            weights, log_alpha = params
            action, log_prob = _sampled(state.actor.replace(params=weights), batch.obs, key)
            value = self._values(state, batch.obs, action).min(axis=0)
            actor_loss, entropy = _mean(jnp.exp(state.log_alpha) * log_prob - value, batch), -_mean(log_prob, batch)
            excess = jax.lax.stop_gradient(entropy) - jnp.float32(self.entropy_per_dimension) * action.shape[-1]
            return actor_loss + log_alpha * excess, {"actor_loss": actor_loss, "entropy": entropy}

        gradients, metrics = jax.grad(loss, has_aux=True)(params := (state.actor.params, state.log_alpha))
        (weights, log_alpha), moments, dropped = self.gradient_step(
            self._optimizer, gradients, params, state.optimizer.actor
        )
        state = state.replace(actor=state.actor.replace(params=weights), log_alpha=log_alpha)
        metrics |= {"dropped": dropped, "taken": jnp.array(True)}
        return state.replace(optimizer=state.optimizer._replace(actor=moments)), metrics

    def q_values(self, state: SACState, obs: Any, action: Any) -> jax.Array:
        """Both critics' estimates for one raw observation and one of the env's actions, in the env's rewards."""
        inputs = state.actor.roles.read(obs, state.actor.roles.critic), state.actor.head.from_env(action).continuous
        return state.reward_unit * self._values(state, *jax.tree.map(lambda leaf: leaf[None], inputs))[:, 0]

    def _values(self, state: SACState, obs: Parts, action: jax.Array) -> jax.Array:
        return jnp.stack([jax.nn.softmax(one) @ ATOMS for one in self._logits(state.actor, state.critics, obs, action)])

    def _logits(self, actor: Actor, critics: Any, obs: Parts, action: jax.Array) -> list[jax.Array]:
        network = self.critic_network(actor)

        def logits(params: Any, obs: Parts, action: jax.Array) -> jax.Array:
            return network.step(params, (), network.encode(params, actor.inputs(network, obs) | {ACTION: action}))[1]

        return [jax.vmap(logits, (None, 0, 0))(params, obs, action) for params in critics]

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        return optax.adam(jnp.float32(self.learning_rate))

    def untrained_actor(self, key: jax.Array, observation_space: Space, action_space: Space, **options: Any) -> Actor:
        if not all(isinstance(part, Box) for part in jax.tree.leaves(action_space.tree())):
            raise ValueError(f"SAC needs continuous actions, but this env has {action_space}. Use PPO.")
        options |= {"squash": True, "layer_norm": True, "mask_keys": ()}
        actor = super().untrained_actor(key, observation_space, action_space, **options)
        for part in jax.tree.leaves(action_space.tree()):
            if not isinstance(part.high, jax.core.Tracer) and not np.all(part.high / 2 - part.low / 2 < 5e7):
                raise ValueError(
                    f"SAC needs bounds on every action, but this env has {action_space}. Give it some, as in "
                    "fenv.wrappers.ClipAction(env, -1, 1), or use PPO."
                )
        return actor

    def critic_network(self, actor: Actor) -> Network:
        sizes = critic_sizes(actor, self.critic_hidden_sizes)
        inputs = (*actor.roles.critic, ACTION)
        return Network(inputs, NUM_ATOMS, 0.1, sizes, self.activation, layer_norm=True, encoder=self.critic_encoder)

    def steps_per_update(self, env: fenv.Env) -> int:
        num_steps, num_envs = self.batch_shape(env)
        return num_steps * (self.gradient_steps or min(num_envs, _MAX_AUTOMATIC_STEPS))

    def empty_buffer(self, env: fenv.Env, actor: Actor) -> ReplayBuffer:
        """This device's share. However small `buffer_size` is, a ring holds one update's steps and their ends."""
        size = self.buffer_size or min(self.total_steps, 1_000_000)
        capacity = max(size // self.batch_shape(env)[1], 2 * self.num_steps + self.n_steps + 1)
        flag, obs = jnp.zeros((), bool), {part.name: part.example() for part in actor.roles.parts}
        example = Step(obs, actor.head.low, jnp.zeros((), jnp.float32), flag, flag)  # type: ignore[arg-type]
        return ReplayBuffer.empty(example, self.batch_shape(env, num_devices(self.axis_name))[1], capacity)

    def memory_needed(self, env: fenv.Env, key: jax.Array) -> dict[str, int]:
        actor = jax.eval_shape(lambda key: self.untrained_actor(key, env.observation_space, env.action_space), key)
        inputs = size_of([part.example() for part in actor.roles.parts])
        layers = sum((*self.hidden_sizes, *2 * (self.critic_hidden_sizes or self.hidden_sizes)))
        return super().memory_needed(env, key) | {
            "the replay buffer": size_of(jax.eval_shape(lambda actor: self.empty_buffer(env, actor), actor)),
            "a batch's activations": self.batch_size * 16 * (inputs + layers),
            "the weights": 3 * _WEIGHT_COPIES * size_of(actor.params),
        }


def _sliced(draws: Draws, index: int | slice) -> Draws:
    return jax.tree.map(lambda leaf: leaf[index], draws)


def _joined(*logs: Any) -> Any:
    """One log, with a vector of all the values of each metric."""
    return jax.tree.map(lambda *values: jnp.concatenate(values, axis=None), *logs)


def _sampled(actor: Actor, obs: Parts, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An action from -1 to 1 for each of a batch of observations, and its log-probability."""

    def sample(obs: Parts, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        distribution = actor.distribution(actor.network.step(actor.params["network"], (), actor.features(obs))[1])
        drawn = distribution.continuous.sample(key)
        return jnp.tanh(drawn), distribution.continuous.log_prob(drawn)

    return jax.vmap(sample)(obs, jax.random.split(key, len(jax.tree.leaves(obs)[0])))


def _mean(values: Any, batch: Sample) -> jax.Array:
    return jnp.sum(values, where=batch.valid) / jnp.maximum(batch.valid.sum(dtype=jnp.float32), 1)


def projected(probabilities: jax.Array, places: jax.Array) -> jax.Array:
    """Mass at any `places`, shared between the two atoms nearest to each. Within the limits, the mean is kept."""
    position = (jnp.clip(places, -LIMIT, LIMIT) + LIMIT) * ((NUM_ATOMS - 1) / (2 * LIMIT))
    below = jnp.clip(position.astype(jnp.int32), 0, NUM_ATOMS - 2)
    upper = probabilities * (position - below)
    return jnp.zeros_like(probabilities).at[below].add(probabilities - upper).at[below + 1].add(upper)
