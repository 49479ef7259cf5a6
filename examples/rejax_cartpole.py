"""Rejax's own PPO on fenv's CartPole, with a longer pole. It needs rejax, and gymnax 0.0.9."""

import jax
from rejax import PPO

import fenv

env, params = fenv.adapters.to_gymnax(fenv.make("CartPole-v1", pole_half_length=0.7))
ppo = PPO.create(env=env, env_params=params, total_timesteps=200_000, eval_freq=200_000, learning_rate=1e-3)
_, (_, returns) = jax.jit(ppo.train)(jax.random.PRNGKey(0))
print(f"Mean return: {returns[-1].mean():.0f} of 500")
