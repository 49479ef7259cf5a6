"""Running a subcommand, and reporting its errors."""

import functools
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import tyro

from . import config_file, listings, replay, sweep, train
from .jax_setup import use_disk_cache

_FUNCTIONS: dict[str, Any] = {
    "train": train.train,
    "eval": replay.evaluate,
    "record": replay.record,
    "export": replay.export,
    "sweep": sweep.sweep,
    "list": listings.list_envs,
    "doctor": listings.doctor,
}


def _function(command: str, arguments: Sequence[str]) -> Any:
    function = _FUNCTIONS[command]
    if command in ("train", "sweep") and (path := config_file.find(arguments)):
        return functools.partial(function, **config_file.defaults_from(path, function))
    return function


def _is_ours(error: BaseException) -> bool:
    """Whether fenv raised it on purpose. An error from other code needs its traceback."""
    frame = error.__traceback__
    while frame and frame.tb_next:
        frame = frame.tb_next
    return frame is not None and frame.tb_frame.f_globals.get("__name__", "").startswith(("fenv.", "fenv_agents."))


def _note_failure(error: BaseException) -> None:
    """As Python does for an uncaught error. Isaac's exit handlers look there, and otherwise exit with status 0."""
    vars(sys).update(last_value=error, last_exc=error)


def _status(command: str, arguments: list[str]) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            tyro.cli(_function(command, arguments), prog=f"fenv {command}", args=arguments)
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
