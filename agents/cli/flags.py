"""The types of flags, those derived from an agent's settings, and the reading of their values."""

import dataclasses
import importlib
import importlib.util
import itertools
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


def _flag(kind: Any, metavar: str, *markers: Any, **options: Any) -> Any:
    return Annotated[kind, *markers, tyro.conf.arg(metavar=metavar, help_behavior_hint="", **options)]


_COUNT = tyro.constructors.PrimitiveConstructorSpec[Any](
    1, "INT", _whole_number, lambda value: value is None or isinstance(value, int), lambda value: [str(value)]
)
Count = Annotated[int, _COUNT]
OptionalCount = Annotated[int | None, _COUNT, tyro.conf.arg(help_behavior_hint="")]
Seconds = Annotated[float | None, tyro.conf.arg(metavar="FLOAT", help_behavior_hint="")]
Name = Annotated[str | None, tyro.conf.arg(metavar="NAME", help_behavior_hint="")]
OptionalPath = Annotated[Path | None, tyro.conf.arg(metavar="PATH", help_behavior_hint="")]
Id = Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="[ID]", help_behavior_hint="")]
Pairs = Annotated[tyro.conf.UseAppendAction[tuple[str, ...]], tyro.conf.arg(metavar="KEY=VALUE", help_behavior_hint="")]
Imports = Annotated[
    tyro.conf.UseAppendAction[tuple[str, ...]], tyro.conf.arg(name="import", metavar="MODULE", help_behavior_hint="")
]
Table = tyro.conf.Suppress[dict[str, Any] | None]  # what only a --config file can give


def with_setting_flags(command: type, agents: list[type[Agent]], only_code: bool) -> type:
    """`command` with a group of optional flags, `settings`, so that only those given override the preset.

    The result has no source, so tyro finds the help of `command`'s flags only in docstrings, and not in comments.
    """

    def flag(one: Setting) -> Any:
        if one.is_code:
            return _flag(str | None, "RUN" if one.kind is fenv.Policy else "MODULE:NAME", help=one.help)
        word = "|".join(map(str, one.choices)) or {bool: "True|False", str: "NAME"}.get(
            one.kind, one.kind.__name__.upper()
        )
        if one.is_tuple:
            return _flag(tuple[one.kind, ...] | None, f"[{word} ...]", help=one.help)  # type: ignore[name-defined]
        return _flag(one.kind | None, word, *[_COUNT] * (one.kind is int), help=one.help)

    declared = {name: one for agent in agents for name, one in settings_of(agent).items()}
    settings = [one for one in declared.values() if not only_code or (one.is_code and one.static)]
    fields = [(one.name, flag(one), None) for one in settings]
    if clash := {name for name, *_ in fields} & {field.name for field in dataclasses.fields(command)}:
        raise ValueError(f"The agent's settings {sorted(clash)} are flags of the command. Rename them.")
    about = "Your own code, if the run was trained with some." if only_code else "Each defaults to the env's preset."
    group = dataclasses.make_dataclass("Settings", fields, namespace={"__doc__": about}, frozen=True)
    field = "settings", Annotated[group, tyro.conf.arg(name="")], group()
    return dataclasses.make_dataclass(command.__name__, [field], bases=(command,), frozen=True, kw_only=True)


def given_settings(group: Any, agent_class: type[Agent]) -> dict[str, Any]:
    """A module is named by its class, and built with no arguments. A policy stays the name of its run folder."""
    given = {
        name: value for name, value in vars(group).items() if value is not None and name in settings_of(agent_class)
    }
    for name, one in settings_of(agent_class).items():
        if one.is_code and one.kind is not fenv.Policy and name in given:
            found = import_object(given[name], f"--{name.replace('_', '-')}")
            given[name] = found() if isinstance(found, type) and isinstance(one.kind, type) else found
    return given


def peek(arguments: Sequence[str], flag: str) -> str | None:
    """The last value of a flag that decides what the other flags are."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return [None, *(value for word, value in itertools.pairwise(words) if word in (flag, flag.replace("_", "-")))][-1]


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
    pairs: Sequence[str], from_file: dict | None = None, flag: str = "--env-option"
) -> dict[str, Any]:
    texts = dict(split_pair(flag, pair, "gravity=3.7") for pair in pairs)
    options = (from_file or {}) | {key: parse_value(text) for key, text in texts.items()}
    if clash := sorted({"num_envs", *["num_workers"] * (flag == "--env-option")} & set(options)):
        raise ValueError(f"{clash[0]} is not an {flag}. Use --{clash[0].replace('_', '-')}.")
    for name in ("max_episode_steps", "frame_skip"):
        if isinstance(options.get(name), float) and options[name].is_integer():  # as in 1e3
            options[name] = int(options[name])
    return options


def import_module(name: str, flag: str = "--import") -> Any:
    """The user's module, which may lie in the current folder."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    module = name.removesuffix(".py")
    if not module or importlib.util.find_spec(module.partition(".")[0]) is None:
        raise ValueError(f"{flag} {name}: no such module is installed or in the current folder.")
    return importlib.import_module(module)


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
