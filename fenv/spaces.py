"""The sets that one instance's observations and actions come from."""

import abc
import enum
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import canonicalize_dtype

from .checks import check_count, is_traced
from .keys import fast_key, split

__all__ = ["Box", "Dict", "Discrete", "MultiDiscrete", "Space", "Tuple", "from_json"]


class Space(abc.ABC):
    """`shape` and `dtype` describe one value; in a Dict or Tuple they are nested as the value is."""

    shape: Any
    dtype: Any

    @abc.abstractmethod
    def sample(self, key: jax.Array) -> Any:
        """Draw one value."""

    @abc.abstractmethod
    def contains(self, value: Any) -> jax.Array:
        """Whether `value` has the right structure and lies within bounds. Works under jit."""

    @abc.abstractmethod
    def flatten(self, value: Any) -> jax.Array:
        """One float32 vector. Discrete parts become one-hot, and dict keys are taken in sorted order."""

    @abc.abstractmethod
    def cast(self, value: Any, name: str = "value") -> Any:
        """Convert `value` to this space's dtypes. A wrong shape or structure is an error about `name`."""

    @abc.abstractmethod
    def to_json(self) -> dict[str, Any]:
        """Plain data from which `from_json` rebuilds the space."""

    def tree(self) -> Any:
        """The Box, Discrete and MultiDiscrete parts, nested as a value is. Use with `jax.tree.map`."""
        return self

    def map(self, function: Callable[[Any], "Space"]) -> "Space":
        """A space nested like this one, with `function` applied to each of its parts."""
        return from_tree(jax.tree.map(function, self.tree()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Space) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash(json.dumps(self.to_json(), default=str))


class _ArraySpace(Space):
    """A space whose values are single arrays between `low` and `high`, both included."""

    low: Any
    high: Any

    def contains(self, value: Any) -> jax.Array:
        try:
            array = self._as_array(value, "value")
        except (TypeError, ValueError, OverflowError):
            return jnp.asarray(False)
        common = canonicalize_dtype(np.promote_types(array.dtype, self.dtype))
        if jnp.issubdtype(self.dtype, jnp.floating):
            common = canonicalize_dtype(self.dtype)
        array, low, high = (x.astype(common) for x in (array, *self._jax_bounds()))
        return jnp.all((array >= low) & (array <= high))

    def cast(self, value: Any, name: str = "value") -> jax.Array:
        return self._as_array(value, name).astype(canonicalize_dtype(self.dtype))

    def _jax_bounds(self) -> tuple[jax.Array, jax.Array]:
        """Without x64, JAX would wrap the bounds of a 64-bit integer space around."""
        low, high, held_as = self.low, self.high, canonicalize_dtype(self.dtype)
        if held_as != self.dtype and held_as.kind in "iu" and not is_traced(low, high):
            low, high = (np.clip(bound, np.iinfo(held_as).min, np.iinfo(held_as).max) for bound in (low, high))
        return jnp.asarray(low), jnp.asarray(high)

    def _as_array(self, value: Any, name: str) -> jax.Array:
        if value is None or isinstance(value, Mapping | str):
            raise TypeError(f"The {name} is a {type(value).__name__}, but {self} takes an array.")
        array = jnp.asarray(value)
        if array.shape != self.shape:
            raise ValueError(
                f"The {name} has shape {array.shape}, but {self} takes shape {self.shape}. "
                "Reshape it; if it is a batch, map over it with jax.vmap."
            )
        if jnp.issubdtype(array.dtype, jnp.inexact) and not jnp.issubdtype(self.dtype, jnp.inexact):
            raise TypeError(f"The {name} is {array.dtype}, but {self} takes integers. Round it first.")
        return array


class Box(_ArraySpace):
    """Arrays between two bounds, which may be infinite, or traced when they come from an env's physics."""

    def __init__(self, low: Any, high: Any, shape: int | Sequence[int] | None = None, dtype: Any = np.float32):
        self.dtype = np.dtype(dtype)
        if shape is None:
            shape = np.broadcast_shapes(*(np.shape(jnp.asarray(b) if is_traced(b) else b) for b in (low, high)))
        self.shape = tuple(int(size) for size in np.atleast_1d(shape))
        self.low, self.high = (self._as_bound(bound) for bound in (low, high))
        if not is_traced(low, high) and not np.all(self.low <= self.high):
            raise ValueError(f"A Box needs low <= high, but got low={low} and high={high}.")

    def _as_bound(self, bound: Any) -> Any:
        if is_traced(bound):
            return jnp.broadcast_to(jnp.asarray(bound, self.dtype), self.shape)
        bound = np.asarray(bound, np.float64)
        if self.dtype.kind == "b":
            bound = np.clip(bound, 0, 1)
        elif self.dtype.kind in "iu":
            widest = np.iinfo(self.dtype)
            # The largest 64-bit integers round up in float64, and would wrap around.
            bound = np.clip(bound, widest.min, min(widest.max, 2**63 - 1024))
        with np.errstate(over="ignore"):
            return np.broadcast_to(bound.astype(self.dtype), self.shape)

    def sample(self, key: jax.Array) -> jax.Array:
        """Uniform where both bounds are finite, else normal, folded at the bound that is."""
        (low, high), key = self._jax_bounds(), fast_key(key)
        if self.dtype == np.bool_:
            return (jax.random.bernoulli(key, shape=self.shape) | low) & high
        if self.dtype.kind in "iu":
            return _sample_integers(key, low, high)
        share = jax.random.uniform(key, self.shape, low.dtype)
        between = jnp.clip(low * (1 - share) + high * share, low, high)
        if not is_traced(self.low, self.high) and np.abs([self.low, self.high]).max(initial=0) < 2**15:
            return between  # no dtype makes such bounds infinite
        normal = jax.random.normal(key, self.shape, low.dtype)
        has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
        cases = [has_low & has_high, has_low, has_high]
        return jnp.select(cases, [between, low + jnp.abs(normal), high - jnp.abs(normal)], normal)

    def flatten(self, value: Any) -> jax.Array:
        return self._as_array(value, "observation").astype(jnp.float32).ravel()

    def to_json(self) -> dict[str, Any]:
        bounds = {"low": _compact(self.low), "high": _compact(self.high)}
        return {"type": "Box", **bounds, "shape": list(self.shape), "dtype": self.dtype.name}

    def __repr__(self) -> str:
        if is_traced(self.low, self.high):
            return f"Box(shape={self.shape}, dtype={self.dtype})"
        low, high = (b.flat[0] if b.size and np.all(b == b.flat[0]) else b for b in (self.low, self.high))
        return f"Box({low!s}, {high!s}, shape={self.shape}, dtype={self.dtype})"


def _sample_integers(key: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """One draw, where `randint` takes three and cannot reach a dtype's largest value. The bias is count / 2**32."""
    unsigned = jnp.dtype(f"uint{max(32, 8 * low.dtype.itemsize)}")
    count = high.astype(unsigned) - low.astype(unsigned) + 1  # 0 for the whole range
    bits = jax.random.bits(key, low.shape, unsigned)
    return (low.astype(unsigned) + jnp.where(count == 0, bits, bits % count)).astype(low.dtype)


def _compact(bound: np.ndarray) -> Any:
    """One number where all are equal. JSON has no infinity, so that is written as text."""
    if bound.size == 0 or np.all(bound == bound.flat[0]):
        bound = np.asarray(bound.flat[0] if bound.size else 0)
    return np.where(np.isfinite(bound), bound.astype(object), bound.astype(str).astype(object)).tolist()


class MultiDiscrete(_ArraySpace):
    """Integer arrays whose element `i` is one of `nvec[i]` values counted from `start[i]`."""

    dtype = np.dtype(np.int32)

    def __init__(self, nvec: Any, start: Any = 0):
        sizes = np.asarray(nvec)
        if sizes.size == 0 or sizes.dtype.kind not in "iu" or np.any(sizes < 1):
            raise ValueError(f"nvec is {nvec!r}, but must hold whole numbers of at least 1.")
        self.shape = sizes.shape
        self.nvec = sizes.astype(np.int32)
        self.low = np.broadcast_to(np.asarray(start, np.int32), self.shape)
        self.high = self.low + (self.nvec - 1)
        self.start: Any = self.low if self.shape else int(start)

    def sample(self, key: jax.Array) -> jax.Array:
        return _sample_integers(fast_key(key), *self._jax_bounds())

    def flatten(self, value: Any) -> jax.Array:
        sizes = self.nvec.ravel()
        values = np.arange(sizes.max(), dtype=np.int32)[None]
        one_hots = ((self.cast(value, "observation") - self.low).reshape(-1, 1) == values).astype(jnp.float32)
        exists = values < sizes[:, None]
        return one_hots.ravel() if exists.all() else one_hots[exists]

    def to_json(self) -> dict[str, Any]:
        return {"type": "MultiDiscrete", "nvec": self.nvec.tolist(), "start": self.low.tolist()}

    def __repr__(self) -> str:
        start = f", start={self.low.tolist()}" if self.low.any() else ""
        return f"{type(self).__name__}({self.nvec.tolist()}{start})"


class Discrete(MultiDiscrete):
    """The `n` integers from `start` on."""

    def __init__(self, n: int, start: int = 0):
        self.n = check_count("n", n)
        super().__init__(self.n, start)

    def to_json(self) -> dict[str, Any]:
        return {"type": "Discrete", "n": self.n, "start": self.start}


class _NestedSpace(Space):
    def __init__(self, spaces: Any):
        self.spaces = spaces
        for part in spaces.values() if isinstance(spaces, dict) else spaces:
            if not isinstance(part, Space):
                raise TypeError(f"Every part of a nested space must be a fenv space, but one is {part!r}.")
        self.shape = self._map(lambda space: space.shape)
        self.dtype = self._map(lambda space: space.dtype)

    @abc.abstractmethod
    def _parts_of(self, value: Any, name: str) -> Any:
        """`value` in the container type of `spaces`, or an error if its parts are others."""

    def _map(self, function: Any, *others: Any) -> Any:
        return jax.tree.map(function, self.spaces, *others)

    def tree(self) -> Any:
        return self._map(lambda space: space.tree())

    def sample(self, key: jax.Array) -> Any:
        keys = iter(split(key, len(self.spaces)))
        return self._map(lambda space: space.sample(next(keys)))

    def contains(self, value: Any) -> jax.Array:
        try:
            parts = self._parts_of(value, "value")
        except ValueError:
            return jnp.asarray(False)
        inside = self._map(lambda space, part: space.contains(part), parts)
        return jnp.all(jnp.array(jax.tree.leaves(inside), bool))

    def flatten(self, value: Any) -> jax.Array:
        vectors = self._map(lambda space, part: space.flatten(part), self._parts_of(value, "observation"))
        return jnp.concatenate([jnp.zeros(0, jnp.float32), *jax.tree.leaves(vectors)])

    def cast(self, value: Any, name: str = "value") -> Any:
        return jax.tree.map_with_path(
            lambda path, space, part: space.cast(part, name + jax.tree_util.keystr(path)),
            self.spaces,
            self._parts_of(value, name),
        )

    def __getitem__(self, key: Any) -> Space:
        return self.spaces[key]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.spaces})"


def _plain_key(key: Any) -> Any:
    """An equal key that JSON can hold, and a tuple where JSON gave back a list."""
    if isinstance(key, tuple | list):
        return tuple(map(_plain_key, key))
    if isinstance(key, np.generic):
        return key.item()
    return key.value if isinstance(key, enum.Enum) and isinstance(key, int | str) else key


class Dict(_NestedSpace):
    """Dicts with fixed keys, each with its own space."""

    def __init__(self, spaces: Mapping[Any, Space] | None = None, /, **named: Space):
        parts = {_plain_key(key): part for key, part in {**(spaces or {}), **named}.items()}
        try:
            parts = dict(sorted(parts.items()))
        except TypeError:
            raise TypeError(f"JAX sorts a dict's keys, so they must be of one kind, but got {list(parts)}.") from None
        super().__init__(parts)

    def to_json(self) -> dict[str, Any]:
        """JSON's own keys are text, so keys of another kind are listed beside the parts."""
        data = {"type": "Dict", "spaces": {str(key): part.to_json() for key, part in self.spaces.items()}}
        return data if all(isinstance(key, str) for key in self.spaces) else data | {"keys": list(self.spaces)}

    def _parts_of(self, value: Any, name: str) -> dict[str, Any]:
        if not isinstance(value, Mapping) or set(value) != set(self.spaces):
            given = f"has keys {list(value)}" if isinstance(value, Mapping) else "is not a dict"
            raise ValueError(f"The {name} {given}, but must be a dict with keys {list(self.spaces)}.")
        return dict(value)


class Tuple(_NestedSpace):
    """Tuples of a fixed length, each place with its own space."""

    def __init__(self, spaces: Iterable[Space]):
        super().__init__(tuple(spaces))

    def to_json(self) -> dict[str, Any]:
        return {"type": "Tuple", "spaces": tuple(part.to_json() for part in self.spaces)}

    def _parts_of(self, value: Any, name: str) -> tuple:
        if not isinstance(value, tuple | list) or len(value) != len(self.spaces):
            raise ValueError(f"The {name} must be a tuple of {len(self.spaces)} values, for {self}.")
        return tuple(value)


def from_json(data: Mapping[str, Any]) -> Space:
    """The inverse of `Space.to_json`."""
    match data["type"]:
        case "Box":
            return Box(data["low"], data["high"], data["shape"], data["dtype"])
        case "Discrete":
            return Discrete(data["n"], data["start"])
        case "MultiDiscrete":
            return MultiDiscrete(data["nvec"], data["start"])
        case "Dict":
            keys = {str(key): key for key in map(_plain_key, data.get("keys", ()))}
            return Dict({keys.get(name, name): from_json(part) for name, part in data["spaces"].items()})
        case "Tuple":
            return Tuple(from_json(part) for part in data["spaces"])
    raise ValueError(f"Unknown kind of space {data['type']!r}.")


def from_tree(tree: Any) -> Space:
    """The inverse of `Space.tree`."""
    if isinstance(tree, Mapping):
        return Dict({key: from_tree(part) for key, part in tree.items()})
    return Tuple(map(from_tree, tree)) if isinstance(tree, tuple | list) else tree


def unbounded_like(values: Any) -> Space:
    """The widest space for values with these shapes and dtypes."""
    return from_tree(jax.tree.map(lambda value: Box(-math.inf, math.inf, value.shape, value.dtype), values))
