"""A simulator that nobody closes, a second one from the same factory, and telling tasks apart."""

import copy
import gc
import sys
import time
import types

import gymnasium
import jax
import numpy as np
import psutil
import pytest
from gym_toys import GymCounter
from gymnasium.vector import SyncVectorEnv
from toys import IDLE, KEY, CounterSimulator, keys, rollout

import fenv
from fenv.bridge import from_simulator
from fenv.bridge.callback import transports


def counter(kind=CounterSimulator):
    simulator = kind(2, ends_at=2)
    return from_simulator(lambda _: simulator, 2), simulator


def collect():
    """XLA's thread lets go of a program just after its results are ready, and JAX frees it in its next call."""
    jax.effects_barrier()
    for _ in range(3):
        time.sleep(0.02)
        jax.device_put(0).block_until_ready()
        gc.collect()


def play(env):
    return fenv.rollout(env, IDLE, KEY, num_steps=2).reward.sum()


@pytest.mark.parametrize(
    "use",
    [
        lambda env: rollout(env, IDLE, KEY, num_steps=2),
        lambda env: jax.jit(lambda: play(env))(),
        lambda env: jax.jit(jax.vmap(env.reset))(keys(2)),
        lambda env: fenv.evaluate(env, IDLE, KEY, 2, interruptible=True),
        play,
    ],
    ids=["an argument", "a closure", "a method", "a compiled evaluation", "outside jit"],
)
def test_jaxs_caches_do_not_keep_a_dropped_simulator(use):
    env, simulator = counter()
    use(env)
    collect()
    assert not simulator.closed
    del env
    collect()
    assert simulator.closed


@pytest.mark.parametrize("copy_of", [jax.device_put, jax.jit(lambda env: env), copy.deepcopy, fenv.wrappers.Wrapper])
def test_any_copy_keeps_it_open(copy_of):
    env, simulator = counter()
    env = copy_of(env)
    collect()
    assert not simulator.closed
    del env
    collect()
    assert simulator.closed


def test_a_compiled_program_keeps_the_env_that_it_has_built_in():
    def compiled():
        env, simulator = counter()
        return jax.jit(lambda: play(env)).lower().compile(), simulator

    program, simulator = compiled()
    collect()
    assert program() == 4
    del program
    collect()
    assert simulator.closed


def test_a_running_program_keeps_it_open(monkeypatch):
    """On the CPU, JAX decides whether a launch returns early. So here a token stands for one that did."""
    env, simulator = counter()
    running = types.SimpleNamespace(_buf=types.SimpleNamespace(is_ready=lambda: False))
    with monkeypatch.context() as patch:
        patch.setitem(transports._tokens_by_thread, 0, {transports.EFFECT: running})
        del env
        collect()
    assert not simulator.closed
    counter()[0].close()  # the next occasion
    assert simulator.closed


def test_what_the_user_or_another_env_still_uses_is_not_closed():
    env, simulator = counter()
    env = from_simulator(lambda _: simulator, 2)
    collect()
    assert not simulator.closed
    env.close()
    fenv.from_gymnasium(vector := SyncVectorEnv([GymCounter]))
    collect()
    assert not vector.closed


@pytest.mark.slow
def test_rerunning_a_cell_leaves_no_worker_behind():
    before = psutil.Process().children()
    for _ in range(2):
        env = fenv.make("gymnasium/CartPole-v1", num_envs=2, python=sys.executable)
        jax.block_until_ready(rollout(env, IDLE, KEY, num_steps=2))
    assert len(psutil.Process().children()) == len(before) + 1
    env.close()


def test_a_twin_runs_apart_and_follows_every_change_of_the_task():
    with from_simulator(CounterSimulator, 2) as env:
        env.set_attr("ends_at", 3)
        state, _ = jax.vmap(env.reset)(keys(2))
        with env.twin() as twin:
            assert twin.get_attr("ends_at") == (3,)
            env.set_attr("ends_at", 2)
            assert rollout(twin, IDLE, KEY, num_steps=2).done[:, 0].tolist() == [False, True]
        env.set_attr("ends_at", 1)
        assert jax.vmap(env.step)(state, np.zeros(2, int))[1].done.all()


def test_a_twin_is_refused_where_it_would_be_the_same_simulator():
    env, simulator = counter()
    with env, pytest.raises(ValueError, match="same object again"):
        env.twin()
    with fenv.from_gymnasium(SyncVectorEnv([GymCounter])) as env, pytest.raises(ValueError, match="outside fenv"):
        env.twin()
    assert simulator.calls == []


def without_code(facts):
    return {name: fact for name, fact in facts.items() if not name.startswith("code")}


def test_a_task_is_identified_however_it_is_hosted():
    def identity(source, **options):
        with fenv.from_gymnasium(source, **options) as env:
            return without_code(env.identify())

    def make(**keywords):
        return gymnasium.make("Pendulum-v1", g=3.7, **keywords)

    layers = ["TimeLimit", "PendulumEnv"]
    expected = {"id": "Pendulum-v1", "layers": layers, "time_limits": [200], "kwargs": {"g": 3.7}, "frame_skip": 1}
    assert identity(lambda: make(render_mode="rgb_array"), num_envs=2) == identity(SyncVectorEnv([make])) == expected
    assert identity(lambda: make(max_episode_steps=9), frame_skip=2) == expected | {"time_limits": [9], "frame_skip": 2}
    with from_simulator(CounterSimulator) as env:
        assert without_code(env.identify()) == {"layers": ["CounterSimulator"], "frame_skip": 1}


CELL = """
from gymnasium.wrappers import TransformReward
from gym_toys import GymCounter

PRIZE, steps = 10, 0

def bonus(count):
    return PRIZE * (count > 1000)

class Task(GymCounter):
    cost = 0.5

    def step(self, action):
        global steps
        steps += 1
        obs, reward, *rest = super().step(action)
        return obs, reward + bonus(0) - self.cost * (reward < -99), *rest

    def render(self):
        return 1

def make(scale=2.0):
    return TransformReward(Task(), lambda reward: scale * reward if reward > 99 else reward)
"""


def identity_of(cell, wrap=lambda make: make, **options):
    names = {"__name__": "cell"}
    exec(cell, names)
    with fenv.from_gymnasium(wrap(names["make"]), **options) as env:
        return env.identify()


@pytest.mark.parametrize(
    ("old", "new", "is_edit"),
    [
        ("PRIZE, steps = 10", "PRIZE, steps = 20", True),
        ("count > 1000", "count < -1000", True),
        ("cost = 0.5", "cost = 0.6", True),
        ("+ bonus", "- bonus", True),
        ("scale=2.0", "scale=3.0", True),
        ("scale * reward", "scale + reward", True),
        ("        global", '        """Words."""\n        # More.\n\n        global', False),
        ("rest", "others", False),
        ("return 1", "return 2", False),
        ("10, 0", "10, 7", False),
    ],
)
def test_an_edit_shows_even_in_a_reward_that_no_trial_earns(old, new, is_edit):
    assert (identity_of(CELL.replace(old, new)) != identity_of(CELL)) == is_edit


def test_code_is_identified_alike_in_a_worker_and_in_a_vector_env():
    in_vector = identity_of(CELL, lambda make: SyncVectorEnv([make]))
    assert identity_of(CELL) == identity_of(CELL, num_workers=1) == in_vector


DATA = """
import collections, dataclasses, tempfile
import numpy as np
from gym_toys import GymCounter

@dataclasses.dataclass
class Config:
    fine: float = 4.0
    total_steps: int = 100

PAY, MODE, TABLE, ROWS, CONFIG = {"late": 1.0, "rate": 0.1}, "dense", np.arange(3.0), [1, 2], Config()
LOG, SEEN, STATS, LAST, FOLDER = [], collections.Counter(), {"steps": []}, np.zeros((2, 2)), "/one"

class Task(GymCounter):
    built = 0

    def __init__(self, bonus, folder, seed=None, render_mode=None):
        super().__init__()
        Task.built += 1
        self.prize = 2 * bonus
        self.folder, self.render_mode = folder, render_mode
        self.noise = np.random.default_rng(seed).random() * bonus
        self.history = [bonus]

    def closeness(self):
        return 7

    def step(self, action):
        obs, reward, *rest, info = super().step(action)
        LOG.append(FOLDER)
        self.history.append(self.noise)
        SEEN[len(LOG)] += 1
        STATS["steps"].append(1)
        last = LAST
        last[0, 0 * action] = len(LOG) * self.prize
        if MODE == "never":
            reward = self.prize * PAY["late"] * TABLE[1] * ROWS[0] * CONFIG.fine * self.closeness()
        return obs, reward, *rest, info

    def _draw(self):
        return 8

    def render(self):
        return self._draw()

def make():
    return Task(1.5, tempfile.gettempdir())
"""


@pytest.mark.parametrize(
    ("old", "new", "is_edit"),
    [
        ("Task(1.5", "Task(-5", True),
        ('"late": 1.0', '"late": 2.0', True),
        ('"dense"', '"sparse"', True),
        ("arange(3.0)", "ones(3)", True),
        ("[1, 2]", "[2, 1]", True),
        ("Config()", "Config(fine=5)", True),
        ("return 7", "return 6", True),
        ("return 8", "return 6", False),
        ('"rate": 0.1', '"rate": 0.2', False),
        ("Config()", "Config(total_steps=5)", False),
        ('"/one"', '"/two"', False),
        ("tempfile.gettempdir()", '"/other", 3, "rgb_array"', False),
    ],
)
def test_the_data_that_a_task_reads_counts_unless_it_changes_it(old, new, is_edit):
    assert (identity_of(DATA.replace(old, new), num_envs=2, trial_steps=3) != identity_of(DATA)) == is_edit
