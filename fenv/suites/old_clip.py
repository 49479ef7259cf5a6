"""A few tasks call `jax.numpy.clip` with the keywords `a_min` and `a_max`, which JAX 0.10 refuses."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp


class _NumpyWithOldClip:
    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    def clip(self, *values: Any, **bounds: Any) -> jax.Array:
        return jnp.clip(*values, **{name.removeprefix("a_"): bound for name, bound in bounds.items()})


def allow_old_clip(module: str) -> None:
    """Only that module's own name for `jax.numpy` changes."""
    vars(importlib.import_module(module))["jp"] = _NumpyWithOldClip()
