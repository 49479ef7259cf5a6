"""PQN (Gallici et al., 2024): Q-learning from many envs at once, with no replay buffer and no target network.

Copy this file anywhere, and from its folder run:

    fenv train CartPole-v1 --agent pqn:PQN
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import fenv
from fenv_agents import Actor, Agent, TrainState, setting


class PQNState(TrainState):
    q: Actor  # its outputs are the action values, so its deterministic action is the greedy one
    optimizer: Any


class EpsilonGreedy(fenv.Policy):
    q: Actor
    epsilon: jax.Array

    def __call__(self, carry: Any, key: jax.Array, obs: Any) -> tuple[Any, jax.Array]:
        values, (explore_key, choice_key) = q_values(self.q, obs), jax.random.split(key)
        allowed = jax.random.categorical(choice_key, jnp.where(values > -1e8, 0.0, -jnp.inf))  # masked values are -1e9
        index = jnp.where(jax.random.uniform(explore_key) < self.epsilon, allowed, values.argmax())
        return carry, (index + self.q.action_space.start).astype(jnp.int32)


def q_values(q: Actor, obs: Any) -> jax.Array:
    return q.outputs((), obs)[1]


class PQN(Agent):
    num_epochs: int = setting(4, "Passes over each update's steps.", low=1, resumable=True)
    num_minibatches: int = setting(16, "Gradient steps per pass.", low=1, resumable=True)
    hidden_sizes: tuple[int, ...] = setting((256, 256), "The layers of the Q-network.", low=1)
    learning_rate: float = setting(1e-4, "RAdam's first step size. It falls linearly to 0.", low=0, search=10)
    gamma: float = setting(0.99, "The discount.", low=0, high=1, perturb="complement", search=5)
    q_lambda: float = setting(0.95, "The decay of the targets' trace.", low=0, high=1, perturb="complement")
    final_epsilon: float = setting(0.2, "The share of random actions falls from 1 to this.", low=0, high=1)
    exploration_fraction: float = setting(0.2, "The share of training over which it falls.", low=1e-6, high=1)
    reward_scale: float = setting(0.1, "Rewards are multiplied by this.", low=0)
    max_grad_norm: float = setting(10.0, "Gradients are scaled down to this global norm.", low=0)

    def init(self, env: fenv.Env, key: jax.Array) -> PQNState:
        if not isinstance(env.action_space, fenv.spaces.Discrete):
            raise ValueError(f"PQN needs a Discrete action space, but this env has {env.action_space}.")
        layers = {"hidden_sizes": self.hidden_sizes, "activation": "relu", "layer_norm": True}
        q = Actor.create(key, env.observation_space, env.action_space, **layers)
        return PQNState(**self.start(env, q, key), q=q, optimizer=self.optimizer(self.learning_rate).init(q.params))

    def optimizer(self, learning_rate: Any) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(self.max_grad_norm), optax.radam(learning_rate))

    def policy(self, state: PQNState, deterministic: bool = True) -> fenv.Policy:
        return state.q if deterministic else EpsilonGreedy(state.q, jnp.float32(self.final_epsilon))

    def update(self, env: fenv.Env, state: PQNState) -> tuple[PQNState, dict[str, jax.Array]]:
        progress, key = self.progress(env, state), self.update_key(state)
        epsilon = jnp.maximum(1 - progress / self.exploration_fraction, 0) * (1 - self.final_epsilon)
        state, steps, metrics = self.collect(env, state, EpsilonGreedy(state.q, epsilon + self.final_epsilon))
        q, outliers = state.q.observe(steps.obs, steps.valid)
        next_values = jax.vmap(jax.vmap(lambda obs: q_values(q, obs).max()))(steps.final_obs)
        samples = steps.obs, steps.action - env.action_space.start, self.targets(steps, next_values), steps.valid
        samples = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), samples)
        optimizer = self.optimizer(jnp.float32(self.learning_rate * (1 - progress)))

        def loss(params: Any, rows: jax.Array) -> jax.Array:
            obs, action, target, valid = jax.tree.map(lambda leaf: leaf[rows], samples)
            values = jax.vmap(lambda obs, action: q_values(q.replace(params=params), obs)[action])(obs, action)
            return jnp.mean(jnp.where(valid, 0.5 * (values - target) ** 2, 0))

        def step(carry: tuple[Any, Any], rows: jax.Array) -> tuple[tuple[Any, Any], tuple[jax.Array, jax.Array]]:
            params, optimizer_state = carry
            value, gradients = jax.value_and_grad(loss)(params, rows)
            params, optimizer_state, is_dropped = self.gradient_step(optimizer, gradients, params, optimizer_state)
            return (params, optimizer_state), (value, is_dropped)

        # Rows that do not fill the last minibatch wait for another shuffle.
        size = max(1, steps.valid.size // self.num_minibatches)
        orders = jax.vmap(lambda key: jax.random.permutation(key, steps.valid.size))(
            jax.random.split(key, self.num_epochs)
        )
        minibatches = orders[:, : size * self.num_minibatches].reshape(-1, size)
        (params, optimizer_state), (losses, dropped) = jax.lax.scan(step, (q.params, state.optimizer), minibatches)
        metrics |= {"q_loss": losses.mean(), "nonfinite_gradients": dropped.sum(), "outliers": outliers}
        return state.replace(q=q.replace(params=params), optimizer=optimizer_state), metrics

    def targets(self, steps: Any, next_values: jax.Array) -> jax.Array:
        """Q(lambda), backwards. Any end cuts the trace, but only a termination stops the bootstrap."""

        def earlier(later: tuple[jax.Array, jax.Array], step: tuple) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
            (target, is_usable), (reward, terminated, done, valid, value) = later, step
            future = jnp.where(is_usable & ~done, self.q_lambda * target + (1 - self.q_lambda) * value, value)
            target = (self.reward_scale * reward + self.gamma * jnp.where(terminated, 0, future)).astype(jnp.float32)
            return (target, valid), target

        last = next_values[-1], jnp.zeros_like(steps.valid[-1])
        columns = steps.reward, steps.terminated, steps.done, steps.valid, next_values
        return jax.lax.scan(earlier, last, columns, reverse=True)[1]
