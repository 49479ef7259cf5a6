"""Stable-Baselines3's PPO learns EnvPool's Pendulum through fenv, and is scored on Gymnasium's own too.

pip install ".[sb3,envpool]"
python examples/sb3_pendulum.py
"""

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import fenv


def train(total_steps=100_000, num_steps=256, episodes=100, seed=0):
    with fenv.make("envpool/Pendulum-v1", num_envs=16) as env:
        ours = fenv.adapters.to_sb3(env)
        settings = {"gamma": 0.9, "learning_rate": 1e-3, "batch_size": 128, "use_sde": True, "sde_sample_freq": 4}
        model = PPO("MlpPolicy", ours, n_steps=num_steps, seed=seed, **settings).learn(total_steps)
        envs = {"envpool": ours, "gymnasium": make_vec_env("Pendulum-v1", n_envs=16, seed=seed)}
        return {name: float(evaluate_policy(model, each, episodes)[0]) for name, each in envs.items()}


if __name__ == "__main__":
    print("Mean returns:", train())
