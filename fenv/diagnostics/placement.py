"""Where JAX and a simulator run, and why JAX is not on the GPU."""

import importlib.metadata
import os
import warnings
from typing import Any

import jax

from ..bridge.callback import transports
from ..bridge.env import BridgedEnv
from ..env import Env
from . import nvidia
from .nvidia import Gpu, Problem


def describe_devices(env: Env) -> str:
    """One line that names JAX's devices and, for a simulator, its device and the transport between them.

    If JAX is on the CPU beside a GPU, a `RuntimeWarning` gives the cause and the fix.
    """
    devices = _jax_devices()
    platform = platform_of(devices[0])
    count = f"{len(devices)} x " if len(devices) > 1 else ""
    line = f"JAX on {count}{platform}" + ("" if platform == "cpu" else f" ({devices[0].device_kind})")
    if isinstance(bridged := env.unwrapped, BridgedEnv):
        transport = transports.choose(bridged.transport, platform, bridged.spec.torch_device)
        line += f", simulator on {env.device}, {transport} transport"
    if platform == "cpu":
        _warn_of_unused_gpu(simulator_is_on_cuda=env.device == "cuda")
    return line


def platform_of(device: Any) -> str:
    """JAX calls both NVIDIA's and AMD's devices "gpu"."""
    return "cuda" if str(device).startswith("cuda") else device.platform


def visible_gpu() -> Gpu | None:
    """The machine's GPU, unless the user has hidden all GPUs from this process."""
    return None if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else nvidia.find_gpu()


def cuda_plugins() -> dict[int, str]:
    """The version of JAX's installed plugin for each CUDA major."""
    return {
        major: plugin.version
        for major in (12, nvidia.CUDA_MAJOR)
        for plugin in importlib.metadata.distributions(name=f"jax-cuda{major}-plugin")
    }


def why_jax_is_on_the_cpu(gpu: Gpu) -> Problem:
    plugins, version = cuda_plugins(), importlib.metadata.version("jaxlib")
    major = max(plugins, default=nvidia.CUDA_MAJOR)
    install = f'pip install "jax[cuda{major}]=={jax.__version__}"'
    if problem := nvidia.driver_problem(gpu, major):
        return problem
    if not plugins:
        return Problem("JAX's CUDA plugin is not installed", f"Install fenv with its cuda extra, or {install}.")
    if plugins[major] != version:
        return Problem(f"JAX's CUDA plugin is {plugins[major]}, but jaxlib is {version}", f"Match them: {install}.")
    platforms = jax.config.values["jax_platforms"]
    if platforms and platforms.split(",")[0] == "cpu":
        return Problem(f"JAX_PLATFORMS is {platforms}", "Unset it.")
    return Problem(
        "JAX's CUDA plugin did not start",
        'python -c "import jax; jax.devices()" prints its error. '
        "Check that LD_LIBRARY_PATH holds no other CUDA, and that CUDA_VISIBLE_DEVICES names a GPU.",
    )


def _jax_devices() -> list[Any]:
    default = jax.config.values["jax_default_device"]
    if default is None or isinstance(default, str):
        return jax.local_devices(backend=default)
    return [default]


def _warn_of_unused_gpu(simulator_is_on_cuda: bool) -> None:
    gpu = visible_gpu() or (Gpu() if simulator_is_on_cuda else None)
    if gpu is None:
        return
    if jax.default_backend() == "cpu":
        cause, fix = why_jax_is_on_the_cpu(gpu)
    else:
        cause, fix = "JAX's default device is set to the CPU", "Remove jax.default_device or JAX_DEFAULT_DEVICE."
    if simulator_is_on_cuda:
        effect = "The simulator is on a GPU but JAX is on the CPU, so every step is copied through the host"
    else:
        effect = f"This machine has a GPU ({gpu.name}) but JAX is on the CPU"
    warnings.warn(f"{effect}. Cause: {cause}. Fix: {fix}", RuntimeWarning, stacklevel=3)
