"""JAX and a torch simulator on each pairing of devices. `make test-gpu` runs this, and CI its CPU cases."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from paths import ROOT
from torch_toys import Particles, SideStream
from toys import IDLE, CounterSimulator, bridged_counter, rollout

import fenv
from fenv.bridge import devices, from_simulator
from fenv.bridge.callback import transports

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
PAIRS = [("cpu", "cuda:0"), ("cuda:0", "cpu"), ("cuda:0", "cuda:0"), ("cuda:1", "cuda:0"), ("cuda:0", "cuda:1")]


@contextlib.contextmanager
def jax_on(name):
    platform, _, index = name.partition(":")
    with jax.default_device(device := jax.devices(platform)[int(index or 0)]):
        yield device


@pytest.fixture(params=[("cpu", "cpu"), *(pytest.param(pair, marks=pytest.mark.gpu) for pair in PAIRS)], ids="-".join)
def sim_device(request, as_on_cuda):
    """The simulator's device, while JAX is on the other one of the pair."""
    if "cuda:1" in request.param and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with jax_on(request.param[0]):
        yield request.param[1]


def bridged(kind, device, num_envs=8, **options):
    return from_simulator(functools.partial(kind, device=device), num_envs, **options)


def play(env, policy, num_steps):
    return fenv.run(rollout, env, policy, jax.random.key(0), num_steps=num_steps)


def wander(key, obs):
    return jax.random.uniform(key, (1,), minval=-1)


@pytest.mark.parametrize("transport", ["auto", "host"])
def test_a_torch_simulator_gives_the_right_values(sim_device, transport):
    with bridged(Particles, sim_device, transport=transport) as env:
        steps = play(env, fenv.as_policy(wander), 100)
    assert steps.obs.devices() == {jax.config.jax_default_device}
    expected = np.cumsum(np.reshape(steps.action, (2, 50, 8, 1)), axis=1).reshape(100, 8, 1)
    np.testing.assert_allclose(steps.final_obs, np.repeat(expected, 64, axis=2), atol=1e-4)
    assert np.flatnonzero(steps.truncated[:, 0]).tolist() == [49, 99]
    assert not steps.obs[50].any()


def test_on_the_cpu_a_torch_simulator_is_served_through_numpy_with_the_same_values(request):
    class Halved(Particles):
        def step(self, action):
            obs, reward, terminated, truncated, info = super().step(action)
            return obs, reward.bfloat16(), terminated, 2 * truncated.long(), info

    def steps():
        jax.clear_caches()
        with jax_on("cpu"), bridged(Halved, "cpu") as env:
            return play(env, fenv.as_policy(wander), 60)

    through_numpy = steps()
    request.getfixturevalue("as_on_cuda")
    jax.tree.map(np.testing.assert_array_equal, through_numpy, steps())


@pytest.mark.parametrize("device", DEVICES)
def test_a_numpy_simulator_gives_the_right_values(device):
    with jax_on(device), bridged_counter(ends_at=3) as (env, _):
        assert play(env, IDLE, 5).final_obs[:, 0, 0].tolist() == [1, 2, 3, 1, 2]


@pytest.mark.parametrize("main_thread", [False, True], ids=["any thread", "main thread"])
def test_many_steps_on_a_side_stream_lose_no_observation_or_action(sim_device, main_thread):
    def slowly(weights, key, obs):
        return obs[0] + 1 + jnp.tanh((weights * obs[0]) @ weights).sum()  # the sum is zero, which XLA cannot know

    kind = type("Simulator", (SideStream,), {"needs_main_thread": main_thread})
    size = 32 if jax.config.jax_default_device.platform == "cpu" else 1024
    limit = 100 if sim_device == "cpu" and size == 32 else 2500  # only a GPU has streams that could race
    policy = fenv.as_policy(jax.tree_util.Partial(slowly, np.zeros((size, size), np.float32)))
    with bridged(kind, sim_device, 2, max_episode_steps=limit) as env:
        steps = jax.device_get(play(env, policy, 4 * limit))
    counts = np.tile(np.arange(1, limit + 1), 4)
    np.testing.assert_array_equal(steps.final_obs, np.broadcast_to(counts[:, None, None], (4 * limit, 2, 2)))
    np.testing.assert_array_equal(steps.obs[:, 0, 0], counts - 1)
    assert steps.reward[:, 0].tolist() == counts.tolist()


@pytest.mark.parametrize("device", DEVICES)
def test_on_a_shared_device_no_observation_visits_the_host(device, as_on_cuda, monkeypatch, tmp_path):
    def largest_host_copy(transport):
        """In bytes: as NumPy arrays from torch, and on CUDA as the profiler sees every copy of the process."""
        sizes = [0]
        with jax_on(device), bridged(Particles, device, 256, transport=transport) as env:
            play(env, policy, 60)
            with monkeypatch.context() as patch, torch.profiler.profile() as profile:
                patch.setattr(torch.Tensor, "numpy", lambda x, **how: sizes.append(x.nbytes) or to_numpy(x, **how))
                play(env, policy, 60)
        profile.export_chrome_trace(str(trace := tmp_path / f"{transport}.json"))
        copies = [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("cat") == "gpu_memcpy"]
        assert copies or device == "cpu", "the profiler saw nothing of the GPU"
        return max(sizes + [event["args"]["bytes"] for event in copies if "DtoD" not in event["name"]])

    policy, to_numpy, observations = fenv.as_policy(wander), torch.Tensor.numpy, 256 * 64 * 4
    assert largest_host_copy("auto") < observations / 16
    assert largest_host_copy("host") >= observations


def test_every_call_is_fenced_on_both_sides_on_each_of_the_simulators_gpus(monkeypatch):
    """With a double of CUDA, whose queued work is done only when its device is waited for."""
    queue, events = [], []

    def synchronize(device):
        events.append(device)
        while queue:
            queue.pop(0)()

    class Lazy(CounterSimulator):
        render_device = "cuda:1"

        def step(self, action):
            events.append("step")
            obs, *rest = super().step(action)
            queue.append(lambda: np.copyto(late, obs))
            return (late := np.full_like(obs, -1)), *rest

    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    with bridged_counter(kind=Lazy, frame_skip=2, transport="host") as (env, _):
        assert play(env, IDLE, 2).final_obs[:, 0, 0].tolist() == [2, 4]
    assert events == ["cuda:1"] * 2 + ["cuda:1", "step", "cuda:1"] * 4


def run_python(program, *arguments):
    settings = {name: value for name, value in os.environ.items() if not name.startswith("XLA_PYTHON_CLIENT")}
    command = [sys.executable, "-c", program, *arguments]
    result = subprocess.run(command, env=settings, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


SHARING = """
import functools, sys, warnings
sys.path.append("tests/support")
import jax, torch, fenv, torch_toys
device, order = sys.argv[1:]
assert not fenv.bridge.callback.transports.started_devices()
if order == "JAX first":
    jax.numpy.ones(1).block_until_ready()
with warnings.catch_warnings(record=True) as caught:
    env = fenv.bridge.from_simulator(functools.partial(torch_toys.Particles, device=device), 4)
print(*(warning.message for warning in caught))
fenv.run(fenv.rollout, env, fenv.as_policy(lambda key, obs: obs[:1]), jax.random.key(0))
if order == "env first":
    half = 2**26 if device == "cpu" else torch.cuda.mem_get_info(device)[1] // 2
    torch.empty(half, dtype=torch.uint8, device=device)
"""


@pytest.mark.parametrize(
    ("device", "order"),
    [("cpu", "env first"), *(pytest.param("cuda:0", one, marks=pytest.mark.gpu) for one in ("env first", "JAX first"))],
)
@pytest.mark.slow
def test_torch_can_take_half_the_device_or_the_user_is_told_what_to_set(device, order):
    warned = "XLA_PYTHON_CLIENT_PREALLOCATE=false" in run_python(SHARING, device, order)
    assert warned == (device != "cpu" and order == "JAX first")


@pytest.mark.parametrize(
    ("pool_bytes", "settings", "outcome"),
    [
        (None, {}, "false"),
        (None, {devices.PREALLOCATE: "true"}, "true"),
        (None, {devices.MEMORY_FRACTIONS[0]: "0.2"}, None),
        (75, {}, "warns"),
        (0, {}, "warns"),
        (75, {devices.PREALLOCATE: "false"}, "warns"),
        (3, {devices.PREALLOCATE: "false"}, "false"),
        (75, {devices.MEMORY_FRACTIONS[0]: "0.2"}, None),
    ],
)
def test_preallocation_is_prevented_or_reported(pool_bytes, settings, outcome, monkeypatch, recwarn):
    """With a double of JAX's GPU. `pool_bytes` is None before JAX starts."""
    gpu = types.SimpleNamespace(platform="gpu", memory_stats=lambda: {"pool_bytes": pool_bytes, "bytes_limit": 75})
    monkeypatch.setattr(transports, "started_devices", lambda: [] if pool_bytes is None else [gpu])
    monkeypatch.setattr(os, "environ", dict(settings))
    with bridged_counter():
        assert (os.environ, len(recwarn)) == (settings, 0)
    with bridged_counter(kind=type("OnCuda", (CounterSimulator,), {"torch_device": "cuda:0"})):
        warned = any("PREALLOCATE=false" in str(warning.message) for warning in recwarn)
        assert ("warns" if warned else os.environ.get(devices.PREALLOCATE)) == outcome


@pytest.mark.slow
def test_this_file_and_the_benchmark_need_no_package_beyond_jax_torch_and_pytest():
    program = """
import sys
sys.modules.update(dict.fromkeys("cloudpickle gymnasium hypothesis matplotlib psutil tyro xdist fenv_agents".split()))
import benchmarks.speed.__main__, benchmarks.speed.simulators
import os, pytest
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
sys.exit(pytest.main(["tests/bridge/test_devices.py", "-k", "right_values", "-m", "not gpu", "-p", "no:cacheprovider"]))
"""
    assert " passed" in run_python(program)
