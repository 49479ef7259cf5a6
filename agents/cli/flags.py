"""The flags that commands share, those derived from PPO's settings, and the reading of their values."""

import dataclasses
import importlib
import importlib.util
import json
import os
import re
import sys
from types import ModuleType
from typing import Annotated, Any

import tyro

from ..checks import suggest
from ..ppo import PPO
from ..ppo.settings import ENCODERS, KEY_LISTS, WHOLE_NUMBERS, Settings
from ..presets import preset_for


def _whole_number(words: list[str]) -> int:
    """Also takes 1e6 and 250_000."""
    if not float(words[0]).is_integer():
        raise ValueError(f"{words[0]} is not a whole number")
    return int(float(words[0]))


_COUNT = tyro.constructors.PrimitiveConstructorSpec[Any](
    1, "INT", _whole_number, lambda value: value is None or isinstance(value, int), lambda value: [str(value)]
)
_NO_HINT = tyro.conf.arg(help_behavior_hint="")
Count = Annotated[int, _COUNT]
OptionalCount = Annotated[int | None, _COUNT, _NO_HINT]
Seconds = Annotated[float | None, tyro.conf.arg(metavar="FLOAT", help_behavior_hint="")]
EncoderName = Annotated[str | None, tyro.conf.arg(metavar="MODULE:CLASS", help_behavior_hint="")]
Pairs = Annotated[tyro.conf.UseAppendAction[list[str]], tyro.conf.arg(metavar="KEY=VALUE", help_behavior_hint="")]
Imports = Annotated[
    tyro.conf.UseAppendAction[list[str]], tyro.conf.arg(name="import", metavar="MODULE", help_behavior_hint="")
]
# What only a --config file can give.
Table = tyro.conf.Suppress[dict[str, Any] | None]


def _override(field: dataclasses.Field) -> tuple[str, Any, None]:
    if field.name in (*WHOLE_NUMBERS, *ENCODERS):
        return field.name, EncoderName if field.name in ENCODERS else OptionalCount, None
    kind: Any = tuple[str, ...] if field.name in KEY_LISTS else field.type
    metavars = {bool: "True|False", float: "FLOAT", str: "NAME", tuple[str, ...]: "[KEY ...]"}
    flag = tyro.conf.arg(metavar=metavars.get(kind, "INT [INT ...]"), help_behavior_hint="")
    return field.name, Annotated[kind | None, flag], None


# One optional flag per setting, so that only those given override the preset.
Overrides = dataclasses.make_dataclass(
    "Overrides",
    [_override(field) for field in dataclasses.fields(Settings)],  # type: ignore[arg-type]
    namespace={"__doc__": "Each defaults to the env's preset.\n\n" + (Settings.__doc__ or "").partition("\n\n")[2]},
    frozen=True,
)
NO_OVERRIDES = Overrides()
OverrideFlags = Annotated[Overrides, tyro.conf.arg(name="")]  # type: ignore[valid-type]


def given_settings(overrides: Any) -> dict[str, Any]:
    given = {name: value for name, value in vars(overrides).items() if value is not None}
    return given | {name: build_encoder(given[name]) for name in ENCODERS if name in given}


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


def parse_env_options(pairs: list[str], from_file: dict[str, Any] | None = None) -> dict[str, Any]:
    texts = dict(split_pair("--env-option", pair, "gravity=3.7") for pair in pairs)
    options = (from_file or {}) | {key: parse_value(text) for key, text in texts.items()}
    if clash := sorted({"num_envs", "num_workers"} & set(options)):
        raise ValueError(f"{clash[0]} is not an --env-option. Use --{clash[0].replace('_', '-')}.")
    for name in ("max_episode_steps", "frame_skip"):
        if isinstance(options.get(name), float) and options[name].is_integer():  # as in 1e3
            options[name] = int(options[name])
    return options


def check_range(flag: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise ValueError(f"{flag} is {value}, but must be from {low} to {high:,}.")


def _import(name: str, flag: str) -> ModuleType:
    """The user's module, which may lie in the current folder."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    module = name.removesuffix(".py")
    if not module or importlib.util.find_spec(module.partition(".")[0]) is None:
        raise ValueError(f"{flag} {name}: no such module is installed or in the current folder.")
    return importlib.import_module(module)


def import_modules(names: list[str]) -> None:
    for name in names:
        _import(name, "--import")


def build_encoder(name: str | None) -> Any:
    if name is None:
        return None
    module_name, colon, attribute = name.partition(":")
    if not colon:
        raise ValueError(f"An encoder is named as MODULE:CLASS, such as my_networks:Encoder, but got {name!r}.")
    members = vars(_import(module_name, "The encoder's module"))
    if attribute not in members:
        raise ValueError(f"{module_name} has no {attribute!r}.{suggest(attribute, members)}")
    return members[attribute]() if isinstance(members[attribute], type) else members[attribute]


def from_preset(env: str, settings: dict[str, Any], options: dict[str, Any]) -> tuple[PPO, dict[str, Any]]:
    if not env:
        raise ValueError("No env was given, and no run to resume. Name one, such as CartPole-v1; see `fenv list`.")
    preset = preset_for(env)
    return PPO(**preset.ppo | settings), preset.env_options | options
