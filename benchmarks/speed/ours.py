"""fenv's PPO, its native envs and its command line."""

import json
import os
import subprocess
import sys
import tempfile

import jax

import fenv
from fenv_agents import PPO, SAC, preset
from fenv_agents.training.trainer import Trainer, training_mesh

from . import batches


def ppo(stack, num_envs, num_steps, num_minibatches, updates, seeds=1):
    steps, env = num_envs * num_steps * updates, fenv.make("CartPole-v1")
    plain = {"normalize_observations": False, "normalize_rewards": False, "entropy_coef": 0.01}
    agent = PPO(steps, num_envs, num_steps, num_epochs=4, num_minibatches=num_minibatches, **plain)
    if seeds > 1 or jax.default_backend() != "cpu" or jax.device_count() == 1:
        return batches.over_seeds(lambda both, key: PPO.train(*both, key), (agent, env), seeds, steps)
    trainer = Trainer(agent, env, training_mesh(data_parallel=True))  # as `fenv train --data-parallel` does

    def run():
        jax.block_until_ready(trainer.advance(trainer.init(), updates))
        return steps

    return run


def sac(stack, policy_delay, steps=200):
    """One gradient step for each env step, as in the peers."""
    agent = SAC(steps, num_envs=1, buffer_size=10_000, learning_starts=0, policy_delay=policy_delay)
    return batches.repeated(SAC.train, agent, fenv.make("Pendulum-v1"), jax.random.key(0), steps=steps)


def stepping(stack, env_id, num_envs, num_steps):
    def step(env, state, action):
        state, ts = env.step(state, action)
        return state, (ts.obs, ts.reward, ts.terminated, ts.truncated, ts.final_obs)

    env = fenv.make(env_id)
    return batches.stepping(lambda env, key: env.reset(key)[0], step, env, env.action_space.sample, num_envs, num_steps)


def push_cube(stack, num_workers):
    agent, options = preset("maniskill/PushCube-v1", "cpu")
    agent = agent.replace(target_kl=None)  # every epoch is run, as in the peer
    options |= {"num_envs": agent.num_envs, "num_workers": num_workers, "sim_backend": "physx_cpu"}
    trainer = Trainer(agent, stack.enter_context(fenv.make("maniskill/PushCube-v1", **options)), None)
    state = trainer.init()

    def run():
        nonlocal state
        state, *_ = trainer.advance(state, 2)
        return 2 * agent.num_envs * agent.num_steps

    return run


def command(stack, cached):
    """`fenv train CartPole-v1`, from the start of its process to its end."""
    kept = stack.enter_context(tempfile.TemporaryDirectory())

    def run():
        with tempfile.TemporaryDirectory() as folder:
            cache = {"JAX_ENABLE_COMPILATION_CACHE": "true", "JAX_COMPILATION_CACHE_DIR": kept if cached else folder}
            arguments = [sys.executable, "-m", "fenv_agents", "train", "CartPole-v1"]
            printed = subprocess.check_output(arguments, cwd=folder, env=os.environ | cache)
        if (score := json.loads(printed)["eval_return_mean"]) < 475:
            raise RuntimeError(f"CartPole was not solved: the return is {score}.")
        return 1

    return run
