"""Worker processes: how they start, fail and end."""

import functools
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from multiprocessing.connection import Connection

import jax
import numpy as np
import psutil
import pytest
from gym_toys import GymCounter
from paths import SUPPORT
from toys import IDLE, KEY, keys, rollout

import fenv

pytestmark = [pytest.mark.simulator("gymnasium"), pytest.mark.filterwarnings("ignore:An earlier program failed")]
FAILURES = (jax.errors.JaxRuntimeError, ValueError)


def held_resources():
    """This process's children, open descriptors and mappings of a pool's memory."""
    me = psutil.Process()
    mapped = [area.path for area in me.memory_maps() if "memfd:fenv" in area.path] if psutil.LINUX else []
    return {child.pid for child in me.children(recursive=True)}, me.num_fds(), mapped


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    jax.block_until_ready(keys(2))
    before = held_resources()
    yield
    assert held_resources() == before


@pytest.fixture
def faulty(monkeypatch):
    """Makes envs that misbehave on action 1. With `python=`, workers import no JAX, and so start quickly."""
    monkeypatch.chdir(SUPPORT)
    return functools.partial(fenv.make, "gymnasium/gym_toys:Faulty-v0", python=sys.executable, disable_env_checker=True)


def provoke(env, row):
    state, _ = jax.vmap(env.reset)(keys(env.num_envs))
    jax.block_until_ready(jax.vmap(env.step)(state, (np.arange(env.num_envs) == row).astype(np.int32)))


def test_workers_start_without_a_fork_pickle_nothing_per_step_and_close_each_env(monkeypatch, tmp_path):
    class Local(GymCounter):
        def step(self, action):
            return *super().step(action)[:4], {"pid": os.getpid()}

        def close(self):
            (tmp_path / f"{os.getpid()}-{id(self)}").touch()

    with warnings.catch_warnings(action="error"), fenv.from_gymnasium(Local, 4, 2, info_keys={"pid": 0}) as env:
        for method in ("send", "send_bytes", "recv", "recv_bytes"):
            monkeypatch.setattr(Connection, method, None)
        steps = jax.device_get(rollout(env, IDLE, KEY, num_steps=3))
    assert steps.final_obs[-1, :, 0].tolist() == [3] * 4
    pids = steps.info["pid"][0].tolist()
    assert pids[::2] == pids[1::2]
    assert len(set(pids) - {os.getpid()}) == 2
    assert len(list(tmp_path.iterdir())) == 4 + 2  # each worker has a spare env, for its trial


def test_an_exception_names_the_env_with_its_traceback_and_the_pool_lives_on(faulty):
    with faulty(num_envs=6, num_workers=2, fault="raise") as env:
        with pytest.raises(FAILURES, match=r"(?s)Env 4 raised ZeroDivisionError: the gearbox.*in misbehave"):
            provoke(env, 4)
        assert rollout(env, IDLE, KEY, num_steps=2).reward.sum() == 12


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("exit", r"Env 4 died .*exit code 3"),
        ("crash", r"(?s)Env 4 died .*signal 11.*in misbehave"),
        ("hang holding the GIL", r"(?s)Env 4 hung for 1 s.*timeout=.*in misbehave"),
    ],
)
def test_a_lost_worker_is_reported_promptly_and_closes_the_env(faulty, fault, message):
    with faulty(num_envs=6, num_workers=2, fault=fault, timeout=1 if "hang" in fault else None) as env:
        started = time.monotonic()
        with pytest.raises(FAILURES, match=message):
            provoke(env, 4)
        assert time.monotonic() - started < 10
        with pytest.raises(FAILURES, match="closed"):
            provoke(env, 0)


def test_an_interrupt_within_a_step_closes_the_pool_rather_than_leave_it_a_step_behind(faulty, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    with faulty(num_envs=6, num_workers=2) as env:
        with monkeypatch.context() as patch, pytest.raises(FAILURES, match="KeyboardInterrupt"):
            patch.setattr(fenv.bridge.workers.pool.Pool, "_wait", interrupted)
            provoke(env, 0)
        with pytest.raises(FAILURES, match=r"closed.*interrupted"):
            provoke(env, 0)


def test_the_timeout_does_not_hurry_a_slow_start():
    with fenv.from_gymnasium(lambda: time.sleep(1) or GymCounter(), 1, 1, timeout=0.8, trial_steps=0) as env:
        assert rollout(env, IDLE, KEY, num_steps=1).reward == 1


def test_a_worker_killed_while_idle_is_noticed(faulty):
    others = set(psutil.Process().children())
    with faulty(num_envs=6) as env:
        (worker,) = set(psutil.Process().children()) - others
        worker.kill()
        with pytest.raises(FAILURES, match=r"One of envs 0 to 5 died .*signal 9"):
            provoke(env, 0)


def test_factories_that_fail_or_cannot_be_sent():
    with pytest.raises(RuntimeError, match=r"(?s)Env 0 raised ZeroDivisionError.*in <lambda>"):
        fenv.from_gymnasium(lambda: 1 / 0, 1, 1)
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot be sent to a worker.*num_workers=0"):
        fenv.from_gymnasium(lambda: lock and GymCounter(), 2, 2)


# Like a notebook: the class lives in a __main__ that no worker can import, and there is no main guard.
SCRIPT = """
import signal, subprocess, sys, jax, fenv, gym_toys, toys
class Mine(gym_toys.Faulty):
    def __init__(self):
        super().__init__("hang holding the GIL")
        self.helper = subprocess.Popen(["sleep", "600"])
env = fenv.from_gymnasium(Mine, 2, 1, trial_steps=0)
assert toys.rollout(env, toys.IDLE, toys.KEY, num_steps=2).reward.sum() == 4
"""
ENDINGS = {
    "exit without close": ("print('ready', flush=True); input()", None),
    "Ctrl-C while stepping": (
        "print('ready', flush=True)\n"
        "while True: toys.rollout(env, toys.IDLE, toys.KEY, num_steps=2).reward.sum().item()",
        signal.SIGINT,
    ),
    "killed while a worker is stuck": (
        "toys.rollout(env, fenv.as_policy(lambda key, obs: 1), toys.KEY, num_steps=2).reward.sum().item()",
        signal.SIGKILL,
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_no_process_or_shared_memory_outlives_the_parent(ending):
    last_line, stop = ENDINGS[ending]
    segments = set(os.listdir("/dev/shm")) if psutil.LINUX else set()
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT + last_line],
        cwd=str(SUPPORT),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as parent:
        try:
            assert parent.stdout.readline() in (b"ready\n", b"stuck\n")
            family = psutil.Process(parent.pid).children(recursive=True)
            assert len(family) == 3
            if stop:
                parent.send_signal(stop)
            parent.communicate(b"\n", timeout=30)  # returns once every holder of its stdout has gone
        finally:
            parent.kill()
    _, alive = psutil.wait_procs(family, timeout=2)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    if psutil.LINUX:
        assert {
            name for name in set(os.listdir("/dev/shm")) - segments if not name.startswith(("sem.", "pym"))
        } == set()
