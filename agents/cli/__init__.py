"""The `fenv` command."""

import functools
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import tyro

import fenv

from . import config_file, replay, train
from .flags import Imports, import_modules


def list_envs(suite: tyro.conf.Positional[str] = "", *, modules: Imports = []) -> None:  # noqa: B006
    """List the env ids, and the prefixes of simulators and suites.

    Args:
        suite: List this suite's ids instead: brax/, gymnax/, jumanji/ or playground/.
        modules: A module that registers your env. May be repeated.
    """
    import_modules(modules)
    for env_id in fenv.registered(suite or None):
        print(f"{env_id}<id>" if env_id.endswith("/") else env_id)


def doctor(*, python: str | None = None) -> None:
    """Check versions, devices and memory settings, and play each installed simulator.

    Args:
        python: Another interpreter, whose simulators to try too.
    """
    if not fenv.doctor(python=python):
        raise SystemExit(1)


def _commands(arguments: Sequence[str]) -> dict[str, Any]:
    commands: dict[str, Any] = {
        "train": train.train,
        "eval": replay.evaluate,
        "record": replay.record,
        "export": replay.export,
        "sweep": train.sweep,
        "list": list_envs,
        "doctor": doctor,
    }
    if arguments[:1] in (["train"], ["sweep"]) and (path := config_file.find(arguments)):
        command = commands[arguments[0]]
        commands[arguments[0]] = functools.partial(command, **config_file.defaults_from(path, command))
    return commands


def _is_ours(error: BaseException) -> bool:
    """Whether fenv raised it on purpose. An error from other code needs its traceback."""
    frame = error.__traceback__
    while frame and frame.tb_next:
        frame = frame.tb_next
    return frame is not None and frame.tb_frame.f_globals.get("__name__", "").startswith(("fenv.", "fenv_agents."))


def _note_failure(error: BaseException) -> None:
    """As Python does for an uncaught error. Isaac's exit handlers look there, and otherwise exit with status 0."""
    vars(sys).update(last_value=error, last_exc=error)


def _run(arguments: list[str]) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            tyro.extras.subcommand_cli_from_dict(_commands(arguments), prog="fenv", args=arguments)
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
        if not os.environ.get("FENV_TRACEBACK") and (_is_ours(error) or isinstance(error, OSError)):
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


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] != ["doctor"]:  # which reports the user's own settings
        # JAX would otherwise take three quarters of a GPU that a simulator needs too.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    status = _run(arguments)
    if status and jax.distributed.is_initialized():
        sys.stderr.flush()
        os._exit(status)  # a normal exit would wait minutes for processes that are gone, or waiting for this one
    return status
