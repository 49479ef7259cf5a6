"""Ordering work on a GPU between XLA, the bridge and a simulator, and reading from it as seldom as possible."""

import contextlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .arrays import is_tensor, to_numpy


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

    return call if gpus else operator.call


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
        ends = list(itertools.accumulate(tensor.numel() for tensor in tensors))
        values = [part.reshape(tensor.shape) for part, tensor in zip(np.split(flat, ends[:-1]), tensors, strict=True)]
        for (_, on_arrival), value in zip(requests, values[len(arrays) :], strict=True):
            on_arrival(value)
        return values[: len(arrays)]
