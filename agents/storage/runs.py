"""Run folders. docs/runs.md describes the format; reading one never runs code from it."""

import contextlib
import dataclasses
import importlib.metadata
import itertools
import json
import math
import os
import platform
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import fenv

from ..policy.networks import Module
from ..ppo import PPO, TrainState
from ..ppo.settings import ENCODERS
from . import checkpoints, migrations
from .checkpoints import Checkpoint
from .files import without_nan, write_json

FORMAT_VERSION = 2
REPORTING = ("eval_every", "eval_episodes", "checkpoint_seconds", "tensorboard")
CHECKPOINTS, BEST = "checkpoints", "best"
_VERSIONED = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "gymnasium", "envpool", "mani_skill", "torch")


@dataclasses.dataclass(frozen=True)
class Run:
    """What config.json holds.

    Attributes:
        env_id: Empty if the env was built by hand.
        encoders: By setting, the class names of the user's own modules. They are never imported.
        reporting: How the run is evaluated, saved and logged, as keywords of `fit`.
        changes: For each resume that changed a setting, the env steps by then and the former values.
    """

    env_id: str
    env_options: dict[str, Any]
    seed: int
    ppo: PPO
    observation_space: fenv.spaces.Space
    action_space: fenv.spaces.Space
    encoders: dict[str, str] = dataclasses.field(default_factory=dict)
    reporting: dict[str, Any] = dataclasses.field(default_factory=dict)
    changes: tuple[dict[str, Any], ...] = ()

    def settings(self) -> dict[str, Any]:
        """As plain data, with the keys spelt out, so that later defaults cannot change what the run means."""
        roles = self.ppo.roles(self.observation_space, self.action_space)
        images = [part.name for part in roles.parts if part.is_image]
        keys = {"actor_keys": roles.actor, "critic_keys": roles.critic, "image_keys": images, "mask_keys": roles.mask}
        settings = vars(self.ppo) | keys | {name: self.encoders.get(name) for name in ENCODERS}
        own = {name: type(module).__name__ for name in ENCODERS if (module := getattr(self.ppo, name)) is not None}
        return {field.name: plain((settings | own)[field.name]) for field in dataclasses.fields(PPO)}  # type: ignore[arg-type]


def plain(value: Any) -> Any:
    """A setting as JSON holds it."""
    value = list(value) if isinstance(value, tuple) else value
    value = np.asarray(value).tolist() if isinstance(value, np.generic | np.ndarray | jax.Array) else value
    return "inf" if value == math.inf else value


def check_free(folder: Path, marker: str = "config.json") -> None:
    # A draft is all that a kill during the very first write leaves.
    if folder.exists() and not (folder.is_dir() and all(path.suffix == ".draft" for path in folder.iterdir())):
        resume = ", or add --resume to go on with it" if (folder / marker).exists() else ""
        raise FileExistsError(f"{folder} already exists and is not an empty folder. Choose another --out{resume}.")


def _default_folders(stem: str) -> Iterator[Path]:
    stem = re.sub(r"[^A-Za-z0-9_-]+", "-", stem)
    return (Path("runs", stem if attempt == 1 else f"{stem}-{attempt}") for attempt in itertools.count(1))


def latest_default_folder(stem: str) -> Path:
    return [next(_default_folders(stem)), *itertools.takewhile(Path.exists, _default_folders(stem))][-1]


def next_default_folder(stem: str) -> Path:
    return next(itertools.filterfalse(os.path.lexists, _default_folders(stem)))


def claim_default_folder(stem: str) -> Path:
    """Runs that start together each get their own."""
    while True:
        with contextlib.suppress(FileExistsError):
            (folder := next_default_folder(stem)).mkdir(parents=True)
            return folder


def config_of(run: Run) -> dict[str, Any]:
    try:
        json.dumps(run.env_options)
    except TypeError as error:
        raise TypeError(f"env_options are stored as JSON, but: {error}. Build the env, and pass that.") from None
    return {
        "format_version": FORMAT_VERSION,
        "env_id": run.env_id,
        "env_options": run.env_options,
        "seed": run.seed,
        "ppo": run.settings(),
        "reporting": run.reporting,
        "changes": list(run.changes),
        "observation_space": run.observation_space.to_json(),
        "action_space": run.action_space.to_json(),
        "versions": {"fenv": fenv.__version__, "python": platform.python_version(), **_versions()},
    }


def write_config(folder: Path, run: Run) -> None:
    write_json(folder / "config.json", config_of(run))


def _versions() -> dict[str, str]:
    versions = {}
    for package in _VERSIONED:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def exists(folder: Path) -> bool:
    return (folder / "config.json").is_file()


def read(folder: Path) -> Run:
    path = folder / "config.json"
    if not exists(folder):
        raise FileNotFoundError(f"{folder} has no config.json. Give a folder that `fenv train` wrote.")
    try:
        return run_from(json.loads(path.read_bytes()))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"Cannot read {path}: {reason}.") from error


def run_from(config: Mapping[str, Any]) -> Run:
    if (version := config["format_version"]) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"its format_version is {version!r}, and this fenv reads up to {FORMAT_VERSION}. Upgrade fenv")
    observed, acted = (fenv.spaces.from_json(config[name]) for name in ("observation_space", "action_space"))
    settings: dict[str, Any] = {name: math.inf if value == "inf" else value for name, value in config["ppo"].items()}
    encoders = {name: str(label) for name in ENCODERS if (label := settings.pop(name, None))}
    ppo = PPO(**migrations.current_settings(settings, version, observed))
    env = str(config["env_id"]), dict(config["env_options"])
    reporting = {name: value for name, value in config.get("reporting", {}).items() if name in REPORTING}
    return Run(*env, int(config["seed"]), ppo, observed, acted, encoders, reporting, tuple(config.get("changes", ())))


def write_summary(folder: Path, summary: Mapping[str, Any]) -> None:
    write_json(folder / "summary.json", without_nan(summary))


def learnt(state: TrainState) -> TrainState:
    """`state` without its envs, for where they cannot be stored."""
    return state.replace(rollout=None, episodes=None)


def save_checkpoint(folder: Path, state: TrainState, env_steps: int) -> None:
    checkpoints.save(folder / CHECKPOINTS, env_steps, checkpoints.to_arrays(state))


def newest_checkpoint(folder: Path, run: Run, shelf: str = CHECKPOINTS) -> Checkpoint | None:
    checkpoint = checkpoints.newest(folder / shelf)
    return checkpoint and migrations.current_checkpoint(checkpoint, run.observation_space)


def load_policy(
    run_dir: str | os.PathLike, deterministic: bool = True, *, best: bool = False, actor_encoder: Module | None = None
) -> fenv.Policy:
    """The policy of a run's newest checkpoint, with its normaliser. The env's simulator is not needed.

    Args:
        run_dir: A run folder.
        deterministic: Take the likeliest action, rather than sampling.
        best: Take the policy that scored best in the periodic evaluations.
        actor_encoder: The module that the run was trained with, if that was your own.
    """
    folder = Path(run_dir).expanduser()
    run = read(folder)
    if (name := run.encoders.get("actor_encoder")) and actor_encoder is None:
        raise ValueError(
            f"This run's actor has an encoder of its own, {name!r}, and a run folder holds no code. "
            "Give it again: actor_encoder=... in Python, or --actor-encoder MODULE:CLASS."
        )
    checkpoint = newest_checkpoint(folder, run, BEST if best else CHECKPOINTS)
    if checkpoint is None and best:
        raise FileNotFoundError(f"{folder} has no best policy: that is kept only by training with --eval-every.")
    if checkpoint is None:
        raise FileNotFoundError(f"{folder} has no checkpoint: its training stopped before the first was saved.")
    settings, spaces = run.ppo.replace(actor_encoder=actor_encoder), (run.observation_space, run.action_space)
    template = jax.eval_shape(lambda: {"actor": settings.untrained_actor(jax.random.key(0), *spaces)})
    return checkpoints.from_arrays(checkpoint, template)["actor"].replace(deterministic=deterministic)


def default_stem(env_name: str, seed: int) -> str:
    return f"{env_name}-seed{seed}"


def choose_folder(out: str | os.PathLike | None, stem: str, resume: bool) -> Path | None:
    """None stands for a new folder under runs/, to be claimed once all else is known to be right."""
    if out is not None:
        return Path(out).expanduser()
    return latest_default_folder(stem) if resume else None
