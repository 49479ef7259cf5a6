"""Editing an Isaac Lab task's config, with plain data or with a function."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from ...checks import suggest

# Isaac Lab imports and calls what such text names.
_NAMES_CODE = re.compile(r"\s*(lambda\b.*|[^:]+:\s*[^\W\d][\w.]*)\s*", re.DOTALL)


def check_edits(edits: Any) -> None:
    """Refuse what can be refused before Isaac Lab takes its time to start."""
    if not (edits is None or callable(edits) or isinstance(edits, Mapping)):
        raise TypeError(
            f"cfg is {edits!r}, but must be a dict of dotted paths, as in {{'sim.dt': 0.01}}, or a function "
            "that edits the config. For a config object of your own, build the env and use fenv.from_isaaclab."
        )
    if isinstance(edits, Mapping):
        _refuse_code(edits)


def _refuse_code(value: Any) -> None:
    if isinstance(value, str) and _NAMES_CODE.fullmatch(value):
        raise ValueError(f"cfg holds {value!r}, which names code. Pass the object itself, or a function as cfg.")
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            _refuse_code(part)


def edited(config: Any, edits: Any) -> Any:
    if callable(edits):
        return edits(config) or config
    for path, value in (edits or {}).items():
        _set(config, str(path).split("."), value, "cfg")
    return config


def _set(owner: Any, path: list[str], value: Any, walked: str) -> None:
    settings, name = _settings(owner), path[0]
    if isinstance(owner, dict) and ".".join(path) in settings:  # keys such as ".*_joint" hold dots
        name, path = ".".join(path), path[:1]
    if name not in settings:
        raise ValueError(f"{walked} has no setting {name!r}.{suggest(name, settings)} It has {sorted(settings)}.")
    old, walked = settings[name], f"{walked}.{name}"
    if path[1:]:
        _set(old, path[1:], value, walked)
    elif isinstance(value, Mapping) and _settings(old):  # how TOML reads a dotted key
        for key, part in value.items():
            _set(old, str(key).split("."), part, walked)
    elif isinstance(owner, dict):
        owner[name] = _like(old, value, walked)
    else:
        setattr(owner, name, _like(old, value, walked))


def _settings(owner: Any) -> dict[str, Any]:
    if isinstance(owner, dict):
        return {key: value for key, value in owner.items() if isinstance(key, str)}
    if dataclasses.is_dataclass(owner) and not isinstance(owner, type):
        return {name: value for name, value in vars(owner).items() if not name.startswith("_")}
    return {}


def _like(old: Any, value: Any, walked: str) -> Any:
    """JSON has no tuples, and TOML no null."""
    if isinstance(value, str) and value == "None":
        return None
    if isinstance(value, str) and isinstance(old, int | float):
        raise TypeError(f"{walked} is {old!r}, so it cannot be set to the text {value!r}.")
    return tuple(value) if isinstance(value, list) and not isinstance(old, list) else value
