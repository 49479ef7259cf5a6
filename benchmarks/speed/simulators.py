"""Simulators through fenv, and through their own APIs. All take random actions, and reset ended episodes."""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

import fenv

from . import batches

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))


def _rollouts(env, num_steps):
    policy = fenv.as_policy(lambda key, obs: env.action_space.sample(key))
    go_on = jax.jit(fenv.continue_rollout, static_argnames="num_steps")
    key = jax.random.key(0)
    state = fenv.run(fenv.start_rollout, env, policy, key)

    def run():
        nonlocal state, key
        key, run_key = jax.random.split(key)
        state, _ = jax.block_until_ready(fenv.run(go_on, env, policy, run_key, state, num_steps))
        return env.num_envs * num_steps

    return run


def bridged(stack, env_id, num_steps, **options):
    return _rollouts(stack.enter_context(fenv.make(env_id, **options)), num_steps)


def _vector_loop(stack, env, num_steps, single_action_space):
    """Actions are drawn beforehand, and next-step mode's dummy resets count as steps: both favour the peer."""
    stack.callback(env.close)
    actions = np.array([[single_action_space.sample() for _ in range(env.num_envs)] for _ in range(num_steps)])
    env.reset()

    def run():
        for action in actions:
            env.step(action)
        return env.num_envs * num_steps

    return run


def _make_gymnasium_env(env_id):
    import gymnasium

    if "MiniGrid" not in env_id:
        return gymnasium.make(env_id, disable_env_checker=True)
    # The same observation that fenv gives: `mission` is text, which the async env cannot share.
    env = gymnasium.make(f"minigrid:{env_id}", disable_env_checker=True)
    return gymnasium.wrappers.FilterObservation(env, ["image", "direction"])


def bare_gymnasium(stack, env_id, num_envs, num_steps, asynchronous):
    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

    makers = [functools.partial(_make_gymnasium_env, env_id)] * num_envs
    env = AsyncVectorEnv(makers, context="spawn") if asynchronous else SyncVectorEnv(makers)
    return _vector_loop(stack, env, num_steps, env.single_action_space)


def bare_envpool(stack, env_id, num_envs, num_steps):
    import envpool

    pool = envpool.make(env_id, env_type="gymnasium", num_envs=num_envs)
    return _vector_loop(stack, pool, num_steps, pool.action_space)


def bare_maniskill(stack, num_scenes, num_envs, num_steps, **options):
    import gymnasium
    import mani_skill.envs  # noqa: F401
    import torch

    from fenv.simulators.vulkan import require_device

    require_device()
    make = functools.partial(gymnasium.make, "PushCube-v1", num_envs=num_envs, obs_mode="state", **options)
    scenes = [stack.enter_context(make()) for _ in range(num_scenes)]
    actions = torch.rand(num_steps, num_scenes, num_envs, 8, device=scenes[0].unwrapped.device) * 2 - 1
    for scene in scenes:
        scene.reset()

    def run():
        for batch in actions:
            for scene, action in zip(scenes, batch, strict=True):
                if scene.step(action)[3].any():
                    scene.reset()
        return num_scenes * num_envs * num_steps

    return run


def isaaclab(stack, num_envs, num_steps, bare):
    """Random actions end episodes on most steps. The bare loop drives the env that fenv built."""
    import torch
    from isaac_toys import cartpole, open_isaac_env

    env = stack.enter_context(cartpole("manager", num_envs=num_envs))
    if not bare:
        return _rollouts(env, num_steps)
    task = open_isaac_env()
    task.cfg.compute_final_obs = False
    actions = torch.randn(num_steps, num_envs, 1, device=task.device)

    def run():
        for action in actions:
            task.step(action)
        return num_envs * num_steps

    return run


def particles(stack, device, num_envs, num_steps, bare=False, main_thread=False, **options):
    """A torch simulator so cheap that the ratio is the bridge's own cost."""
    import torch
    from torch_toys import Particles

    if not bare:
        kind = type("Particles", (Particles,), {"needs_main_thread": main_thread})
        env = fenv.bridge.from_simulator(functools.partial(kind, device=device), num_envs, **options)
        return _rollouts(stack.enter_context(env), num_steps)
    simulator, seeds = Particles(num_envs, device), np.arange(num_envs)
    actions = torch.rand(num_steps, num_envs, 1, device=device) * 2 - 1

    def run():
        for action in actions:
            if (ended := simulator.step(action)[3].cpu().numpy()).any():
                simulator.reset_rows(ended, seeds)
        return num_envs * num_steps

    return run


class Idle(fenv.bridge.Simulator):
    """Returns the same arrays on every step."""

    observation_space, action_space = fenv.spaces.Box(-1, 1, (4,)), fenv.spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs, in_torch):
        self.num_envs, self.torch_device = num_envs, "cpu" if in_torch else None
        self.results = np.zeros((num_envs, 4), "f"), np.zeros(num_envs, "f"), *np.zeros((2, num_envs), bool)
        if in_torch:
            import torch

            self.results = tuple(map(torch.from_numpy, self.results))

    def reset_rows(self, mask, seeds):
        return self.results[0]

    def step(self, action):
        return *self.results, {}


def idle_bridge(stack, in_torch, num_envs, num_steps):
    env = stack.enter_context(fenv.bridge.from_simulator(functools.partial(Idle, in_torch=in_torch), num_envs))

    def play(env, keys, actions):
        return jax.lax.scan(jax.vmap(env.step), jax.vmap(env.reset)(keys)[0], actions)

    inputs = jax.random.split(jax.random.key(0), num_envs), jnp.zeros((num_steps, num_envs, 1))
    return batches.repeated(play, env, *inputs, steps=num_envs * num_steps)


def idle_io_callback(stack, in_torch, num_envs, num_steps):
    """The plainest bridge: it returns no final observation, and checks nothing."""
    simulator = Idle(num_envs, in_torch)
    shapes = tuple(jax.ShapeDtypeStruct(array.shape, np.asarray(array).dtype) for array in simulator.results)

    def on_host(action):
        if not in_torch:
            return simulator.step(np.array(action))[:4]
        results = simulator.step(sys.modules["torch"].from_numpy(np.array(action)))
        return tuple(tensor.numpy() for tensor in results[:4])

    def play(actions):
        return jax.lax.scan(lambda _, action: ((), io_callback(on_host, shapes, action, ordered=True)), (), actions)

    return batches.repeated(play, jnp.zeros((num_steps, num_envs, 1)), steps=num_envs * num_steps)
