"""The counters that the adapters' tests share, as native envs and as simulators. No trainer is imported here.

An observation is `[step, start]`: the index in the episode, and a number drawn for each episode.
The action 1 terminates an episode, and its third step truncates it. So rows can end at different times.
"""

import threading

import jax
import jax.numpy as jnp
import numpy as np
from toys import looping

import fenv
from fenv import TimeStep
from fenv.spaces import Box, Dict, Discrete

LIMIT = 3
KINDS = ["native", "bridged", "rewind"]


class Stopwatch(fenv.Env):
    observation_space = Box(0, 9, (2,))
    action_space = Discrete(2)

    def reset(self, key):
        obs = jnp.array([0, jax.random.uniform(key)], jnp.float32)
        return obs, TimeStep.of(obs, info={"success": False})

    def step(self, obs, action):
        obs = obs.at[0].add(1)
        return obs, TimeStep.of(obs, 1.0, action == 1, info={"success": action == 1})

    def render(self, obs):
        return jnp.full((4, 6, 3), obs[0], jnp.uint8)


class StopwatchSimulator(fenv.bridge.Simulator):
    observation_space, action_space = Stopwatch.observation_space, Stopwatch.action_space
    info_space = Dict(success=Box(0, 1, (), bool))
    max_episode_steps = LIMIT

    def __init__(self, num_envs, needs_main_thread=False):
        self.num_envs, self.needs_main_thread = num_envs, needs_main_thread
        self.obs, self.threads, self.num_resets = np.zeros((num_envs, 2), np.float32), set(), 0

    def reset(self, seeds):
        self.num_resets += 1
        return super().reset(seeds)

    def reset_rows(self, mask, seeds):
        self.obs[mask, 0], self.obs[mask, 1] = 0, seeds[mask] / 2**31
        return self.obs

    def step(self, action):
        self.threads.add(threading.current_thread())
        self.obs[:, 0] += 1
        return self.obs, np.ones(self.num_envs), action == 1, np.zeros(self.num_envs, bool), {"success": action == 1}

    def render(self):
        return np.ones((1, 4, 6, 3), np.uint8) * self.obs[:, 0].astype(np.uint8).reshape(-1, 1, 1, 1)

    def snapshot(self):
        return {"obs": self.obs}

    def restore(self, snapshot):
        self.obs[:] = snapshot["obs"]


def stopwatch(kind, num_envs=2):
    if kind == "native":
        return looping(Stopwatch(), LIMIT).replace(default_batch=num_envs)
    return fenv.bridge.from_simulator(StopwatchSimulator, num_envs, rewind=kind == "rewind")


class Echo(fenv.Env):
    """Observes its action under "now", and the one before under "before". Its state is the action itself."""

    actions: fenv.spaces.Space = fenv.static()

    @property
    def observation_space(self):
        return Dict(before=self.actions, now=self.actions)

    @property
    def action_space(self):
        return self.actions

    def reset(self, key):
        first = jax.tree.map(lambda part: jnp.clip(jnp.zeros(part.shape), part.low, part.high), self.actions.tree())
        first = jax.tree.map(lambda part, value: value.astype(part.dtype), self.actions.tree(), first)
        return self.step(first, first)

    def step(self, before, action):
        return action, TimeStep.of({"before": before, "now": action}, 1.0)


def echo(actions):
    return looping(Echo(actions))
