import gc
import importlib.util
import os
import signal
import tempfile
from pathlib import Path

import pytest

# Set before JAX is imported, and inherited by the processes that tests start.
if "PYTEST_XDIST_WORKER" not in os.environ:  # whose workers share it
    _CACHE = tempfile.TemporaryDirectory()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _CACHE.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
os.environ["JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS"] = "false"  # pytest's deep stack would go into every operation
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # tests share the GPU with torch

import jax

import fenv

pytest_plugins = ["selection"]

# A background job starts out ignoring Ctrl-C, as would the processes that tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Silent broadcasting hides shape bugs.
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(100_000)  # tracing makes many objects, and little garbage
if importlib.util.find_spec("hypothesis"):  # `make test-gpu` does without
    from hypothesis import settings

    settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
    settings.load_profile("quick")

_USER_XLA_FLAGS = os.environ.get("XLA_FLAGS", "")


def set_optimizations(on):
    """Tests spend most of their time compiling, so XLA optimises only those marked `optimized`.

    New processes inherit the choice, and so round alike.
    """
    jax.config.update("jax_disable_most_optimizations", not on)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not on)
    if jax.__version__.startswith("0.10."):  # other versions may not know these flags
        # The first makes XLA read the variable at each compilation, and not only once.
        flags = f"--xla_flags_reset=true --xla_cpu_use_fusion_emitters={str(on).lower()}"
        flags += " --xla_cpu_parallel_codegen_split_count=1"
        os.environ["XLA_FLAGS"] = f"{_USER_XLA_FLAGS} {flags}".strip()
    jax.clear_caches()  # they do not tell the two kinds of program apart


set_optimizations(False)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs JAX on a CUDA device")
    optimized = item.get_closest_marker("optimized") is not None
    if optimized == jax.config.values["jax_disable_most_optimizations"]:
        set_optimizations(optimized)


@pytest.fixture(params=["dlpack", "host"])
def transport(request):
    """On a GPU, a CPU simulator cannot share buffers, so `auto` stands in."""
    return "auto" if request.param == "dlpack" and jax.default_backend() != "cpu" else request.param


@pytest.fixture
def as_on_cuda(monkeypatch):
    """A torch simulator on the CPU gets XLA's buffers as tensors, which is the path that one on a GPU takes."""
    monkeypatch.setattr("fenv.bridge.callback.transports._needs_tensors", lambda torch_device: torch_device is not None)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    jax.config.update("jax_enable_x64", request.param)
    yield request.param
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(fenv.registry, "_ENTRIES", dict(fenv.registry._ENTRIES))


@pytest.fixture(autouse=True)
def own_opengl(monkeypatch):
    """Recording may set the variable, which the processes of later tests would inherit."""
    monkeypatch.setenv("MUJOCO_GL", chosen := os.environ.get("MUJOCO_GL", ""))
    if not chosen:
        monkeypatch.delenv("MUJOCO_GL")


@pytest.fixture(autouse=True)
def collect_only_own_garbage():
    """ManiSkill collects all garbage whenever it builds or closes a scene, which takes seconds on the whole heap."""
    gc.freeze()
    yield
    gc.collect()
    gc.unfreeze()


@pytest.fixture(autouse=True, scope="module")
def drop_compiled_programs():
    """Files share them, until they near Linux's limit of 65,530 memory maps."""
    yield
    if not (maps := Path("/proc/self/maps")).exists() or maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
