"""Frozen dataclasses that are pytrees: the base of every env, space, policy and agent."""

import dataclasses
import functools
from collections.abc import Callable, Container, Mapping
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from .checks import suggest


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Mark a field that sets a shape or a Python branch. It must be hashable, and a new value recompiles."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, dataclasses.field))
class Struct:
    """Subclass this and annotate fields to get a frozen pytree. Fields are leaves unless marked `static`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        dataclasses.dataclass(frozen=True, eq=False, repr="__repr__" not in vars(cls))(cls)
        _register(cls)

    def __post_init__(self) -> None:
        # jit tells 0 from 0.0 and from np.float64(0), and would compile once for each.
        for name in (field.name for field in _fields(self) if field.type in (float, "float")):
            value = getattr(self, name)
            if isinstance(value, str | list | dict | None):
                raise TypeError(f"{name} is {value!r}, but must be a number or an array.")
            if isinstance(value, int | np.number):
                set_fields(self, **{name: float(value)})

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        known = field_names(self)
        if name := min(changes.keys() - known, default=None):
            raise TypeError(
                f"{type(self).__name__} has no setting {name!r}.{suggest(name, known)} Its settings are {known}."
            )
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def _fields(struct: Any) -> tuple[dataclasses.Field, ...]:
    return dataclasses.fields(struct)


def field_names(struct: Struct | type[Struct]) -> list[str]:
    return [field.name for field in _fields(struct)]


def partition(values: Mapping[str, Any], names: Container[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The entries that `names` has, and the others."""
    others = dict(values)
    return {name: others.pop(name) for name in values if name in names}, others


def set_fields(struct: Struct, **values: Any) -> None:
    """Fill in a struct that is still being constructed."""
    vars(struct).update(values)


def _register(cls: type[Struct]) -> None:
    statics = [field.name for field in _fields(cls) if field.metadata.get("static")]
    leaves = [name for name in field_names(cls) if name not in statics]

    def flatten(struct: Struct) -> tuple[list, tuple]:
        return [getattr(struct, name) for name in leaves], tuple(getattr(struct, name) for name in statics)

    def flatten_with_keys(struct: Struct) -> tuple[list, tuple]:
        children, static_values = flatten(struct)
        return list(zip(map(jax.tree_util.GetAttrKey, leaves), children, strict=True)), static_values

    def unflatten(static_values: Any, children: Any) -> Struct:
        # JAX rebuilds pytrees around tracers and placeholders, which constructors could not validate.
        struct = object.__new__(cls)
        vars(struct).update(zip(leaves + statics, (*children, *static_values), strict=True))
        return struct

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)


def as_pytree_function(function: Callable) -> Callable:
    """Make a function storable in a leaf field. The arrays of a `jax.tree_util.Partial` stay leaves."""
    if not callable(function):
        raise TypeError(f"Expected a function, got {function!r}.")
    is_opaque = jax.tree_util.all_leaves([function])
    return jax.tree_util.Partial(function) if is_opaque else function


def select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    """Choose between two pytrees of one structure by a scalar condition."""
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def as_arrays(tree: Any) -> Any:
    """Leaves without weak types, which would differ from what a step returns, and so break a scan or compile anew."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), tree)


def cast_like(tree: Any, like: Any) -> Any:
    return jax.tree.map(lambda leaf, other: jnp.asarray(leaf, other.dtype), tree, like)
