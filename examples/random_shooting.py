"""Push ManiSkill's cube with no learning, by trying many futures from one state.

python examples/random_shooting.py
"""

from typing import Any

import jax
import jax.numpy as jnp

import fenv


def plan(env: fenv.Env, state: Any, key: jax.Array, horizon: int) -> tuple[Any, fenv.TimeStep]:
    """Branch every env from the one `state`, and take the first step of the future that pays most."""
    actions = jax.vmap(env.action_space.sample)(jax.random.split(key, env.num_envs))

    def hold(action: jax.Array) -> tuple[Any, jax.Array]:
        first = env.step(state, action)
        _, later = jax.lax.scan(lambda state, _: env.step(state, action), first[0], length=horizon - 1)
        rewards = jnp.append(first[1].reward, later.reward)
        done = jnp.append(first[1].done, later.done)
        same_episode = jnp.cumsum(done) - done == 0
        return first, jnp.sum(rewards, where=same_episode)

    firsts, returns = jax.vmap(hold)(actions)
    return jax.tree.map(lambda leaf: leaf[returns.argmax()], firsts)


def play(env: fenv.Env, key: jax.Array, num_steps: int, horizon: int = 3) -> fenv.TimeStep:
    """One env's timesteps under the planner."""
    reset_key, plan_key = jax.random.split(key)
    states, _ = jax.vmap(env.reset)(jax.random.split(reset_key, env.num_envs))
    state = jax.tree.map(lambda leaf: leaf[0], states)
    keys = jax.random.split(plan_key, num_steps)
    return jax.lax.scan(lambda state, key: plan(env, state, key, horizon), state, keys)[1]


if __name__ == "__main__":
    options = {"control_mode": "pd_ee_delta_pos", "ignore_terminations": True, "rewind": True}
    with fenv.make("maniskill/PushCube-v1", num_envs=32, **options) as env:
        planned = jax.jit(play, static_argnums=2)(env, jax.random.key(0), 50)
        random = fenv.as_policy(lambda key, obs: env.action_space.sample(key))
        baseline = fenv.evaluate(env, random, jax.random.key(0), 32)
        print(f"planner: return {planned.reward.sum():.1f}, success {bool(planned.info['success'].any())}")
        print(f"random actions: mean return {baseline.returns.mean():.1f}")
