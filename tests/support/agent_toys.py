"""Small agents and tasks that the tests of fenv_agents share."""

import csv
import runpy

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from paths import ROOT

import fenv
from fenv import TimeStep
from fenv.spaces import Box, Dict, Discrete
from fenv_agents import PPO, Agent, TrainState, setting
from fenv_agents.storage import checkpoints

train, init, update = jax.jit(PPO.train), jax.jit(PPO.init), jax.jit(PPO.update)
SMALL = PPO(num_envs=16, num_steps=16, total_steps=30_000, hidden_sizes=(16,), learning_rate=1e-2, gamma=0.9)
RAW = SMALL.replace(normalize_observations=False, normalize_rewards=False)
COMBINED = SMALL.replace(num_envs=8, num_steps=8, total_steps=640, memory_size=8, sequence_length=4, learning_rate=3e-3)
QUIET = {"eval_episodes": 2, "progress": False}
PQN = runpy.run_path(str(ROOT / "examples" / "pqn.py"), run_name="pqn")["PQN"]


class Matching(fenv.Env):
    """One step: pays for a gear equal to the sign shown, and a throttle of 3 + that sign."""

    offset: float = 0.0

    observation_space = Dict(sign=Box(-np.inf, np.inf, ()), constant=Box(1800, 1800, ()))
    action_space = Dict(gear=Discrete(3, start=-1), throttle=Box(0, 6, (1,)))

    def observe(self, sign):
        return {"sign": jnp.float32(sign + self.offset), "constant": jnp.float32(1800)}

    def reset(self, key):
        sign = jax.random.rademacher(key, (), jnp.int32)
        return sign, TimeStep.of(self.observe(sign))

    def step(self, sign, action):
        reward = 1.0 * (action["gear"] == sign) - (action["throttle"][0] - 3 - sign) ** 2
        return sign, TimeStep.of(self.observe(0), reward, True)


class SignOnly(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        return nn.Dense(3, name="mine")(inputs["sign"])


class Stop(Exception):
    pass


def stop_at(env_steps, error=Stop):
    def callback(row):
        if row["env_steps"] == env_steps:
            raise error

    return callback


def rows_in(folder):
    with (folder / "metrics.csv").open() as file:
        return [{name: cell for name, cell in row.items() if name != "seconds"} for row in csv.DictReader(file)]


def assert_same_run(folder, other):
    one, two = (checkpoints.newest(path / "checkpoints") for path in (folder, other))
    assert one.env_steps == two.env_steps
    assert {name: array.tobytes() for name, array in one.arrays.items()} == {
        name: array.tobytes() for name, array in two.arrays.items()
    }
    assert rows_in(folder) == rows_in(other)


def roles_of(agent, *spaces):
    return jax.eval_shape(lambda: agent.untrained_actor(jax.random.key(0), *spaces)).roles


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Linear(fenv.Policy):
    weights: jax.Array

    def __call__(self, carry, key, obs):
        return carry, (obs @ self.weights > 0).astype(jnp.int32)


class Drifting(TrainState):
    weights: jax.Array


class Drift(Agent):
    """The least agent. Its policy is no Actor, and its weights grow by `rate` at each update."""

    total_steps: int = 64
    num_envs: int | None = 2
    num_steps: int = 8
    unused: None | float = 0.5  # noqa: RUF036
    rate: float = setting(1.0, "How fast the weights grow.", low=0)

    def init(self, env, key):
        if not isinstance(env.action_space, fenv.spaces.Discrete):
            raise ValueError("It needs a choice.")
        weights = jnp.zeros(env.observation_space.shape)
        return Drifting(**self.start(env, Linear(weights), key), weights=weights)

    def update(self, env, state):
        state, _, metrics = self.collect(env, state, self.policy(state))
        return state.replace(weights=state.weights + self.rate), metrics | {"is_early": state.update_count < 2}

    def policy(self, state, deterministic=True):
        return Linear(state.weights)
