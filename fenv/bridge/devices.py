"""Sharing GPUs between JAX and a simulator: naming them, and leaving memory."""

import os
import re
import warnings
from typing import Any

from .callback import transports
from .streams import is_cuda

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
MEMORY_FRACTIONS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
MEMORY_ADVICE = (
    f"Set {PREALLOCATE}=false before JAX first uses the GPU, or give JAX a share of its own with "
    f"{MEMORY_FRACTIONS[0]}=0.25."
)


def check_device(option: str, device: Any, num_gpus: int | None = None) -> str:
    """`device` as "cpu" or "cuda:N"."""
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", str(device))):
        raise ValueError(f"{option} is {device!r}, but must be 'cpu', 'cuda' or 'cuda:N'.")
    if match[0] == "cpu":
        return "cpu"
    index = int(match[1] or 0)
    if num_gpus is not None and index >= num_gpus:
        known = ", ".join(repr(name) for name in ["cpu", *(f"cuda:{gpu}" for gpu in range(num_gpus))])
        raise ValueError(f"{option} is {device!r}, but torch sees only {known}. Choose one, or run fenv doctor.")
    return f"cuda:{index}"


def leave_memory_for(*devices: str | None) -> None:
    """Keep JAX from taking 75% of a GPU that a simulator is on, or warn if that is too late."""
    if not any(map(is_cuda, devices)):
        return
    if not transports.started_devices() and settings_preallocate():
        os.environ.setdefault(PREALLOCATE, "false")
    elif jax_hoards_memory():
        warnings.warn(
            f"JAX has started, and reserves 75% of each GPU's memory, so the simulator may run out. {MEMORY_ADVICE} "
            "Making the env before any JAX array also works.",
            RuntimeWarning,
            stacklevel=1,
        )


def settings_preallocate() -> bool:
    """Whether JAX, started now, would take its default share of a GPU up front."""
    on_demand = os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR") == "platform"
    return not (_share_is_chosen() or on_demand or os.environ.get(PREALLOCATE) in ("false", "False", "0"))


def jax_hoards_memory() -> bool:
    """Whether JAX has started, and takes that share."""
    pools = [device.memory_stats() or {} for device in transports.started_devices() if device.platform == "gpu"]
    # The variable may have been set after JAX read it, so ask the allocator too.
    is_full = any(pool.get("pool_bytes", 0) > 0.9 * pool.get("bytes_limit", float("inf")) for pool in pools)
    return bool(pools) and (settings_preallocate() or (is_full and not _share_is_chosen()))


def _share_is_chosen() -> bool:
    return any(name in os.environ for name in MEMORY_FRACTIONS)
