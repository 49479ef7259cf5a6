"""Ordering work on a GPU between XLA, the bridge and a simulator, and reading from it as seldom as possible.

A simulator that sets `cuda_stream` is ordered with XLA's stream through events. A step then waits for no device, and
reads from it once, to learn which envs ended. For any other GPU simulator, fenv waits for whole devices before and
after each call.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .arrays import is_tensor, to_numpy


def is_cuda(device: str | None) -> bool:
    return device is not None and device.startswith("cuda")


def pinned(device: str | None) -> str | None:
    """A bare "cuda" means each thread's current GPU, and XLA's threads have their own. Name this thread's."""
    torch = sys.modules.get("torch")
    if device == "cuda" and torch and torch.cuda.is_available():
        return f"cuda:{torch.cuda.current_device()}"
    return device and str(device)


@contextlib.contextmanager
def synchronized(gpus: Sequence[Any]) -> Iterator[None]:
    """Block the host until these GPUs are idle, before and after. This orders work on any stream."""
    import torch

    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    try:
        yield
    finally:
        for gpu in gpus:
            torch.cuda.synchronize(gpu)


@contextlib.contextmanager
def on_stream(stream: Any, outer: Any) -> Iterator[None]:
    """Queue work on `stream`, after what `outer` holds so far and before what it gets later.

    The streams wait for each other through events, so the host goes on.
    """
    import torch

    if stream != outer:
        stream.wait_stream(outer)
    try:
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            yield
    finally:
        if stream != outer:
            outer.wait_stream(stream)


def fence(gpus: Sequence[str]) -> Callable[..., Any]:
    """A function that calls a method of a simulator that may work on any stream of these GPUs.

    The first wait lets it see its action and reuse its buffers; the second lets the bridge read its results.
    """

    def call(method: Callable[..., Any], *arguments: Any) -> Any:
        import torch

        with torch.cuda.device(gpus[0]), synchronized(gpus):
            return method(*arguments)

    return call if gpus else lambda method, *arguments: method(*arguments)


class Readback:
    """Brings small integer arrays to the host. Every read stalls a GPU, so they share one transfer."""

    def __init__(self) -> None:
        self._requests: list[tuple[Any, Callable[[np.ndarray], None]]] = []

    def request(self, tensor: Any, on_arrival: Callable[[np.ndarray], None]) -> None:
        """Have `tensor` come along with the next `read`."""
        self._requests.append((tensor.clone(), on_arrival))

    def read(self, *arrays: Any) -> Sequence[np.ndarray]:
        """`arrays` in NumPy. Tensors arrive as int32."""
        if not is_tensor(arrays[0]):
            return arrays
        requests, self._requests = self._requests, []
        tensors = [*arrays, *(tensor for tensor, _ in requests)]
        flat = to_numpy(sys.modules["torch"].cat([tensor.flatten().int().to(arrays[0].device) for tensor in tensors]))
        values = []
        for tensor in tensors:
            value, flat = np.split(flat, [tensor.numel()])
            values.append(value.reshape(tensor.shape))
        for place, (_, on_arrival) in enumerate(requests, len(arrays)):
            on_arrival(values[place])
        return values[: len(arrays)]
