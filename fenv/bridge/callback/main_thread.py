"""Serving simulators that hang unless the main thread drives them, as Isaac Sim's Kit does.

XLA runs callbacks on threads of its own choosing, and the thread that launched the program is blocked
meanwhile. So `run` launches from another thread, and the main one does nothing but answer.
"""

import contextlib
import contextvars
import ctypes
import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import jax

from . import transports

Result = TypeVar("Result")

NOBODY_SERVES = (
    "This simulator must be driven from the main thread, but was called from another. From the main thread, "
    "write fenv.run(function, *arguments) in place of function(*arguments)."
)
_INTERRUPTED = "fenv.run was interrupted."
_SIGNAL_CHECK_SECONDS = 0.1

# The numbers of the open handles whose simulators need the main thread.
dependents: set[int] = set()


class _CallQueue:
    """Where other threads leave work for the main thread, until it closes."""

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[tuple[Callable[[], Any], Future] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._unanswered: set[Future] = set()
        self._is_open = True

    def ask(self, work: Callable[[], Result]) -> Result:
        answer: Future[Result] = Future()
        with self._lock:
            if not self._is_open:
                raise RuntimeError(_INTERRUPTED)
            self._unanswered.add(answer)
        self._requests.put((work, answer))
        return answer.result()

    def serve(self) -> None:
        """Answer until `dismiss`."""
        while True:
            try:
                request = self._requests.get(timeout=_SIGNAL_CHECK_SECONDS)
            except queue.Empty:
                continue
            if request is None:
                return
            work, answer = request
            try:
                answer.set_result(work())
            except Exception as error:
                answer.set_exception(error)
            self._unanswered.discard(answer)

    def dismiss(self) -> None:
        self._requests.put(None)

    def close(self) -> None:
        with self._lock:
            self._is_open = False
        for answer in self._unanswered:
            if not answer.done():
                answer.set_exception(RuntimeError(_INTERRUPTED))


class _Caller(threading.Thread):
    """Calls a function in the contexts of the thread that made it."""

    def __init__(self, function: Callable[[], Any], on_end: Callable[[], None]):
        super().__init__(name="fenv.run", daemon=True)
        self.outcome: Future = Future()
        self._function, self._on_end = function, on_end
        self._variables, self._adopt_settings = contextvars.copy_context(), transports.thread_settings()
        self._interruptible, self._guard = False, threading.Lock()

    def run(self) -> None:
        with contextlib.suppress(KeyboardInterrupt):  # one that comes as the function ends
            self._interruptible = True
            self._variables.run(self._call)
            with self._guard:
                self._interruptible = False
                self._raise_in_thread(None)
        self._on_end()

    def interrupt(self) -> None:
        with self._guard:
            if self._interruptible:
                self._raise_in_thread(ctypes.py_object(KeyboardInterrupt))

    def _raise_in_thread(self, error: Any) -> None:
        """None withdraws an error that has not arrived yet."""
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident or 0), error)

    def _call(self) -> None:
        try:
            self._adopt_settings()
            result = jax.block_until_ready(self._function())
            jax.effects_barrier()  # programs whose results were dropped need serving too
            self.outcome.set_result(result)
        except BaseException as error:
            with contextlib.suppress(Exception):
                jax.effects_barrier()
            if not self.outcome.done():
                self.outcome.set_exception(error)


_calls: _CallQueue | None = None


def _is_current() -> bool:
    return threading.current_thread() is threading.main_thread()


def call(work: Callable[[], Result], *, required: bool = True) -> Result:
    """Do `work` on the main thread. If that is not serving, raise, or do it here if it is not `required`."""
    calls = _calls
    if _is_current() or (calls is None and not required):
        return work()
    if calls is None:
        raise RuntimeError(NOBODY_SERVES)
    return calls.ask(work)


def run(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Call `function(*args, **kwargs)`, and wait for its results, while the main thread serves simulators.

    It is always safe. Unless an open simulator needs the main thread, it is a plain call.

    Make the env first. Exceptions come through, and so do JAX contexts such as `jax.default_device`. Ctrl-C stops the
    program at its next simulator call. Without `run`, a call from another thread raises an error, and never hangs.
    """
    global _calls
    if not callable(function):
        raise TypeError(f"run takes a function and its arguments, as in fenv.run(train, env), but got {function!r}.")
    if not dependents or _calls is not None or not _is_current() or transports.is_tracing():
        return jax.block_until_ready(function(*args, **kwargs))

    transports.wait_for_calls()  # JAX orders programs only within the thread that launched them
    calls = _CallQueue()
    caller = _Caller(functools.partial(function, *args, **kwargs), calls.dismiss)
    try:
        _calls = calls
        caller.start()
        calls.serve()
    except BaseException:
        # Ctrl-C. A compiled program ends when its next call fails.
        caller.interrupt()
        calls.close()
        if caller.is_alive():
            caller.join()
        raise
    finally:
        _calls = None
        calls.close()
    return caller.outcome.result()
