"""fenv beside its peers. Run it on an idle machine: `make bench`, or `python -m benchmarks.speed NAME...`.

Libraries take turns over several rounds. A ratio is the median of the rounds' ratios, so that a slow spell of
the machine hits all alike. A compile time is what a process's first round takes beyond its later ones.

`make bench BENCHMARKS="small wide"` picks some. The results go to build/bench/speed.json, with a chart. Some run only
when named: `minigrid`, `gymnasium-256`, `old-gym` and `torch-cpu`, and for a GPU `torch-cuda` and `maniskill-cuda`.

- In `small`, `wide` and stepping, each side is scored by its best set-up: one JAX device, two, or one core. Rejax
  cannot split one run over devices. A plain `jax.jit` gets one device on all cores, where XLA's threads slow its
  smallest kernels down.
- PPO trains CartPole with separate 64 x 64 tanh networks, for 4 epochs, in float32. That is 233 kFLOP for each env
  step. Rejax and Brax train on gymnax 0.0.9's envs. Brax has no discrete actions, so it is given a categorical head.
- SAC has 256 x 256 networks and batches of 256, and trains the actor on every step, as the peers do.
- Only `command` checks what was learned. It trains for 100k steps, and must then score 475. Each side has its own tuned
  settings, so fenv takes 3,900 gradient steps, and SB3 7,800 on one torch thread.
- Stepping includes fresh starts, which fenv draws with a cheaper generator than gymnax does: see `fenv.fast_key`.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp

from . import report
from .process import Process
from .table import benchmarks


def _one_start(benchmark):
    """Every set-up's turns, the first of which compiles. Only one process works at a time."""
    with contextlib.ExitStack() as stack:
        processes, turns = {}, {}
        for name, setups in benchmark.libraries.items():
            for setup in setups:
                processes[name, setup.label] = process = stack.enter_context(contextlib.closing(Process(setup)))
                turns[name, setup.label] = [process.take_turn()]
        for _ in range(benchmark.rounds):
            for who, process in processes.items():
                turns[who].append(process.take_turn())
        return turns


def _figures(starts):
    def compile_seconds(turns):
        return max(0, turns[0]["seconds"] - statistics.median(turn["seconds"] for turn in turns[1:]))

    later = [turn for turns in starts for turn in turns[1:]]
    return {
        "speeds": [turn["steps"] / turn["seconds"] for turn in later],
        "seconds": [turn["seconds"] for turn in later],
        "compile_seconds": [compile_seconds(turns) for turns in starts],
        "peak_mib": max(turn["peak_mib"] for turn in later),
        "program_mib": later[-1]["program_mib"],
    }


def measure(benchmark):
    starts = [_one_start(benchmark) for _ in range(benchmark.starts)]
    setups = [{"name": who[0], "setup": who[1], **_figures([turns[who] for turns in starts])} for who in starts[0]]
    return {"work": benchmark.work, "targets": benchmark.targets, "setups": setups}


def matmul_flops():
    """What a large float32 product reaches, which no training loop can exceed."""
    size = 2048 if jax.default_backend() == "cpu" else 16384  # so long that starting it does not count
    matrix, product, seconds = jnp.ones((size, size)), jax.jit(jnp.matmul), []
    for _ in range(12):
        started = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def processor():
    """The accelerator's name, or the CPU's, with the number that tells its generations apart in a virtual machine."""
    if jax.default_backend() != "cpu" or not Path("/proc/cpuinfo").exists():
        return jax.devices()[0].device_kind
    facts = dict(re.findall(r"^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    return f"{len(os.sched_getaffinity(0))} cores of {facts.get('model name')}, family {facts.get('cpu family')}"


def main():
    jax.config.update("jax_enable_compilation_cache", False)
    table, others = benchmarks(jax.default_backend())
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"By default: {' '.join(table)}. Also: {' '.join(others)}.")
    parser.add_argument("--out", type=Path, help="A folder for speed.json and speed.png. Earlier benchmarks are kept.")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in table | others]:
        parser.error(f"There is no benchmark {unknown[0]!r}. Choose from: {' '.join(table | others)}.")

    flops, stored = matmul_flops(), arguments.out and arguments.out / "speed.json"
    machine = {"jax": jax.__version__, "device": processor(), "matmul_flops": flops}
    print(f"JAX {machine['jax']} on {machine['device']}; a large matmul reaches {flops / 1e9:.0f} GFLOP/s")
    results = json.loads(stored.read_text()) if stored and stored.exists() else {}
    for name in arguments.names or table:
        results[name] = measure((table | others)[name]) | {"machine": machine}
        print(report.describe(name, results[name]), flush=True)
        if stored:
            stored.parent.mkdir(parents=True, exist_ok=True)
            stored.write_text(json.dumps(results))
    if stored:
        report.chart(results, stored.with_suffix(".png"))


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the libraries need the GPU's memory
    main()
