"""What runs and sweeps share as they resume: how a stored run differs from the one asked for, and its state."""

import contextlib
import math
import warnings
from pathlib import Path
from typing import Any

import fenv

from ..agent import Agent
from ..settings import default_settings, from_json, settings_of
from . import identity, migrations
from .checkpoints import Checkpoint
from .config import RunConfig
from .identity import EDITED, SIMULATOR_CODE, Differences

_LEAST_EPISODES = 8  # for their deviation to say anything


def with_saved_settings(agent: Agent, stored: RunConfig) -> Agent:
    """An automatic setting keeps the value that the run gave it, whatever today's rule would."""
    fixed = [name for name, one in settings_of(type(agent)).items() if not (one.may_change or one.is_code)]
    automatic = {name: stored.settings.get(name) for name in fixed if getattr(agent, name) is None}
    return agent.replace(**from_json(automatic, {}))


def differences(stored: RunConfig, given: RunConfig, agent_class: type[Agent]) -> Differences:
    """The former and the present value of all that differs."""

    def facts(run: RunConfig) -> dict[str, Any]:
        # The spaces tell whether a mask is used.
        options = {name: x for name, x in run.env_options.items() if name != "action_mask" or x not in ("auto", False)}
        env = {"env": run.env_id, "env_options": options} if given.env_id and stored.env_id else {}
        spaces = {"observation_space": run.observation_space, "action_space": run.action_space}
        return {"agent": run.agent, **env, "seed": run.seed, **spaces, **default_settings(agent_class), **run.settings}

    before, after = facts(stored), facts(given)
    (old_module, _, old_name), (module, _, name) = stored.agent.rpartition(":"), given.agent.rpartition(":")
    is_same_script = old_name == name and "__main__" in (old_module, module)  # run once, and imported once
    if is_same_script or (stored.may_be_a_subclass and agent_class.presets == stored.agent):
        before["agent"] = after["agent"]
    if migrations.is_automatic_buffer(after) and before.get("buffer_size", 0) is None:
        before["buffer_size"] = after["buffer_size"]
    changed = {name: (before[name], value) for name, value in after.items() if value != before[name]}
    deeper = stored.training_differences(given)
    if "env" in changed or "env_options" in changed:  # which account for the env's values, and those that code holds
        deeper = {name: pair for name, pair in deeper.items() if not name.startswith(("env.", SIMULATOR_CODE))}
    return changed if "env" in changed or "agent" in changed else deeper | changed


def with_kept_defaults(given: RunConfig, stored: RunConfig) -> RunConfig:
    """The words that began an older run did not have the options that its migration spelt out."""
    kept = {name: value for name, value in stored.env_options.items() if name in stored.kept_defaults}
    return given._replace(env_options=kept | given.env_options)


def refuse(folder: Path, changed: Differences, why: str = "") -> None:
    """Code that was edited is named only where no setting accounts for it."""
    told = [
        f"{name} was {old!r:.200}, and is now {new!r:.200}" for name, (old, new) in changed.items() if old != EDITED[0]
    ]
    if changed:
        raise ValueError(
            f"Cannot resume {folder}: {why}{'; '.join(told) or ', '.join(changed) + ' changed'}. Undo that to go on, "
            "or train into a new folder, or delete this one. With init_from, a new run starts from its weights."
        )


def with_teachers_of(checkpoint: Checkpoint | None, stored: RunConfig) -> RunConfig:
    """A teacher is part of the state, so the checkpoint knows it even where an older config does not."""
    teachers = {}
    for name in stored.settings:
        weights = checkpoint and identity.weights_in(checkpoint.arrays, f"state.{name}.params.")
        if weights and stored.settings[name] == {"code": "Actor"}:
            teachers[name] = {"weights": weights} | stored.teachers.get(name, {})
    return stored._replace(teachers=stored.teachers | teachers)


def is_in_doubt(env: fenv.Env, stored: RunConfig, given: RunConfig) -> bool:
    """Whether an edit could have gone unseen. A native env's trace shows all, but only under the same libraries."""
    if env.device is not None:
        return not env.has_curriculum
    return bool(given.env_identity.source) and given.env_identity.setup != stored.env_identity.setup


def check_score(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    """A trained policy reaches what a few random steps do not, such as a goal. Chance and rounding may move a score."""
    old, new = before.get("eval_return_mean"), now["eval_return_mean"]
    if old is None or min(before["eval_episodes"], now["eval_episodes"]) < _LEAST_EPISODES:
        return
    error = math.hypot(*(one["eval_return_std"] / math.sqrt(one["eval_episodes"]) for one in (before, now)))
    if abs(new - old) > 4 * error + 0.02 * max(abs(old), abs(new)):
        refuse(folder, {"the score of its policy": (round(old, 3), round(new, 3))}, "the env has changed, since ")


def storable(state: Any, env_is_pure: bool) -> Any:
    return state if env_is_pure else state.replace(rollout=None, episodes=None)


def restored(checkpoint: Checkpoint, name: str, fresh: Any, env_is_pure: bool) -> tuple[Any, tuple[str, ...]]:
    """The state stored under `name`, and the fields that it lacks, which must be made anew."""
    has_buffer = any(key.startswith(f"{name}.buffer") for key in checkpoint.arrays)  # a sweep's best has none
    missing = ("buffer",) if fresh.buffer is not None and not has_buffer else ()
    envs = {"rollout": None, "episodes": None}
    if env_is_pure:
        with contextlib.suppress(ValueError):  # it holds none, or new options have changed their state's layout
            template = {key: getattr(fresh, key) for key in envs}
            envs = migrations.with_current_robots(checkpoint, name, template).read(name, template)
    state = checkpoint.read(name, fresh.replace(**dict.fromkeys((*envs, *missing))))
    if envs["rollout"] is None:
        reason = "A simulator cannot be stored, so the simulator"
        reason = "The checkpoint holds no envs like these, so they" if env_is_pure else reason
        warnings.warn(
            f"{reason} restarted with new episodes: the result will differ from an unbroken run's.", stacklevel=2
        )
    return state.replace(**envs), missing + (() if envs["rollout"] else tuple(envs))
