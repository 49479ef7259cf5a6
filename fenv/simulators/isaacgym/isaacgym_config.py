"""IsaacGymEnvs' Hydra configs. This runs under Isaac Gym's Python; as a script, it writes a task's train config."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_SHARED_PART = re.compile("(Factory|IndustReal)(Base|Env)")


@contextlib.contextmanager
def composed(task: str, *overrides: str) -> Iterator[Any]:
    """The task's config. Hydra is live inside, since the Factory and IndustReal tasks compose more as they start."""
    importlib.import_module("isaacgym")  # it refuses to load after torch
    import hydra
    import isaacgymenvs

    folder = Path(isaacgymenvs.__file__).resolve().parent / "cfg"
    if _SHARED_PART.match(task):
        raise ValueError(
            f"{task} is a part that several configs of IsaacGymEnvs share. Their tasks have Task in the name."
        )
    tasks = sorted(path.stem for path in folder.glob("task/*.yaml") if not _SHARED_PART.match(path.stem))
    if task not in tasks:
        raise ValueError(
            f"IsaacGymEnvs has no task {task!r}. The closest are {difflib.get_close_matches(task, tasks, 3, 0)}."
        )
    without_train = [] if (folder / "train" / f"{task}PPO.yaml").exists() else ["~train"]
    with hydra.initialize_config_dir(config_dir=str(folder), version_base="1.1"):
        yield hydra.compose(config_name="config", overrides=[f"task={task}", *without_train, *overrides])


def _train_config(task: str) -> dict[str, Any]:
    with composed(task) as config:
        from omegaconf import OmegaConf

        if "train" not in config:
            return {}
        return {"config": OmegaConf.to_container(config.train, resolve=True), "num_envs": config.task.env.numEnvs}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(_train_config(sys.argv[1])))  # Isaac Gym prints to the standard output
