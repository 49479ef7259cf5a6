"""Where JAX and a simulator run, and why JAX is not on the GPU."""

import importlib.metadata
import os
import re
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

    If JAX is on the CPU beside a GPU, or its CUDA plugin does not fit it, a `RuntimeWarning` gives the cause and
    the fix.
    """
    default = jax.config.values["jax_default_device"]
    devices = jax.local_devices(backend=default) if isinstance(default, str | None) else [default]
    platform = platform_of(devices[0])
    count = f"{len(devices)} x " if len(devices) > 1 else ""
    line = f"JAX on {count}{platform}" + ("" if platform == "cpu" else f" ({devices[0].device_kind})")
    if isinstance(bridged := env.unwrapped, BridgedEnv):
        transport = transports.choose(bridged.transport, platform, bridged.spec.torch_device)
        line += f", simulator on {env.device}, {transport} transport"
    simulator_is_on_cuda = env.device == "cuda"
    if platform == "cpu" and (gpu := visible_gpu() or (Gpu() if simulator_is_on_cuda else None)):
        _warn_of_unused_gpu(gpu, simulator_is_on_cuda)
    elif problem := plugin_problem():
        message = f"Training on a GPU may fail. Cause: {problem.cause}. Fix: {problem.fix}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return line


def platform_of(device: Any) -> str:
    """JAX calls both NVIDIA's and AMD's devices "gpu"."""
    return "cuda" if str(device).startswith("cuda") else device.platform


def visible_gpu() -> Gpu | None:
    """The machine's GPU, unless the user has hidden all GPUs from this process."""
    return None if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else nvidia.find_gpu()


def plugin_problem() -> Problem | None:
    """JAX may start on the GPU with such plugins, but then lacks cuSOLVER, which initialising a network needs."""
    plugins, jaxlib = nvidia.jax_plugins(), importlib.metadata.version("jaxlib")
    if len(plugins) > 1:
        # Uninstalling one would take the files of cuDNN that both have written.
        fix = f"In a new environment, install only one: {_install_plugin()}."
        return Problem("JAX has plugins for CUDA 12 and 13, and either may start", fix)
    for version in plugins.values():
        if _release(version) != _release(jaxlib):
            cause = f"JAX's CUDA plugin is {version}, but jaxlib is {jaxlib}"
            return Problem(cause, f"Match them: {_install_plugin()}.")
    return None


def why_jax_is_on_the_cpu(gpu: Gpu) -> Problem:
    if problem := nvidia.driver_problem(gpu, nvidia.jax_cuda_major()) or plugin_problem():
        return problem
    if not nvidia.jax_plugins():
        return Problem("JAX's CUDA plugin is not installed", f"Run {_install_plugin()}.")
    platforms = jax.config.values["jax_platforms"]
    if platforms and platforms.split(",")[0] == "cpu":
        return Problem(f"JAX_PLATFORMS is {platforms}", "Unset it.")
    return Problem(
        "JAX's CUDA plugin did not start",
        'python -c "import jax; jax.devices()" prints its error. '
        "Check that LD_LIBRARY_PATH holds no other CUDA, and that CUDA_VISIBLE_DEVICES names a GPU.",
    )


def _install_plugin() -> str:
    return f'pip install "jax[cuda{nvidia.jax_cuda_major()}]=={jax.__version__}"'


def _release(version: str) -> list[str]:
    """Without a nightly's or a local build's suffix, as jaxlib compares them."""
    return re.findall(r"\d+", version)[:3]


def _warn_of_unused_gpu(gpu: Gpu, simulator_is_on_cuda: bool) -> None:
    if jax.default_backend() == "cpu":
        cause, fix = why_jax_is_on_the_cpu(gpu)
    else:
        cause, fix = "JAX's default device is set to the CPU", "Remove jax.default_device or JAX_DEFAULT_DEVICE."
    if simulator_is_on_cuda:
        effect = "The simulator is on a GPU but JAX is on the CPU, so every step is copied through the host"
    else:
        effect = f"This machine has a GPU ({gpu.name}) but JAX is on the CPU"
    warnings.warn(f"{effect}. Cause: {cause}. Fix: {fix}", RuntimeWarning, stacklevel=3)
