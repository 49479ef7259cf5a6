"""`doctor`: what is installed, what works, and how to mend what does not."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..bridge import devices
from ..bridge.workers.foreign import find_python

_SECONDS_PER_PROBE = 900  # Newton compiles its kernels on first use
_BOOT = "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); from fenv.diagnostics import probes; probes.main()"
_DISTRIBUTIONS = "jax jaxlib numpy flax optax orbax-checkpoint torch gymnasium gym envpool mani_skill isaaclab"
_FIXES = {
    "numpy": "Install jax and jaxlib of one version, 0.7.1 or later: pip install --upgrade jax",
    "gymnasium": "pip install --upgrade 'gymnasium>=1.1'",
    "gym": "Old Gym needs NumPy 1. Give it an environment of its own, and pass that as python=.",
    "envpool": "pip install --upgrade 'envpool>=1.2.5'",
    "mani_skill": "Mend Vulkan first. Then pip install 'mani_skill>=3.0.1,<3.1'; CUDA scenes download PhysX once.",
    "isaaclab": "Check that Isaac Lab's own scripts run in this environment. `make isaac` builds one that works.",
    "isaacgymenvs": "It needs a GPU, Python 3.8 with Isaac Gym, and that Python's lib folder in LD_LIBRARY_PATH.",
}
_HERE = ("numpy", "gymnasium", "gym", "envpool", "mani_skill", "isaaclab")
_ELSEWHERE = ("gymnasium", "gym", "isaacgymenvs")


class _Finding(NamedTuple):
    subject: str
    text: str
    fix: str | None = None


def doctor(python: str | os.PathLike | None = None) -> bool:
    """Print versions, devices and settings, and try each installed simulator. Returns whether all is well.

    Args:
        python: Another interpreter, whose simulators are tried too.
    """
    other = None if python is None else find_python(python)
    sections = {"Versions": _versions(), "Devices": _devices(), "Memory": _memory(), "Simulators": _simulators(other)}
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


def _devices() -> Iterator[_Finding]:
    has_gpu = _machine_has_gpu()
    fixes = {
        "jax": 'pip install --upgrade "jax[cuda12]"',
        "torch": "Install a CUDA build of torch that suits the driver.",
    }
    for name in filter(_is_installed, fixes):
        found = _probe(f"{name}_devices")
        text = found.get("error") or ", ".join(found["result"])
        if "error" in found:
            yield _Finding(name, text, f"Reinstall {name}, and check JAX_PLATFORMS and CUDA_VISIBLE_DEVICES.")
        elif has_gpu and "cuda" not in text:
            yield _Finding(name, f"{text}, though this machine has an NVIDIA GPU", fixes[name])
        else:
            yield _Finding(name, text)
    if not _is_installed("mani_skill"):
        yield _Finding("Vulkan", "not checked: ManiSkill is not installed")
    elif "error" in (found := _probe("vulkan")):
        yield _Finding("Vulkan", "no usable device", found["error"].removeprefix("RuntimeError: "))
    else:
        yield _Finding("Vulkan", found["result"])


def _machine_has_gpu() -> bool:
    if not (tool := shutil.which("nvidia-smi")):
        return False
    return subprocess.run([tool, "--list-gpus"], capture_output=True).stdout.startswith(b"GPU")


def _memory() -> Iterator[_Finding]:
    names = (devices.PREALLOCATE, *devices.MEMORY_FRACTIONS, "XLA_PYTHON_CLIENT_ALLOCATOR", "CUDA_VISIBLE_DEVICES")
    yield _Finding("settings", " ".join(f"{n}={os.environ[n]}" for n in names if n in os.environ) or "none set")
    asked_for = devices.PREALLOCATE in os.environ and devices.settings_preallocate() and _machine_has_gpu()
    if asked_for or devices.jax_hoards_memory():
        yield _Finding("JAX", "reserves 75% of each GPU, which can starve a simulator", devices.MEMORY_ADVICE)
    elif devices.settings_preallocate():
        yield _Finding("JAX", "would reserve 75% of a GPU, unless a GPU simulator is made before it starts")
    else:
        yield _Finding("JAX", "leaves GPU memory for a simulator")


def _simulators(other_python: str | None) -> Iterator[_Finding]:
    places: list[tuple[str, str | None]] = [(package, None) for package in _HERE if _is_installed(package)]
    if other_python:
        program = "import importlib.util as u, sys; print(*[n for n in sys.argv[1:] if u.find_spec(n)])"
        found = subprocess.run([other_python, "-c", program, *_ELSEWHERE], capture_output=True, text=True).stdout
        places += [(package, other_python) for package in found.split()]
        if not found.split():
            yield _Finding(
                "python", f"{other_python} has no simulator", f"Install one of {', '.join(_ELSEWHERE)} there."
            )
    for package, python in places:
        subject, outcome = "bridge" if package == "numpy" else package, _probe("round_trip", package, python)
        text = (outcome.get("error") or outcome["result"]) + (f" (under {python})" if python else "")
        yield _Finding(subject, text, _FIXES[package] if "error" in outcome else None)


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _probe(name: str, *arguments: Any) -> dict[str, Any]:
    """The "result" of that function of `probes`, or its "error"."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "outcome.json")
        request, search_path = json.dumps([name, arguments, str(path)]), json.dumps(list(map(str, sys.path)))
        try:
            process = subprocess.run(
                [sys.executable, "-P", "-c", _BOOT, request, search_path],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env={**os.environ, devices.PREALLOCATE: "false"},
                timeout=_SECONDS_PER_PROBE,
            )
        except subprocess.TimeoutExpired:
            return {"error": f"no answer in {_SECONDS_PER_PROBE} s"}
        if path.exists():
            return json.loads(path.read_text())
    last_words = process.stderr.decode(errors="replace").strip().splitlines()[-1:]
    return {"error": " ".join([f"its process ended with status {process.returncode}.", *last_words])}
