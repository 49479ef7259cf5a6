"""The flags of the command line that are shared, or derived from PPO's settings."""

import dataclasses
import importlib
import importlib.util
import json
import os
import sys
from typing import Annotated, Any

import tyro

from .settings import Settings


def _whole_number(words: list[str]) -> int:
    """Also takes 1e6 and 250_000."""
    if not float(words[0]).is_integer():
        raise ValueError(f"{words[0]} is not a whole number")
    return int(float(words[0]))


def _override(field: dataclasses.Field) -> tuple[str, Any, None]:
    kind: Any = int if field.name == "num_envs" else field.type
    metavar = {bool: "True|False", float: "FLOAT", int: "INT", str: "NAME"}.get(kind, "INT [INT ...]")
    notes: list[Any] = [tyro.conf.arg(metavar=metavar, help_behavior_hint="")]
    if kind is int:
        is_int = lambda value: value is None or isinstance(value, int)  # noqa: E731
        notes.append(tyro.constructors.PrimitiveConstructorSpec(1, "INT", _whole_number, is_int, lambda v: [str(v)]))
    return field.name, Annotated[kind | None, *notes], None


# One optional flag per setting, so that only those given override the preset.
Overrides = dataclasses.make_dataclass(
    "Overrides",
    [_override(field) for field in dataclasses.fields(Settings)],  # type: ignore[arg-type]
    namespace={"__doc__": "Each defaults to the env's preset.\n\n" + (Settings.__doc__ or "").partition("\n\n")[2]},
    frozen=True,
)

EnvOptions = Annotated[tyro.conf.UseAppendAction[list[str]], tyro.conf.arg(metavar="KEY=VALUE", help_behavior_hint="")]
Imports = Annotated[
    tyro.conf.UseAppendAction[list[str]], tyro.conf.arg(name="import", metavar="MODULE", help_behavior_hint="")
]


def parse_env_options(pairs: list[str]) -> dict[str, Any]:
    """Values are read as JSON, with Python's True, False and None as well. Anything else stays text."""
    options = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (equals and key.strip()):
            raise ValueError(f"--env-option got {pair!r}, but takes KEY=VALUE, as in gravity=3.7.")
        try:
            value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except ValueError:
            value = text
        options[key.strip().replace("-", "_")] = value
    return options


def import_modules(names: list[str]) -> None:
    """Import the user's modules, which may lie in the current folder, for the envs that they register."""
    if names and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    for name in names:
        module = name.removesuffix(".py")
        if importlib.util.find_spec(module.partition(".")[0]) is None:
            raise ValueError(f"--import {name}: no such module is installed or in the current folder.")
        importlib.import_module(module)
