"""The types of flags, those derived from an agent's settings, and the reading of their values."""

import dataclasses
import importlib
import importlib.util
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro

import fenv

from ..agent import Agent
from ..checks import suggest
from ..registry import built_in
from ..settings import Setting, settings_of


def _whole_number(words: list[str]) -> int:
    """Also takes 1e6 and 250_000."""
    if not float(words[0]).is_integer():
        raise ValueError(f"{words[0]} is not a whole number")
    return int(float(words[0]))


def _shown(metavar: str, **options: Any) -> Any:
    """How a flag stands in --help, without tyro's remark on its default."""
    return tyro.conf.arg(metavar=metavar, help_behavior_hint="", **options)


_COUNT = tyro.constructors.PrimitiveConstructorSpec[Any](
    1, "INT", _whole_number, lambda value: value is None or isinstance(value, int), lambda value: [str(value)]
)
Count = Annotated[int, _COUNT]
OptionalCount = Annotated[int | None, _COUNT, _shown("INT")]
Seconds = Annotated[float | None, _shown("FLOAT")]
Name = Annotated[str | None, _shown("NAME")]
OptionalPath = Annotated[Path | None, _shown("PATH")]
Id = Annotated[tyro.conf.Positional[str], _shown("[ID]")]
_Repeated = tyro.conf.UseAppendAction[tuple[str, ...]]
Pairs = Annotated[_Repeated, _shown("KEY=VALUE")]
Imports = Annotated[_Repeated, _shown("MODULE", name="import")]
Table = tyro.conf.Suppress[dict[str, Any] | None]  # what only a --config file can give


def _flag_of(one: Setting) -> Any:
    kind: Any = one.kind
    if one.is_code:
        return Annotated[str | None, _shown("RUN" if kind is fenv.Policy else "MODULE:NAME", help=one.help)]
    word = "|".join(map(str, one.choices)) or {bool: "True|False", str: "NAME"}.get(kind, kind.__name__.upper())
    if one.is_tuple:
        return Annotated[tuple[kind, ...] | None, _shown(f"[{word} ...]", help=one.help)]
    return Annotated[OptionalCount if kind is int else kind | None, _shown(word, help=one.help)]


def with_setting_flags(command: type, agents: list[type[Agent]], only_code: bool) -> type:
    """`command` with a group of optional flags, `settings`, so that only those given override the preset.

    The result has no source, so tyro finds the help of `command`'s flags only in docstrings, and not in comments.
    """
    declared = {name: one for agent in agents for name, one in settings_of(agent).items()}
    settings = [one for one in declared.values() if not only_code or (one.is_code and one.static)]
    fields = [(one.name, _flag_of(one), None) for one in settings]
    if clash := {name for name, *_ in fields} & {field.name for field in dataclasses.fields(command)}:
        raise ValueError(f"The agent's settings {sorted(clash)} are flags of the command. Rename them.")
    about = "Your own code, if the run was trained with some." if only_code else "Each defaults to the env's preset."
    namespace = {"__doc__": about, "_declared": declared}
    group = dataclasses.make_dataclass("Settings", fields, namespace=namespace, frozen=True)
    field = "settings", Annotated[group, tyro.conf.arg(name="")], group()
    return dataclasses.make_dataclass(command.__name__, [field], bases=(command,), frozen=True, kw_only=True)


def given_settings(group: Any) -> dict[str, Any]:
    """A module is named by its class, and built with no arguments. A policy stays the name of its run folder."""
    given = {name: value for name, value in vars(group).items() if value is not None}
    for name, value in given.items():
        if (one := group._declared[name]).is_code and one.kind is not fenv.Policy:
            code = import_object(value, f"--{name.replace('_', '-')}")
            given[name] = code() if isinstance(code, type) and isinstance(one.kind, type) else code
    return given


def parse_value(text: str) -> Any:
    """JSON, with Python's True, False, None and 500_000 as well. Anything else stays text."""
    text_as_json = {"True": "true", "False": "false", "None": "null"}.get(text, text)
    try:
        return int(text) if re.fullmatch(r"\d{1,3}(_\d{3})+", text) else json.loads(text_as_json)
    except ValueError:
        return text


def split_pair(flag: str, pair: str, example: str) -> tuple[str, str]:
    key, equals, text = pair.partition("=")
    if not (equals and key.strip()):
        raise ValueError(f"{flag} got {pair!r}, but takes KEY=VALUE, as in {example}.")
    return key.strip().replace("-", "_"), text


def parse_env_options(
    pairs: Sequence[str], from_file: dict | None = None, num_workers: int = 0, flag: str = "--env-option"
) -> dict[str, Any]:
    texts = dict(split_pair(flag, pair, "gravity=3.7") for pair in pairs)
    options = (from_file or {}) | {key: parse_value(text) for key, text in texts.items()}
    if clash := sorted({"num_envs", *["num_workers"] * (flag == "--env-option")} & set(options)):
        raise ValueError(f"{clash[0]} is not an {flag}. Use --{clash[0].replace('_', '-')}.")
    for name in ("max_episode_steps", "frame_skip"):
        if isinstance(options.get(name), float) and options[name].is_integer():  # as in 1e3
            options[name] = int(options[name])
    return options | {"num_workers": num_workers} if num_workers else options


def import_module(name: str, flag: str = "--import") -> Any:
    """The user's module, which may lie in the current folder."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    module = name.removesuffix(".py")
    if not module or importlib.util.find_spec(module.partition(".")[0]) is None:
        raise ValueError(f"{flag} {name}: no such module is installed or in the current folder.")
    return importlib.import_module(module)


def imported(names: Sequence[str]) -> list[str]:
    """Import those of --import, and give their proper names."""
    return [import_module(name).__name__ for name in names]


def import_object(name: str, flag: str) -> Any:
    module, colon, attribute = name.partition(":")
    if not colon:
        raise ValueError(f"{flag} takes MODULE:CLASS, such as my_networks:Encoder, but got {name!r}.")
    if attribute not in (members := vars(import_module(module, flag))):
        raise ValueError(f"{module} has no {attribute!r}.{suggest(attribute, members)}")
    return members[attribute]


def agent_named(name: str) -> type[Agent]:
    found = import_object(name, "--agent") if ":" in name else built_in(name.lower())
    if not (isinstance(found, type) and issubclass(found, Agent)):
        raise TypeError(f"--agent {name} is {found!r}, but must be a subclass of fenv_agents.Agent.")
    return found
