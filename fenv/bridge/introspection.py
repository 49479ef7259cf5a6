"""Looking inside the envs and spaces of any Gym or Gymnasium, which are known by their classes' names."""

from __future__ import annotations

import inspect
from types import CodeType
from typing import Any, Callable, Iterator


def class_names(value: Any) -> set[str]:
    return {cls.__name__ for cls in type(value).__mro__}


def layers(env: Any) -> list[Any]:
    """The env's wrappers, outermost first, and then the env itself."""
    base = getattr(env, "unwrapped", env)
    chain = [env]
    while chain[-1] is not base and "env" in getattr(chain[-1], "__dict__", ()):
        chain.append(chain[-1].env)
    return chain


def parts(space: Any) -> dict[Any, Any] | None:
    """The parts of a Dict by key, or of a Tuple by place. None for any other space."""
    names = class_names(space)
    return dict(space.spaces) if "Dict" in names else dict(enumerate(space.spaces)) if "Tuple" in names else None


def for_each_part(space: Any, functions: dict[Any, Callable[[Any], Any]]) -> Callable[[Any], Any]:
    """A function of a Dict's or Tuple's values, from those of its parts. Envs rely on the order of their keys."""
    if "Dict" in class_names(space):
        # A missing key is left for `write` to report.
        return lambda value: {key: function(value[key]) for key, function in functions.items() if key in value}
    return lambda value: tuple(function(value[place]) for place, function in functions.items())


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def takes_no_arguments(method: Any) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    except ValueError:  # compiled, with no signature
        return True
    return True
