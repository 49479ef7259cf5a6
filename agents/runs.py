"""Run folders. docs/training.md describes the format; reading one never runs code from it."""

import csv
import dataclasses
import importlib.metadata
import json
import math
import os
import platform
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fenv

from .actor import Actor
from .ppo import PPO, TrainState

FORMAT_VERSION = 1
_VERSIONED = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "gymnasium", "envpool", "mani_skill", "torch")


@dataclasses.dataclass(frozen=True)
class Run:
    """What config.json holds."""

    env_id: str
    env_options: dict[str, Any]
    seed: int
    ppo: PPO
    observation_space: fenv.spaces.Space
    action_space: fenv.spaces.Space


def check_free(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise FileExistsError(f"{folder} already exists and is not an empty folder. Choose another --out.")


def create(folder: Path | None, run: Run) -> Path:
    """Claim `folder`, or the first free name under runs/, and write the settings there."""
    folder = _new_default_folder(run) if folder is None else folder
    check_free(folder)
    folder.mkdir(parents=True, exist_ok=True)
    settings = {field.name: getattr(run.ppo, field.name) for field in dataclasses.fields(run.ppo)}  # type: ignore[arg-type]
    config = {
        "format_version": FORMAT_VERSION,
        "env_id": run.env_id,
        "env_options": run.env_options,
        "seed": run.seed,
        "ppo": {name: "inf" if value == math.inf else value for name, value in settings.items()},
        "observation_space": run.observation_space.to_json(),
        "action_space": run.action_space.to_json(),
        "versions": {"fenv": fenv.__version__, "python": platform.python_version(), **_versions()},
    }
    with (folder / "config.json").open("x", encoding="utf-8") as file:  # "x": of two racing runs, one fails
        file.write(json.dumps(config, indent=2) + "\n")
    return folder


def _new_default_folder(run: Run) -> Path:
    stem, attempt = f"{re.sub(r'[^A-Za-z0-9_-]+', '-', run.env_id)}-seed{run.seed}", 1
    Path("runs").mkdir(exist_ok=True)
    while True:
        folder = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            attempt += 1


def _versions() -> dict[str, str]:
    versions = {}
    for package in _VERSIONED:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def read(folder: Path) -> Run:
    path = folder / "config.json"
    if not path.is_file():
        raise FileNotFoundError(f"{folder} has no config.json. Give a folder that `fenv train` wrote.")
    try:
        config = json.loads(path.read_bytes())
        if config["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"its format_version is {config['format_version']!r}, and this fenv reads {FORMAT_VERSION}. "
                "Upgrade fenv"
            )
        settings: dict[str, Any] = {
            name: math.inf if value == "inf" else value for name, value in config["ppo"].items()
        }
        ppo = PPO(**settings)
        spaces = (fenv.spaces.from_json(config[name]) for name in ("observation_space", "action_space"))
        return Run(str(config["env_id"]), dict(config["env_options"]), int(config["seed"]), ppo, *spaces)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"Cannot read {path}: {reason}.") from error


def append_metrics(folder: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """A value that does not exist, such as a return before any episode has ended, is an empty cell."""
    with (folder / "metrics.csv").open("a", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        if file.tell() == 0:
            writer.writeheader()
        writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.7g}"
    return value


def write_summary(folder: Path, summary: Mapping[str, Any]) -> None:
    strict = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in summary.items()}
    (folder / "summary.json").write_text(json.dumps(strict, indent=2) + "\n", encoding="utf-8")


def _by_name(tree: Any) -> dict[str, Any]:
    """A flat dict of a pytree's leaves, under names such as `actor.params.log_std`."""
    named = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in named}


def _checkpoints(folder: Path) -> list[Path]:
    """The complete checkpoints, oldest first. One that is still being written has a longer name."""
    return sorted((p for p in folder.glob("checkpoints/*") if p.name.isdecimal()), key=lambda p: int(p.name))


def save_checkpoint(folder: Path, state: TrainState, env_steps: int) -> None:
    """Store all that was learnt, then drop the older checkpoint. The envs' own state is not stored."""
    import orbax.checkpoint as ocp  # slow to import

    learnt = _by_name(state.replace(rollout=None, episodes=None, key=jax.random.key_data(state.key)))
    arrays = {name: np.asarray(leaf) for name, leaf in learnt.items() if leaf.size}  # Orbax refuses empty arrays
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save((folder / "checkpoints" / str(env_steps)).absolute(), arrays)
    for older in _checkpoints(folder)[:-1]:
        shutil.rmtree(older)


def load_policy(run_dir: str | os.PathLike, deterministic: bool = True) -> fenv.Policy:
    """The policy of a run's newest checkpoint, with its normaliser. The env's simulator is not needed."""
    import orbax.checkpoint as ocp

    folder = Path(run_dir).expanduser()
    run = read(folder)
    if not (checkpoints := _checkpoints(folder)):
        raise FileNotFoundError(f"{folder} has no checkpoint: its training stopped before the first was saved.")
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            stored = checkpointer.restore(checkpoints[-1].absolute())
    except Exception as error:
        raise ValueError(f"Cannot read {checkpoints[-1]}, which is damaged or incomplete: {error}") from error

    layout = run.observation_space, run.action_space, run.ppo.hidden_sizes, run.ppo.activation
    expected = jax.eval_shape(lambda: Actor.untrained(jax.random.key(0), *layout))
    leaves = []
    for name, leaf in _by_name({"actor": expected}).items():
        array = stored.get(name) if leaf.size else np.zeros(leaf.shape)
        if array is None or np.shape(array) != leaf.shape:
            found = "is missing" if array is None else f"has shape {np.shape(array)}"
            raise ValueError(f"In {checkpoints[-1]}, {name} {found}, but config.json implies {leaf.shape}.")
        leaves.append(jnp.asarray(array, leaf.dtype))
    return jax.tree.unflatten(jax.tree.structure(expected), leaves).replace(deterministic=deterministic)
