"""Which installed packages this process has imported. A simulator's worker answers for itself."""

from __future__ import annotations

import functools
import importlib.metadata
import inspect
import os
import platform
import sys
from typing import Any


def imported_files() -> frozenset[str]:
    # A plain getattr would load a lazy module.
    files = (inspect.getattr_static(module, "__file__", None) for module in list(sys.modules.values()))
    return frozenset(file for file in files if isinstance(file, str))


def imported_versions() -> dict[str, str]:
    return {"python": platform.python_version(), **_versions_of(imported_files())}


@functools.lru_cache(maxsize=1)  # it reads the list of files of every installed package
def _versions_of(files: frozenset[str]) -> dict[str, str]:
    used = (one.metadata for one in importlib.metadata.distributions() if _is_imported(one, files))
    return dict(sorted((one["Name"].lower(), one["Version"]) for one in used))


def _is_imported(distribution: Any, files: frozenset[str]) -> bool:
    """By its files, since several may share a package's name. An editable install lists none of its own."""
    listed = [line.partition(",")[0] for line in (distribution.read_text("RECORD") or "").splitlines()]
    if not listed or any(path.endswith(".pth") for path in listed):
        names = distribution.read_text("top_level.txt") or (distribution.metadata["Name"] or "").replace("-", "_")
        return any(name in sys.modules for name in names.split() if not name.startswith("_"))
    root = str(distribution.locate_file(""))
    return any(os.path.join(root, os.path.normpath(path)) in files for path in listed if path.endswith(".py"))
