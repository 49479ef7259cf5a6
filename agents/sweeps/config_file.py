"""The winner's settings, as a file for `fenv train --config`."""

import json
from collections.abc import Container
from typing import Any

import jax
import tomli_w

from ..registry import NO_PRESET
from ..settings import from_json
from ..storage.config import RunConfig
from ..storage.credentials import HIDDEN

CONFIG = "best.toml"


def as_config(run: RunConfig, varied: Container[str]) -> str:
    """It has every setting, since another machine may have another preset. The `varied` come first."""
    settings = run.settings | {name: one["run"] for name, one in run.teachers.items() if "run" in one}
    plain = from_json({name: x for name, x in settings.items() if not (x is None or isinstance(x, dict))}, {})
    options = {name: value for name, value in run.env_options.items() if _can_be_written(value)}
    task = {"env": run.env_id, "agent": run.agent, "preset": NO_PRESET, "import": list(run.imports)}
    missing = [name for name, value in settings.items() if isinstance(value, dict)]
    missing += sorted(run.env_options.keys() - options.keys()) + ["the env"] * (not run.env_id)
    tables = [
        {name: value for name, value in task.items() if value},
        {name: value for name, value in plain.items() if name in varied},
        {name: value for name, value in plain.items() if name not in varied},
        {"env_options": options} if options else {},
    ]
    note = f"# This file cannot hold {json.dumps(missing)}. Give them on the command line.\n" * bool(missing)
    return note + "\n".join(tomli_w.dumps(table) for table in tables if table)


def _can_be_written(value: Any) -> bool:
    """TOML has no None."""
    return None not in jax.tree.leaves(value, lambda node: node is None) and HIDDEN not in json.dumps(value)
