"""Other libraries' chains of wrappers, rebuilt as copies, so that the user's own objects stay as they are."""

from collections.abc import Callable, Collection
from typing import Any

_INNER = ("_env", "env")
_MANY_AGENTS = ("agents", "possible_agents")


def _inner_name(env: Any) -> str | None:
    return next((name for name in _INNER if hasattr(vars(env).get(name), "reset")), None)


def layers(env: Any) -> list[Any]:
    """From the outermost wrapper to the env itself."""
    return [env, *layers(vars(env)[name])] if (name := _inner_name(env)) else [env]


def copy_of(env: Any, /, **attributes: Any) -> Any:
    """`copy.copy` recurses for ever in a wrapper that passes attributes on."""
    twin = object.__new__(type(env))
    vars(twin).update(vars(env), **attributes)
    return twin


def rebuilt(env: Any, change: Callable[[Any], Any] = lambda env: env, without: Collection[str] = ()) -> Any:
    """The chain around `change(innermost env)`, less the wrappers of the classes named in `without`."""
    if not (name := _inner_name(env)):
        return change(env)
    inner = rebuilt(vars(env)[name], change, without)
    return inner if type(env).__name__ in without else copy_of(env, **{name: inner})


def check_single_agent(env: Any, function: str, methods: Collection[str]) -> None:
    count = max(getattr(env, name, 1) or 1 for name in ("num_agents", "num_players"))
    if count > 1 or any(len(getattr(env, name, ())) > 1 for name in _MANY_AGENTS):
        raise ValueError(
            f"{type(env).__name__} has several agents or players. fenv supports neither multi-agent nor turn-based "
            "envs: wrap it so that one policy makes every decision, and gets one reward."
        )
    if isinstance(env, type) or (missing := [name for name in methods if not hasattr(env, name)]):
        problem = "is a class" if isinstance(env, type) else f"has no {missing[0]}"
        raise TypeError(f"{function} takes an env of that library, already built, but {env!r} {problem}.")
