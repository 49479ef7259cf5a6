"""Going on with a stored run: what may change, and what is restored."""

import contextlib
import math
import warnings
from pathlib import Path
from typing import Any

import fenv

from ..agent import Agent
from ..settings import from_json, settings_of, to_json
from . import checkpoints, identity, metrics, migrations, runs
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
        return {"agent": run.agent, **env, "seed": run.seed, **spaces, **defaults, **run.settings}

    defaults = {name: to_json(one.default) for name, one in settings_of(agent_class).items()}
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


def is_same(stored: RunConfig, given: RunConfig, agent_class: type[Agent]) -> bool:
    """Whether the same command began both. Older formats do not say what a hand-built env was."""
    is_known = bool(stored.env_id or stored.env_identity.setup)
    kept = {name: value for name, value in stored.env_options.items() if name in stored.kept_defaults}
    return is_known and not differences(stored, given._replace(env_options=kept | given.env_options), agent_class)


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


def checkpoint_of(folder: Path, stored: RunConfig) -> Checkpoint | None:
    checkpoint = runs.newest_checkpoint(folder / runs.CHECKPOINTS, stored.observation_space)
    # A run's first update is saved at once.
    if checkpoint is None and (len(metrics.read_rows(folder)) > 1 or (folder / runs.SUMMARY).exists()):
        raise FileNotFoundError(f"Cannot resume {folder}: it has results, but no checkpoint. Train into a new folder.")
    return checkpoint


def with_teachers_of(checkpoint: Checkpoint | None, stored: RunConfig) -> RunConfig:
    """A teacher is part of the state, so the checkpoint knows it even where an older config does not."""
    names = [name for name, value in stored.settings.items() if value == {"code": "Actor"} and checkpoint]
    held = {name: identity.weights_in(checkpoint.arrays, f"state.{name}.params.") for name in names}  # type: ignore[union-attr]
    teachers = {name: {"weights": weights} | stored.teachers.get(name, {}) for name, weights in held.items() if weights}
    return stored._replace(teachers=stored.teachers | teachers)


def agent_identity(agent: Agent, env: fenv.Env, stored: RunConfig, given: RunConfig) -> identity.Identity:
    """Of today's code under the stored settings, since such a one as `num_epochs` changes the trace too."""
    free = [name for name, one in settings_of(type(agent)).items() if one.static and one.may_change and not one.is_code]
    former = {
        name: value
        for name in free
        if (value := stored.settings.get(name, given.settings[name])) != given.settings[name]
    }
    is_comparable = stored.agent_identity.setup == given.agent_identity.setup != ""
    if not (former and is_comparable):
        return given.agent_identity
    return identity.of_agent(agent.replace(**from_json(former, {})), env)


def check_changes(folder: Path, stored: RunConfig, given: RunConfig, agent_class: type[Agent]) -> Differences:
    """Refuse what may not change, and return the rest."""
    if stored.curriculum and not given.curriculum:
        raise ValueError(
            f"Cannot resume {folder}: it was trained with a curriculum, which a folder cannot hold. Give it to fit."
        )
    changed, settings = differences(stored, given, agent_class), settings_of(agent_class)
    allowed = {name for name, one in settings.items() if one.may_change or name not in stored.settings}
    allowed = (allowed | {"env_options", "curriculum"}) - {*stored.teachers}
    # In the user's own env, a value that no option changed was edited, as its code might have been.
    is_fenvs = not (given.env_identity.source or "task" not in given.env_identity.values or "env.task" in changed)
    is_upgraded = given.env_id and stored.env_identity.setup != given.env_identity.setup
    allowed |= {name for name in changed if name.startswith("env.") and (is_fenvs or is_upgraded)}
    refuse(folder, {name: pair for name, pair in changed.items() if name not in allowed})
    return changed


def continued(stored: RunConfig, given: RunConfig, changed: Differences, env_steps: int) -> RunConfig:
    """`given`, with the stored run's history and a record of how it differs."""
    if not given.env_id:
        given = given._replace(env_id=stored.env_id, env_options=stored.env_options)
    record = {"env_steps": env_steps, "former": {name: old for name, (old, _) in changed.items()}}
    return given._replace(
        changes=[*stored.changes, *[record] * bool(changed)],
        metadata=stored.metadata | given.metadata,
        teachers={name: stored.teachers.get(name, {}) | one for name, one in given.teachers.items()},
        init_from=stored.init_from,
        preset=stored.preset,
        kept_defaults=stored.kept_defaults,
        not_carried_over=stored.not_carried_over,
        imports=given.imports or stored.imports,
    )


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
            envs = checkpoints.from_arrays(checkpoint, {name: {key: getattr(fresh, key) for key in envs}})[name]
    state = checkpoints.from_arrays(checkpoint, {name: fresh.replace(**dict.fromkeys((*envs, *missing)))})[name]
    if envs["rollout"] is None:
        reason = "A simulator cannot be stored, so the simulator"
        reason = "The checkpoint holds no envs like these, so they" if env_is_pure else reason
        warnings.warn(
            f"{reason} restarted with new episodes: the result will differ from an unbroken run's.", stacklevel=2
        )
    return state.replace(**envs), missing + (() if envs["rollout"] else tuple(envs))
