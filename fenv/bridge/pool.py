"""Worker processes that each host a share of the batch. Arrays travel through shared memory."""

import contextlib
import dataclasses
import itertools
import json
import os
import select
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Pipe
from typing import Any

import cloudpickle
import numpy as np

from .arrays import write
from .episodes import EpisodeOptions
from .instances import Notice
from .shared_memory import anonymous_file, map_arrays
from .simulator import Simulator
from .spec import Operation
from .worker import COMMAND_BYTES, DONE

# A fresh interpreter: forking is unsafe under JAX's threads, and multiprocessing's spawn would run the
# user's script again.
_BOOT = (
    "import json, sys; sys.path[:], descriptors = json.loads(sys.argv.pop()); "
    "from fenv.bridge.worker import main; main(*descriptors)"
)
_START_SECONDS = 300.0
_CLOSE_SECONDS = 5.0
_POLL_MILLISECONDS = 200


class _Worker:
    def __init__(self, rows: slice, memory: int):
        self.rows = rows
        self.channel, their_channel = Pipe()
        self.descriptor = self.channel.fileno()
        their_lifeline, self._lifeline = Pipe(duplex=False)
        self._stack_log = anonymous_file()
        descriptors = [their_channel.fileno(), their_lifeline.fileno(), memory, self._stack_log.fileno()]
        # Workers are the parallelism, so each keeps to one thread, and JAX in one leaves the GPU alone.
        threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        with their_channel, their_lifeline:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, json.dumps([list(map(str, sys.path)), descriptors])],
                stdin=subprocess.DEVNULL,
                env={**threads, **os.environ, "JAX_PLATFORMS": "cpu"},
                pass_fds=descriptors,
                start_new_session=True,  # a notebook's interrupt is not meant for the workers
            )

    def stack(self) -> str:
        """Where the process crashed, or where it is now."""
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGUSR1)
            time.sleep(0.3)
        return os.pread(self._stack_log.fileno(), 2**16, 0).decode(errors="replace")

    def end(self, deadline: float) -> None:
        """Wait until `deadline` for a clean exit, then end the process and any that it started."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(max(0, deadline - time.monotonic()))
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self._lifeline.close()
            self._stack_log.close()


class Pool:
    needs_main_thread = False  # each worker drives its simulator from its own

    def __init__(
        self,
        factory: Callable[[int], Simulator],
        num_envs: int,
        num_workers: int,
        options: EpisodeOptions,
        timeout: float | None,
    ):
        if os.name != "posix":
            raise NotImplementedError("Workers need Linux, macOS or WSL. Use num_workers=0.")
        self._timeout = timeout
        self._workers: list[_Worker] = []
        self._shared: dict[str, Any] = {}
        try:
            with anonymous_file() as memory:
                self._start(factory, num_envs, num_workers, options, memory.fileno())
        except BaseException:
            self.close()
            raise

    def _start(self, factory: Any, num_envs: int, num_workers: int, options: EpisodeOptions, memory: int) -> None:
        bounds = [num_envs * index // num_workers for index in range(num_workers + 1)]
        shares = [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
        jobs = [_pickle_job(factory, rows.stop - rows.start, options) for rows in shares]
        self._workers.extend(_Worker(rows, memory) for rows in shares)
        for worker, job in zip(self._workers, jobs, strict=True):
            with contextlib.suppress(ConnectionError):  # a death is reported while waiting
                worker.channel.send_bytes(job)
        specs, notices = zip(*self._ask(b"", self._timeout and max(self._timeout, _START_SECONDS)), strict=True)
        whole = {dataclasses.replace(spec, num_envs=num_envs, torch_device=None) for spec in specs}
        if len(whole) > 1:
            raise ValueError(f"Every env must have the same spaces and info, but the workers differ: {whole}")
        self.spec = whole.pop()
        self._shared = map_arrays(memory, self.spec)
        for worker in self._workers:
            worker.channel.send((self.spec, worker.rows))
        for notice in dict.fromkeys(itertools.chain(*notices)):
            warnings.warn(notice, Notice, stacklevel=2)

    def run(self, operation: Operation, inputs: dict[str, Any], outputs: dict[str, Any]) -> Any:
        if not self._workers:
            raise RuntimeError("This env is closed: a worker died or hung, or a step was interrupted. Make a new one.")
        for name, target in self._shared["inputs"].items():
            if name in inputs:
                write(target, inputs[name], name)
        results = self._ask(COMMAND_BYTES[operation, bool(inputs.get("snapshot"))], self._timeout)
        if operation == "render":
            return np.concatenate(results)
        for name, result in self._shared["outputs"].items():
            if name in outputs:
                write(outputs[name], result, name)

    def close(self, patience: float = _CLOSE_SECONDS) -> None:
        workers, self._workers, self._shared = self._workers, [], {}
        deadline = time.monotonic() + patience
        with contextlib.ExitStack() as stack:
            for worker in workers:
                worker.channel.close()
                stack.callback(worker.end, deadline)

    def _ask(self, command: bytes, timeout: float | None) -> list[Any]:
        """Send `command`, if any, and return every worker's result. All answer before an error is raised."""
        try:
            for worker in self._workers if command else ():
                try:  # noqa: SIM105
                    os.write(worker.descriptor, command)
                except ConnectionError:
                    pass  # a death is reported while waiting
            replies = self._wait(timeout)
        except BaseException:
            # After a death, a hang or Ctrl-C, nobody knows which answers are still to come.
            self.close(patience=1.0)
            raise
        for worker in self._workers:
            status, payload = replies[worker]
            if status == "error":
                kind, message, trace = payload
                text = f"{self._name(worker)} raised {message}\n\nIn its worker process:\n{trace}"
                raise (kind if kind in (TypeError, ValueError, ModuleNotFoundError) else RuntimeError)(text)
        return [replies[worker][1] for worker in self._workers]

    def _wait(self, timeout: float | None) -> dict[_Worker, tuple[str, Any]]:
        started, replies, poller = time.monotonic(), {}, select.poll()
        owing = {worker.descriptor: worker for worker in self._workers}
        for descriptor in owing:
            poller.register(descriptor, select.POLLIN)
        while owing:
            if ready := poller.poll(_POLL_MILLISECONDS):
                for descriptor, _ in ready:
                    poller.unregister(descriptor)
                    worker = owing.pop(descriptor)
                    try:
                        replies[worker] = ("ok", None) if os.read(descriptor, 1) == DONE else worker.channel.recv()
                    except (EOFError, OSError):
                        raise self._lost(worker, _describe_death(worker.process)) from None
                continue
            for worker in owing.values():
                # A process that the env forked may hold a dead worker's channel open.
                if worker.process.poll() is not None:
                    raise self._lost(worker, _describe_death(worker.process))
                if timeout is not None and time.monotonic() - started > timeout:
                    raise self._lost(worker, f"hung for {timeout:g} s. If it is only slow, raise timeout=")
        return replies

    def _lost(self, worker: _Worker, what_happened: str) -> RuntimeError:
        return RuntimeError(
            f"{self._name(worker)} {what_happened}. The env is now closed.\n\n{worker.stack()}".rstrip()
        )

    def _name(self, worker: _Worker) -> str:
        """The env that a worker is busy with, or else its whole share."""
        first, last = worker.rows.start, worker.rows.stop - 1
        if self._shared and (busy := np.flatnonzero(self._shared["busy"][worker.rows])).size:
            first = last = first + busy[0]
        return f"Env {first}" if first == last else f"One of envs {first} to {last}"


def _describe_death(process: subprocess.Popen) -> str:
    try:
        code = process.wait(2)
    except subprocess.TimeoutExpired:
        return "lost its worker, which closed the channel"
    cause = f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"
    return f"died with its worker process ({cause})"


def _pickle_job(factory: Any, num_envs: int, options: EpisodeOptions) -> bytes:
    try:
        return cloudpickle.dumps((factory, num_envs, options))
    except Exception as error:
        raise TypeError(
            f"The env factory cannot be sent to a worker: {error}. Create locks, files and connections "
            "inside the factory, or use num_workers=0."
        ) from error
