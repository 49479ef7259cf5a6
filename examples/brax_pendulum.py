"""Brax's own PPO on fenv's Pendulum, with scaled rewards. Brax 0.14's trainer needs JAX below 0.10."""

from brax.training.agents.ppo import train

import fenv

env = fenv.adapters.to_brax(fenv.wrappers.TransformReward(fenv.make("Pendulum-v1"), lambda reward: reward / 10))
sizes = {"num_envs": 64, "batch_size": 16, "num_minibatches": 4, "unroll_length": 20, "num_updates_per_batch": 8}
_, _, metrics = train.train(
    env, 400_000, episode_length=200, learning_rate=1e-3, discounting=0.95, normalize_observations=True, **sizes
)
print(f"Mean return: {10 * metrics['eval/episode_reward']:.0f}")
