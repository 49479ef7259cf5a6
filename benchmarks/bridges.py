"""Steps per second through fenv, against each simulator's own API. Run it on an idle machine.

    python benchmarks/bridges.py [minigrid] [cartpole] [cartpole-256] [envpool] [maniskill] [torch-cpu]
    python benchmarks/bridges.py [maniskill-cuda] [torch-cuda] [gym]
    .venv-isaac/bin/python benchmarks/bridges.py isaaclab

All contenders take random actions and reset ended episodes. They take turns over several rounds, and
the ratio is the median of the rounds' ratios, so that a slow spell of the machine hits all alike.
"""

import contextlib
import functools
import statistics
import sys
import time
import warnings
from pathlib import Path

import jax
import numpy as np

import fenv

ROUNDS = 15
sys.path.append(str(Path(__file__).parent.parent / "tests"))


def fenv_loop(stack, env_id, num_envs, num_steps, **options):
    return rollout_loop(stack.enter_context(fenv.make(env_id, num_envs=num_envs, **options)), num_steps)


def rollout_loop(env, num_steps):
    policy = fenv.as_policy(lambda key, obs: env.action_space.sample(key))
    go_on = jax.jit(fenv.continue_rollout, static_argnames="num_steps")
    key = jax.random.key(0)
    state = fenv.run(fenv.start_rollout, env, policy, key)

    def run():
        nonlocal state, key
        key, run_key = jax.random.split(key)
        state, _ = fenv.run(go_on, env, policy, run_key, state, num_steps)
        return env.num_envs * num_steps

    return run


def vector_loop(stack, env, num_steps, single_action_space):
    """Actions are drawn beforehand, and next-step mode's dummy resets count as steps: both favour the peer."""
    stack.callback(env.close)
    actions = np.array([[single_action_space.sample() for _ in range(env.num_envs)] for _ in range(num_steps)])
    env.reset()

    def run():
        for action in actions:
            env.step(action)
        return env.num_envs * num_steps

    return run


def gymnasium_contest(stack, env_id, num_envs, num_steps, make_env):
    import gymnasium

    peers = {"Gymnasium sync": gymnasium.vector.SyncVectorEnv([make_env] * num_envs)}
    if num_envs <= 16:  # it starts a process per env
        peers["Gymnasium async"] = gymnasium.vector.AsyncVectorEnv([make_env] * num_envs, context="spawn")
    ours = functools.partial(fenv_loop, stack, f"gymnasium/{env_id}", num_envs, num_steps)
    return (
        {name: vector_loop(stack, env, num_steps, env.single_action_space) for name, env in peers.items()},
        {"fenv, 0 workers": ours(), "fenv, 2 workers": ours(num_workers=2)},
    )


def make_door_key():
    import gymnasium

    # The same observation that fenv gives: `mission` is text, which the async env cannot share.
    env = gymnasium.make("minigrid:MiniGrid-DoorKey-5x5-v0", disable_env_checker=True)
    return gymnasium.wrappers.FilterObservation(env, ["image", "direction"])


def minigrid(stack):
    return gymnasium_contest(stack, "MiniGrid-DoorKey-5x5-v0", 16, 250, make_door_key)


def cartpole(stack, num_envs=16):
    import gymnasium

    make_env = functools.partial(gymnasium.make, "CartPole-v1", disable_env_checker=True)
    return gymnasium_contest(stack, "CartPole-v1", num_envs, 16_000 // num_envs, make_env)


def cartpole_256(stack):
    return cartpole(stack, 256)


def envpool(stack):
    import envpool

    pool = envpool.make("HalfCheetah-v4", env_type="gymnasium", num_envs=16)
    ours = fenv_loop(stack, "envpool/HalfCheetah-v4", 16, 1000)
    return {"EnvPool": vector_loop(stack, pool, 1000, pool.action_space)}, {"fenv, 0 workers": ours}


def bare_maniskill(stack, num_envs, num_steps, **options):
    import gymnasium
    import torch

    env = gymnasium.make("PushCube-v1", num_envs=num_envs, obs_mode="state", **options)
    stack.callback(env.close)
    actions = torch.rand(num_steps, num_envs, 8, device=env.unwrapped.device) * 2 - 1
    env.reset()

    def run():
        for action in actions:
            if env.step(action)[3].any():
                env.reset()
        return num_envs * num_steps

    return run


def maniskill(stack):
    ours = functools.partial(fenv_loop, stack, "maniskill/PushCube-v1", 16, 50, sim_backend="physx_cpu")
    contenders = {"fenv, 0 workers": ours(), "fenv, 2 workers": ours(num_workers=2)}
    return {"one bare ManiSkill loop": bare_maniskill(stack, 1, 800, render_backend="cpu")}, contenders


def maniskill_cuda(stack):
    ours = functools.partial(fenv_loop, stack, "maniskill/PushCube-v1", 1024, 100, ignore_terminations=True)
    contenders = {"fenv, dlpack": ours(transport="dlpack"), "fenv, host": ours(transport="host")}
    return {"bare ManiSkill": bare_maniskill(stack, 1024, 100)}, contenders


def torch_contest(stack, device, num_envs, num_steps):
    """A simulator so cheap that the ratio is the bridge's own cost."""
    import torch
    from torch_toys import Particles

    class OnMainThread(Particles):
        needs_main_thread = True

    bare, seeds = Particles(num_envs, device), np.arange(num_envs)
    actions = torch.rand(num_steps, num_envs, *bare.action_space.shape, device=device) * 2 - 1

    def run():
        for action in actions:
            if (ended := bare.step(action)[3].cpu().numpy()).any():
                bare.reset_rows(ended, seeds)
        return num_envs * num_steps

    def ours(kind, **options):
        env = fenv.bridge.from_simulator(functools.partial(kind, device=device), num_envs, **options)
        return rollout_loop(stack.enter_context(env), num_steps)

    return {"bare torch loop": run}, {
        "fenv": ours(Particles),
        "fenv, host transport": ours(Particles, transport="host"),
        "fenv, main thread": ours(OnMainThread),
    }


def torch_cpu(stack):
    return torch_contest(stack, "cpu", 1024, 200)


def torch_cuda(stack):
    return torch_contest(stack, "cuda", 4096, 200)


def gym(stack):
    """Old Gym under Python 3.8, against the same task in a worker of this Python. Run `make old-gym` first."""
    from toys import gym_python

    loop = functools.partial(fenv_loop, stack, num_envs=16, num_steps=300, num_workers=1)
    ours = loop("gym/Acrobot-v1", python=gym_python("0.23"))
    return {"fenv, Gymnasium worker": loop("gymnasium/Acrobot-v1")}, {"fenv, Python 3.8 worker": ours}


def isaaclab(stack, num_envs=256, num_steps=50):
    """There is one simulation per process, so both drive the same. Random actions end episodes on most steps."""
    import torch
    from isaac_toys import cartpole, open_isaac_env

    with contextlib.redirect_stdout(sys.stderr):
        env = stack.enter_context(cartpole("manager", num_envs=num_envs))
    bare = open_isaac_env()
    actions = torch.randn(num_steps, num_envs, 1, device=bare.device)

    def run():
        for action in actions:
            bare.step(action)
        return num_envs * num_steps

    return {"bare Isaac Lab": run}, {"fenv": rollout_loop(env, num_steps)}


def speed(run):
    started = time.perf_counter()
    return run() / (time.perf_counter() - started)


def compare(contest):
    with contextlib.ExitStack() as stack:
        peers, ours = contest(stack)
        for run in (peers | ours).values():
            run()  # compiles, and warms up
        rounds = [{name: speed(run) for name, run in (peers | ours).items()} for _ in range(ROUNDS)]
    print(contest.__name__)
    for name in peers | ours:
        ratios = [speeds[name] / max(speeds[peer] for peer in peers) for speeds in rounds]
        typical = statistics.median(speeds[name] for speeds in rounds)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"  {name:26}{typical:9,.0f} steps/s  {statistics.median(ratios):5.2f}x the best peer ({spread})")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    usual = minigrid, cartpole, cartpole_256, envpool, maniskill, torch_cpu
    contests = {c.__name__.replace("_", "-"): c for c in (*usual, maniskill_cuda, torch_cuda, gym, isaaclab)}
    for contest in [contests[name] for name in sys.argv[1:]] or usual:
        compare(contest)
