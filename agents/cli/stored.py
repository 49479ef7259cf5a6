"""What a run folder may decide about its env. It is data, and must never choose what code runs."""

import json
import warnings
from typing import Any

from ..runs import Run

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


def env_options_of(run: Run, env_id: str, given: dict[str, Any]) -> dict[str, Any]:
    """The run's options, under those given. Another back end gets only those that every env takes."""
    if env_id.rpartition("/")[0] == run.env_id.rpartition("/")[0]:
        if unconfirmed := [name for name in _CHOOSE_CODE if name in run.env_options and name not in given]:
            raise ValueError(
                f"This run sets {unconfirmed[0]} to {json.dumps(run.env_options[unconfirmed[0]])}, and a run folder may not "
                f"choose what code runs. If you trust it, repeat it with --env-option {unconfirmed[0]}=..."
            )
        return run.env_options | given
    kept = {name: value for name, value in run.env_options.items() if name in ("frame_skip", "max_episode_steps")}
    if dropped := sorted(set(run.env_options) - set(kept)):
        warnings.warn(f"The run's options {dropped} are not passed to {env_id}. See --env-option.", stacklevel=1)
    return kept | given
