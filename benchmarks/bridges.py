"""Steps per second through fenv, against each simulator's own API. Run it on an idle machine.

    python benchmarks/bridges.py [minigrid] [cartpole] [cartpole-256] [envpool] [maniskill] [maniskill-cuda]

All contenders take random actions and reset ended episodes. They take turns over several rounds, and
the ratio is the median of the rounds' ratios, so that a slow spell of the machine hits all alike.
"""

import contextlib
import functools
import statistics
import sys
import time
import warnings

import gymnasium
import jax
import numpy as np

import fenv

ROUNDS = 15


def fenv_loop(stack, env_id, num_envs, num_steps, **options):
    env = stack.enter_context(fenv.make(env_id, num_envs=num_envs, **options))
    policy = fenv.as_policy(lambda key, obs: env.action_space.sample(key))
    go_on = jax.jit(fenv.continue_rollout, static_argnames="num_steps")
    key = jax.random.key(0)
    state = fenv.start_rollout(env, policy, key)

    def run():
        nonlocal state, key
        key, run_key = jax.random.split(key)
        state, _ = jax.block_until_ready(go_on(env, policy, run_key, state, num_steps))
        return num_envs * num_steps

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
    peers = {"Gymnasium sync": gymnasium.vector.SyncVectorEnv([make_env] * num_envs)}
    if num_envs <= 16:  # it starts a process per env
        peers["Gymnasium async"] = gymnasium.vector.AsyncVectorEnv([make_env] * num_envs, context="spawn")
    ours = functools.partial(fenv_loop, stack, f"gymnasium/{env_id}", num_envs, num_steps)
    return (
        {name: vector_loop(stack, env, num_steps, env.single_action_space) for name, env in peers.items()},
        {"fenv, 0 workers": ours(), "fenv, 2 workers": ours(num_workers=2)},
    )


def make_door_key():
    # The same observation that fenv gives: `mission` is text, which the async env cannot share.
    env = gymnasium.make("minigrid:MiniGrid-DoorKey-5x5-v0", disable_env_checker=True)
    return gymnasium.wrappers.FilterObservation(env, ["image", "direction"])


def minigrid(stack):
    return gymnasium_contest(stack, "MiniGrid-DoorKey-5x5-v0", 16, 250, make_door_key)


def cartpole(stack, num_envs=16):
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
    contests = {
        c.__name__.replace("_", "-"): c for c in (minigrid, cartpole, cartpole_256, envpool, maniskill, maniskill_cuda)
    }
    for name in sys.argv[1:] or [name for name in contests if "cuda" not in name]:
        compare(contests[name])
