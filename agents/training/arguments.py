"""The arguments that `fit` and `sweep` share."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import fenv

from ..agent import Agent

Arguments, Result = ParamSpec("Arguments"), TypeVar("Result")


def also_taking_ppo(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`ppo=` is another name for `agent=`."""

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Result:
        return function(*args, **{"agent" if name == "ppo" else name: value for name, value in keywords.items()})

    return call


def identify(agent: Agent, env: fenv.Env | str, env_options: Mapping[str, Any] | None) -> tuple[str, dict[str, Any]]:
    """The id, which is empty for an env built by hand, and the keywords for `fenv.make`."""
    if not isinstance(agent, Agent):
        raise TypeError(f"Expected an agent such as PPO() and then an env, but got {agent!r} first.")
    if not isinstance(env, fenv.Env | str):
        raise TypeError(f"Expected a fenv.Env or an id such as 'CartPole-v1', got {env!r}.")
    if env_options and not isinstance(env, str):
        raise TypeError("env_options go to fenv.make, but this env is already made. Give its id, or leave them out.")
    if "num_envs" in (env_options or {}):
        raise ValueError("num_envs is not among env_options. Set it on the agent.")
    return env if isinstance(env, str) else "", dict(env_options or {})


def check_seconds(value: Any) -> float:
    if not (isinstance(value, int | float) and value >= 0):
        raise ValueError(f"checkpoint_seconds is {value!r}, but must be a number of at least 0.")
    return value
