"""Ctrl-C and SIGTERM, held back until a chunk has ended and can be saved."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator


class Signals:
    """`received` is the number of the signal that came, or 0."""

    def __init__(self) -> None:
        self.received, self._is_deferring = 0, True

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """A second Ctrl-C ends the process. In a notebook, where that would lose the kernel, it raises as usual."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        raise_signal(self.received)  # one that came after the last chunk

    @contextlib.contextmanager
    def immediate(self) -> Iterator[None]:
        """For work that is not worth waiting for."""
        self._is_deferring = False
        try:
            raise_signal(self.received)
            yield
        finally:
            self._is_deferring = True

    def _receive(self, number: int, _: object) -> None:
        self.received = max(self.received, number)
        signal.signal(signal.SIGINT, signal.default_int_handler if "ipykernel" in sys.modules else signal.SIG_DFL)
        raise_signal(0 if self._is_deferring else number)


def raise_signal(number: int) -> None:
    """Do what a signal asked for. 0 is none."""
    if number:
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
