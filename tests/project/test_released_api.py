"""Every released name, parameter and flag is still there."""

import ast
import contextlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import fenv
from fenv_agents.cli import main

LINES = [line for line in Path(__file__).with_name("released_api.txt").read_text().splitlines() if line[0] != "#"]
COMMANDS = {words[1]: words[2:] for words in map(str.split, LINES) if words[0] == "fenv"}
NAMES = [line for line in LINES if not line.startswith("fenv ")]
# The old keyword must still be accepted.
RENAMED = {"ppo": "agent"}


def broken_calls(released, function):
    """How a call that fits the `released` parameter list could fail to fit `function`."""
    old = ast.parse(f"def released({released}): ...").body[0].args
    signature = inspect.signature(function)
    new = list(signature.parameters.values())
    new_positional = [part.name for part in new if part.kind <= part.POSITIONAL_OR_KEYWORD]
    for place, argument in enumerate(old.args, len(old.posonlyargs)):
        if new_positional[place : place + 1] not in ([argument.arg], [RENAMED.get(argument.arg)]):
            yield f"{argument.arg} is no longer argument {place}"
    for argument in old.args + old.kwonlyargs:
        try:
            inspect.signature(function, follow_wrapped=argument.arg not in RENAMED).bind_partial(**{argument.arg: None})
        except TypeError:
            yield f"{argument.arg} is no longer a keyword"
    for variadic, kind in [(old.vararg, inspect.Parameter.VAR_POSITIONAL), (old.kwarg, inspect.Parameter.VAR_KEYWORD)]:
        if variadic and kind not in [part.kind for part in new]:
            yield f"{variadic.arg} is gone"
    keywords = {name.arg: None for name, default in zip(old.kwonlyargs, old.kw_defaults, strict=True) if not default}
    try:
        signature.bind(*[None] * (len(old.posonlyargs + old.args) - len(old.defaults)), **keywords)
    except TypeError as error:
        yield f"the shortest call fails: {error}"


def problems_of(line):
    path, _, parameters = line.partition("(")
    owner_path, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(owner_path)
    if inspect.ismodule(owner):
        exists = name in owner.__all__ and hasattr(owner, name)
    else:
        exists = hasattr(owner, name) or any(name in inspect.get_annotations(base) for base in owner.__mro__)
    if not exists:
        return ["is gone"]
    return list(broken_calls(parameters[:-1], getattr(owner, name))) if parameters else []


def test_names_and_parameters():
    assert {line.partition("(")[0]: problems for line in NAMES if (problems := problems_of(line))} == {}


@pytest.mark.parametrize(
    ("line", "problems"),
    [
        ("fenv.unmake", ["is gone"]),
        ("fenv.Env.undo(self)", ["is gone"]),
        ("fenv.as_policy(function, *, seed=...)", ["seed is no longer a keyword"]),
        ("fenv.Env.step(self, action, state)", ["action is no longer argument 1", "state is no longer argument 2"]),
        ("fenv.fast_key(key=...)", ["the shortest call fails: missing a required argument: 'key'"]),
        ("fenv.fast_key(key, **options)", ["options is gone"]),
    ],
)
def test_a_break_is_noticed(line, problems):
    assert problems_of(line) == problems


@pytest.mark.parametrize("command", COMMANDS)
def test_flags(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
    assert set(COMMANDS[command]) - set(re.findall(r"--[\w-]+", capsys.readouterr().out)) == set()


def test_submodules_are_attributes_and_the_manuals_robot_is_in_its_place():
    for name in ["adapters", "bridge", "envs", "spaces", "wrappers"]:
        assert vars(fenv)[name].__name__ == f"fenv.{name}"
    assert Path(fenv.bridge.__file__).with_name("cartpole.usda").read_text().startswith("#usda")
