"""Run folders. docs/runs.md describes the format; reading one never runs code from it."""

from pathlib import Path
from typing import Any

from ..agent import Agent
from . import checkpoints, migrations
from .checkpoints import Checkpoint
from .config import RunConfig
from .files import read_json, write_json

CHECKPOINTS, BEST, HISTORY, VIDEOS, SUMMARY = "checkpoints", "best", "history", "videos", "summary.json"


def exists(folder: Path) -> bool:
    return (folder / "config.json").is_file()


def read(folder: Path) -> RunConfig:
    if not exists(folder):
        raise FileNotFoundError(f"{folder} has no config.json. Give a folder that `fenv train` wrote.")
    return read_json(folder / "config.json", RunConfig.from_config)


def write_config(folder: Path, run: RunConfig) -> None:
    write_json(folder / "config.json", run.config())


def read_summary(folder: Path) -> dict[str, Any]:
    """Empty while the run is unfinished."""
    return read_json(folder / SUMMARY, dict) if (folder / SUMMARY).is_file() else {}


def checkpoint_arrays(agent: Agent, state: Any) -> checkpoints.Arrays:
    """The policy is an item of its own, so that it loads without its agent."""
    return checkpoints.to_arrays({"state": state, "policy": agent.policy(state)})


def newest_checkpoint(folder: Path, run: RunConfig, with_buffer: bool = False) -> Checkpoint | None:
    """In today's format. Only resuming needs the replay buffer."""
    checkpoint = checkpoints.newest(folder, with_buffer)
    return checkpoint and migrations.current_checkpoint(checkpoint, run.observation_space)
