"""`call`, `get_attr` and `set_attr` on the copies of a task, in this process or in a worker."""

from __future__ import annotations

import copy
import difflib
import inspect
import math
from typing import Any, Sequence

import numpy as np

from .introspection import layers


def answer(tasks: Sequence[Any], operation: str, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Each task's result. "set_each" takes a value for each task as `args`, and "count" only looks `name` up."""
    places = [_find(task, name) for task in tasks]
    if operation == "count":
        return [None] * len(tasks)
    if operation == "get_attr":
        return [_own(getattr(*place)) for place in places]
    if operation == "call":
        return [_call(getattr(*place), name, _own(list(args)), _own(kwargs)) for place in places]
    values = args if operation == "set_each" else [args[0]] * len(tasks)
    check_one_each(name, values, len(tasks))
    if operation == "set_each" and _is_vector(getattr(*places[0])) and all(map(np.isscalar, values)):
        raise ValueError(
            f"{name} is a vector, but a list would give each copy of the task one number of it. To give them all "
            "this vector, pass an array."
        )
    for place, value in zip(places, values):
        setattr(place[0], place[1], _own(value))
    return []


def check_one_each(name: str, values: Sequence[Any], count: int) -> None:
    if len(values) != count:
        raise ValueError(
            f"A list gives each copy of the task its own {name}, but there are {count} copies and {len(values)} "
            f"values. To give them all this one, pass an array, or [value] * {count}."
        )


def _is_vector(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or math.prod(getattr(value, "shape", ())) > 1


def _own(value: Any) -> Any:
    """Tasks in one process must not share an array that tasks in workers would not."""
    if type(value) is list:
        return [_own(part) for part in value]
    if type(value) is dict:
        return {key: _own(part) for key, part in value.items()}
    return copy.copy(value) if isinstance(value, np.ndarray) else value


def _call(method: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if not callable(method) and (args or kwargs):
        raise TypeError(f"{name} is {method!r}, and no method. Change it with set_attr.")
    return method(*args, **kwargs) if callable(method) else method


def _find(task: Any, path: str) -> tuple[Any, str]:
    """The object that holds the attribute, and its name there. A wrapper that only forwards reading does not."""
    *parents, name = path.split(".")
    if parents:
        task = getattr(*_find(task, ".".join(parents)))
    chain = layers(task)
    for layer in chain:
        if inspect.getattr_static(layer, name, chain) is not chain or (layer is chain[-1] and hasattr(layer, name)):
            return layer, name
    close = difflib.get_close_matches(name, dir(chain[-1]))
    advice = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
    raise AttributeError(f"{type(chain[-1]).__name__} has no attribute {name!r}.{advice}")
