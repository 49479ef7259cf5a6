"""An agent's settings are declared once. Checks, flags, config.json and sweeps are derived from the declarations."""

import dataclasses
import functools
import inspect
import math
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from .checks import LARGEST_COUNT, check_choice, check_count

_PLAIN_TYPES = (bool, int, float, str)


def setting(
    default: Any,
    help: str = "",
    *,
    low: float = -math.inf,
    high: float = math.inf,
    choices: Sequence[Any] = (),
    static: bool | None = None,
    resumable: bool | None = None,
    perturb: Literal["scale", "complement"] | None = "scale",
    search: float | tuple[float, float] | None = None,
) -> Any:
    """Declare a field of an `Agent`.

    Args:
        default: The value when none is given.
        help: The text of its flag in `--help`.
        low: The smallest value allowed. In a tuple, it applies to each item.
        high: The largest.
        choices: The only values allowed.
        static: Whether it sets a shape or a branch. By default, only floats and booleans are not static.
        resumable: Whether it may change when a run resumes. By default, it may unless it is static.
        perturb: Whether population-based training scales a resumable float, or its distance from 1, or neither.
        search: What a sweep without a space draws this float from, evenly in the logarithm of what `perturb` scales.
            A factor reaches so far above and below the preset's value. A pair is the lowest and the highest.
    """
    is_factor = isinstance(search, int | float) and search > 1
    is_pair = isinstance(search, tuple) and len(search) == 2 and 0 < search[0] < search[1]
    if search is not None and not (isinstance(default, float) and (is_factor or is_pair)):
        raise ValueError(f"search is {search!r}, but needs a float default, and a factor above 1 or 0 < low < high.")
    static = not isinstance(default, float | bool) if static is None else static
    facts = {"help": help, "low": low, "high": high, "choices": tuple(choices), "perturb": perturb, "static": static}
    return dataclasses.field(default=default, metadata=facts | {"resumable": resumable, "search": search})


class Setting(NamedTuple):
    """`kind` is the annotated type without `| None`, or that of the items if the setting `is_tuple`."""

    name: str
    default: Any
    kind: Any
    is_tuple: bool
    is_optional: bool
    static: bool = False
    help: str = ""
    low: float = -math.inf
    high: float = math.inf
    choices: tuple[Any, ...] = ()
    resumable: bool | None = None
    perturb: str | None = "scale"
    search: float | tuple[float, float] | None = None

    @property
    def is_code(self) -> bool:
        """A module, a function or the like. A run folder holds only its name."""
        return self.kind not in _PLAIN_TYPES

    @property
    def may_change(self) -> bool:
        return not self.static if self.resumable is None else self.resumable

    @property
    def may_evolve(self) -> bool:
        return self.kind is float and not (self.static or self.is_tuple) and self.may_change and bool(self.perturb)

    def checked(self, value: Any) -> Any:
        """`value` in its one usual form, so that equal settings share a compilation."""
        if value is None and (self.is_optional or self.default in (math.inf, ())):
            return None if self.is_optional else self.default
        if self.is_code:
            if typing.get_origin(self.kind) is None and self.kind is not Any and not isinstance(value, self.kind):
                raise TypeError(f"{self.name} is {value!r}, but must be an instance of {self.kind.__name__}.")
            return value
        if not self.is_tuple:
            return self._checked_item(self.name, value)
        items = (value,) if self.kind is str and isinstance(value, str) else value
        if not isinstance(items, tuple | list):
            example = "('rgb', 'state')" if self.kind is str else "(64, 64)"
            raise TypeError(f"{self.name} is {value!r}, but must be a tuple such as {example}.")
        return tuple(self._checked_item(f"An item of {self.name}", item) for item in items)

    def _checked_item(self, name: str, value: Any) -> Any:
        if self.choices:
            check_choice(name, value, self.choices)
        if self.kind is int and self.static:
            least, most = max(self.low, -LARGEST_COUNT), min(self.high, LARGEST_COUNT)
            return check_count(name, value, least=int(least), most=int(most))
        if self.kind is str and not isinstance(value, str):
            raise TypeError(f"{name} is {value!r}, but must be text.")
        if self.kind is bool and not isinstance(value, bool | np.bool_ | np.ndarray | jax.Array):
            raise TypeError(f"{name} is {value!r}, but must be True or False.")
        if self.kind in (int, float) and not isinstance(value, jax.core.Tracer):
            value = float(value) if self.kind is float and isinstance(value, int | np.number) else value
            array = np.asarray(value)
            if array.dtype.kind not in "iuf" or not np.all((self.low <= array) & (array <= self.high)):
                raise ValueError(f"{name} is {value!r}, but must be a number from {self.low} to {self.high}.")
        return value


@functools.cache
def settings_of(agent_class: Any) -> dict[str, Setting]:
    hints, settings = typing.get_type_hints(agent_class), {}
    for field in dataclasses.fields(agent_class):
        is_union = typing.get_origin(hints[field.name]) in (typing.Union, types.UnionType)
        kinds = typing.get_args(hints[field.name]) if is_union else (hints[field.name],)
        kind = next(kind for kind in kinds if kind is not types.NoneType)
        facts = {name: fact for name, fact in field.metadata.items() if name in Setting._fields}
        if is_tuple := tuple in (kind, typing.get_origin(kind)):
            kind = (*typing.get_args(kind), int)[0]
        if typing.get_origin(kind) is Literal:
            kind, facts["choices"] = type(typing.get_args(kind)[0]), typing.get_args(kind)
        is_optional = types.NoneType in kinds or field.default is None
        if field.init and field.name != "axis_name":
            settings[field.name] = Setting(field.name, field.default, kind, is_tuple, is_optional, **facts)
    return settings


def default_settings(agent_class: Any) -> dict[str, Any]:
    """As JSON."""
    return {name: to_json(one.default) for name, one in settings_of(agent_class).items()}


def own_defaults(agent_class: Any) -> dict[str, Any]:
    """Those that the user's own classes declare, and that are data."""
    owners = [owner for owner in agent_class.__mro__ if owner.__module__.partition(".")[0] != __package__]
    names = {name for owner in owners for name in inspect.get_annotations(owner)}
    defaults = default_settings(agent_class).items()
    return {name: x for name, x in defaults if name in names and not settings_of(agent_class)[name].is_code}


def to_json(value: Any) -> Any:
    """A setting as a run folder holds it. Code becomes `{"code": its name}`."""
    value = np.asarray(value).tolist() if isinstance(value, np.generic | np.ndarray | jax.Array) else value
    if isinstance(value, tuple | list):
        return [to_json(item) for item in value]
    if value is None or isinstance(value, _PLAIN_TYPES):
        return str(value) if value in (math.inf, -math.inf) else value
    name = ", ".join(sorted(map(str, value))) if isinstance(value, Mapping) else getattr(value, "__name__", None)
    return {"code": name or type(value).__name__}


def from_json(values: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings, under those `given`, which must include any that were code."""
    for name, value in values.items():
        if isinstance(value, dict) and given.get(name) is None:
            raise ValueError(
                f"This run's {name} is {value.get('code')!r}, and a run folder holds no code. "
                f"Give it again: {name}=... in Python, or --{name.replace('_', '-')} MODULE:NAME."
            )
    return {name: float(value) if value in ("inf", "-inf") else value for name, value in values.items()} | dict(given)
