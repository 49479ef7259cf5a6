"""Other libraries' chains of wrappers, rebuilt as copies, so that the user's own objects stay as they are."""

from collections.abc import Callable, Collection
from typing import Any

_INNER = ("_env", "env")
_MANY_AGENTS = ("agents", "possible_agents")


def _inner_name(env: Any) -> str | None:
    """A wrapper that passes attributes on may hold its env under any name."""
    names = [*_INNER, *(vars(env) if hasattr(type(env), "__getattr__") else ())]
    return next((name for name in names if all(hasattr(vars(env).get(name), x) for x in ("reset", "step"))), None)


def layers(env: Any) -> list[Any]:
    """From the outermost wrapper to the env itself."""
    return [env, *layers(vars(env)[name])] if (name := _inner_name(env)) else [env]


def copy_of(env: Any, /, **attributes: Any) -> Any:
    """`copy.copy` recurses for ever in a wrapper that passes attributes on."""
    twin = object.__new__(type(env))
    vars(twin).update(vars(env), **attributes)
    return twin


def rebuilt(env: Any, change: Callable = lambda env: env, without: Collection[str] = (), at: Any = None) -> Any:
    """The chain around `change` of the layer `at`, or of the innermost, less the wrapper classes named in `without`."""
    if env is at or not (name := _inner_name(env)):
        return change(env)
    inner = rebuilt(vars(env)[name], change, without, at)
    return inner if type(env).__name__ in without else copy_of(env, **{name: inner})


def has_several_agents(env: Any) -> bool:
    if counts := [count for name in ("num_agents", "num_players") if (count := getattr(env, name, None))]:
        return counts[0] > 1
    return any(len(getattr(env, name, ())) > 1 for name in _MANY_AGENTS)


def check_single_agent(env: Any, function: str, methods: Collection[str], is_several: Any = has_several_agents) -> None:
    missing = [name for name in methods if not hasattr(env, name)]
    if not isinstance(env, type) and (has_several_agents if missing else is_several)(env):
        raise ValueError(
            f"{type(env).__name__} has several agents or players. fenv supports neither multi-agent nor turn-based "
            "envs: wrap it so that one policy makes every decision and gets one reward, with num_agents = 1."
        )
    if isinstance(env, type) or missing:
        problem = "is a class" if isinstance(env, type) else f"has no {missing[0]}"
        raise TypeError(f"{function} takes an env of that library, already built, but {env!r} {problem}.")
