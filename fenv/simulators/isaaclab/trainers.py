"""The trainer config that an Isaac Lab task registers beside its own."""

import contextlib
import importlib.util
import sys
import types
from collections.abc import Iterator
from typing import Any

from ..trainers import TrainerConfig
from .launch import import_tasks, is_version_3, preset_keywords
from .options import IsaacOptions

_LIBRARIES = ("rsl_rl", "rl_games")


def trainer_config(name: str, /, **keywords: Any) -> TrainerConfig | None:
    """The task's rsl_rl config, or else its rl_games config, or None."""
    options = IsaacOptions.among(keywords)
    task, device = import_tasks(name, options)
    for library in _LIBRARIES:
        if (key := f"{library}_cfg_entry_point") not in importlib.import_module("gymnasium").spec(task).kwargs:
            continue
        try:
            with _tensordict_or_placeholder():
                env_config, config = _load(task, key, options)
        except ModuleNotFoundError as error:
            # Other settings would make the same command train differently wherever a package is missing.
            raise ModuleNotFoundError(
                f"The {library} config of {task} cannot be read: {error}. Install that, or borrow another task's "
                "settings, as with --preset isaaclab/Isaac-Cartpole.",
                name=error.name,
            ) from error
        config = config if isinstance(config, dict) else config.to_dict()
        return TrainerConfig(library, config, env_config.scene.num_envs, device.partition(":")[0])
    return None


def _load(task: str, key: str, options: IsaacOptions) -> tuple[Any, Any]:
    utils = importlib.import_module("isaaclab_tasks.utils")
    if is_version_3():  # either config may be a set of presets
        return utils.resolve_task_config(task, key, **preset_keywords(options))
    return utils.parse_env_cfg(task), utils.load_cfg_from_registry(task, key)


@contextlib.contextmanager
def _tensordict_or_placeholder() -> Iterator[None]:
    """The cartpole's and ANYmal's configs import tensordict, which comes with rsl_rl, for code that only it calls."""
    if importlib.util.find_spec("tensordict"):
        yield
        return
    sys.modules["tensordict"] = placeholder = types.ModuleType("tensordict")
    vars(placeholder)["TensorDict"] = dict
    try:
        yield
    finally:
        del sys.modules["tensordict"]
