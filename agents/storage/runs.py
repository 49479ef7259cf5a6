"""Run folders. docs/runs.md describes the format; reading one never runs code from it."""

import importlib.metadata
import json
import platform
import re
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np

import fenv
from fenv.spaces import Space

from ..agent import Agent
from ..networks.actor import Actor
from ..registry import default_env_options, name_of
from ..settings import settings_of, to_json
from . import checkpoints, migrations
from .checkpoints import Checkpoint
from .files import read_json, without_nan, write_json

FORMAT_VERSION = 3
REPORTING = ("eval_every", "eval_episodes", "eval_env", "eval_env_options", "checkpoint_seconds", "tensorboard")
CHECKPOINTS, BEST = "checkpoints", "best"
_SPACES = ("observation_space", "action_space")
_VERSIONED = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "gymnasium", "envpool", "mani_skill", "torch")


class Run(NamedTuple):
    """What config.json holds. Settings are plain data, in which code is only a name."""

    env_id: str  # empty if the env was built by hand
    env_options: dict[str, Any]
    seed: int
    agent: str
    settings: dict[str, Any]
    policy: dict[str, Any] | None  # the keywords of `Actor.create`, if the policy is one, and whether it `explores`
    observation_space: Space
    action_space: Space
    reporting: dict[str, Any]  # keywords of `fit`
    metadata: dict[str, Any]
    changes: list[dict[str, Any]]  # for each resume that changed a setting, the env steps by then and the former values

    @classmethod
    def of(cls, agent: Agent, env: fenv.Env, state: Any, env_id: str, options: dict, seed: int, metadata: Any) -> Self:
        """Only the shapes of `state` matter. The number of workers belongs to the machine, not to the run."""
        settings = {name: to_json(getattr(agent, name)) for name in settings_of(type(agent))}
        greedy, exploring = jax.eval_shape(lambda state: (agent.policy(state), agent.policy(state, False)), state)
        policy = {name: to_json(value) for name, value in greedy.config().items()} if type(greedy) is Actor else None
        policy = policy and policy | {"explores": type(exploring) is Actor}
        options = as_json({name: value for name, value in options.items() if name != "num_workers"})
        metadata = as_json(metadata) | {"fingerprint": _fingerprint(agent, None if env_id else env)}
        metadata |= {"description": description_of(env)}
        has_code = any(isinstance(value, dict) for value in settings.values())
        metadata |= {} if env_id else {"env_fingerprint": _checksum(env)}
        metadata |= {"code_fingerprint": _fingerprint(agent, None)} if has_code else {}
        spaces = env.observation_space, env.action_space
        return cls(env_id, options, seed, name_of(type(agent)), settings, policy, *spaces, {}, metadata, [])

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        if (version := config["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"its format_version is {version!r}, and this fenv reads to {FORMAT_VERSION}. Upgrade fenv"
            )
        config = {"reporting": {}, "changes": []} | migrations.current_config(config)
        config |= {name: fenv.spaces.from_json(config[name]) for name in _SPACES}
        config["reporting"] = {name: value for name, value in config["reporting"].items() if name in REPORTING}
        kinds = {"env_id": str, "env_options": dict, "seed": int, "agent": str, "settings": dict, "metadata": dict}
        return cls(*(kinds.get(name, lambda value: value)(config[name]) for name in cls._fields))

    def evaluation_options(self, env_options: dict[str, Any]) -> dict[str, Any]:
        """Another id gets none of the training env's options, except that a Python env's mask is part of its space."""
        if (eval_id := self.reporting.get("eval_env")) not in (None, self.env_id):
            kept = {"action_mask"} if default_env_options(eval_id) else set()
            env_options = {name: env_options[name] for name in kept & env_options.keys()}
        return env_options | self.reporting.get("eval_env_options", {})

    def description(self) -> dict[str, Any]:
        """What an export says about the task."""
        env = {"env_id": self.env_id, "env_options": self.env_options} if self.env_id else {}
        return env | dict(self.metadata.get("description", {}))

    def config(self) -> dict[str, Any]:
        installed = {name: one.version for name in _VERSIONED for one in importlib.metadata.distributions(name=name)}
        versions = {"fenv": fenv.__version__, "python": platform.python_version(), **installed}
        spaces = {name: getattr(self, name).to_json() for name in _SPACES}
        return {"format_version": FORMAT_VERSION, **self._asdict(), **spaces, "versions": versions}


def description_of(env: fenv.Env) -> dict[str, Any]:
    """Training does not depend on it, and an env may have a `describe` that means something else."""
    try:
        return json.loads(json.dumps(dict(fenv.run(env.describe)), default=lambda value: np.asarray(value).tolist()))
    except Exception as error:
        warnings.warn(f"An export will not describe this env, since describe() raised {error!r}.", stacklevel=1)
        return {}


def _fingerprint(agent: Agent, env: fenv.Env | None) -> int:
    """Tells apart what a folder cannot record: envs built by hand, and code that has the same name."""
    code = jax.tree.leaves([getattr(agent, name) for name, one in settings_of(type(agent)).items() if one.is_code])
    bodies = [(one.__code__.co_code, one.__code__.co_consts) for one in code if hasattr(one, "__code__")]
    return _checksum((env, code, bodies))


def _checksum(value: Any) -> int:
    return zlib.crc32(re.sub(r"0x\w+|handle_number=\d+", "", repr(value)).encode())


def as_json(options: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(dict(options or {})))
    except TypeError as error:
        raise TypeError(f"env_options are stored as JSON, but: {error}. Build the env, and pass that.") from None


def exists(folder: Path) -> bool:
    return (folder / "config.json").is_file()


def read(folder: Path) -> Run:
    if not exists(folder):
        raise FileNotFoundError(f"{folder} has no config.json. Give a folder that `fenv train` wrote.")
    return read_json(folder / "config.json", Run.from_config)


def write_config(folder: Path, run: Run) -> None:
    write_json(folder / "config.json", run.config())


def write_summary(folder: Path, summary: Mapping[str, Any]) -> None:
    write_json(folder / "summary.json", without_nan(summary))


def checkpoint_arrays(agent: Agent, state: Any) -> checkpoints.Arrays:
    """The policy is an item of its own, so that it loads without its agent."""
    return checkpoints.to_arrays({"state": state, "policy": agent.policy(state)})


def newest_checkpoint(folder: Path, observation_space: Space) -> Checkpoint | None:
    checkpoint = checkpoints.newest(folder)
    return checkpoint and migrations.current_checkpoint(checkpoint, observation_space)
