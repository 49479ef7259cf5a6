"""skrl's PPO learns fenv's CartPole.

pip install ".[skrl]" torch
python examples/skrl_cartpole.py
"""

import torch
from skrl.agents.torch.ppo import PPO
from skrl.memories.torch import RandomMemory
from skrl.trainers.torch import SequentialTrainer
from skrl.utils import set_seed
from skrl.utils.model_instantiators.torch import categorical_model, deterministic_model

import fenv


def train(total_steps=100_000, num_steps=64, episodes=100, seed=0):
    set_seed(seed)
    env = fenv.adapters.to_skrl(fenv.make("CartPole-v1"), num_envs=32)
    common = {"observation_space": env.observation_space, "action_space": env.action_space, "device": env.device}
    network = [{"name": "net", "input": "OBSERVATIONS", "layers": [64, 64], "activations": "tanh"}]
    models = {
        "policy": categorical_model(network=network, output="ACTIONS", **common),
        "value": deterministic_model(network=network, output="ONE", **common),
    }
    settings = {"rollouts": num_steps, "mini_batches": 4, "discount_factor": 0.98, "gae_lambda": 0.9}
    settings |= {"value_clip": 0, "grad_norm_clip": 0}
    settings |= {"experiment": {"write_interval": 0, "checkpoint_interval": 0}}
    memory = RandomMemory(memory_size=num_steps, num_envs=env.num_envs, device=env.device)
    agent = PPO(models=models, memory=memory, cfg=settings, **common)
    schedule = {"timesteps": total_steps // 32, "headless": True, "close_environment_at_exit": False}
    SequentialTrainer(env=env, agents=agent, cfg=schedule).train()

    env = fenv.adapters.to_skrl(fenv.make("CartPole-v1"), num_envs=episodes)
    (observations, _), total = env.reset(), 0.0
    playing = torch.ones(episodes, 1, dtype=torch.bool, device=env.device)
    while playing.any():
        logits = agent.policy.act({"observations": observations})[1]["net_output"]
        observations, rewards, terminated, truncated, _ = env.step(logits.argmax(1, keepdim=True))
        total += rewards[playing].sum().item()
        playing &= ~(terminated | truncated)
    return total / episodes


if __name__ == "__main__":
    print("Mean return:", train())
