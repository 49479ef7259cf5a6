"""The memory that a pool and its workers share. It has no name, so no crash can leave it behind."""

import math
import mmap
import os
import tempfile
from typing import IO, Any

import jax
import numpy as np

from .spec import Spec

MAX_BYTES = 2**35
_ALIGNMENT = 64


def anonymous_file() -> IO[bytes]:
    # memfd is not bound by the size of /dev/shm, which containers keep small.
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("fenv"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def map_arrays(descriptor: int, spec: Spec) -> dict[str, Any]:
    """The batch's "inputs" and "outputs", laid out alike in every process, and each env's "busy" flag."""
    layout = {
        "inputs": spec.inputs("reset") | spec.inputs("step"),
        "outputs": spec.outputs("step"),
        "busy": jax.ShapeDtypeStruct((), np.uint8),
    }
    leaves, structure = jax.tree.flatten(layout)
    sizes = [spec.num_envs * math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves]
    *offsets, total = np.cumsum([0, *(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]).tolist()
    if total > MAX_BYTES:
        raise ValueError(
            f"One step of {spec.num_envs} envs takes {total / 2**30:.0f} GiB of shared memory, and the limit "
            f"is {MAX_BYTES // 2**30} GiB. Lower num_envs or the size of the observations."
        )
    if os.fstat(descriptor).st_size < total:
        os.ftruncate(descriptor, total)
    memory = mmap.mmap(descriptor, total)
    # By name, since an unpickled dtype is not the one object that `write` is quickest with.
    return jax.tree.unflatten(
        structure,
        [
            np.ndarray((spec.num_envs, *leaf.shape), leaf.dtype.name, memory, offset)
            for leaf, offset in zip(leaves, offsets, strict=True)
        ],
    )
