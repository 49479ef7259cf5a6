"""Checks of user input that many modules share. fenv's own are private to it."""

import difflib
import importlib
import importlib.util
import sys
from collections.abc import Collection, Iterable
from types import ModuleType
from typing import Any

import jax
import numpy as np

LARGEST_COUNT = 2**53  # that a float holds exactly


def check_count(name: str, value: Any, *, least: int = 1, most: int = LARGEST_COUNT) -> int:
    """Return `value` as an int, or say why it cannot be a count. Budgets are often written as 1e6, so that is one."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} sets a shape, so it cannot be traced or swept with vmap. Loop over it instead.")
    is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    if not (is_number and least <= value <= most and value == int(value)):
        raise ValueError(f"{name} is {value!r}, but must be a whole number from {least} to {most:,}.")
    return int(value)


def check_seconds(value: Any) -> float:
    if not (isinstance(value, int | float) and value >= 0):
        raise ValueError(f"checkpoint_seconds is {value!r}, but must be a number of at least 0.")
    return value


def check_choice(name: str, value: Any, allowed: Collection[Any]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} is {value!r}, but must be one of {list(allowed)}.")


def suggest(given: str, known: Iterable[str]) -> str:
    """A sentence, with its leading space, that names the closest known word. Empty if none is close."""
    close = difflib.get_close_matches(given, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def import_extra(module: str, extra: str) -> ModuleType:
    if importlib.util.find_spec(module) is None:
        command = f'{sys.executable} -m pip install ".[{extra}]"'
        raise ModuleNotFoundError(f"This needs the {module} package. In your clone of fenv, run: {command}")
    return importlib.import_module(module)
