"""Worker processes that each host a share of the batch: how they start, answer, fail and end."""

import contextlib
import itertools
import json
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Pipe
from typing import Any

import numpy as np

from ..arrays import write
from ..spec import scalar
from ..tasks import check_one_each
from .guest.link import DONE, REACH, map_arrays
from .shared_memory import anonymous_file, reserve

_START_SECONDS = 300.0
_CLOSE_SECONDS = 5.0
_POLL_MILLISECONDS = 200
_PASSED_ON = {
    kind.__name__: kind for kind in (TypeError, ValueError, AttributeError, ModuleNotFoundError, NotImplementedError)
}
_CLOSED = "This env is closed: a worker died or hung, or a step was interrupted. Make a new one."


class _Worker:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], rows: slice, memory: int):
        self.rows = rows
        self.channel, their_channel = Pipe()
        self.descriptor = self.channel.fileno()
        their_sentinel, self._sentinel = Pipe(duplex=False)
        self._stack_log = anonymous_file()
        descriptors = [their_channel.fileno(), their_sentinel.fileno(), memory, self._stack_log.fileno()]
        # Workers are the parallelism, so each keeps to one thread, and JAX in one leaves the GPU alone.
        threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        with their_channel, their_sentinel:
            self.process = subprocess.Popen(
                [*command, json.dumps(descriptors)],
                stdin=subprocess.DEVNULL,
                env={**threads, **environment, "JAX_PLATFORMS": "cpu"},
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
            self._sentinel.close()
            self._stack_log.close()


class WorkerGroup:
    """Call `start`, then `share`, and then `request` any number of times. Arrays travel through `shared`."""

    def __init__(self, num_envs: int, num_workers: int, timeout: float | None):
        if os.name != "posix":
            raise NotImplementedError("Workers need Linux, macOS or WSL. Use num_workers=0.")
        self._num_envs, self._timeout = num_envs, timeout
        bounds = [num_envs * index // num_workers for index in range(num_workers + 1)]
        self._shares = [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
        self._workers: list[_Worker] = []
        self._memory = anonymous_file()
        self.shared: dict[str, Any] = {}

    def start(self, command: Sequence[str], environment: Mapping[str, str], job: Callable[[int], bytes]) -> list[Any]:
        """Run `command` once per share, and send it the `job` for that many envs. Returns what each built."""
        jobs = [job(rows.stop - rows.start) for rows in self._shares]
        self._workers.extend(_Worker(command, environment, rows, self._memory.fileno()) for rows in self._shares)
        return self._exchange(b"", self._timeout and max(self._timeout, _START_SECONDS), jobs)

    def share(self, inputs: dict[str, Any], outputs: dict[str, Any]) -> None:
        """Lay out a batch of one env's nested shapes, and of a flag that says which env is at work."""
        shapes = {"inputs": inputs, "outputs": outputs, "busy": scalar(np.uint8)}
        with self._memory:
            layout = reserve(self._memory.fileno(), shapes, self._num_envs)
            self.shared = map_arrays(self._memory.fileno(), layout, slice(None))
        for worker in self._workers:
            worker.channel.send((layout, worker.rows))

    def request(self, command: int, inputs: Mapping[str, Any]) -> list[Any]:
        """Put those of `inputs` that have a place into the shared memory, and have every worker run `command`."""
        if not self._workers:
            raise RuntimeError(_CLOSED)
        for name in inputs.keys() & self.shared["inputs"].keys():
            write(self.shared["inputs"][name], inputs[name], name)
        return self._exchange(bytes([command]), self._timeout)

    def reach(self, codec: Any, operation: str, name: str, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
        """Every task's answer, in order. `codec` has the `dumps` and `loads` that the workers understand."""

        def ask(operation: str, shares: list[tuple]) -> list[list[Any]]:
            messages = [codec.dumps([operation, name, share, kwargs]) for share in shares]
            return [codec.loads(reply) for reply in self._exchange(bytes([REACH]), self._timeout, messages)]

        if not self._workers:
            raise RuntimeError(_CLOSED)
        shares = [args] * len(self._workers)
        if operation == "set_each":
            bounds = [0, *itertools.accumulate(map(len, ask("count", [()] * len(self._workers))))]
            check_one_each(name, args, bounds[-1])
            shares = [args[start:stop] for start, stop in itertools.pairwise(bounds)]
        return list(itertools.chain(*ask(operation, shares)))

    def close(self, grace_seconds: float = _CLOSE_SECONDS) -> None:
        workers, self._workers, self.shared = self._workers, [], {}
        deadline = time.monotonic() + grace_seconds
        with contextlib.ExitStack() as stack:
            stack.callback(self._memory.close)
            for worker in workers:
                worker.channel.close()
                stack.callback(worker.end, deadline)

    def _exchange(self, command: bytes, timeout: float | None, messages: Sequence[bytes] = ()) -> list[Any]:
        """Send any `command` and `messages`, and return every worker's result. All answer before an error is raised."""
        try:
            for worker in self._workers if command else ():
                try:  # noqa: SIM105
                    os.write(worker.descriptor, command)
                except ConnectionError:
                    pass  # a death is reported while waiting
            for worker, message in zip(self._workers, messages, strict=False):
                with contextlib.suppress(ConnectionError):
                    worker.channel.send_bytes(message)
            replies = self._wait(timeout)
        except BaseException:
            # After a death, a hang or Ctrl-C, nobody knows which answers are still to come.
            self.close(grace_seconds=1.0)
            raise
        for worker in self._workers:
            status, payload = replies[worker]
            if status == "error":
                kind, message, trace = payload
                text = f"{self._name(worker)} raised {message}\n\nIn its worker process:\n{trace}"
                raise _PASSED_ON.get(kind, RuntimeError)(text)
        return [replies[worker][1] for worker in self._workers]

    def _wait(self, timeout: float | None) -> dict[_Worker, tuple[str, Any]]:
        started, replies, poller = time.monotonic(), {}, select.poll()
        pending = {worker.descriptor: worker for worker in self._workers}
        for descriptor in pending:
            poller.register(descriptor, select.POLLIN)
        while pending:
            if ready := poller.poll(_POLL_MILLISECONDS):
                for descriptor, _ in ready:
                    poller.unregister(descriptor)
                    worker = pending.pop(descriptor)
                    try:
                        replies[worker] = ("ok", None) if os.read(descriptor, 1) == DONE else worker.channel.recv()
                    except (EOFError, OSError):
                        raise self._failure(worker, _describe_death(worker.process)) from None
                continue
            for worker in pending.values():
                # A process that the env forked may hold a dead worker's channel open.
                if worker.process.poll() is not None:
                    raise self._failure(worker, _describe_death(worker.process))
                if timeout is not None and time.monotonic() - started > timeout:
                    raise self._failure(worker, f"hung for {timeout:g} s. If it is only slow, raise timeout=")
        return replies

    def _failure(self, worker: _Worker, what_happened: str) -> RuntimeError:
        return RuntimeError(
            f"{self._name(worker)} {what_happened}. The env is now closed.\n\n{worker.stack()}".rstrip()
        )

    def _name(self, worker: _Worker) -> str:
        """The env that a worker is busy with, or else its whole share."""
        first, last = worker.rows.start, worker.rows.stop - 1
        if self.shared and (busy := np.flatnonzero(self.shared["busy"][worker.rows])).size:
            first = last = first + busy[0]
        return f"Env {first}" if first == last else f"One of envs {first} to {last}"


def _describe_death(process: subprocess.Popen) -> str:
    try:
        code = process.wait(2)
    except subprocess.TimeoutExpired:
        return "lost its worker, which closed the channel"
    cause = f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"
    return f"died with its worker process ({cause})"
