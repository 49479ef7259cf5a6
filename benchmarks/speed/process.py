"""A library in a process of its own, which works only when it is its turn.

A library is a function that sets up, and returns `run`. One call of `run` does a round's work, waits for
it, and returns the number of env steps.
"""

import contextlib
import dataclasses
import importlib
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@dataclasses.dataclass(frozen=True)
class Setup:
    """One way to run a library. `cores` pins it to so many, and `devices` splits the CPU for JAX."""

    function: str
    options: dict
    label: str = ""
    venv: str | None = None
    cores: int | None = None
    devices: int | None = None
    sized: bool = False  # also report the memory of the compiled program


class Process:
    def __init__(self, setup):
        python = ROOT / setup.venv / "bin/python" if setup.venv else Path(sys.executable)
        if not python.exists():
            raise SystemExit(f"{setup.function} needs {setup.venv}. Run `make bench`, which installs it.")
        variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_ENABLE_COMPILATION_CACHE": "false"}
        variables |= {"JAX_NUM_CPU_DEVICES": str(setup.devices)} if setup.devices else {}
        # Simulators print as they please, so answers have a pipe of their own.
        reader, writer = os.pipe()
        self._setup, self._answers, self._log = setup, os.fdopen(reader), tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._child = subprocess.Popen(
            [python, "-m", __name__, json.dumps([setup.function, setup.options, setup.cores, setup.sized, writer])],
            cwd=ROOT,
            env=os.environ | variables,
            pass_fds=[writer],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
        )
        os.close(writer)

    def take_turn(self):
        """The round's `steps` and `seconds`, and the `peak_mib` so far."""
        with contextlib.suppress(BrokenPipeError):
            os.write(self._child.stdin.fileno(), b"\n")
        if answer := self._answers.readline():
            return json.loads(answer)
        self._child.wait()
        self._log.seek(0)
        raise SystemExit(f"{self._setup} failed:\n{self._log.read()[-4000:]}")

    def close(self):
        self._child.communicate()
        self._answers.close()
        self._log.close()


def _high_water_kib(process):
    """Of a process and its live descendants. The libraries that they share count for each."""
    own = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    children = "".join(path.read_text() for path in Path(f"/proc/{process}/task").glob("*/children"))
    return (int(own[1]) if own else 0) + sum(map(_high_water_kib, children.split()))


def _peak_mib():
    """Linux only. A command that has ended counts in place of the process that started it."""
    with contextlib.suppress(OSError):
        return max(_high_water_kib("self"), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) / 2**10
    return 0


def serve(function, options, cores, with_size, descriptor):
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    warnings.simplefilter("ignore")
    module, name = function.split(":")
    with contextlib.ExitStack() as stack, os.fdopen(descriptor, "w", buffering=1) as answers:
        run = getattr(importlib.import_module(f"{__package__}.{module}"), name)(stack, **options)
        for _ in sys.stdin:
            started = time.perf_counter()
            steps = run()
            seconds = time.perf_counter() - started
            sizes = {"peak_mib": _peak_mib(), "program_mib": run.program_bytes() / 2**20 if with_size else None}
            print(json.dumps({"steps": steps, "seconds": seconds, **sizes}), file=answers)


if __name__ == "__main__":
    serve(*json.loads(sys.argv.pop()))
