"""The open simulators, and the checks that keep a stateful one honest.

A compiled program holds no simulator. It passes a handle's number at run time, so closing frees
everything whatever jit has cached, and the next env of the same shape compiles nothing.

On a GPU, reading that number before a step would stall the host. So a simulator that names its stream also takes a
slot, which the program does hold, and which passes to the next simulator of the same spec once it closes.
"""

import atexit
import contextlib
import ctypes
import dataclasses
import functools
import itertools
import os
import secrets
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, SupportsInt

import jax
import numpy as np

from ...spaces import MultiDiscrete
from ..arrays import is_tensor, leaves, to_numpy, write
from ..hosts import Host
from ..simulator import closed_on_error
from ..spec import Operation, Spec
from . import main_thread, transports

CLOSED = "This env is closed. Make a new one; an env closes as its `with` block ends, or once nothing refers to it."
STALE = (
    "This state is stale: the simulator has been stepped or reset since, or its last step failed. Use "
    "the newest state, whole and in order, or reset. To step old states, make the env with rewind=True."
)

_NO_TWIN = "No second simulator can be made, since"
_CHANGES_TASK = ("call", "set_attr", "set_each")

_thread = threading.local()
_OPEN: dict[int, "Handle"] = {}
_SLOTS: dict[int, "Handle"] = {}
_slots_by_spec: dict[Spec, list[int]] = {}
# Random starts, so that a state or env from another process matches nothing here.
_numbers = itertools.count(secrets.randbits(30))


class Handle:
    def __init__(self, host: Host, start_another: Callable[[], Host]):
        self.number = next(_numbers)
        self._start_another: Any = start_another
        self._changes: list[tuple] = []  # what `call` and `set_attr` have asked of the task, for its twins
        self._twins: list[int] = []
        self.spec = dataclasses.replace(host.spec, slot=self._take_slot(host.spec)) if host.names_stream else host.spec
        self._host: Host | None = host
        self._choices = [
            (place, path, part)
            for place, (path, part) in enumerate(jax.tree.leaves_with_path(host.spec.observation_space.tree()))
            if isinstance(part, MultiDiscrete)
        ]
        self._lock = threading.Lock()
        self._pure = host.spec.snapshot_space is not None
        # Every env of every call gets its own token, so swapped or repeated rows are stale too.
        tokens = np.arange(host.spec.num_envs, dtype=np.int32) + np.int32(secrets.randbits(30))
        self._tickets = np.stack([np.full_like(tokens, self.number), tokens * (not self._pure)], axis=1)
        # A view, so that new tokens are new tickets too.
        self._tokens = self._tickets[:, 1]
        self._stride = np.array(0 if self._pure else len(tokens), np.int32)
        self._current_tickets = b""
        self._frame_shape: tuple[int, ...] | None = None
        _OPEN[self.number] = self
        if host.needs_main_thread:
            main_thread.dependents.add(self.number)

    def _take_slot(self, spec: Spec) -> int:
        slots = _slots_by_spec.setdefault(spec, [])
        if all(slot in _SLOTS for slot in slots):
            slots.append(self.number)
        free = next(slot for slot in slots if slot not in _SLOTS)
        _SLOTS[free] = self
        return free

    def run(self, operation: Operation, tickets: Any, inputs: dict, outputs: dict) -> None:
        """`tickets` are checked before the call if they are on the host, and otherwise after it."""
        self._in_turn(self._run, operation, tickets, inputs, outputs)

    def frame_shape(self) -> tuple[int, ...]:
        """The size of one picture, found by drawing one."""
        if self._frame_shape is None:
            frames = self._in_turn(lambda: self._open_host().run("render", {}, {}))
            self._frame_shape = frames.shape[1:]
            self.frame_dtype = frames.dtype
        return self._frame_shape

    def reach(self, *request: Any) -> list[Any]:
        results = self._in_turn(lambda: self._open_host().reach(*request))
        if request[0] in _CHANGES_TASK:
            self._changes.append(request)
            for twin in filter(None, map(_OPEN.get, self._twins)):
                twin.reach(*request)
        return results

    def twin(self) -> "Handle":
        """A second simulator, which gets every change that this one's task has had, or will."""
        if self._open_host().is_borrowed:
            raise ValueError(f"{_NO_TWIN} it was built outside fenv.")
        try:
            host = self._start_another()
        except Exception as error:
            raise ValueError(f"{_NO_TWIN} building it raised {error!r}.") from error
        if _shares_task(host):  # so it must not be closed
            raise ValueError(f"{_NO_TWIN} its factory returns the same object again.")
        twin = Handle(host, self._start_another)
        with closed_on_error(twin):
            for request in self._changes:
                twin.reach(*request)
        self._twins.append(twin.number)
        return twin

    def close(self) -> None:
        self._in_turn(self._close)

    def _in_turn(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call `method` alone, on a thread that the simulator accepts."""

        def alone() -> Any:
            with self._lock:
                return method(*arguments)

        return main_thread.call(alone) if self.number in main_thread.dependents else alone()

    def _run(self, operation: Operation, tickets: Any, inputs: dict, outputs: dict) -> None:
        host = self._open_host()
        expected = self._current_tickets
        arrived: list[np.ndarray] = []
        if checks_later := is_tensor(tickets):
            host.readback.request(tickets, arrived.append)
        else:
            self._check_tickets(operation, tickets, expected)
        if operation == "render":
            write(outputs["frame"], _run_on(host, "render", inputs, {}), "frame")
            return
        self._current_tickets = b""
        _run_on(host, operation, inputs, outputs)
        if checks_later:
            self._check_tickets(operation, arrived[0], expected)
        self._tokens += self._stride
        self._current_tickets = self._tickets.tobytes()
        self._check_choices(host, outputs["obs"])
        if is_tensor(outputs["token"]) and operation == "step":
            outputs["token"][...] = inputs["ticket"][:, 1] + int(self._stride)  # the same, without a copy to the device
        else:
            write(outputs["token"], self._tokens, "token")

    def _check_tickets(self, operation: Operation, tickets: np.ndarray, expected: bytes) -> None:
        if tickets.tobytes() == expected:
            return
        if others := set(tickets[:, 0].tolist()) - {self.number}:
            find(others.pop())  # a closed env whose slot this one has taken
            raise ValueError("One vmap spans several simulators. Make one env whose num_envs covers the batch.")
        # The run that locates a NaN starts from an old state, and ends in an error whatever it computes.
        if operation != "reset" and not self._pure and not transports.is_locating_nan():
            raise RuntimeError(STALE)

    def _check_choices(self, host: Host, obs: Any) -> None:
        """Only what a policy acts on is checked: envs often end on an observation that is beyond their space."""
        for place, path, part in self._choices:
            if is_tensor(batch := leaves(obs)[place]):
                extremes = sys.modules["torch"].stack(batch.aminmax(dim=0))
                host.readback.request(extremes, functools.partial(_check_choice, path, part))
            else:
                _check_choice(path, part, batch)

    def _close(self) -> None:
        if (host := self._detach()) is not None:
            host.close()

    def _detach(self) -> Host | None:
        if _OPEN.pop(self.number, None) and self.spec.slot is not None:
            del _SLOTS[self.spec.slot]
        main_thread.dependents.discard(self.number)
        host = self._host
        self._host = self._start_another = None
        return host

    def _open_host(self) -> Host:
        if self._host is None:
            raise RuntimeError(CLOSED)
        return self._host


def _check_choice(path: Any, space: MultiDiscrete, batch: np.ndarray) -> None:
    """The one-hot encoding of a value outside its space would be all zeros."""
    if np.count_nonzero(outside := (batch < space.low) | (batch > space.high)):
        raise ValueError(
            f"The simulator's obs{jax.tree_util.keystr(path)} holds {batch[outside][0]}, which is outside its space, "
            f"{space}. A policy cannot tell such values apart. Declare a space that holds them all."
        )


def _run_on(host: Host, operation: Operation, inputs: dict, outputs: dict) -> Any:
    try:
        return host.run(operation, inputs, outputs)
    except Exception as error:
        # XLA passes on an error's message, but not its source lines, causes or notes.
        report = "".join(traceback.format_exception(error)).rstrip()
        raise RuntimeError(f"The simulator's {operation} failed.\n\n{report}") from None


def find(number: SupportsInt) -> Handle:
    if (handle := _OPEN.get(int(number))) is None:
        raise RuntimeError(CLOSED)
    return handle


def close(number: int) -> None:
    if handle := _OPEN.get(number):
        handle.close()


def free(number: int) -> None:
    """Let go of a simulator that nobody closed, and close it unless the user or another env may still use it.

    One that needs the main thread stays until exit, since this may be any thread.
    """
    if number in main_thread.dependents or (handle := _OPEN.get(number)) is None:
        return
    if (host := handle._detach()) is not None and not (host.is_borrowed or _shares_task(host)):
        host.close()


def _shares_task(host: Host) -> bool:
    return any(other._host and other._host.task_ids & host.task_ids for other in list(_OPEN.values()))


def _keep_thread_state() -> None:
    """Python builds and frees a state for XLA's thread around every callback, unless it is held once more."""
    if not hasattr(_thread, "is_kept"):
        _thread.is_kept = True
        ctypes.pythonapi.PyGILState_Ensure()


def serve(operation: Operation, slot: int | None, inputs: dict[str, Any], outputs: dict[str, Any]) -> None:
    """Answer one call from a compiled program. Each row's ticket is its handle's number and its token."""
    _keep_thread_state()
    if slot in _SLOTS and operation == "step":
        _SLOTS[slot].run(operation, inputs["ticket"], inputs, outputs)
    else:
        tickets = to_numpy(inputs["ticket"])
        find(tickets.item(0)).run(operation, tickets, inputs, outputs)


@atexit.register
def close_all() -> None:
    for handle in list(_OPEN.values()):
        # A call may be stuck on another thread. Exit must not wait for it: workers end with this process.
        if not handle._lock.locked():
            with contextlib.suppress(Exception):
                handle.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_OPEN.clear)  # a forked child must not drive or close our simulators
    os.register_at_fork(after_in_child=_SLOTS.clear)
