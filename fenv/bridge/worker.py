"""The program that each worker process of a pool runs."""

import contextlib
import faulthandler
import gc
import itertools
import os
import pickle
import select
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, get_args

import jax

from .episodes import start_episodes
from .instances import Instances, Notice
from .shared_memory import map_arrays
from .spec import Operation, Spec

# A step is one byte each way. A command names the operation, and whether it starts from a snapshot.
_COMMANDS = list(itertools.product(get_args(Operation), (False, True)))
COMMAND_BYTES = {command: bytes([index]) for index, command in enumerate(_COMMANDS)}
DONE, _MESSAGE_FOLLOWS = b"d", b"m"
_SPIN_SECONDS = 0.003


def main(channel: int, lifeline: int, memory: int, stack_log: int) -> None:
    for descriptor in (channel, lifeline, memory, stack_log):
        os.set_inheritable(descriptor, False)
    _end_with_parent(lifeline)
    # Stacks for the pool to report: after a crash, and on request when this process hangs.
    faulthandler.enable(stack_log)
    faulthandler.register(signal.SIGUSR1, stack_log)
    job, pool = _Job(), Connection(channel)
    with contextlib.suppress(EOFError, ConnectionError):  # the pool has closed
        if _answer(pool, job.start, pool.recv_bytes()):
            with contextlib.closing(job.episodes):
                job.serve(pool, memory)


def _end_with_parent(lifeline: int) -> None:
    """Have the kernel signal this process group when the parent's end of the pipe closes.

    A watching thread would not do: it never runs while an env is stuck in C with the GIL held.
    """
    import fcntl

    # SIGIO is fatal by default on Linux, and ignored elsewhere.
    on_sigio = signal.SIG_DFL if sys.platform == "linux" else lambda *_: os.killpg(0, signal.SIGKILL)
    signal.signal(signal.SIGIO, on_sigio)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _commands(descriptor: int) -> Iterator[tuple[Operation, bool]]:
    """Commands until the pool closes.

    A worker stays awake a moment after each. Asleep, it would pay to wake its core, and the kernel
    would often wake two workers on the same one.
    """
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    while True:
        bedtime = time.perf_counter() + _SPIN_SECONDS
        while not poller.poll(0) and time.perf_counter() < bedtime:
            os.sched_yield()
        if not (command := os.read(descriptor, 1)):
            return
        yield _COMMANDS[command[0]]


class _Job:
    """One worker's share of the batch."""

    def start(self, pickled: bytes) -> tuple[Spec, list[str]]:
        """Build the envs. Their warnings go to the pool, which shows each once."""
        factory, num_envs, options = pickle.loads(pickled)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Notice)
            self.episodes = start_episodes(factory, num_envs, options)
        return self.episodes.spec, [str(warning.message) for warning in caught]

    def serve(self, channel: Connection, memory: int) -> None:
        spec, rows = channel.recv()
        shared = jax.tree.map(lambda array: array[rows], map_arrays(memory, spec))
        if isinstance(self.episodes.simulator, Instances):
            self.episodes.simulator.share_progress(rows.start, shared["busy"])
        gc.freeze()  # the collector need never again walk what was imported and built
        for operation, restores in _commands(channel.fileno()):
            inputs = shared["inputs"] if restores else {**shared["inputs"], "snapshot": {}}
            _answer(channel, self.episodes.run, operation, inputs, shared["outputs"])


def _answer(channel: Connection, work: Callable[..., Any], *arguments: Any) -> bool:
    """Reply with the result, or with the error's kind, message and traceback. Returns whether it went well."""
    try:
        status, payload = "ok", work(*arguments)
    except Exception as error:
        kind = next(cls for cls in type(error).__mro__ if cls.__module__ == "builtins")
        status, payload = "error", (kind, f"{type(error).__name__}: {error}", traceback.format_exc())
    os.write(channel.fileno(), DONE if payload is None else _MESSAGE_FOLLOWS)
    if payload is not None:
        channel.send((status, payload))
    return status == "ok"
