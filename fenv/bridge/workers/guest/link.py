"""A worker's end of its link with the parent process, under any interpreter."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import select
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, Callable, Iterator

DONE = b"d"
_MESSAGE_FOLLOWS = b"m"
REACH = 255  # the command that a message follows
_SPIN_SECONDS = 0.003
_IS_GUEST = __name__.startswith("fenv_guest.")


def serve(channel: int, sentinel: int, memory: int, stack_log: int) -> None:
    """Start the parent's job, and run its commands until it closes the channel."""
    for descriptor in (channel, sentinel, memory, stack_log):
        os.set_inheritable(descriptor, False)
    _end_with_parent(sentinel)
    # Stacks for the parent to report: after a crash, and on request when this process hangs.
    faulthandler.enable(stack_log)
    faulthandler.register(signal.SIGUSR1, stack_log)
    parent = Connection(channel)
    job: Any = None

    def start(message: bytes) -> Any:
        nonlocal job
        try:
            from .job import Job  # late, so that the absence of NumPy is reported like any other error

            job = Job(message, _IS_GUEST)
        except ModuleNotFoundError as error:
            if not _IS_GUEST:
                raise
            raise ModuleNotFoundError(f"{error}. Install it for {sys.executable}, or change python=.") from None
        return job.episodes.facts, job.notices

    with contextlib.suppress(EOFError, ConnectionError):  # the parent has closed
        _reply(parent, start, parent.recv_bytes())
        if job is None:
            return
        with contextlib.closing(job.episodes):
            layout, rows, plan = parent.recv()
            job.attach(layout, memory, rows, plan)
            gc.freeze()  # the collector need never again walk what was imported and built
            for command in _commands(channel):
                if command == REACH:
                    _reply(parent, job.reach, parent.recv_bytes())
                else:
                    _reply(parent, job.run, command)


def _end_with_parent(sentinel: int) -> None:
    """Have the kernel signal this process group when the parent's end of the pipe closes.

    A watching thread would not do: it never runs while an env is stuck in C with the GIL held.
    """
    import fcntl

    # SIGIO is fatal by default on Linux, and ignored elsewhere.
    on_sigio = signal.SIG_DFL if sys.platform == "linux" else lambda *_: os.killpg(0, signal.SIGKILL)
    signal.signal(signal.SIGIO, on_sigio)
    fcntl.fcntl(sentinel, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(sentinel, fcntl.F_SETFL, os.O_ASYNC)


def _commands(descriptor: int) -> Iterator[int]:
    """Commands until the parent closes.

    A worker spins for a moment after each. If it slept, it would pay to wake its core, and the kernel
    would often wake two workers on the same one.
    """
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    while True:
        spin_until = time.perf_counter() + _SPIN_SECONDS
        while not poller.poll(0) and time.perf_counter() < spin_until:
            os.sched_yield()
        command = os.read(descriptor, 1)
        if not command:
            return
        yield command[0]


def _reply(channel: Connection, work: Callable[[Any], Any], argument: Any) -> None:
    """Reply with the result, or with the error's kind, message and traceback."""
    try:
        status, payload = "ok", work(argument)
    except Exception as error:
        kind = next(cls for cls in type(error).__mro__ if cls.__module__ == "builtins")
        status, payload = "error", (kind.__name__, f"{type(error).__name__}: {error}", traceback.format_exc())
    os.write(channel.fileno(), DONE if payload is None else _MESSAGE_FOLLOWS)
    if payload is not None:
        channel.send((status, payload))
