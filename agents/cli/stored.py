"""What a run folder may decide about its env. It is data, and must never choose what code runs."""

import contextlib
import json
import re
import shlex
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from ..storage.runs import Run

# The workers' interpreter; and Isaac's launcher and config, which can name extensions, and scenes that hold scripts.
_CHOOSE_CODE = ("python", "launch", "cfg")


def env_id_of(run: Run, given: str | None, flag: str) -> str:
    if given is not None:
        return given
    if not run.env_id:
        raise ValueError(f"This run's env was built in Python, so the folder cannot rebuild it. Give an id {flag}.")
    if ":" in run.env_id:
        raise ValueError(
            f"This run's env id, {run.env_id!r}, imports a module, and a run folder may not choose what is "
            f"imported. If you trust it, repeat the id {flag}."
        )
    return run.env_id


def _chooses_code(name: str, value: Any) -> bool:
    """Simulators import what is written as module:name, wherever it stands in their options."""
    texts = [leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, str)]
    return name in _CHOOSE_CODE or any(re.search(r"[\w.]:[^\W\d]", text) for text in texts)


def env_options_of(run: Run, env_id: str, given: dict[str, Any], flag: str = "--env-option") -> dict[str, Any]:
    """The run's options, under those given. Another back end gets only those that every env takes."""
    if env_id.rpartition("/")[0] == run.env_id.rpartition("/")[0]:
        unconfirmed = {name: value for name, value in run.env_options.items() if name not in given}
        if name := next((name for name, value in unconfirmed.items() if _chooses_code(name, value)), None):
            raise ValueError(
                f"This run sets {name} to {json.dumps(run.env_options[name])}, and a run "
                f"folder may not choose what code runs. If you trust it, repeat it with {flag} {name}=..."
            )
        return run.env_options | given
    kept = {name: value for name, value in run.env_options.items() if name in ("frame_skip", "max_episode_steps")}
    if dropped := sorted(set(run.env_options) - set(kept)):
        warnings.warn(f"The run's options {dropped} are not passed to {env_id}. See --env-option.", stacklevel=1)
    return kept | given


def evaluation_of(run: Run, env_id: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """The run's `eval_env` and `eval_env_options`, under those given."""
    stored_id, options = run.reporting.get("eval_env"), run.reporting.get("eval_env_options", {})
    run = run._replace(env_id=stored_id or "", env_options=options if env_id in (None, stored_id) else {})
    env_id = env_id or (stored_id and env_id_of(run, None, "with --eval-env"))
    return {"eval_env": env_id, "eval_env_options": env_options_of(run, run.env_id, given, "--eval-env-option")}


@contextlib.contextmanager
def hinting_imports(run: Run | None, imported: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        missing = [name for name in (run.metadata.get("imports", ()) if run else ()) if name not in imported]
        if not (missing and run and repr(run.env_id.rpartition("/")[2]) in str(error)):
            raise
        flags = " ".join(f"--import {shlex.quote(str(name))}" for name in missing)
        raise ValueError(
            f"{run.env_id} is unknown here. It was trained with {flags}: if you trust it, add that."
        ) from None
