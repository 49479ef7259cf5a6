"""Distillation: a student acts, a frozen teacher labels each of its observations, and the student learns the labels."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import fenv

from ..agent import Metrics, TrainState, Trajectory
from ..keys import to_fast_key
from ..networks.actions import RawAction, without_bounds
from ..networks.actor import Actor
from ..networks.observations import Part, Parts, in_order, parts_of
from ..settings import setting
from .base import Keys, MinibatchAgent


class DistillationState(TrainState):
    actor: Actor
    teacher: fenv.Policy
    optimizer: Any


class _Labelled(NamedTuple):
    obs: Parts
    memory: Any
    label: RawAction
    done: Any = None
    valid: Any = None


class _Taught(fenv.Policy):
    """The student acts, and the teacher labels. Any `teacher_parts` are joined into the one array that it reads."""

    student: Actor
    teacher: fenv.Policy
    teacher_parts: tuple[Part, ...] = fenv.static()

    def init(self) -> tuple[Any, Any]:
        return self.student.init(), self.teacher.init()

    def __call__(self, carry: Any, key: jax.Array, obs: Any) -> tuple[Any, Any, _Labelled]:
        (memory, teacher_memory), parts = carry, [part.read(obs) for part in self.teacher_parts] or [obs]
        seen = parts[0] if len(parts) == 1 else jnp.concatenate([*map(jnp.ravel, parts)])
        teacher_memory, label, *_ = self.teacher(teacher_memory, key, seen)
        next_memory, action = self.student.replace(deterministic=False)(memory, key, obs)
        labelled = _Labelled(self.student.roles.read(obs), memory, self.student.head.from_env(label))
        return (next_memory, teacher_memory), action, labelled


class Distillation(MinibatchAgent):
    """Teach a student to act as `teacher` does. Each reads its own parts of the observation, and rewards are unused."""

    total_steps: int = 100_000
    _: dataclasses.KW_ONLY
    teacher: fenv.Policy | None = setting(
        None, "The policy to imitate. On the command line, a run folder.", static=False
    )
    teacher_keys: Keys = setting(None, "The parts that make up, in this order, the one array that the teacher reads.")
    hidden_sizes: tuple[int, ...] = (128, 128)
    activation: str = "elu"
    learning_rate: float = 1e-3
    max_grad_norm: float = 1.0
    initial_log_std: float = -1.5

    default_num_envs = 16
    not_transferred = ("optimizer", "teacher")

    def init(self, env: fenv.Env, key: jax.Array) -> DistillationState:
        if self.teacher is None:
            raise ValueError("Distillation needs a teacher: teacher=load_policy(RUN) in Python, or --teacher RUN.")
        if isinstance(self.teacher, Actor) and self.teacher.action_space != without_bounds(env.action_space):
            raise ValueError(f"The teacher acts in {self.teacher.action_space}, but this env takes {env.action_space}.")
        actor = self.untrained_actor(jax.random.split(to_fast_key(key), 4)[0], env.observation_space, env.action_space)
        common = self.start(env, _Taught(actor, self.teacher, ()), key)
        teacher = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), self.teacher)
        return DistillationState(
            **common, actor=actor, teacher=teacher, optimizer=self._optimizer(0).init(actor.params)
        )

    def update(self, env: fenv.Env, state: DistillationState) -> tuple[DistillationState, Metrics]:
        def keep(step: Trajectory) -> _Labelled:
            return step.extras._replace(done=step.done, valid=step.valid)

        key, optimizer = self.update_key(state), self._optimizer(self.progress(env, state))
        policy = _Taught(state.actor, state.teacher, self._teacher_parts(env))
        state, steps, metrics = self.collect(env, state, policy, keep)
        actor, outliers = state.actor.observe_parts(steps.obs, steps.valid, self.axis_name)
        samples, rows = self.in_minibatches(key, steps)

        def step(carry: tuple[Any, Any], rows: jax.Array) -> tuple[tuple[Any, Any], tuple[jax.Array, jax.Array]]:
            (params, moments), batch = carry, jax.tree.map(lambda leaf: leaf[rows], samples)
            loss, gradients = jax.value_and_grad(lambda params: _loss(actor.replace(params=params), batch))(params)
            params, moments, dropped = self.gradient_step(optimizer, gradients, params, moments)
            return (params, moments), (loss, dropped)

        (params, moments), (losses, dropped) = jax.lax.scan(step, (actor.params, state.optimizer), rows)
        metrics |= {
            "imitation_loss": losses.mean(),
            "nonfinite_gradients": dropped.sum(dtype=jnp.int32),
            "outliers": outliers,
        }
        return state.replace(actor=actor.replace(params=params), optimizer=moments), metrics

    def _optimizer(self, progress: Any) -> optax.GradientTransformation:
        rate = jnp.float32(self.learning_rate * (1 - self.anneal_learning_rate * progress))
        return optax.chain(optax.clip_by_global_norm(jnp.float32(self.max_grad_norm)), optax.adam(rate))

    def _teacher_parts(self, env: fenv.Env) -> tuple[Part, ...]:
        """Empty if the teacher reads the observation as it is. By default, the only part with its one array's shape."""
        parts, actor = parts_of(env.observation_space), self.teacher if isinstance(self.teacher, Actor) else None
        if self.teacher_keys:
            parts = in_order(parts, "teacher_keys", self.teacher_keys)
        elif actor is None or actor.roles.parts[0].path:
            return ()
        wanted = actor.roles.parts[0].space.shape if actor else None
        if not self.teacher_keys:
            parts = [part for part in parts if part.space.shape == wanted]
        shape = parts[0].space.shape if len(parts) == 1 else (sum(math.prod(part.space.shape) for part in parts),)
        if wanted not in (None, shape):
            shapes = {part.name: part.space.shape for part in parts_of(env.observation_space)}
            raise ValueError(
                f"The teacher reads one array of shape {wanted}, and the observation's parts are {shapes}. "
                "Set teacher_keys to those that make it up, in order."
            )
        return tuple(parts)


def _loss(actor: Actor, batch: _Labelled) -> jax.Array:
    """Half the squared error of the mean action, and the cross-entropy of the choices."""
    if batch.valid.ndim == 2:  # sequences
        return jax.vmap(_loss, (None, 0))(actor, batch).mean()

    def loss(outputs: jax.Array, obs: Parts, label: RawAction) -> jax.Array:
        distribution = actor.distribution(actor.masked(outputs, obs))
        chosen = jnp.take_along_axis(distribution.log_probs, label.choices[:, None], axis=1)
        return 0.5 * jnp.sum((distribution.continuous.mode() - label.continuous) ** 2) - chosen.sum()

    memory, features = jax.tree.map(lambda steps: steps[0], batch.memory), jax.vmap(actor.features)(batch.obs)
    outputs = actor.network.unroll(actor.params["network"], memory, features, batch.done)
    return jnp.where(batch.valid, jax.vmap(loss)(outputs, batch.obs, batch.label), 0).mean()
