"""Freeing a simulator that nobody closed, once nothing can step it.

Every copy of an env shares one lease, as does a compiled program that has the env built in. JAX's caches hold none,
since they see only the handle's number.
"""

import weakref
from typing import Any

import jax
import numpy as np

from ...checks import is_traced
from . import handle, transports


class _Lease:
    """Its end is what counts."""


_leases: weakref.WeakValueDictionary[int, _Lease] = weakref.WeakValueDictionary()
_abandoned: set[int] = set()


class HandleNumber:
    """A pytree of one leaf, the number of a handle, that keeps the handle open wherever the number is known."""

    def __init__(self, value: Any):
        self.value = value
        is_known = isinstance(value, int | np.integer | np.ndarray | jax.Array) and not is_traced(value)
        self._lease = lease_of(int(value)) if is_known and np.ndim(value) == 0 else None

    def __int__(self) -> int:
        return int(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __reduce__(self) -> tuple:
        return HandleNumber, (self.value,)


jax.tree_util.register_pytree_node(HandleNumber, lambda own: ([own.value], None), lambda _, one: HandleNumber(*one))


def leased(number: int) -> HandleNumber:
    _leases[number] = lease = _Lease()
    weakref.finalize(lease, _abandon, number).atexit = False
    return HandleNumber(number)


def lease_of(number: int) -> Any:
    return _leases.get(number)


def _abandon(number: int) -> None:
    _abandoned.add(number)
    free_abandoned()


def free_abandoned() -> None:
    """A program that is still running may have been given any of them, so then they wait for the next occasion."""
    if _abandoned and transports.calls_are_done():
        for number in list(_abandoned):
            _abandoned.discard(number)
            handle.free(number)
