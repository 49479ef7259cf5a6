"""A double of `torch.cuda`, on CPU tensors.

A tensor that is said to be on a GPU carries a mark, which spreads to whatever is computed from it. So the double can
refuse to mix devices, as CUDA does, count what crosses between them, and check that streams wait for each other.
It runs no kernel late, so it shows no race and no timing.
"""

import collections
import contextlib
import dataclasses
import sys
import threading
import types

import jax
import numpy as np
import torch
import torch.utils._device

from fenv.bridge.callback import transports
from fenv.bridge.hosts import InProcess

GPU = torch.device("cuda:0")
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
# The host must learn the size of their results.
_SIZED_BY_DATA = {"nonzero", "argwhere", "masked_select", "unique", "equal"}
_ACROSS_DEVICES = {"__getitem__", "__setitem__", "copy_"}


def on_gpu(value):
    return isinstance(value, torch.Tensor) and value.__dict__.get("on_gpu", False)


def _tensors(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for part in value for tensor in _tensors(part)] if isinstance(value, list | tuple) else []


def _mark(result):
    for tensor in _tensors(result):
        tensor.on_gpu = True
    return result


def _is_gpu(device):
    return isinstance(device, int) or str(device).startswith("cuda")


@dataclasses.dataclass(frozen=True)
class Stream:
    cuda: "CudaDouble"
    name: object
    device = GPU

    def wait_stream(self, other):
        if other in self.cuda.after_xla:
            self.cuda.after_xla.add(self)
        self.cuda.awaited[self] |= self.cuda.awaited[other]


class CudaDouble(torch.overrides.TorchFunctionMode):
    """`counts[package][event]` says how often that package's own lines caused a "wait", a "read" or a "copy"."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.counts = collections.defaultdict(collections.Counter)
        self.default_stream, self.xla_stream = Stream(self, "default"), Stream(self, "XLA")
        self._current_stream, self._thread = self.default_stream, threading.local()
        # Within one callback: the streams that have waited for XLA's, and the operations that each has waited for.
        self.after_xla, self.awaited = set(), collections.defaultdict(set)
        self._last_operation, self._in_callback = {}, False
        cuda = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "get_rng_state": lambda device=None: None,  # the CPU's generator serves both
            "set_rng_state": lambda state, device=None: None,
            "device": contextlib.nullcontext,
            "synchronize": self._synchronize,
            "default_stream": lambda device=None: self.default_stream,
            "Stream": lambda device=None: Stream(self, object()),
            "ExternalStream": lambda pointer, device=None: Stream(self, pointer),
            "stream": self._use_stream,
        }
        for name, value in cuda.items():
            monkeypatch.setattr(torch.cuda, name, value)
        self._attach_to_bridge(monkeypatch)

    def _attach_to_bridge(self, monkeypatch):
        """JAX's CPU passes for the GPU. A torch mode holds for one thread, so each way into a simulator enters it."""
        choose, call, from_dlpack = transports.choose, transports._call_with_tensors, torch.from_dlpack

        def choose_as_on_cuda(wanted, platform, torch_device):
            return choose(wanted, "cuda" if _is_gpu(torch_device) else platform, torch_device)

        def call_with_tensors(callback, inputs, outputs, context, names_stream):
            with self.active(), self._checking_order():
                call(callback, inputs, outputs, types.SimpleNamespace(stream=self.xla_stream.name), names_stream)

        monkeypatch.setattr(transports, "choose", choose_as_on_cuda)
        monkeypatch.setattr(transports, "_call_with_tensors", call_with_tensors)
        monkeypatch.setattr(torch, "from_dlpack", lambda buffer: _mark(from_dlpack(buffer)))
        for method in ("__init__", "run", "reach"):
            monkeypatch.setattr(InProcess, method, self.active()(getattr(InProcess, method)))
        monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    @contextlib.contextmanager
    def active(self):
        was_active, self._thread.is_active = getattr(self._thread, "is_active", False), True
        try:
            with contextlib.nullcontext() if was_active else self:
                yield
        finally:
            self._thread.is_active = was_active

    @contextlib.contextmanager
    def counting(self, package="fenv"):
        """A counter of what `package` causes within the block."""
        jax.effects_barrier()
        self.counts.clear()
        yield self.counts[package]
        jax.effects_barrier()

    @contextlib.contextmanager
    def _checking_order(self):
        self.after_xla, self._last_operation, self._in_callback = {self.xla_stream}, {}, True
        self.awaited.clear()
        try:
            yield
        finally:
            self._in_callback = False
        late = [one.name for one, last in self._last_operation.items() if last not in self.awaited[self.xla_stream]]
        assert not late, f"XLA goes on without waiting for the streams {late}"

    def _queue_operation(self):
        if self._in_callback:
            stream = self._current_stream
            assert stream in self.after_xla or None in self.after_xla, f"stream {stream.name} overtakes XLA's"
            self.awaited[stream].discard(self._last_operation.get(stream))
            self._last_operation[stream] = operation = object()
            self.awaited[stream].add(operation)

    def _synchronize(self, device=None):
        self._count("wait")
        self.after_xla.add(None)  # every stream
        self._last_operation.clear()

    @contextlib.contextmanager
    def _use_stream(self, stream):
        before, self._current_stream = self._current_stream, stream
        try:
            yield
        finally:
            self._current_stream = before

    def _count(self, event):
        frame = sys._getframe()
        while (package := frame.f_globals["__name__"].partition(".")[0]) in (__name__, "torch", "numpy", "jax"):
            frame = frame.f_back
        self.counts[package][event] += 1

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__":
            name = function.__self__.__name__
            if on_gpu(args[0]) and name in ("device", "is_cuda", "is_cpu"):
                return {"device": GPU, "is_cuda": True, "is_cpu": False}[name]
            return _mark(function(*args)) if on_gpu(args[0]) else function(*args)
        if name in ("to", "cuda", "cpu"):
            return self._move(name, *args, **kwargs)
        if kwargs.get("device") is None and function in torch.utils._device._device_constructors():
            kwargs["device"] = torch.utils._device.CURRENT_DEVICE  # that of `with torch.device(...)`
        tensors = _tensors((args, kwargs))
        from_gpu = any(map(on_gpu, tensors))
        to_gpu = from_gpu if kwargs.get("device") is None else _is_gpu(kwargs["device"])
        if name in _ACROSS_DEVICES:
            to_gpu = on_gpu(args[0])
        if not (from_gpu or to_gpu):
            return function(*args, **kwargs)
        self._queue_operation()
        self._count_transfers(name, args, kwargs, tensors, to_gpu)
        if kwargs.get("device") is not None:
            kwargs["device"] = "cpu"
        result = function(*args, **kwargs)
        if name in ("as_tensor", "asarray") and on_gpu(args[0]) != to_gpu:
            result = result.clone()
        elif name in ("numpy", "__array__"):
            result = result.copy()
        return _mark(result) if to_gpu else result

    def _count_transfers(self, name, args, kwargs, tensors, to_gpu):
        on_host = [tensor for tensor in tensors if not on_gpu(tensor) and tensor.ndim]
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in ("numpy", *_READS, *_SIZED_BY_DATA) or not to_gpu or (name == "where" and len(args) == 1):
            self._count("read")
        elif name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            if not on_gpu(args[name == "new_tensor"]):
                self._count("copy")
        elif name in _ACROSS_DEVICES:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if on_host or any(isinstance(part, list | np.ndarray) for part in index):
                self._count("copy")
            fills = name == "__setitem__" and not isinstance(args[2], torch.Tensor)  # which needs no row count
            if name != "copy_" and not fills and any(on_gpu(part) and part.dtype == torch.bool for part in index):
                self._count("read")
        elif on_host:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu.")

    def _move(self, name, tensor, *args, **kwargs):
        arguments = [*args, kwargs.get("device"), kwargs.get("dtype")]
        places = [one for one in arguments if isinstance(one, str | torch.device | torch.Tensor)]
        dtypes = [getattr(one, "dtype", one) for one in arguments if isinstance(one, torch.dtype | torch.Tensor)]
        place = places[0] if places else tensor if name == "to" else name
        to_gpu = on_gpu(place) if isinstance(place, torch.Tensor) else _is_gpu(place)
        if crosses := to_gpu != on_gpu(tensor):
            self._count("copy" if to_gpu else "read")
        if to_gpu or crosses:
            self._queue_operation()
        result = tensor.to(dtypes[0] if dtypes else tensor.dtype, copy=crosses or kwargs.get("copy", False))
        return _mark(result) if to_gpu else result
