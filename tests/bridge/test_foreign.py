"""Workers under another Python: real Gym 0.19 and 0.23 on 3.8. test_contract.py compares them with a plain loop."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest
from toys import IDLE, KEY, first_env, gym_python, keys, rollout

import fenv
from fenv.bridge import from_simulator

pytestmark = [pytest.mark.simulator("gym-0.23"), pytest.mark.filterwarnings("ignore:An earlier program failed")]
FAILURES = (jax.errors.JaxRuntimeError, ValueError)
PYTHON = gym_python("0.23")
VERSIONS = [pytest.param("0.19", marks=pytest.mark.simulator("gym-0.19")), "0.23"]

USERS_MODULE = """
import importlib.util, sys, gym, numpy as np
assert sys.version_info[:2] == (3, 8) and not any(map(importlib.util.find_spec, ["jax", "fenv"]))

class Counter(gym.Env):
    observation_space = gym.spaces.Dict(count=gym.spaces.Box(0, 99, (1,), np.int64), note=gym.Space())
    action_space = gym.spaces.Discrete(2)

    def __init__(self, ends_at=99, fault=None):
        self.ends_at, self.fault = ends_at, fault

    def reset(self):
        self.count = 0
        return {"count": [0], "note": "hi"}

    def step(self, action):
        if action and self.fault:
            1 / 0
        self.count += 1
        info = {"half": self.count / 2, **({"is_success": True} if self.count == 2 else {})}
        return {"count": [self.count], "note": "hi"}, 1, self.count >= self.ends_at, info

gym.register("Counter-v0", entry_point=Counter, max_episode_steps=3)

class Corridor:
    observation_space = {"type": "Box", "low": 0, "high": 99, "shape": [1], "dtype": "float64"}
    action_space = gym.spaces.Discrete(2)
    max_episode_steps = 3

    def __init__(self, num_envs):
        self.position = np.zeros((num_envs, 1))

    def reset_rows(self, mask, seeds):
        self.position[mask] = 0
        return self.position

    def step(self, action):
        self.position += 1
        never = np.zeros(len(action), bool)
        return self.position, np.ones(len(action)), never, never, {}

    def snapshot(self):
        return {"position": self.position}

    def restore(self, snapshot):
        self.position = snapshot["position"]
"""


@pytest.fixture(autouse=True)
def users_module(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(USERS_MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    children = psutil.Process().children()
    yield
    assert psutil.Process().children() == children


def counter(version="0.23", **options):
    with pytest.warns(UserWarning, match=r"Dropped obs\['note'\]"):
        return fenv.make("gym/mine:Counter-v0", python=gym_python(version), **options)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("options", "length", "terminated"),
    [({}, 3, False), ({"ends_at": 2}, 2, True), ({"ends_at": 3}, 3, True), ({"max_episode_steps": 5}, 5, False)],
    ids=["time-out", "failure", "failure on the last step", "a longer limit"],
)
def test_done_is_split_by_time_limit_truncated(version, options, length, terminated):
    with counter(version, **options) as env:
        steps = rollout(env, IDLE, KEY, num_steps=6)
    assert first_env(steps.final_obs["count"]) == [t % length + 1 for t in range(6)]
    assert first_env(steps.obs["count"]) == [t % length for t in range(6)]
    ends = [t % length == length - 1 for t in range(6)]
    assert (first_env(steps.done), first_env(steps.terminated)) == (ends, [end and terminated for end in ends])


def test_info_keys():
    with counter(info_keys=["half"]) as env:
        assert first_env(rollout(env, IDLE, KEY, num_steps=3).info["half"]) == [0.5, 1, 1.5]
    with counter(info_keys={"is_success": False}) as env:
        assert first_env(rollout(env, IDLE, KEY, num_steps=3).info["success"]) == [False, True, False]


def test_a_users_simulator_by_name_in_the_folder_of_an_environment():
    with from_simulator("mine:Corridor", 3, 2, python=Path(PYTHON).parents[1], rewind=True) as env:
        assert rollout(env, IDLE, KEY, num_steps=4).final_obs[:, 2, 0].tolist() == [1, 2, 3, 1]
        assert (env.is_pure, env.get_attr("max_episode_steps")) == (True, (3, 3))


def test_a_path_with_spaces_and_quotes_stays_a_path(tmp_path):
    odd = tmp_path / "my $(env) 'one'"
    odd.symlink_to(Path(PYTHON).parents[1])
    with fenv.make("gym/CartPole-v1", python=str(odd / "bin" / "python")) as env:
        assert rollout(env, IDLE, KEY, num_steps=3).reward.sum() == 3


def test_a_failure_names_the_env_and_the_users_file():
    with counter(num_envs=4, num_workers=2, fault="raise") as env:
        state, _ = jax.vmap(env.reset)(keys(4))
        with pytest.raises(FAILURES, match=r"(?s)Env 2 raised ZeroDivisionError.*mine\.py"):
            jax.block_until_ready(jax.vmap(env.step)(state, np.array([0, 0, 1, 0])))


def test_old_gym_draws(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    with fenv.make("gym/Pendulum-v1", num_envs=2, python=PYTHON) as env:
        frames = jax.vmap(env.render)(jax.vmap(env.reset)(keys(2))[0])
    assert (frames.shape, frames.dtype) == ((2, 500, 500, 3), np.uint8)
    assert (frames[0] != frames[1]).any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fenv.make("gym/CartPole-v1", python="/no/such/python"), "must be a Python interpreter"),
        (lambda: fenv.make("gym/CartPole-v9", python=PYTHON), "CartPole"),
        (lambda: fenv.make("gymnasium/CartPole-v1", python=PYTHON), "No module named 'gymnasium'.*change python="),
        (lambda: fenv.make("gym/CartPole-v1", python=PYTHON, g=print), "Only numbers, text.*print"),
        (lambda: fenv.make("gym/CartPole-v1", python=PYTHON, rewind=True), "rewind=True is not available"),
        (lambda: fenv.make("gym/CartPole-v1", python=PYTHON, info_keys=["x"]), "info_keys names 'x'"),
        (lambda: from_simulator(lambda n: None, python=PYTHON), "No function can travel"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((TypeError, ValueError, RuntimeError, ModuleNotFoundError), match=message):
        make()


def test_an_interpreter_without_numpy_says_so(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    with pytest.raises(ModuleNotFoundError, match=r"No module named 'numpy'.*bare"):
        fenv.make("gym/CartPole-v1", python=tmp_path / "bare")
