"""One worker process: how it starts, under this Python or another, and how it ends."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import IO

# A fresh interpreter: forking is unsafe under JAX's threads, and multiprocessing's spawn would run the
# user's script again.
_BOOT = (
    "import json, sys; descriptors, sys.path[:] = json.loads(sys.argv.pop()), json.loads(sys.argv.pop()); "
    "from fenv.bridge.workers.guest import link; link.serve(*descriptors)"
)
# A file in the current folder must not pass for a package, and running by path keeps this interpreter's out of sight.
_GUEST_BOOT = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; runpy.run_path(sys.argv.pop(1), None, '__main__')"
)


def anonymous_file() -> IO[bytes]:
    """It has no name, so no crash can leave it behind. memfd is not bound by /dev/shm, which containers keep small."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("fenv"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _command(python: str | None) -> tuple[list[str], dict[str, str]]:
    """A worker's command line, and its environment."""
    # Workers are the parallelism, so each keeps to one thread, and JAX in one leaves the GPU alone.
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    environment = {**threads, **os.environ, "JAX_PLATFORMS": "cpu"}
    if python is None:
        return [sys.executable, "-u", "-P", "-c", _BOOT, json.dumps(list(map(str, sys.path)))], environment
    # As if its environment were active: Isaac Gym builds an extension with the ninja beside the interpreter.
    environment.pop("PYTHONHOME", None)
    environment["PATH"] = os.path.dirname(python) + os.pathsep + environment.get("PATH", os.defpath)
    return [python, "-u", "-c", _GUEST_BOOT, str(Path(__file__).parent / "guest" / "boot.py")], environment


class Worker:
    def __init__(self, python: str | None, rows: slice, memory: int):
        self.rows = rows
        self.channel, their_channel = Pipe()
        self.descriptor = self.channel.fileno()
        their_sentinel, self._sentinel = Pipe(duplex=False)
        self._stack_log = anonymous_file()
        descriptors = [their_channel.fileno(), their_sentinel.fileno(), memory, self._stack_log.fileno()]
        command, environment = _command(python)
        with their_channel, their_sentinel:
            self.process = subprocess.Popen(
                [*command, json.dumps(descriptors)],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=descriptors,
                start_new_session=True,  # a notebook's interrupt is not meant for the workers
            )

    def stack(self) -> str:
        """Where the process crashed, or where it is now."""
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGUSR1)
            time.sleep(0.3)
        return os.pread(self._stack_log.fileno(), 2**16, 0).decode(errors="replace")

    def describe_death(self) -> str:
        try:
            code = self.process.wait(2)
        except subprocess.TimeoutExpired:
            return "lost its worker, which closed the channel"
        cause = f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"
        return f"died with its worker process ({cause})"

    def end(self, deadline: float) -> None:
        """Wait until `deadline` for a clean exit, then end the process and any that it started."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(max(0, deadline - time.monotonic()))
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self._sentinel.close()
            self._stack_log.close()
