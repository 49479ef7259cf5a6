"""Naming another Python for the workers, and a simulator for it to build."""

import os
import re
import shutil
from typing import Any

from .guest.job import Recipe


def find_python(python: Any) -> str:
    """The interpreter at a path, in a virtual environment, or on PATH. Links are kept: they select the venv."""
    if isinstance(python, str | os.PathLike):
        given = os.path.expanduser(python)
        if found := shutil.which(os.path.join(given, "bin", "python") if os.path.isdir(given) else given):
            return os.path.abspath(found)
    raise ValueError(f"python is {python!r}, but must be a Python interpreter, or the folder of an environment.")


def as_recipe(factory: Any) -> Recipe:
    if isinstance(factory, Recipe):
        return factory
    if not (isinstance(factory, str) and re.fullmatch(r"[\w.]+:\w+", factory)):
        raise TypeError(
            "No function can travel to another Python. python= works with gym/, gymnasium/ and isaacgym/ ids, and "
            "with from_simulator('module:factory', ...)."
        )
    return Recipe(factory, {})
