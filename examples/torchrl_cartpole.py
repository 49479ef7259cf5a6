"""TorchRL's PPO learns fenv's CartPole.

pip install ".[torchrl]"
python examples/torchrl_cartpole.py
"""

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import fenv


def train(total_steps=102_400, num_steps=32, episodes=100, seed=0):
    torch.manual_seed(seed)
    env = fenv.adapters.to_torchrl(fenv.make("CartPole-v1"), num_envs=32, device="cpu")
    env.set_seed(seed)
    logits = TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        logits, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )
    critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]), ["observation"])
    advantage = GAE(gamma=0.98, lmbda=0.9, value_network=critic)
    loss = ClipPPOLoss(actor, critic, normalize_advantage=True, entropy_bonus=False, loss_critic_type="l2")
    size = 32 * num_steps
    optimizer = torch.optim.Adam(loss.parameters(), 2e-3)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_steps // size)

    for batch in Collector(
        env, actor, frames_per_batch=size, total_frames=total_steps, auto_register_policy_transforms=True
    ):
        with torch.no_grad():
            batch = advantage(batch).reshape(-1)
        for _ in range(8):
            for rows in torch.randperm(len(batch)).chunk(2):
                losses = loss(batch[rows])
                optimizer.zero_grad()
                (losses["loss_objective"] + losses["loss_critic"]).backward()
                optimizer.step()
        decay.step()

    env = fenv.adapters.to_torchrl(fenv.make("CartPole-v1"), num_envs=episodes, device="cpu")
    env.set_seed(seed + 1)
    with torch.no_grad(), set_exploration_type(ExplorationType.MODE):
        steps = env.rollout(500, actor, break_when_any_done=False, break_when_all_done=True)
    # TorchRL pads each episode to the longest by repeating its last step.
    return (steps["next", "reward"] * ~steps["next", "done"].cumsum(1).gt(1)).sum().item() / episodes


if __name__ == "__main__":
    print("Mean return:", train())
