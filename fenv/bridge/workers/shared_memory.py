"""The memory that workers share with their parent. It has no name, so no crash can leave it behind."""

import math
import os
import tempfile
from typing import IO, Any

import jax
import numpy as np

MAX_BYTES = 2**35
_ALIGNMENT = 64


def anonymous_file() -> IO[bytes]:
    # memfd is not bound by the size of /dev/shm, which containers keep small.
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("fenv"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def reserve(descriptor: int, shapes: Any, num_envs: int) -> Any:
    """Make room for a batch of one env's nested `shapes`. Returns the layout, as plain data that any NumPy can map."""
    leaves, structure = jax.tree.flatten(shapes)
    sizes = [num_envs * math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves]
    *offsets, total = np.cumsum([0, *(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]).tolist()
    if total > MAX_BYTES:
        raise ValueError(
            f"One step of {num_envs} envs takes {total / 2**30:.0f} GiB of shared memory, and the limit "
            f"is {MAX_BYTES // 2**30} GiB. Lower num_envs or the size of the observations."
        )
    os.ftruncate(descriptor, total)
    places = [[(num_envs, *leaf.shape), leaf.dtype.name, offset] for leaf, offset in zip(leaves, offsets, strict=True)]
    return jax.tree.unflatten(structure, places)
