"""How `fenv train` uses a CPU's cores."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import fenv
from fenv_agents import PPO, SAC
from fenv_agents.cli.threads import layout

LONG = 10_000_000


class Subclass(PPO):
    pass


class CallsPython(fenv.wrappers.Wrapper):
    def step(self, state, action):
        state, ts = self.env.step(state, action)
        return state, ts.replace(reward=jax.jit(lambda x: jax.pure_callback(np.negative, x, x))(ts.reward))


@pytest.mark.parametrize(
    ("agent", "cores", "expected"),
    [
        (PPO(LONG, 4), 2, (True, 1)),
        (PPO(LONG, 64), 1, (True, 1)),
        (PPO(LONG, 64), 2, (True, 2)),
        (PPO(LONG, 64), 3, (True, 2)),
        (PPO(LONG, 65), 4, (True, 1)),
        (PPO(100_000, 64), 2, (True, 1)),
        (PPO(LONG, 64, hidden_sizes=(256, 256)), 2, (False, 1)),
        (PPO(LONG, 4096), 64, (False, 8)),
        (Subclass(LONG, 64), 2, (True, 1)),
        (SAC(), 2, (False, 1)),
    ],
)
def test_small_steps_get_one_thread_and_long_wide_runs_are_split(agent, cores, expected):
    assert layout(agent, fenv.make("Pendulum-v1"), cores) == expected


def test_an_env_that_calls_python_is_never_called_from_two_devices():
    assert layout(PPO(LONG, 64), CallsPython(fenv.make("Pendulum-v1")), 2) == (True, 1)
    with fenv.make("gymnasium/CartPole-v1", num_envs=64) as simulator:
        assert layout(PPO(LONG, 64), simulator, 2) == (True, 1)


def test_a_native_env_with_a_batch_of_its_own_is_not_split():
    wide = type("Wide", (fenv.envs.Pendulum,), {"num_envs": property(lambda self: 64)})
    assert layout(PPO(LONG), wide(), 2) == (True, 1)


SPLITTING = """
import jax, jax.numpy as jnp, fenv
from fenv_agents.cli import main, threads
threads.num_cores, threads._LONG = lambda: 2, 0
fenv.register("Heavy-v0", lambda: fenv.envs.CartPole(gravity=jnp.float32(12)), max_episode_steps=50)
assert main("train Heavy-v0 --total-steps 4096 --num-minibatches 4 --eval-episodes 2".split()) == 0
"""


@pytest.mark.slow
def test_the_command_splits_a_run_whose_env_already_holds_arrays(tmp_path):
    chosen = ("JAX_NUM_CPU_DEVICES", "XLA_FLAGS", "PJRT_NPROC")
    variables = {name: value for name, value in os.environ.items() if name not in chosen} | {"JAX_PLATFORMS": "cpu"}
    result = subprocess.run([sys.executable, "-c", SPLITTING], env=variables, cwd=tmp_path, capture_output=True)
    assert b"JAX on 2 x cpu" in result.stderr, result.stderr
    assert json.loads(result.stdout)["env_steps"] == 4096
