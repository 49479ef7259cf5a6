"""One update of PPO, from top to bottom: collect, advantages, minibatches, loss and gradient step."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax.core import FrozenDict
from jax.flatten_util import ravel_pytree

import fenv

from ..agent import Metrics, TrainState
from ..keys import to_fast_key
from ..memory import size_of
from ..networks.actions import Normal
from ..networks.actor import Actor
from ..networks.networks import Module, Network
from ..networks.normalization import Normalizer
from ..reductions import AxisName, num_devices, total
from ..settings import setting, settings_of
from .actor_critic import ActorCritic, Transition
from .base import MAX_SIZE, Keys, MinibatchAgent, critic_sizes
from .returns import RareRewards, generalized_advantages, update_return_stats

_WARMUP_UPDATES = 10
# The step and the bounds of the adaptive learning rate, as in Isaac Lab's trainers.
_RATE_STEP, _LOWEST_RATE, _HIGHEST_RATE = 1.5, 1e-5, 1e-2
_WEIGHT_COPIES = 8  # weights, gradients, Adam's two moments, and the successor of each


class PPOState(TrainState):
    actor: Actor
    critic: Any
    extra: Any
    optimizer: Any
    reward_normalizer: Normalizer
    largest_return: jax.Array
    rare_rewards: RareRewards
    rate_scale: jax.Array  # adaptive_kl's factor on the learning rate
    critic_network: Network = fenv.static()

    @property
    def model(self) -> ActorCritic:
        return ActorCritic(self.actor, self.critic, self.extra, self.critic_network)


class _Learner(NamedTuple):
    """What a gradient step changes. The weights are one vector, so a step is a few kernels for any network."""

    weights: jax.Array
    optimizer: Any
    rate_scale: jax.Array


class _Minibatch(NamedTuple):
    rows: jax.Array
    size: jax.Array  # its valid steps, on all devices
    mean: jax.Array  # of its advantages
    divisor: jax.Array
    weight: jax.Array  # above 1 if it holds a rare reward, which gradient clipping must not undo
    is_first: jax.Array


class PPO(MinibatchAgent):
    """PPO for any observation and action space. To change the objective, subclass it and override `loss`.

    Under `shard_map`, give `init` and `update` the mesh's `axis_name`: each device then steps its share of `num_envs`.

    Time-outs are always bootstrapped from `final_obs`. Adam's eps is 1e-5. `adaptive_kl` replaces annealing: after each
    minibatch but the first, the rate is divided by 1.5 if the KL estimate is above twice the target, and multiplied if
    it is below half, within 1e-5 and 1e-2. Episodes that `stagger_episodes` cuts are left out of the metrics.

    It takes any action space, nested ones included. The network's outputs -1 and 1 stand for an action's two bounds, so
    in `Box(0, 10)` exploration starts at 5 with a deviation of 5. With one bound or none, it starts with a deviation of
    1, at 0 or just inside the bound: at 4 in `Box(3, inf)`. A bound such as 1e8 or more, which stands in for infinity,
    counts as none. Actions are clipped to their bounds. Bounds of `(0, 0)`, which MuJoCo gives without a `ctrlrange`,
    are refused.

    Rewards are divided by the deviation of the returns, and are not clipped. A reward that is rare and large keeps its
    full weight when advantages are normalised, so a small steady gain does not hide a costly accident. A GRU's memory
    is cleared at every episode's end.

    Floats and booleans are leaves, except `mirror`, `stagger_episodes` and `share_encoder`. Before allocating, `init`
    estimates the memory that training takes, without a simulator's own, and raises `MemoryError` if the device has
    less. With `init_from`, the policy takes the same actions within the new bounds. If that policy had no critic, only
    the critic trains for the first `critic_warmup` updates.
    """

    _: dataclasses.KW_ONLY
    # Returns
    gamma: float = setting(0.99, "The discount.", low=0, high=1, perturb="complement", search=5)
    bootstrap_terminations: bool = setting(False, "Bootstrap after a termination too, as ManiSkill's baselines do.")
    gae_lambda: float = setting(
        0.95, "The decay of the advantage estimate.", low=0, high=1, perturb="complement", search=4
    )
    normalize_rewards: bool = setting(True, "Divide rewards by the deviation of the running return.", resumable=False)
    reward_scale: float = setting(1.0, "Rewards are multiplied by this, after any normalising.", low=0)

    # The loss
    clip_range: float = setting(0.2, "The probability ratio is clipped to within this of 1.", low=0, search=2)
    clip_range_vf: float = setting(math.inf, "The value is clipped to within this of the rollout's.", low=0)
    entropy_coef: float = setting(0.0, "The weight of the entropy bonus.", low=0, search=(1e-4, 3e-2))
    value_coef: float = setting(0.5, "The weight of half the critic's squared error.", low=0)
    mirror: bool = setting(
        False, "Learn from each step's mirror image too, as the env's mirror gives it.", static=True, resumable=True
    )

    # Gradient steps
    target_kl: float = setting(math.inf, "An update stops once a minibatch's KL estimate is above this.", low=0)
    adaptive_kl: float = setting(0.0, "Adapt the learning rate to hold the KL near this. 0 is off.", low=0)
    optimizer: Callable[[Any], optax.GradientTransformation] | None = setting(
        None, "A function from the learning rate to an optax optimiser. By default Adam."
    )
    schedules: Mapping[str, Callable[[Any], Any]] | None = setting(
        None, "For each setting named, a function from the progress (0 to 1) to a factor on its value.", resumable=True
    )
    critic_warmup: int | None = setting(
        None, "Updates in which only the critic learns. By default 10 after a policy that has none, or else 0.", low=0
    )

    # Networks
    critic_keys: Keys = setting(None, "The parts of the observation that the critic sees.")
    critic_hidden_sizes: tuple[int, ...] | None = setting(
        None, "The critic's layers. By default hidden_sizes.", low=1, high=MAX_SIZE
    )
    critic_encoder: Module | None = setting(None, "A Flax module from a dict of inputs to the critic's features.")
    share_encoder: bool = setting(False, "The critic uses the actor's encoder.", static=True)
    actor_network: Module | None = setting(None, "A Flax module in place of the whole actor.")
    critic_network: Module | None = setting(None, "A Flax module in place of the whole critic.")
    distribution: type[Normal] | None = setting(None, "A subclass of fenv_agents.Normal, for continuous actions.")

    presets = "ppo"
    not_transferred = ("optimizer", "rate_scale", "largest_return", "rare_rewards")
    critic_fields = ("critic",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.adaptive_kl, float) and self.adaptive_kl and self.num_epochs * self.num_minibatches == 1:
            raise ValueError("adaptive_kl needs at least 2 gradient steps. Raise num_epochs or num_minibatches.")
        if self.mirror and self.memory_size:
            raise ValueError(
                "mirror cannot be combined with memory_size. Stack frames, or set mirror=False (--mirror False)."
            )
        if isinstance(self.optimizer, tuple):
            raise TypeError("optimizer is already built, but must be a function such as optax.rmsprop.")
        if self.schedules is not None:
            allowed = [name for name, one in settings_of(type(self)).items() if one.may_evolve]
            if not (isinstance(self.schedules, Mapping) and set(self.schedules) <= set(allowed)):
                raise ValueError(f"schedules is {self.schedules!r}, but must be a dict with keys among {allowed}.")
            vars(self)["schedules"] = FrozenDict(self.schedules)  # a static field must be hashable

    def init(self, env: fenv.Env, key: jax.Array, axis_name: AxisName = None) -> PPOState:
        self = self.replace(axis_name=axis_name) if axis_name else self
        model = self._model(env, *jax.random.split(to_fast_key(key), 4)[:2])
        common = self.start(env, model, key)
        params = ravel_pytree(model.params)[0] if self.optimizer is None else model.params
        return PPOState(
            **common,
            **vars(model.replace(actor=self.centered(env, model.actor, common["rollout"].obs))),
            optimizer=self._optimizer(jnp.float32(self.learning_rate)).init(params),
            reward_normalizer=Normalizer.create((), self.normalize_rewards, min_std=0),
            largest_return=jnp.zeros((), jnp.float32),
            rare_rewards=RareRewards.create(self.normalize_rewards),
            rate_scale=jnp.ones((), jnp.float32),
        )

    def update(self, env: fenv.Env, state: PPOState, axis_name: AxisName = None) -> tuple[PPOState, Metrics]:
        self = (self.replace(axis_name=axis_name) if axis_name else self)._scheduled(env, state)
        key, model, running_return = self.update_key(state), state.model, state.episodes.discounted_reward
        keep = functools.partial(model.mirrored_transition, env) if self.mirror else model.transition
        state, steps, metrics = self.collect(env, state, model, keep=keep)
        state, learning_metrics = self._learn(state, model.with_values(steps), running_return, key)
        scheduled = {name: jnp.float32(getattr(self, name)) for name in self.schedules or ()}
        return state, metrics | scheduled | learning_metrics

    def _scheduled(self, env: fenv.Env, state: PPOState) -> Self:
        """The settings of this update. A schedule of the learning rate takes the place of annealing."""
        # Subtracting as integers stays exact where a float32 count no longer is.
        remaining = jnp.maximum(self.num_updates(env) - state.update_count, 0).astype(jnp.float32)
        anneals = jnp.logical_and(self.anneal_learning_rate, self.adaptive_kl == 0)
        factors = {"learning_rate": jnp.where(anneals, remaining / float(self.num_updates(env)), 1)}
        factors |= {name: schedule(self.progress(env, state)) for name, schedule in (self.schedules or {}).items()}
        return self.replace(**{name: getattr(self, name) * factor for name, factor in factors.items()})

    def _learn(
        self, state: PPOState, steps: Transition, running_return: jax.Array, key: jax.Array
    ) -> tuple[PPOState, Metrics]:
        ends = steps.terminated | steps.truncated
        returns = update_return_stats(
            state.reward_normalizer, state.largest_return, running_return, steps, ends, self.gamma, self.axis_name
        )

        def scaled(rewards: jax.Array) -> jax.Array:
            return (self.reward_scale * returns.normalizer.scale(rewards)).astype(jnp.float32)

        def advantages_of(rewards: jax.Array, values: Any = None) -> jax.Array:
            value, final_value = values or (jnp.zeros_like(rewards),) * 2
            outcomes = value, final_value, steps.terminated, steps.truncated
            discounting = self.gamma, self.gae_lambda, self.bootstrap_terminations
            each_env = jax.vmap(generalized_advantages, (1, 1, 1, 1, 1, None, None, None, 1), 1)
            return each_env(rewards, *outcomes, *discounting, steps.valid)

        rewards = scaled(jnp.where(state.rare_rewards.rewards.enabled, returns.rewards, steps.reward))
        advantages = advantages_of(rewards, (steps.value, steps.final_value))
        rare, rare_advantages = state.rare_rewards.updated(returns.rewards, steps.valid, advantages_of, self.axis_name)
        state = state.replace(
            reward_normalizer=returns.normalizer,
            largest_return=returns.largest,
            rare_rewards=rare,
            episodes=state.episodes._replace(discounted_reward=returns.running),
        )

        samples, rows = self.in_minibatches(key, steps._replace(reward=rewards, advantage=advantages))
        rare_std = scaled(jnp.sqrt(rare.advantages.variance))
        minibatches = self._minibatches(samples, rows, scaled(rare_advantages).ravel(), rare_std)
        state, metrics = self._sgd_epochs(state, samples, minibatches)

        # The statistics move only now, so that the update saw exactly the inputs that the rollout did.
        actor, outliers = state.actor.observe_parts(steps.obs, steps.valid, self.axis_name)
        return state.replace(actor=actor), metrics | {"outliers": outliers + returns.outliers}

    def loss(self, model: ActorCritic, batch: Transition) -> tuple[jax.Array, Metrics]:
        """The loss of a minibatch, and terms to log. Each is a scalar, or has a value per step to be averaged."""
        prediction = model.evaluate_actions(batch)
        log_ratio = jnp.where(batch.valid, prediction.log_prob - batch.log_prob, 0)
        ratio = jnp.exp(log_ratio)
        clipped = jax.lax.stop_gradient(jnp.clip(ratio, 1 - self.clip_range, 1 + self.clip_range))
        is_lower = clipped * batch.advantage < ratio * batch.advantage
        clipped_value = jnp.clip(prediction.value, batch.value - self.clip_range_vf, batch.value + self.clip_range_vf)
        error, clipped_error = prediction.value - batch.returns, jax.lax.stop_gradient(clipped_value) - batch.returns
        terms = {
            "policy_loss": -jnp.where(is_lower, clipped, ratio) * batch.advantage,
            "value_loss": 0.5 * jnp.square(jnp.where(jnp.abs(clipped_error) > jnp.abs(error), clipped_error, error)),
            "entropy": prediction.entropy,
            "approx_kl": jnp.expm1(log_ratio) - log_ratio,
            "clip_fraction": clipped != ratio,
        }
        loss = terms["policy_loss"] + self.value_coef * terms["value_loss"] - self.entropy_coef * terms["entropy"]
        return loss, terms

    def _sgd_epochs(self, state: PPOState, samples: Transition, minibatches: _Minibatch) -> tuple[PPOState, Metrics]:
        """One gradient step on each minibatch. A step that gives a NaN or an infinity is dropped."""
        weights, as_params = ravel_pytree(state.model.params)
        for_optimizer = as_params if self.optimizer else lambda vector: vector
        pace, is_warming_up = self._warmup(state)
        names: list[str] = []  # of the loss's terms, which travel as one vector

        def mean_loss(params: Any, batch: Transition, size: jax.Array) -> tuple[jax.Array, jax.Array]:
            """This device's share of the means over all devices' valid steps."""
            model = state.model.with_params(params)
            loss, terms = self.loss(model, batch)
            if self.mirror:  # the image counts as drawn with the odds of its original (Mittal et al., 2024)
                loss = (loss + self.loss(model, batch._replace(**batch.mirrored))[0]) / 2
            names[:] = sorted(terms)
            loss, *values = (
                jnp.broadcast_to(jnp.float32(x), batch.valid.shape) for x in (loss, *map(terms.get, names))
            )
            share = lambda values: jnp.sum(values, where=batch.valid) / size  # noqa: E731
            return share(loss), jax.vmap(share)(jax.lax.stop_gradient(jnp.stack(values)))

        def step(carry: tuple[_Learner, jax.Array], one: _Minibatch) -> tuple[tuple[_Learner, jax.Array], jax.Array]:
            learner, is_going = carry
            batch = jax.tree.map(
                lambda x: x.at[one.rows].get(mode="promise_in_bounds", wrap_negative_indices=False), samples
            )
            batch = batch._replace(
                advantage=(batch.advantage - one.mean) / one.divisor, returns=batch.value + batch.advantage
            )
            gradients, terms = jax.grad(mean_loss, has_aux=True)(as_params(learner.weights), batch, one.size)
            gradient, terms = total((ravel_pytree(gradients)[0], terms), self.axis_name)

            # The first minibatch meets the policy that collected it, so its KL says nothing.
            kl = terms[names.index("approx_kl")] if "approx_kl" in names else jnp.float32(0)
            adapted = self._adapted(learner.rate_scale, kl)
            rate_scale = jnp.where(one.is_first | is_warming_up, learner.rate_scale, adapted)
            updates, optimizer = self._optimizer(jnp.float32(self.learning_rate) * rate_scale, one.weight).update(
                for_optimizer(gradient), learner.optimizer, for_optimizer(learner.weights)
            )
            stepped = _Learner(learner.weights + pace * ravel_pytree(updates)[0], optimizer, rate_scale)

            # Masked rather than branched, so that vmap can sweep target_kl.
            goes_on, is_finite = is_going & ~(kl > self.target_kl), jnp.isfinite(stepped.weights @ stepped.weights)
            learner = optax.tree.where(goes_on & is_finite, stepped, learner)
            log = jnp.append(terms, jnp.array([1, goes_on & ~is_finite], jnp.float32))
            return (learner, goes_on), jnp.where(is_going, log, 0)

        start = _Learner(weights, state.optimizer, state.rate_scale), jnp.array(True)
        (learner, _), log = jax.lax.scan(step, start, minibatches)
        *sums, steps_taken, dropped = log.sum(axis=0)
        metrics = {name: value / steps_taken for name, value in zip(names, sums, strict=True)}
        metrics["learning_rate"] = jnp.float32(self.learning_rate) * learner.rate_scale
        model = state.model.with_params(as_params(learner.weights))
        state = state.replace(**vars(model), optimizer=learner.optimizer, rate_scale=learner.rate_scale)
        return state, metrics | {"nonfinite_gradients": dropped.astype(jnp.int32)}

    def _warmup(self, state: PPOState) -> tuple[Any, Any]:
        """A factor on each weight's step. The actor's stays 0 through the warm-up, and then rises to 1 as slowly."""
        if not self.critic_warmup:
            return 1, False
        share = jnp.clip(state.update_count.astype(jnp.float32) / self.critic_warmup - 1, 0, 1)
        ones = jax.tree.map(jnp.ones_like, state.model.params)
        return ravel_pytree(ones | {"actor": jax.tree.map(lambda x: share * x, ones["actor"])})[0], share < 1

    def _minibatches(self, samples: Transition, rows: jax.Array, rare: jax.Array, rare_std: jax.Array) -> _Minibatch:
        """The statistics of each one's advantages, outside the loop. `rare` is their part from rare rewards."""
        flat_rows = rows.reshape(len(rows), -1)
        valid = samples.valid[flat_rows]
        size = jnp.maximum(total(valid.sum(1, dtype=jnp.float32), self.axis_name), 1)

        def mean_and_std(values: jax.Array) -> tuple[jax.Array, jax.Array]:
            mean = total(values.sum(1, where=valid), self.axis_name) / size
            return mean, jnp.sqrt(total(jnp.square(values - mean[:, None]).sum(1, where=valid), self.axis_name) / size)

        mean, std = mean_and_std(samples.advantage[flat_rows])
        _, usual_std = mean_and_std((samples.advantage - rare)[flat_rows])
        divisor = jnp.hypot(usual_std, rare_std) + 1e-8
        return _Minibatch(rows, size, mean, divisor, jnp.maximum(std / divisor, 1), jnp.arange(len(rows)) == 0)

    def _optimizer(self, rate: jax.Array, weight: Any = 1) -> optax.GradientTransformation:
        rule = [self.optimizer(rate)] if self.optimizer else [optax.scale_by_adam(eps=1e-5), optax.scale(-rate)]
        return optax.chain(optax.clip_by_global_norm(weight * jnp.float32(self.max_grad_norm)), *rule)

    def _adapted(self, scale: jax.Array, kl: jax.Array) -> jax.Array:
        """Slow down above twice the wanted KL, and speed up below half of it."""
        rate = jnp.maximum(self.learning_rate, 1e-30)
        slower = jnp.maximum(scale / _RATE_STEP, jnp.minimum(scale, _LOWEST_RATE / rate))
        faster = jnp.minimum(scale * _RATE_STEP, jnp.maximum(scale, _HIGHEST_RATE / rate))
        adapted = jnp.select([kl > 2 * self.adaptive_kl, kl < self.adaptive_kl / 2], [slower, faster], scale)
        return jnp.where(self.adaptive_kl > 0, adapted, 1).astype(jnp.float32)

    def value(self, state: PPOState, obs: Any) -> jax.Array:
        """The critic's estimate for one raw observation, in scaled rewards. A memory is as at an episode's start."""
        return state.model.value(state.model.init().critic, state.actor.roles.read(obs, state.model.critic_parts))[1]

    def memory_needed(self, env: fenv.Env, key: jax.Array) -> dict[str, int]:
        needs, obs = super().memory_needed(env, key), jax.eval_shape(lambda key: env.reset(key)[1].obs, key)
        num_steps, num_envs = self.batch_shape(env, num_devices(self.axis_name))
        rows = num_steps * num_envs // self.num_minibatches // self.steps_per_sequence, self.steps_per_sequence
        model = jax.eval_shape(lambda key: self._model(env, key, key), key)
        step, _ = jax.eval_shape(lambda model, key, obs: model(model.init(), key, obs)[2], model, key, obs)
        flag = jax.ShapeDtypeStruct((), bool)
        batch = step._replace(terminated=flag, truncated=flag)
        batch = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*rows, *leaf.shape), leaf.dtype), batch)

        def kept_for_gradient(model: ActorCritic, batch: Transition) -> Any:
            return jax.vjp(lambda params: model.with_params(params).evaluate_actions(batch)[:3], model.params)[1]

        final_obs = 0 if model.values_each_step else size_of([step.obs[name] for name in model.critic_parts])
        per_step = size_of(step) + final_obs + 12 * self.num_epochs - 2 * size_of(obs)  # beyond Agent's estimate
        per_step += self.mirror * size_of((step.obs, step.action))
        activations = size_of(jax.eval_shape(kept_for_gradient, model, batch))
        return needs | {
            "the rollout": needs["the rollout"] + num_steps * num_envs * per_step,
            "a minibatch's activations": 2 * activations if self.mirror else activations,
            "the weights": _WEIGHT_COPIES * size_of(model.params),
        }

    def transferring(self, has: Callable[[str], bool]) -> Self:
        automatic = self.critic_warmup is None and not has("critic")
        return self.replace(critic_warmup=_WARMUP_UPDATES) if automatic else self

    def extra_params(self, env: fenv.Env, key: jax.Array) -> Any:
        """Override this to train more weights. A loss finds them in `model.extra`."""
        return ()

    def _model(self, env: fenv.Env, key: jax.Array, critic_key: jax.Array) -> ActorCritic:
        actor = self.untrained_actor(key, env.observation_space, env.action_space)
        sizes = critic_sizes(actor, self.critic_hidden_sizes)
        own: dict[str, Any] = {"encoder": self.critic_encoder, "module": self.critic_network}
        if self.share_encoder and (any(own.values()) or self.actor_network):
            raise ValueError("share_encoder cannot be combined with critic_encoder, critic_network or actor_network.")
        network = Network(actor.roles.critic, 1, 1.0, sizes, self.activation, memory_size=self.memory_size, **own)
        extra = self.extra_params(env, jax.random.fold_in(critic_key, 0))
        return ActorCritic.create(critic_key, actor, network, self.share_encoder, extra)
