"""Crossing between JAX and torch by DLPack. Each side gets a copy, made on the device, that is its own."""

from typing import Any

import jax
import numpy as np
import torch

# torch can hold these, but has few operations for them.
_WIDENED = {torch.uint16: torch.int32, torch.uint32: torch.int64}


def torch_twin(device: Any) -> torch.device | None:
    """torch's name for a JAX device, if it has one."""
    if device.platform == "gpu" and torch.cuda.is_available():
        return torch.device("cuda", device.local_hardware_id)
    return torch.device("cpu") if device.platform == "cpu" else None


def trainer_device(wanted: Any, jax_device: Any) -> torch.device:
    if wanted is None:
        return torch_twin(jax_device) or torch.device("cpu")
    try:
        return torch.empty(0, device=wanted).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f"device is {wanted!r}, but torch cannot use it: {error}. Try 'cpu' or 'cuda:0'.") from None


def to_torch(tree: Any, device: torch.device) -> Any:
    """Tensors that the trainer may write to."""
    views = jax.tree.map(_view, tree)
    copies = jax.tree.map(lambda view: view.to(device, _WIDENED.get(view.dtype, view.dtype), copy=True), views)
    # Once the views are gone XLA may reuse their memory, and it does not wait for torch's streams.
    for gpu in {view.device for view in jax.tree.leaves(views) if view.is_cuda}:
        torch.cuda.current_stream(gpu).synchronize()
    return copies


def _view(array: Any) -> torch.Tensor:
    if isinstance(array, jax.Array) and torch_twin(array.device) is not None:
        return torch.from_dlpack(array)
    return torch.from_numpy(np.array(array))


def to_jax(tensor: torch.Tensor, device: Any) -> jax.Array:
    """An array that the trainer cannot change, however late JAX reads it."""
    twin = torch_twin(device)
    # Mixed precision gives bfloat16, and 64 bits would be narrowed by one more program.
    dtype = torch.float32 if tensor.is_floating_point() else torch.int32
    if tensor.dtype == torch.float64 and jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        dtype = torch.float64
    copy = tensor.detach().to(twin or "cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    return jax.device_put(copy.numpy() if twin is None else jax.dlpack.from_dlpack(copy), device)
