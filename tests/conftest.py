import functools
import importlib.util
import os

import hypothesis
import jax
import pytest

# Silent broadcasting hides shape bugs.
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


@functools.cache
def why_unavailable(package):
    if importlib.util.find_spec(package) is None:
        return f"{package} is not installed: run `make install`"
    if package == "mani_skill":
        from fenv.bridge.vulkan import require_device

        try:
            require_device()
        except RuntimeError as error:
            return str(error)
    return None


def pytest_runtest_setup(item):
    for marker in item.iter_markers("simulator"):
        if reason := why_unavailable(marker.args[0]):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs JAX on a CUDA device")


@pytest.fixture(params=["dlpack", "host"])
def transport(request):
    """On a GPU, a CPU simulator cannot share buffers, so `auto` stands in."""
    return "auto" if request.param == "dlpack" and jax.default_backend() != "cpu" else request.param


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    jax.config.update("jax_enable_x64", request.param)
    yield request.param
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(autouse=True, scope="module")
def drop_compiled_programs():
    yield
    jax.clear_caches()
