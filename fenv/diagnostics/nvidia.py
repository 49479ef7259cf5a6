"""The machine's NVIDIA GPU and driver, which CUDA they can run, and which is installed.

The Makefile runs this file before anything is installed, so it imports only the standard library.
"""

import contextlib
import importlib.metadata
import importlib.util
import runpy
import subprocess
from pathlib import Path
from typing import NamedTuple

# Of torch's wheels on PyPI.
CUDA_MAJOR = 13
# For each CUDA major: the oldest driver, and the oldest compute capability, that JAX's wheels run on.
_OLDEST = {12: (525, 5.2), 13: (580, 7.5)}
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


class Problem(NamedTuple):
    cause: str
    fix: str


class Gpu(NamedTuple):
    """The first GPU. Where its driver does not answer, `error` says why and the rest is unknown."""

    name: str = "NVIDIA"
    driver: int | None = None
    capability: float | None = None
    error: str | None = None


def find_gpu() -> Gpu | None:
    try:
        gpu = Gpu(_query("name"), int(_query("driver_version").partition(".")[0]))
    except (RuntimeError, ValueError) as error:
        return Gpu(error=f"nvidia-smi says: {error}") if _is_on_pci_bus() else None
    with contextlib.suppress(RuntimeError, ValueError):  # old drivers lack this field
        gpu = gpu._replace(capability=float(_query("compute_cap")))
    return gpu


def jax_plugins() -> dict[int, str]:
    """The version of JAX's installed plugin for each CUDA major."""
    return {
        major: plugin.version
        for major in _OLDEST
        for plugin in list(importlib.metadata.distributions(name=f"jax-cuda{major}-plugin"))[:1]
    }


def torch_cuda_major() -> int | None:
    """Read from torch's version file, since importing torch takes seconds and can crash."""
    spec = importlib.util.find_spec("torch")
    version = spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda")
    return int(version.partition(".")[0]) if version else None


def jax_cuda_major() -> int:
    """The CUDA for JAX: its only plugin's, or else torch's. Two majors overwrite each other's cuDNN."""
    plugins = jax_plugins()
    return next(iter(plugins)) if len(plugins) == 1 else torch_cuda_major() or CUDA_MAJOR


def driver_problem(gpu: Gpu, cuda_major: int = CUDA_MAJOR) -> Problem | None:
    """Why this GPU cannot run a build for that CUDA major, if it cannot."""
    if gpu.error:
        return Problem(
            f"no NVIDIA driver answers ({gpu.error})",
            f"Install NVIDIA's driver {_OLDEST[CUDA_MAJOR][0]} or later and reboot. "
            "Start a container with --gpus all, and ask a cluster's scheduler for a GPU.",
        )
    oldest_driver, oldest_capability = _OLDEST.get(cuda_major, (0, 0))
    use_cuda_12 = 'pip install "jax[cuda12]" in place of "jax[cuda13]", and a CUDA 12 build of torch from pytorch.org'
    if gpu.capability is not None and gpu.capability < oldest_capability:
        cause = f"CUDA {cuda_major} needs compute capability {oldest_capability}, and this GPU has {gpu.capability}"
        return Problem(cause, f"Use CUDA 12: {use_cuda_12}." if gpu.capability >= _OLDEST[12][1] else "Use the CPU.")
    if gpu.driver is not None and gpu.driver < oldest_driver:
        alternative = f" Or use CUDA 12: {use_cuda_12}." if gpu.driver >= _OLDEST[12][0] else ""
        cause = f"CUDA {cuda_major} needs NVIDIA driver {oldest_driver} or later, and this one is {gpu.driver}"
        return Problem(cause, f"Update the driver.{alternative}")
    return None


def _query(field: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RuntimeError(str(error)) from error
    first_line = (process.stdout + process.stderr).strip().partition("\n")[0]
    if process.returncode or not first_line:
        raise RuntimeError(first_line or "nothing")
    return first_line


def _is_on_pci_bus() -> bool:
    return any(
        vendor.read_text().strip() == _NVIDIA_VENDOR
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )


if __name__ == "__main__":
    # JAX's extra to install. Without it, training says why the GPU is unused.
    if (found := find_gpu()) and not driver_problem(found, jax_cuda_major()):
        print(f"cuda{jax_cuda_major()}")
