"""Looking inside the envs and spaces of any Gym or Gymnasium, which are known by their classes' names."""

from __future__ import annotations

import inspect
from typing import Any


def class_names(value: Any) -> set[str]:
    return {cls.__name__ for cls in type(value).__mro__}


def layers(env: Any) -> list[Any]:
    """The env's wrappers, outermost first, and then the env itself."""
    chain, base = [env], getattr(env, "unwrapped", env)
    while chain[-1] is not base and "env" in getattr(chain[-1], "__dict__", ()):
        chain.append(chain[-1].env)
    return chain


def parts(space: Any) -> dict[Any, Any] | None:
    """The parts of a Dict by key, or of a Tuple by place. None for any other space."""
    names = class_names(space)
    return dict(space.spaces) if "Dict" in names else dict(enumerate(space.spaces)) if "Tuple" in names else None


def nested_like(space: Any, values: dict[Any, Any]) -> Any:
    """A value of a Dict or Tuple from its parts, in the space's order of keys, which envs rely on."""
    return {key: values[key] for key in space.spaces} if "Dict" in class_names(space) else tuple(values.values())


def takes_no_arguments(method: Any) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    except ValueError:  # compiled, with no signature
        return True
    return True
