"""Tiny envs with known answers. A counter observes its step index, 0 at reset, and pays 1 a step."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from paths import ROOT

import fenv
from fenv import TimeStep
from fenv.spaces import Box, Dict, Discrete, MultiDiscrete
from fenv.wrappers import AutoReset, TimeLimit

KEY = jax.random.key(0)
NEVER = 10**6
IDLE = fenv.as_policy(lambda key, obs: jnp.int32(0))
rollout = jax.jit(fenv.rollout, static_argnames=("num_envs", "num_steps", "keep"))


def looping(env, limit=NEVER):
    return AutoReset(TimeLimit(env, limit))


def random_policy(env):
    return fenv.as_policy(lambda key, obs: env.action_space.sample(key))


def keys(count):
    return jax.random.split(KEY, count)


def gym_python(version):
    """The Python 3.8 that `make old-gym` gave that version of Gym."""
    return str(ROOT / f".venv-gym-{version}" / "bin" / "python")


def first_env(array):
    return np.asarray(array)[:, 0].squeeze().tolist()


@contextlib.contextmanager
def count_compilations():
    """A list that grows by the name of each program that XLA compiles."""
    compiled, listening = [], [True]

    def listen(event, *_, fun_name=None, **__):
        if listening and event == "/jax/core/compile/backend_compile_duration":
            compiled.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield compiled
    listening.clear()


class Counter(fenv.Env):
    """`success` is true, and `metric` is 1, on step `marked` alone."""

    ends_at: int = NEVER
    marked: int = 1
    pay: float = 1.0

    observation_space = Box(0, np.inf, (1,))
    action_space = Discrete(2)

    def reset(self, key):
        return self._report(jnp.int32(0), 0.0)

    def step(self, count, action):
        return self._report(count + 1, self.pay)

    def _report(self, count, reward):
        info = {"success": count == self.marked, "metric": (count == self.marked).astype(jnp.float32)}
        return count, TimeStep.of(count[None].astype(jnp.float32), reward, count >= self.ends_at, info=info)


class RandomStart(fenv.Env):
    """Starts uniformly in [0, 1), and moves up by 1 a step."""

    observation_space = Box(0, np.inf, (1,))
    action_space = Discrete(2)

    def reset(self, key):
        position = jax.random.uniform(key, (1,), jnp.float32)
        return position, TimeStep.of(position)

    def step(self, position, action):
        return position + 1, TimeStep.of(position + 1, 1.0)


class CounterSimulator(fenv.bridge.Simulator):
    """A batch of counters that reuses its buffers, and logs its calls. The second feature is the seed."""

    observation_space = Box(0, np.inf, (2,), np.float64)
    action_space = Discrete(2)
    info_space = Dict(success=Box(0, 1, (), bool), metric=Box(0, 1, ()))

    def __init__(self, num_envs, ends_at=NEVER, marked=1, fails_at=None):
        self.num_envs, self.ends_at, self.marked, self.fails_at = num_envs, ends_at, marked, fails_at
        self.obs, self.calls, self.actions, self.closed = np.zeros((num_envs, 2)), [], [], False

    def reset(self, seeds):
        self.calls.append("reset")
        return super().reset(seeds)

    def reset_rows(self, mask, seeds):
        self.obs[mask, 0], self.obs[mask, 1] = 0, seeds[mask] / 2**31
        return self.obs

    def step(self, action):
        self.calls.append("step")
        self.actions.append(action)
        if self.calls.count("step") == self.fails_at:
            raise ZeroDivisionError("the gearbox jammed")
        self.obs[:, 0] += 1
        count = self.obs[:, 0]
        info = {"success": count == self.marked, "metric": 1.0 * (count == self.marked)}
        return self.obs, np.ones(self.num_envs), count >= self.ends_at, np.zeros(self.num_envs, bool), info

    def close(self):
        self.closed = True


class RewindableCounter(CounterSimulator):
    def snapshot(self):
        return {"obs": self.obs}

    def restore(self, snapshot):
        self.obs[:] = snapshot["obs"]


@contextlib.contextmanager
def bridged_counter(num_envs=4, *, kind=CounterSimulator, ends_at=NEVER, marked=1, fails_at=None, **options):
    """The env, and the simulator behind it."""
    simulator = kind(num_envs, ends_at, marked, fails_at)
    with fenv.bridge.from_simulator(lambda _: simulator, num_envs, **options) as env:
        yield env, simulator


class Everything(fenv.Env):
    """A part for each of PPO's roles, and an action of each kind. The mask allows two of the three gears."""

    observation_space = Dict(
        action_mask=Box(0, 1, (7,), bool),
        critic=Box(-np.inf, np.inf, (2,)),
        level=Discrete(3, start=1),
        sensors=Dict(camera=Box(0, 255, (2, 16, 16), np.uint8), joints=Box(-np.inf, np.inf, (2,))),
    )
    action_space = Dict(gear=Discrete(3, start=-1), grip=MultiDiscrete([2, 2]), move=Box([0, -np.inf], [10, np.inf]))

    def reset(self, key):
        return key, TimeStep.of(self.observe(key))

    def observe(self, key):
        obs = self.observation_space.sample(key)
        obs["sensors"]["joints"] += 1000
        return obs | {"action_mask": jnp.arange(7) != obs["level"] - 1}

    def step(self, key, action):
        allowed, key = self.observe(key)["action_mask"][action["gear"] + 1], jax.random.split(key)[0]
        reward = jnp.where(allowed, action["move"][0] / 10, -1e6)
        return key, TimeStep.of(self.observe(key), reward, jax.random.bernoulli(key, 0.2))


@jax.jit
def slow_weights(key):
    large = jax.random.uniform(key, (1024, 1024))
    return (large @ large)[:256, :256] + large.mean()


def heavy_rollout(env, num_steps):
    """XLA keeps a light loop on the calling thread. JAX 0.12 keeps a heavy one too, unless an input is still due."""

    def act(weights, key, obs):
        total = jnp.tanh((weights + jax.tree.leaves(obs)[0][0]) @ weights).sum()
        return jnp.full(env.action_space.shape, total < 0, env.action_space.dtype)

    policy = fenv.as_policy(jax.tree_util.Partial(act, slow_weights(KEY)))
    return rollout(env, policy, KEY, num_steps=num_steps)


class Awkward(fenv.Env):
    """Spaces that run format 2 read differently: more planes than rows, a constant, and bounds that are none."""

    observation_space = Dict(planes=Box(0, 1, (32, 16, 16)), constant=Box(-9, 9, (1,)))
    action_space = Box([-1e9, 0.01], [1e9, np.inf])

    def reset(self, key):
        obs = {"planes": jax.random.uniform(key, (32, 16, 16)), "constant": jnp.ones(1)}
        return key, TimeStep.of(obs)

    def step(self, key, action):
        key, timestep = self.reset(jax.random.split(key)[0])
        return key, timestep.replace(reward=jnp.float32(action[1]))
