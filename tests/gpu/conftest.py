"""These tests run on JAX's default device. `make test-gpu` makes sure that it is the one asked for."""

import functools
import importlib.util
import json
import statistics
import time
from pathlib import Path

import jax
import pytest
from gpu_setup import ON_CUDA, QUICK
from paths import ROOT

HAS_MJX = importlib.util.find_spec("mujoco_playground") is not None
collect_ignore = [] if HAS_MJX else ["test_mjx.py"]
_FIGURES = {}


def pytest_itemcollected(item):
    if not QUICK and Path(__file__).parent in item.path.parents:
        item.add_marker("optimized")


@pytest.fixture
def timed():
    """`timed(name, env_steps, function, *arguments)` records the function's speed, and returns its first result."""

    def run(name, env_steps, function, *arguments, repeats=1 if QUICK else 5):
        call = functools.partial(_time, function, arguments)
        result, first = call()
        seconds = statistics.median([call()[1] for _ in range(repeats)] or [first])
        _FIGURES[name] = {"steps_per_second": env_steps / seconds, "first_call_seconds": first}
        return result

    return run


def _time(function, arguments):
    started = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return result, time.perf_counter() - started


def pytest_terminal_summary(terminalreporter, exitstatus):
    if not _FIGURES:
        return
    card = jax.devices()[0].device_kind
    notes = [] if HAS_MJX else ["MJX did not run: the playground extra is not installed."]
    notes += ["Small sizes, with XLA's optimisations off: these are no measure of speed."] * QUICK
    notes += ["Some tests failed."] * bool(exitstatus)
    lines = [f"| On {card}, JAX {jax.__version__} | Env steps/s | First call, with compiling |", "|---|---|---|"]
    for name, figure in _FIGURES.items():
        lines.append(f"| {name} | {figure['steps_per_second']:,.0f} | {figure['first_call_seconds']:.1f} s |")
    text = "\n".join([*lines, "", *notes, ""])

    path = ROOT / "build" / "gpu" / ("speed-cuda.md" if ON_CUDA else "speed-cpu.md")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    record = {"device": card, "jax": jax.__version__, "notes": notes, "figures": _FIGURES}
    path.with_suffix(".json").write_text(json.dumps(record, indent=2))
    terminalreporter.write_line(f"\n{text}Written to {path.relative_to(ROOT)} and .json")
