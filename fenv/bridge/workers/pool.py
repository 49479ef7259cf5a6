"""Workers that each keep the episode contract for a share of the batch: how they are asked, answer and fail."""

import contextlib
import importlib
import itertools
import os
import select
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..arrays import write
from ..episodes import EpisodeOptions
from ..plain_spaces import notify
from ..simulator import closed_on_error
from ..spec import Operation, agree, scalar, shapes
from ..streams import Readback
from ..tasks import check_one_each
from .guest.job import COMMANDS, Json, map_arrays
from .guest.link import DONE, REACH
from .process import Worker, anonymous_file

_MAX_SHARED_BYTES = 2**35
_ALIGNMENT = 64
_START_SECONDS = 300.0
_CLOSE_SECONDS = 5.0
_POLL_MILLISECONDS = 200
_PASSED_ON = {
    kind.__name__: kind for kind in (TypeError, ValueError, AttributeError, ModuleNotFoundError, NotImplementedError)
}
_CLOSED = "This env is closed: a worker died or hung, or a step was interrupted. Make a new one."


class Pool:
    """Under another `python`, the factory is a `Recipe`, and messages travel as JSON."""

    needs_main_thread = False  # each worker drives its simulator from its own
    names_stream = False  # and orders its streams itself
    is_borrowed = False
    task_ids = frozenset[int]()

    def __init__(
        self,
        factory: Any,
        num_envs: int,
        options: EpisodeOptions,
        num_workers: int,
        python: str | None,
        timeout: float | None,
    ):
        if os.name != "posix":
            raise NotImplementedError("Workers need Linux, macOS or WSL. Use num_workers=0.")
        self.readback = Readback()
        self._timeout = timeout
        # Late, so that fenv imports on a machine that has JAX alone.
        self._codec: Any = Json if python else importlib.import_module("cloudpickle")
        bounds = [num_envs * index // num_workers for index in range(num_workers + 1)]
        jobs = [self._job(factory, stop - start, options) for start, stop in itertools.pairwise(bounds)]
        self._shared: dict[str, Any] = {}
        self._workers: list[Worker] = []
        self._memory = anonymous_file()
        with closed_on_error(self):
            for start, stop in itertools.pairwise(bounds):
                self._workers.append(Worker(python, slice(start, stop), self._memory.fileno()))
            shares, notices = zip(*self._exchange(b"", timeout and max(timeout, _START_SECONDS), jobs), strict=True)
            self.devices = [facts["torch_device"] for facts in shares]
            self.spec, plan = agree([facts | {"torch_device": None} for facts in shares], num_envs, options)
            self._share_memory(plan)
            for notice in dict.fromkeys(itertools.chain(*notices)):
                notify(notice)

    def _job(self, *job: Any) -> bytes:
        try:
            return self._codec.dumps(job)
        except Exception as error:
            advice = "Create locks, files and connections inside the factory, or use num_workers=0."
            raise TypeError(
                f"The env factory cannot be sent to a worker: {error}. {'' if self._codec is Json else advice}"
            ) from error

    def _share_memory(self, plan: dict[str, Any]) -> None:
        """Lay out every input and output, and a flag that says which env is at work."""
        outputs = self.spec.outputs("step")
        inputs = {"seed": scalar(np.int32), "time_used": scalar(np.float32), "snapshot": outputs["snapshot"]}
        inputs["action"] = shapes(self.spec.action_space)
        layout, size = _lay_out({"inputs": inputs, "outputs": outputs, "busy": scalar(np.uint8)}, self.spec.num_envs)
        with self._memory:
            self._memory.truncate(size)
            self._shared = map_arrays(layout, self._memory.fileno(), slice(None))
        for worker in self._workers:
            worker.channel.send((layout, worker.rows, plan))

    def run(self, operation: Operation, inputs: dict[str, Any], outputs: dict[str, Any]) -> Any:
        for name, shared in self._shared.get("inputs", {}).items():
            if name in inputs:
                write(shared, inputs[name], name)
        command = COMMANDS.index((operation, bool(inputs.get("snapshot"))))
        results = self._exchange(bytes([command]), self._timeout)
        if operation == "render":
            return np.concatenate([np.frombuffer(data, dtype).reshape(shape) for data, dtype, shape in results])
        for name, shared in self._shared["outputs"].items():
            if name in outputs:
                write(outputs[name], shared, name)

    def reach(self, *request: Any) -> list[Any]:
        operation, name, args, kwargs = request

        def ask(operation: str, shares: list[tuple]) -> list[list[Any]]:
            messages = [self._codec.dumps([operation, name, share, kwargs]) for share in shares]
            return [self._codec.loads(reply) for reply in self._exchange(bytes([REACH]), self._timeout, messages)]

        shares = [args] * len(self._workers)
        if operation == "set_each":
            bounds = [0, *itertools.accumulate(map(len, ask("count", [()] * len(self._workers))))]
            check_one_each(name, args, bounds[-1])
            shares = [args[start:stop] for start, stop in itertools.pairwise(bounds)]
        return list(itertools.chain(*ask(operation, shares)))

    def close(self, grace_seconds: float = _CLOSE_SECONDS) -> None:
        deadline = time.monotonic() + grace_seconds
        self._shared = {}
        with contextlib.ExitStack() as stack:
            stack.callback(self._memory.close)
            while self._workers:
                worker = self._workers.pop()
                worker.channel.close()
                stack.callback(worker.end, deadline)

    def _exchange(self, command: bytes, timeout: float | None, messages: Sequence[bytes] = ()) -> list[Any]:
        """Send any `command` and `messages`, and return every worker's result. All answer before an error is raised."""
        if not self._workers:
            raise RuntimeError(_CLOSED)
        try:
            for index, worker in enumerate(self._workers):
                try:
                    os.write(worker.descriptor, command)
                    if messages:
                        worker.channel.send_bytes(messages[index])
                except ConnectionError:
                    pass  # a death is reported while waiting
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
                if self._shared:
                    self._shared["busy"][:] = 0
                raise _PASSED_ON.get(kind, RuntimeError)(text)
        return [replies[worker][1] for worker in self._workers]

    def _wait(self, timeout: float | None) -> dict[Worker, tuple[str, Any]]:
        started = time.monotonic()
        replies = {}
        pending = {worker.descriptor: worker for worker in self._workers}
        poller = select.poll()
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
                        raise self._failure(worker, worker.describe_death()) from None
                continue
            for worker in pending.values():
                # A process that the env forked may hold a dead worker's channel open.
                if worker.process.poll() is not None:
                    raise self._failure(worker, worker.describe_death())
                if timeout is not None and time.monotonic() - started > timeout:
                    raise self._failure(worker, f"hung for {timeout:g} s. If it is only slow, raise timeout=")
        return replies

    def _failure(self, worker: Worker, what_happened: str) -> RuntimeError:
        return RuntimeError(
            f"{self._name(worker)} {what_happened}. The env is now closed.\n\n{worker.stack()}".rstrip()
        )

    def _name(self, worker: Worker) -> str:
        """The env that a worker is busy with, or else its whole share."""
        rows = worker.rows
        if self._shared and (busy := np.flatnonzero(self._shared["busy"][rows])).size:
            return f"Env {rows.start + busy[0]}"
        return f"Env {rows.start}" if rows.stop == rows.start + 1 else f"One of envs {rows.start} to {rows.stop - 1}"


def _lay_out(arrays: Any, num_envs: int) -> tuple[Any, int]:
    """Where a batch of one env's `arrays` lies in memory, as plain data that any NumPy can map, and its size."""
    total = 0

    def place(leaf: jax.ShapeDtypeStruct) -> list[Any]:
        nonlocal total
        offset = total + -total % _ALIGNMENT
        total = offset + num_envs * leaf.size * leaf.dtype.itemsize
        return [(num_envs, *leaf.shape), leaf.dtype.name, offset]

    layout = jax.tree.map(place, arrays)
    if total > _MAX_SHARED_BYTES:
        raise ValueError(
            f"One step of {num_envs} envs takes {total / 2**30:.0f} GiB of shared memory, and the limit "
            f"is {_MAX_SHARED_BYTES // 2**30} GiB. Lower num_envs or the size of the observations."
        )
    return layout, total
