"""Refusing what will not fit in memory, from shapes alone and before anything is allocated."""

import contextlib
import math
from pathlib import Path
from typing import Any

import jax
import psutil


def size_of(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def capacity() -> float:
    """The bytes that JAX's default device holds."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    limits = [psutil.virtual_memory().total]
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))  # a container's share
    return min(limits)


def check_fits(needs: dict[str, int], more_advice: str = "") -> None:
    if (needed := sum(needs.values())) > (available := capacity()):
        shares = ", ".join(f"{size / 2**30:.1f} for {purpose}" for purpose, size in needs.items())
        sizes = "buffer_size" if "the replay buffer" in needs else "num_envs or num_steps"
        raise MemoryError(
            f"Training needs about {needed / 2**30:.1f} GiB ({shares}), but the device has {available / 2**30:.1f}. "
            f"Lower {sizes}, or use smaller batches.{more_advice}"
        )
