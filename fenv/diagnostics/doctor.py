"""`doctor`: what is installed, what works, and how to fix what does not."""

import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..bridge import devices
from ..bridge.workers.foreign import find_python
from . import nvidia, placement
from .nvidia import Gpu, Problem

_SECONDS_PER_PROBE = 900  # Newton compiles its kernels on first use
_BOOT = "import sys; sys.path[:] = {}; from fenv.diagnostics import probes; probes.main(*{})"
_DISTRIBUTIONS = "jax jaxlib numpy flax optax orbax-checkpoint torch gymnasium gym envpool mani_skill isaaclab"
_FIXES = {
    "numpy": "Install jax and jaxlib of one version, 0.7.1 or later: pip install --upgrade jax",
    "gymnasium": "pip install --upgrade 'gymnasium>=1.1'",
    "gym": "Old Gym needs NumPy 1. Give it an environment of its own, and pass that as python=.",
    "envpool": "pip install --upgrade 'envpool>=1.2.5'",
    "mani_skill": "Fix any problem under Devices and GPU PhysX first. Then install it as docs/maniskill.md says.",
    "isaaclab": "Check that Isaac Lab's own scripts run in this environment. `make isaac` builds one that works.",
    "isaacgymenvs": "It needs a GPU, Python 3.8 with Isaac Gym, and that Python's lib folder in LD_LIBRARY_PATH.",
}
_CUDA_TORCH = '"torch>=2.11"'  # the first whose wheels on PyPI are for CUDA 13
_HERE = ("numpy", "gymnasium", "gym", "envpool", "mani_skill", "isaaclab")
_ELSEWHERE = ("gymnasium", "gym", "isaacgymenvs")


class _Finding(NamedTuple):
    """One line of the report. It is a problem if it has a fix."""

    subject: str
    text: str
    fix: str | None = None


def doctor(python: str | os.PathLike | None = None) -> bool:
    """Print versions, devices and settings, and try each installed simulator. Returns whether all is well.

    Args:
        python: Another interpreter, whose simulators are tried too.
    """
    other = None if python is None else find_python(python)
    gpu = placement.visible_gpu()
    sections = {
        "Versions": _versions(),
        "Devices": _devices(gpu),
        "Memory": _memory(gpu),
        "Simulators": _simulators(gpu, other),
    }
    problems = 0
    for title, findings in sections.items():
        print(title, flush=True)
        for subject, text, fix in findings:
            print(f"  {subject:18}{'PROBLEM: ' if fix else ''}{text}", flush=True)
            if fix:
                problems += 1
                print(f"  {'':18}Fix: {fix}", flush=True)
    print(f"{problems} problem{'s' * (problems != 1)} found." if problems else "No problem found.")
    return not problems


def _versions() -> Iterator[_Finding]:
    from .. import __version__

    yield _Finding("fenv", __version__)
    yield _Finding("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for name in _DISTRIBUTIONS.split():
        for distribution in list(importlib.metadata.distributions(name=name))[:1]:
            yield _Finding(name, distribution.version)


def _devices(gpu: Gpu | None) -> Iterator[_Finding]:
    yield _driver(gpu)
    causes = {"jax": placement.why_jax_is_on_the_cpu, "torch": _why_torch_is_on_the_cpu}
    for name in filter(_is_installed, causes):
        works, text = _probe(f"{name}_devices")
        if gpu and not gpu.error and not (works and "cuda" in text):
            cause, fix = causes[name](gpu)
            yield _Finding(name, f"{text}. It does not use the GPU: {cause}", fix)
        elif not works:
            yield _Finding(name, text, f"Reinstall {name}, and check JAX_PLATFORMS and CUDA_VISIBLE_DEVICES.")
        elif name == "jax" and (problem := placement.plugin_problem()):
            yield _Finding(name, f"{text}. {problem.cause}", problem.fix)
        else:
            yield _Finding(name, text)
    yield from _cuda_majors()
    yield _vulkan()


def _driver(gpu: Gpu | None) -> _Finding:
    if gpu is None:
        return _Finding("NVIDIA GPU", "hidden by CUDA_VISIBLE_DEVICES" if nvidia.find_gpu() else "none")
    if gpu.error and (problem := nvidia.driver_problem(gpu)):
        return _Finding("NVIDIA GPU", *problem)
    return _Finding("NVIDIA GPU", f"{gpu.name}, driver {gpu.driver}")


def _why_torch_is_on_the_cpu(gpu: Gpu) -> Problem:
    major = nvidia.torch_cuda_major()
    if problem := nvidia.driver_problem(gpu, major or nvidia.CUDA_MAJOR):
        return problem
    if major is None:
        return Problem("this build of torch has no CUDA", f"pip uninstall torch, then pip install {_CUDA_TORCH}.")
    return Problem(
        "torch's CUDA did not start",
        'python -c "import torch; torch.cuda.init()" prints its error. Check that CUDA_VISIBLE_DEVICES names a GPU.',
    )


def _cuda_majors() -> Iterator[_Finding]:
    users = dict.fromkeys(nvidia.jax_plugins(), "JAX")
    if major := nvidia.torch_cuda_major():
        users[major] = "JAX and torch" if major in users else "torch"
    text = ", ".join(f"{major} for {names}" for major, names in sorted(users.items()))
    if len(users) > 1:
        fix = (
            f'In a new environment, install one CUDA for both: "jax[cuda13]" with {_CUDA_TORCH}, or "jax[cuda12]" '
            "with a CUDA 12 build of torch."
        )
        yield _Finding("CUDA", f"{text}. Their cuDNN and NCCL packages overwrite each other's files", fix)
    elif users:
        yield _Finding("CUDA", text)


def _vulkan() -> _Finding:
    if not _is_installed("mani_skill"):
        return _Finding("Vulkan", "not checked: ManiSkill is not installed")
    works, text = _probe("vulkan")
    return (
        _Finding("Vulkan", text)
        if works
        else _Finding("Vulkan", "no usable device", text.removeprefix("RuntimeError: "))
    )


def _gpu_physx() -> _Finding:
    """ManiSkill fetches it on first use, which a machine without a network cannot."""
    folder = Path.home() / ".sapien" / "physx"
    if any(folder.glob("*/*PhysXGpu*")):
        return _Finding("GPU PhysX", f"in {folder}")
    fix = (
        'With access to github.com, run python -c "import sapien; sapien.physx.enable_gpu()". '
        f"Or run that on another machine, and copy its ~/.sapien/physx to {folder}."
    )
    return _Finding("GPU PhysX", "not downloaded, so ManiSkill cannot simulate on the GPU", fix)


def _memory(gpu: Gpu | None) -> Iterator[_Finding]:
    names = (devices.PREALLOCATE, *devices.MEMORY_FRACTIONS, "XLA_PYTHON_CLIENT_ALLOCATOR", "CUDA_VISIBLE_DEVICES")
    yield _Finding("settings", " ".join(f"{n}={os.environ[n]}" for n in names if n in os.environ) or "none set")
    asked_for = devices.PREALLOCATE in os.environ and devices.settings_preallocate() and gpu
    if asked_for or devices.jax_hoards_memory():
        yield _Finding("JAX", "reserves 75% of each GPU, which can starve a simulator", devices.MEMORY_ADVICE)
    elif devices.settings_preallocate():
        yield _Finding("JAX", "would reserve 75% of a GPU, unless a GPU simulator is made before it starts")
    else:
        yield _Finding("JAX", "leaves GPU memory for a simulator")


def _simulators(gpu: Gpu | None, other_python: str | None) -> Iterator[_Finding]:
    for package in filter(_is_installed, _HERE):
        yield _round_trip(package)
    if gpu and _is_installed("mani_skill"):
        yield _gpu_physx()  # after ManiSkill's trial, which may fetch it
    if other_python:
        program = "import importlib.util as u, sys; print(*[n for n in sys.argv[1:] if u.find_spec(n)])"
        found = subprocess.run([other_python, "-c", program, *_ELSEWHERE], capture_output=True, text=True).stdout
        for package in found.split():
            yield _round_trip(package, other_python)
        if not found.split():
            fix = f"Install one of {', '.join(_ELSEWHERE)} there."
            yield _Finding("python", f"{other_python} has no simulator", fix)


def _round_trip(package: str, python: str | None = None) -> _Finding:
    works, text = _probe("round_trip", package, python)
    text += f" (under {python})" if python else ""
    return _Finding("bridge" if package == "numpy" else package, text, None if works else _FIXES[package])


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _probe(*call: str | None) -> tuple[bool, str]:
    """Whether that function of `probes` works with those arguments, and its result or its error."""
    try:
        process = subprocess.run(
            [sys.executable, "-P", "-c", _BOOT.format(list(map(str, sys.path)), call)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            env={**os.environ, devices.PREALLOCATE: "false"},
            timeout=_SECONDS_PER_PROBE,
        )
    except subprocess.TimeoutExpired:
        return False, f"no answer in {_SECONDS_PER_PROBE} s"
    if outcome := re.search(r"^fenv's probe (works|fails) (.*)", process.stdout, re.MULTILINE):
        return outcome[1] == "works", outcome[2]
    last_words = process.stderr.strip().rpartition("\n")[2]
    return False, f"its process ended with status {process.returncode}. {last_words}"
