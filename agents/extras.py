"""Optional packages."""

import importlib
import importlib.util
import sys
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    if importlib.util.find_spec(module) is None:
        command = f'{sys.executable} -m pip install ".[{extra}]"'
        raise ModuleNotFoundError(f"This needs the {module} package. In your clone of fenv, run: {command}")
    return importlib.import_module(module)
