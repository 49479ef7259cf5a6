"""Running a subcommand, and reporting its errors."""

import argparse
import os
import re
import sys
import traceback
import warnings
from collections.abc import Container
from pathlib import Path
from typing import Any

import jax
import tyro

from ..registry import BUILT_IN
from ..storage.files import read_json
from ..storage.history import RunAt
from . import COMMANDS, compare, config_file, listings, play, replay, train
from .disk_cache import use_disk_cache
from .flags import agent_named, with_setting_flags

_OURS = ("fenv", "fenv_agents")
_CLASSES: dict[str, type] = {
    "train": train.Train,
    "eval": replay.Evaluate,
    "record": replay.Record,
    "play": play.Play,
    "export": replay.Export,
    "sweep": train.Sweep,
    "compare": compare.Compare,
    "list": listings.ListEnvs,
    "doctor": listings.Doctor,
}


def _parse(name: str, arguments: list[str]) -> Any:
    """The agent decides which flags there are, so it is found first: in a flag, a config file or a stored run."""
    parser = argparse.ArgumentParser(f"fenv {name}", add_help=False, allow_abbrev=False)
    for spellings in (["--agent"], ["--config"], ["--out"], ["--init-from", "--init_from"]):
        parser.add_argument(*spellings)
    parser.add_argument("--vary", action="append", default=[])
    first, _ = parser.parse_known_args(arguments)

    command, default = _CLASSES[name], tyro.MISSING_NONPROP
    if issubclass(command, replay.Loading):
        command = with_setting_flags(command, [agent_named(first.agent or "ppo")], only_code=True)
    elif issubclass(command, train.Training):
        entries = config_file.read(Path(first.config).expanduser()) if first.config else {}
        agent, out, source = (getattr(first, key) or entries.get(key) for key in ("agent", "out", "init_from"))
        agent = agent or _stored_agent(out, BUILT_IN) or _stored_agent(source, ["sac"]) or "ppo"
        names = train.space_of(first.vary, entries.get("vary")).get("agent", [agent])
        command = with_setting_flags(command, [agent_named(str(one)) for one in names], only_code=False)
        default = config_file.defaults_from(first.config, entries, command)
    return tyro.cli(command, prog=parser.prog, description=COMMANDS[name], args=arguments, default=default)


def _stored_agent(folder: Any, among: Container[str]) -> str | None:
    for name in ("config.json", "sweep.json") if folder else ():
        if (path := RunAt.parse(str(folder)).folder / name).is_file():
            agent = read_json(path, lambda data: str(data.get("runs", [data])[0].get("agent")))
            return agent if agent in among else None
    return None


def _is_input_error(error: BaseException) -> bool:
    """Whether a `raise` in fenv made it, with none of the user's code on the way. A bug needs its traceback."""
    # A dataclass's generated __init__ has no file, and is nobody's code.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename != "<string>"]
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
    is_ours = packages[-1] in _OURS and str(traceback.extract_tb(error.__traceback__)[-1].line).startswith("raise")
    is_deliberate = isinstance(error, OSError) or (is_ours and not isinstance(error, AssertionError))
    return is_deliberate and set(packages) <= {*_OURS, "jax", "flax", *sys.stdlib_module_names}


def _status(command: str, arguments: list[str]) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            _parse(command, arguments).run()
    except BaseException as error:
        is_exit = isinstance(error, SystemExit)
        if not is_exit or any(error.args):
            # As Python does for an uncaught error. Isaac's exit handlers look there, or else exit with status 0.
            vars(sys).update(last_value=error, last_exc=error)
        if is_exit:
            raise
        # From within a simulator's or MuJoCo's step, XLA passes on only its name.
        if isinstance(error, KeyboardInterrupt) or re.search(r"^KeyboardInterrupt\b", str(error), re.MULTILINE):
            print("Interrupted.", file=sys.stderr)
            return 130
        if not os.environ.get("FENV_TRACEBACK") and _is_input_error(error):
            print(f"error: {error}", file=sys.stderr)
        elif jax.distributed.is_initialized():
            traceback.print_exc()
            print(
                "error: this process stops. If another was lost, start them all again with --resume.", file=sys.stderr
            )
        else:
            raise
        return 1
    return 0


def run(command: str, arguments: list[str]) -> int:
    if command != "doctor":  # which reports the user's own settings
        # JAX would otherwise take three quarters of a GPU that a simulator needs too.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        use_disk_cache()
    status = _status(command, arguments)
    if status and jax.distributed.is_initialized():
        sys.stderr.flush()
        os._exit(status)  # a normal exit would wait minutes for processes that are gone, or waiting for this one
    return status
