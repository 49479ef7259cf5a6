"""A stored run's env. A folder is data: it may decide the env's values, but never what code runs."""

import contextlib
import importlib
import json
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

import fenv

from . import checkpoints, identity, migrations, runs
from .config import RunConfig, stored_options
from .credentials import HIDDEN, without_credentials
from .env_values import as_stored, fields_of, is_close, with_fields
from .history import RunAt

LEVEL = "curriculum"  # the item of a checkpoint that holds the leaves which a curriculum has changed
# The workers' interpreter; and Isaac's launcher and config, which can name extensions, and scenes that hold scripts.
_CHOOSE_CODE = ("python", "launch", "cfg")


def load_env(
    run_dir: str | os.PathLike, env: str | None = None, *, num_envs: int | None = None, **options: Any
) -> fenv.Env:
    """The env that a run was scored in, as `fenv eval` builds it.

    Its fields have the run's values, whatever their defaults are now, and a native env is at its curriculum's level.
    A warning names any of its code that has changed since.

    Args:
        run_dir: A run folder. "RUN@STEP" gives the same env.
        env: Another id. By default, the run's own.
        num_envs: The batch. By default, the run's own.
        **options: Keywords for `fenv.make`, on top of the run's own.
    """
    named = RunAt.parse(run_dir)
    named.check(runs.read(named.folder))
    return opened(named.folder, env, num_envs, options).env


class Opened(NamedTuple):
    env: fenv.Env
    env_id: str
    options: dict[str, Any]
    changed: list[str]


def opened(folder: Path, env_id: str | None, num_envs: int | None, options: dict[str, Any]) -> Opened:
    run = runs.read(folder).as_scored()
    is_named, env_id = env_id is not None, env_id_of(run, env_id, "with --env, or as env=")
    options = env_options_of(run, env_id, options)
    env = _made(run, env_id, num_envs or run.settings.get("num_envs"), options)
    if env_id != run.env_id:
        return Opened(env, env_id, stored_options(options), [])
    with contextlib.ExitStack() as stack:
        stack.enter_context(env)
        # Runs of older formats were always played at the first level.
        if run.curriculum and env.device is not None and run.env_identity.setup and not is_named:
            raise ValueError(
                f"{folder} ended at its curriculum's last level, which a folder cannot hold for a simulator. "
                f"Name the env to play in, with the options of the level that you want: --env {env_id}, or env=."
            )
        level = runs.newest_checkpoint(folder / runs.CHECKPOINTS, run) if run.curriculum else None
        env, former, _ = remade(env, run, options, level)
        now = identity.of_env(former, run.policy) if former and run.env_identity.setup else None
        changed = list(run.env_identity.differences(now)) if now else []
        if changed:
            warnings.warn(f"Since {folder} was trained, these have changed: {', '.join(changed)}.", stacklevel=3)
        stack.pop_all()
    return Opened(env, env_id, stored_options(options), changed)


def drawing_options(env_id: str) -> dict[str, Any]:
    """What these simulators must be told as they are built, if they are to draw."""
    if env_id.startswith("gymnasium/") and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")  # its MuJoCo tasks take this from no option, and would need a display
    return {"render_mode": "rgb_array"} if env_id.startswith(("gymnasium/", "envpool/")) else {}


def _made(run: RunConfig, env_id: str, num_envs: int | None, options: dict[str, Any]) -> fenv.Env:
    env = fenv.make(env_id, num_envs=num_envs, **options)
    return migrations.former_env(env) if run.idles_at_first else env


class Remade(NamedTuple):
    """`former` is the run's own env in today's code, if it can be had. `drift` is what the options left different."""

    env: fenv.Env
    former: fenv.Env | None
    drift: identity.Differences


def remade(env: fenv.Env, run: RunConfig, options: dict[str, Any], level: checkpoints.Checkpoint | None) -> Remade:
    """Give `env`, which was made with `options`, the run's values, except those that other options have changed."""
    asked = {name for name, value in stored_options(options).items() if run.env_options.get(name, ...) != value}
    if asked and (env.device is not None or any(_chooses_code(*pair) for pair in run.env_options.items())):
        return Remade(env, None, {})
    hidden = {name: options[name] for name, value in run.env_options.items() if HIDDEN in json.dumps(value)}
    today = _made(run, run.env_id, env.num_envs, run.env_options | hidden) if asked else env
    defaults, given = fields_of(today), as_stored(fields_of(env))
    plain = as_stored(defaults)
    drift = identity.differing(run.env_identity.values, without_credentials(plain))
    former = with_fields(today, {name: old for name, (old, _) in drift.items() if not isinstance(old, dict)})
    free = {name for name in given if is_close(given[name], plain.get(name)) and not asked & {*name.split(".")[1:]}}
    wanted = fields_of(at_level(former, level) if level else former)
    env = with_fields(env, {name: wanted[name] for name in free & wanted.keys() if wanted[name] is not defaults[name]})
    return Remade(env, former, {f"env.{name}": drift[name] for name in free & drift.keys()})


def at_level(env: fenv.Env, checkpoint: checkpoints.Checkpoint) -> fenv.Env:
    leaves = checkpoints.by_name({LEVEL: env})
    level = {name: array for name, array in checkpoint.arrays.items() if name.startswith(f"{LEVEL}.")}
    if unused := [name for name in level if name not in leaves]:
        raise ValueError(
            f"{checkpoint.path} holds the level {', '.join(unused)}, but the env has no such field now. "
            "Use the fields and the wrappers that the run had, or start a new run from it with init_from."
        )
    return jax.tree.unflatten(jax.tree.structure(env), (leaves | level).values())


def env_id_of(run: RunConfig, given: str | None, how: str) -> str:
    if given is not None:
        return given
    if not run.env_id:
        raise ValueError(f"This run's env was built in Python, so the folder cannot rebuild it. Give an id {how}.")
    if ":" in run.env_id:
        raise ValueError(
            f"This run's env id, {run.env_id!r}, imports a module, and a run folder may not choose what is "
            f"imported. If you trust it, repeat the id {how}."
        )
    return run.env_id


def _chooses_code(name: str, value: Any) -> bool:
    """Simulators import what is written as module:name, wherever it stands in their options."""
    texts = [leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, str)]
    return name in _CHOOSE_CODE or any(re.search(r"[\w.]:[^\W\d]", text) for text in texts)


def env_options_of(run: RunConfig, env_id: str, given: dict[str, Any], flag: str = "--env-option") -> dict[str, Any]:
    """The run's options, under those given. Another back end gets only those that every env takes."""
    if env_id.rpartition("/")[0] == run.env_id.rpartition("/")[0]:
        unconfirmed = {name: value for name, value in run.env_options.items() if name not in given}
        if name := next((name for name, value in unconfirmed.items() if _chooses_code(name, value)), None):
            raise ValueError(
                f"This run sets {name} to {json.dumps(run.env_options[name])}, and a run folder may not choose what "
                f"code runs. If you trust it, repeat it with {flag} {name}=..., or among the options in Python."
            )
        if name := next((name for name, value in unconfirmed.items() if HIDDEN in json.dumps(value)), None):
            raise ValueError(
                f"This run's {name} looked like a credential, which a run folder does not hold. "
                f"Give it again with {flag} {name}=..., or among the options in Python."
            )
        return run.env_options | given
    kept = {name: value for name, value in run.env_options.items() if name in ("frame_skip", "max_episode_steps")}
    if dropped := sorted(run.env_options.keys() - kept.keys() - given.keys()):
        warnings.warn(f"The run's options {dropped} are not passed to {env_id}. See --env-option.", stacklevel=1)
    return kept | given


@contextlib.contextmanager
def importing(imported: Sequence[str], run: RunConfig | None) -> Iterator[None]:
    """Import the modules that register envs. If the env of a stored `run` is then unknown, say which it had."""
    for name in imported:
        importlib.import_module(name)
    try:
        yield
    except ValueError as error:
        missing = [name for name in (run.imports if run else ()) if name not in imported]
        if not (missing and run and repr(run.env_id.rpartition("/")[2]) in str(error)):
            raise
        flags = " ".join(f"--import {shlex.quote(str(name))}" for name in missing)
        raise ValueError(
            f"{run.env_id} is unknown here. It was trained with {flags}: if you trust it, add that."
        ) from None
