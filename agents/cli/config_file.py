"""`--config FILE.toml`: its values become the defaults of a command's flags."""

import json
import re
import tomllib
import types
import typing
from pathlib import Path
from typing import Any

from ..checks import suggest
from .flags import parse_value

# The file's name for a command's field, where the two differ.
_KEYS = {"modules": "import"}
_HINTS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes", dict: "a table"}
_MAX_BYTES, _MAX_DEPTH = 2**18, 32


def read(path: Path) -> dict[str, Any]:
    """Keys may be spelt with - or _."""
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    # The parser's time grows with the square of a dotted key's length.
    if len(data) > _MAX_BYTES or re.search(rb"(\.[^.,=\n]+){%d}" % _MAX_DEPTH, data):
        raise ValueError(f"{path} is too large for a config file: the limits are 256 KiB and {_MAX_DEPTH} levels.")
    try:
        table = tomllib.loads(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        raise ValueError(f"Cannot read {path}: byte {error.start} is not UTF-8. Save it as UTF-8.") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply for a config file.") from None
    except tomllib.TOMLDecodeError as error:
        hint = "In TOML, a line is key = value, text needs quotes, and one writes true and 0.5, not True and .5."
        raise ValueError(f"Cannot read {path}: {error}. {hint}") from None
    entries: dict[str, Any] = {}
    for key, value in ((key.replace("-", "_"), value) for key, value in table.items()):
        if key in entries:
            raise ValueError(f"{path} gives {key} twice. Keep one.")
        entries[key] = value
    return entries


def defaults_from(path: str | None, entries: dict[str, Any], command: type) -> Any:
    """An instance of `command` with the file's values, in their types."""
    kinds = typing.get_type_hints(command)
    group = kinds.pop("settings")
    settings = typing.get_type_hints(group)
    flags = {_KEYS.get(name, name): name for name in kinds.keys() - {"config", "env_option", "eval_env_option"}}
    flags |= {"vary": "space"} if "space" in kinds else {}
    for key in entries.keys() - {*settings, *flags}:
        advice = suggest(key, {*settings, *flags} - {"space"})
        advice = advice or " The keys are the flags of --help; the env's go under [env_options]."
        raise ValueError(f"{path} has the unknown key {key!r}.{advice}")
    own = {name: _as(kinds[name], entries[key], f"In {path}, {key}") for key, name in flags.items() if key in entries}
    given = {key: _as(kind, entries[key], f"In {path}, {key}") for key, kind in settings.items() if key in entries}
    return command(**own, settings=group(**given))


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
