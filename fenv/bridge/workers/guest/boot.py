"""Starts a worker under another Python. fenv's folders load as `fenv_guest`, without the `__init__`s that need JAX."""

import importlib
import json
import sys
import types
from pathlib import Path

ROOT = Path(__file__).parents[3]
for marker in ROOT.rglob("__init__.py"):
    package = types.ModuleType(".".join(("fenv_guest", *marker.parent.relative_to(ROOT).parts)))
    package.__path__ = [str(marker.parent)]
    sys.modules[package.__name__] = package

if __name__ == "__main__":
    importlib.import_module("fenv_guest.bridge.workers.guest.link").serve(*json.loads(sys.argv.pop()))
