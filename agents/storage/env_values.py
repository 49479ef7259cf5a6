"""An env's fields by name, such as `CartPole.gravity`: reading them, storing them as JSON, and putting them back."""

import collections
import copy
import dataclasses
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

import fenv

from ..keys import is_typed

_MOST_ELEMENTS = 64  # of an array that is stored whole
_TOLERANCE = 1e-5  # devices round differently


def layers_of(env: fenv.Env) -> list[fenv.Env]:
    """The task, and then its wrappers from the inside out."""
    return [*layers_of(env.env), env] if isinstance(env, fenv.wrappers.Wrapper) else [env]


def fields_of(env: fenv.Env) -> dict[str, Any]:
    return {name: value for prefix, layer in _named(env) for name, value in leaves_of(layer, prefix)}


def leaves_of(node: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Static fields count too. Whatever has no fields is a leaf: a number, an array, a function."""
    if (children := _children(node)) is None:
        yield name, node
    for key, child in (children or {}).items():
        yield from leaves_of(child, f"{name}.{key}")


def with_fields(env: fenv.Env, values: Mapping[str, Any]) -> fenv.Env:
    """A copy in which each field named has that value, in the field's own type."""
    inner: Any = None
    for prefix, layer in _named(env):
        layer = _rebuilt(layer, prefix, values)
        inner = layer if inner is None or inner is layer.env else _with_children(layer, {"env": inner})
    return inner


def as_stored(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that are data, as JSON. A large array becomes a dict, from which it can only be recognised."""
    return {name: _stored(value) for name, value in fields.items() if _is_data(value)}


def checksum(array: Any) -> dict[str, Any]:
    """A sum with fixed weights and its scale, for floats, so that `is_close` can allow for rounding."""
    array = np.asarray(array)
    if array.dtype.kind in "biu":
        return {"crc": zlib.crc32(array.astype(np.int64).tobytes())}
    terms = np.nan_to_num(array.astype(np.float64).ravel(), nan=2, posinf=3, neginf=-3) * np.cos(np.arange(array.size))
    return {"sum": float(terms.sum()), "scale": float(np.abs(terms).sum())}


def is_close(one: Any, other: Any) -> bool:
    if one == other:
        return True
    if isinstance(one, dict) and isinstance(other, dict) and "sum" in one.keys() & other.keys():
        return math.isclose(one["sum"], other["sum"], abs_tol=_TOLERANCE * one["scale"])
    try:
        first, second = np.array(one, float), np.array(other, float)
    except (TypeError, ValueError):  # text, or a checksum
        return False
    return first.shape == second.shape and np.allclose(first, second, 1e-6, 0, equal_nan=True)


def _named(env: fenv.Env) -> Iterator[tuple[str, fenv.Env]]:
    seen = collections.Counter[str]()
    for layer in layers_of(env):
        seen[name := type(layer).__name__] += 1
        yield (name if seen[name] == 1 else f"{name}#{seen[name]}"), layer


def _children(node: Any) -> dict[Any, Any] | None:
    """What runs a task is no part of it: its batch, its simulator's handle, its physics engine."""
    if isinstance(node, fenv.wrappers.AutoReset) or (isinstance(node, fenv.Env) and _is_simulator(node)):
        return {}
    if isinstance(node, fenv.physics.MuJoCo):
        return {"params": node.params}
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        inner = "env" if isinstance(node, fenv.wrappers.Wrapper) else None
        return {one.name: vars(node).get(one.name) for one in dataclasses.fields(node) if one.name != inner}
    if isinstance(node, Mapping):
        return dict(node)
    return dict(enumerate(node)) if isinstance(node, tuple | list) and not _is_row(node) else None


def _is_simulator(env: fenv.Env) -> bool:
    return env is env.unwrapped and env.device is not None


def _is_row(node: Any) -> bool:
    return type(node) in (tuple, list) and all(isinstance(item, int | float | str) for item in node)


def _is_data(value: Any) -> bool:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return not is_typed(value) and value.dtype.kind in "biuf"
    return value is None or isinstance(value, int | float | str) or _is_row(value)


def _stored(value: Any) -> Any:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return checksum(value) if value.size > _MOST_ELEMENTS else _stored(value.tolist())
    if isinstance(value, tuple | list):
        return [_stored(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no infinity


def _rebuilt(node: Any, name: str, values: Mapping[str, Any]) -> Any:
    if (children := _children(node)) is None:
        return _like(node, values[name]) if name in values else node
    rebuilt = {key: _rebuilt(child, f"{name}.{key}", values) for key, child in children.items()}
    return node if all(rebuilt[key] is children[key] for key in children) else _with_children(node, rebuilt)


def _with_children(node: Any, children: dict[Any, Any]) -> Any:
    if dataclasses.is_dataclass(node):
        node = copy.copy(node)  # a constructor may take other arguments than the fields
        vars(node).update(children)
        return node
    if isinstance(node, Mapping):
        return type(node)(children)  # type: ignore[call-arg]
    return node._make(children.values()) if hasattr(node, "_make") else type(node)(children.values())


def _like(present: Any, value: Any) -> Any:
    if isinstance(present, jax.Array | np.ndarray | np.generic):
        array = np.array(value, present.dtype)
        return jax.numpy.asarray(array) if isinstance(present, jax.Array) else array[()]
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list):
        return (type(present) if isinstance(present, tuple | list) else tuple)(_like(None, item) for item in value)
    return float(value) if value in ("inf", "-inf", "nan") and not isinstance(present, str) else value
