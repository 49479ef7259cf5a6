"""Running updates in chunks of about half a second, since nothing can interrupt a running XLA loop."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

MAX_CHUNK = 256
_CHUNK_SECONDS = 0.5


def repeat(update: Callable[[Any], tuple[Any, Any]], state: Any, count: Any) -> tuple[Any, Any]:
    """Scan `update` a traced number of times, so that chunks of any length share one compilation.

    The metrics have `MAX_CHUNK` rows, of which the first `count` are filled.
    """
    update = jax.jit(update)  # traced once, for the shapes and for the loop
    shapes = jax.eval_shape(update, state)[1]
    log = jax.tree.map(lambda metric: jnp.zeros((MAX_CHUNK, *metric.shape), metric.dtype), shapes)

    def logged_update(index: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        state, metrics = update(carry[0])
        return state, jax.tree.map(lambda column, value: column.at[index].set(value), carry[1], metrics)

    return jax.lax.fori_loop(0, count, logged_update, (state, log))


def next_count(seconds_per_update: float) -> int:
    return max(1, min(MAX_CHUNK, int(_CHUNK_SECONDS / max(seconds_per_update, 1e-6))))


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are only noted in the list, so that the chunk can end and be saved.

    A second Ctrl-C ends the process. In a notebook, where that would lose the kernel, it raises as usual.
    """
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def defer(number: int, _: object) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler if "ipykernel" in sys.modules else signal.SIG_DFL)

    previous = {number: signal.signal(number, defer) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    raise_signal(max(received, default=0))  # one that came after the last chunk


def raise_signal(number: int) -> None:
    """Do what a deferred signal asked for. 0 is none."""
    if number:
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def progress_bar(total: int, initial: int, shown: bool) -> tqdm:
    is_live = sys.stderr.isatty() or "ipykernel" in sys.modules
    pause = 0.2 if is_live else 10
    return tqdm(total=total, initial=initial, unit=" steps", unit_scale=True, mininterval=pause, disable=not shown)
