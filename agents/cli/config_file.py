"""`--config FILE.toml`: its values become the defaults of a command's flags."""

import codecs
import inspect
import itertools
import json
import tomllib
import types
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..checks import suggest
from .flags import Overrides, parse_value

# The file's name for a command's parameter, where the two differ.
_PARAMETERS = {"import": "modules", "env_option": "env_options", "vary": "space"}
_HINTS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes", dict: "a table"}


def find(arguments: Sequence[str]) -> Path | None:
    """The file that the last --config names."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    paths = [path for flag, path in itertools.pairwise(words) if flag == "--config"]
    return Path(paths[-1]).expanduser() if paths else None


def defaults_from(path: Path, command: Callable) -> dict[str, Any]:
    """The file's values by the command's parameters, in their types."""
    kinds, settings = typing.get_type_hints(command), typing.get_type_hints(Overrides)
    flags = {name: name for name in inspect.signature(command).parameters if name not in ("config", "overrides")}
    flags = {key: name for key, name in (flags | _PARAMETERS).items() if name in flags}
    known = {*settings, *flags} - {"modules", "space", "env_option"}

    defaults: dict[str, Any] = {}
    overrides: dict[str, Any] = {}
    for key, value in _entries(path):
        if key in settings:
            overrides[key] = _as(settings[key], value, f"In {path}, {key}")
        elif key in flags:
            defaults[flags[key]] = _as(kinds[flags[key]], value, f"In {path}, {key}")
        else:
            advice = suggest(key, known) or " The keys are the flags of --help; the env's go under [env_options]."
            raise ValueError(f"{path} has the unknown key {key!r}.{advice}")
    return defaults | {"overrides": Overrides(**overrides)}


def _entries(path: Path) -> list[tuple[str, Any]]:
    """Keys may be spelt with - or _, and PPO's may stand under [ppo]."""
    table = _read(path)
    nested = table.pop("ppo") if isinstance(table.get("ppo"), dict) else {}
    entries = [(key.replace("-", "_"), value) for key, value in (*table.items(), *nested.items())]
    keys = [key for key, _ in entries]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"{path} gives {twice[0]} twice. Keep one.")
    return entries


def _read(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        raise ValueError(f"Cannot read {path}: byte {error.start} is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        hint = "In TOML, a line is key = value, text needs quotes, and one writes true and 0.5, not True and .5."
        raise ValueError(f"Cannot read {path}: {error}. {hint}") from None


def _as(kind: Any, value: Any, where: str) -> Any:
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        kind = typing.get_args(kind)[0]  # the other is None
    origin = typing.get_origin(kind) or kind
    if origin in (tuple, list):
        items = value if isinstance(value, list) else [value]
        return origin(_as(typing.get_args(kind)[0], item, f"{where}'s item") for item in items)
    if origin is dict and isinstance(value, dict):
        try:
            return {key.replace("-", "_"): item for key, item in json.loads(json.dumps(value)).items()}
        except TypeError:
            raise ValueError(f"{where} holds a date or a time. Put it in quotes.") from None
    if origin in (str, Path) and isinstance(value, str):
        return origin(value)
    read = parse_value(value) if isinstance(value, str) else value  # a number in quotes
    if origin is bool and isinstance(read, bool):
        return read
    if type(read) in (int, float) and (origin is float or (origin is int and float(read).is_integer())):
        return origin(read)
    raise ValueError(f"{where} is {value!r}, but must be {_HINTS.get(origin, _HINTS[str])}.")
