"""Checks of user input that many modules share."""

import difflib
import importlib
import importlib.util
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import jax
import numpy as np

MAX_ENVS = 2**24
# Their own pins would replace JAX, or cannot be met. pyproject.toml says on which Pythons.
_WITHOUT_PINS = {"gymnax": "gymnax==1.1.0", "maniskill": "mani_skill==3.0.1"}


def is_traced(*values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def check_count(name: str, value: Any, *, least: int = 1, most: int = 2**31 - 1) -> int:
    """Return `value` as an int, or say why it cannot be a count."""
    if is_traced(value):
        raise TypeError(f"{name} sets a shape, so it cannot be traced. Add it to jit's static_argnames.")
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= value <= most:
        raise ValueError(f"{name} is {value!r}, but must be a whole number from {least} to {most:,}.")
    return int(value)


def suggest(given: str, known: Iterable[str]) -> str:
    """A sentence that names the closest known words, or nothing."""
    by_lowercase = {word.lower(): word for word in known}
    close = difflib.get_close_matches(given.lower(), by_lowercase, n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(repr(by_lowercase[word]) for word in close)}?" if close else ""


def require_extra(module: str, extra: str) -> None:
    """Name the install command if an optional package is missing, without importing it."""
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        command = f'{sys.executable} -m pip install ".[{extra}]"'
        if extra in _WITHOUT_PINS:
            command += f" && {sys.executable} -m pip install --no-deps {_WITHOUT_PINS[extra]}"
        raise ModuleNotFoundError(
            f"This needs the {module} package. In your clone of fenv, run: {command}",
            name=module,
        )


def import_extra(module: str, extra: str) -> ModuleType:
    require_extra(module, extra)
    return importlib.import_module(module)
