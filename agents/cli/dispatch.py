"""Running a subcommand, and reporting its errors."""

import dis
import os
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
from . import COMMANDS, compare, config_file, listings, replay, sweep, train
from .flags import agent_named, peek, with_setting_flags
from .jax_setup import use_disk_cache

_TRAINING = {"train": train.Train, "sweep": sweep.Sweep}
_REPLAYING = {"eval": replay.Evaluate, "record": replay.Record, "export": replay.Export}
_OTHERS = {"compare": compare.Compare, "list": listings.ListEnvs, "doctor": listings.Doctor}


def _parse(name: str, arguments: list[str]) -> Any:
    """The agent decides which flags there are, so it is found first: in a flag, a config file or a stored run."""
    command, defaults = (_TRAINING | _REPLAYING | _OTHERS)[name], {}
    if name in _REPLAYING:
        command = with_setting_flags(command, [agent_named(peek(arguments, "--agent") or "ppo")], only_code=True)
    if name in _TRAINING:
        entries = config_file.read(Path(path).expanduser()) if (path := peek(arguments, "--config")) else {}
        agent, out, source = (peek(arguments, f"--{key}") or entries.get(key) for key in ("agent", "out", "init_from"))
        agent = agent or _stored_agent(out, BUILT_IN) or _stored_agent(source, ["sac"]) or "ppo"
        names = (name == "sweep" and sweep.varied_agents(arguments, entries)) or [agent]
        command = with_setting_flags(command, [agent_named(str(one)) for one in names], only_code=False)
        defaults = {"default": config_file.defaults_from(path, entries | {"default_agent": names[0]}, command)}
    return tyro.cli(command, prog=f"fenv {name}", description=COMMANDS[name], args=arguments, **defaults)


def _stored_agent(folder: Any, among: Container[str]) -> str | None:
    paths = [Path(str(folder), name).expanduser() for name in ("config.json", "sweep.json") if folder]
    names = [
        read_json(path, lambda data: str(data.get("runs", [data])[0].get("agent"))) for path in paths if path.is_file()
    ]
    return next((name for name in names if name in among), None)


def _is_input_error(error: BaseException) -> bool:
    """Whether a `raise` in fenv made it, with none of the user's code on the way. A bug needs its traceback."""
    # A dataclass's generated __init__ has no file, and is nobody's code.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename != "<string>"]
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    is_raise = last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    is_ours = is_raise and packages[-1] in ("fenv", "fenv_agents") and not isinstance(error, AssertionError)
    is_deliberate = is_ours or isinstance(error, OSError)
    return is_deliberate and set(packages) <= {"fenv", "fenv_agents", "jax", "flax", *sys.stdlib_module_names}


def _note_failure(error: BaseException) -> None:
    """As Python does for an uncaught error. Isaac's exit handlers look there, and otherwise exit with status 0."""
    vars(sys).update(last_value=error, last_exc=error)


def _status(command: str, arguments: list[str]) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            _parse(command, arguments).run()
    except SystemExit as request:
        if request.code:
            _note_failure(request)
        raise
    except KeyboardInterrupt as error:
        _note_failure(error)
        print("Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        _note_failure(error)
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
