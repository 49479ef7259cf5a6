"""Going on with a stored run: what may change, and what is restored."""

import contextlib
import warnings
from pathlib import Path
from typing import Any

from ..agent import Agent
from ..settings import from_json, settings_of, to_json
from . import checkpoints, metrics, runs
from .checkpoints import Checkpoint
from .runs import Run


def inheriting(agent: Agent, stored: Run) -> Agent:
    """An automatic setting keeps the value that the run gave it, whatever today's rule would."""
    fixed = [name for name, one in settings_of(type(agent)).items() if not (one.may_change or one.is_code)]
    automatic = {name: stored.settings.get(name) for name in fixed if getattr(agent, name) is None}
    return agent.replace(**from_json(automatic, {}))


def differences(stored: Run, given: Run, agent_class: type[Agent]) -> dict[str, tuple[Any, Any]]:
    """The former and the present value of all that differs."""

    def facts(run: Run) -> dict[str, Any]:
        options = {name: value for name, value in run.env_options.items() if (name, value) != ("action_mask", "auto")}
        env = {"env": run.env_id, "env_options": options} if given.env_id and stored.env_id else {}
        spaces = {"observation_space": run.observation_space, "action_space": run.action_space}
        return {"agent": run.agent, **env, "seed": run.seed, **spaces, **defaults, **run.settings}

    defaults = {name: to_json(one.default) for name, one in settings_of(agent_class).items()}
    before, after = facts(stored), facts(given)
    (old_module, _, old_name), (module, _, name) = stored.agent.rpartition(":"), given.agent.rpartition(":")
    is_same_script = old_name == name and "__main__" in (old_module, module)  # run once, and imported once
    if is_same_script or (stored.metadata.get("may_be_a_subclass") and agent_class.presets == stored.agent):
        before["agent"] = after["agent"]
    return {name: (before[name], value) for name, value in after.items() if value != before[name]}


def is_same(stored: Run, given: Run, agent_class: type[Agent]) -> bool:
    """Whether the same command began both."""
    former = {"fingerprint": given.metadata["fingerprint"]} | stored.metadata  # older formats have none
    has_same_sources = all(
        former.get(name) == given.metadata.get(name) for name in ("init_from", "fingerprint", "curriculum")
    )
    return has_same_sources and not differences(stored, given, agent_class)


def refuse(folder: Path, changed: dict[str, tuple[Any, Any]]) -> None:
    if changed:
        told = "; ".join(f"{name} was {old!r:.200}, and is now {new!r:.200}" for name, (old, new) in changed.items())
        raise ValueError(f"Cannot resume {folder}: {told}. Keep the former, or train into a new folder.")


def continued(folder: Path, stored: Run, given: Run, agent_class: type[Agent]) -> tuple[Run, Checkpoint | None]:
    """`given` with a record of how it differs from `stored`, and the checkpoint to go on from."""
    changed, settings = differences(stored, given, agent_class), settings_of(agent_class)
    allowed = {
        "env_options",
        *(name for name, one in settings.items() if one.may_change or name not in stored.settings),
    }
    refuse(folder, {name: pair for name, pair in changed.items() if name not in allowed})
    if stored.metadata.get("curriculum") and not given.metadata.get("curriculum"):
        raise ValueError(
            f"Cannot resume {folder}: it was trained with a curriculum, which a folder cannot hold. Give it to fit."
        )
    checkpoint = runs.newest_checkpoint(folder / runs.CHECKPOINTS, stored.observation_space)
    # A run's first update is saved at once.
    if checkpoint is None and (len(metrics.read_rows(folder)) > 1 or (folder / "summary.json").exists()):
        raise FileNotFoundError(f"Cannot resume {folder}: it has results, but no checkpoint. Train into a new folder.")
    if not given.env_id:  # an env built by hand is known only by its spaces
        given = given._replace(env_id=stored.env_id, env_options=stored.env_options)
    record = {"env_steps": checkpoint.env_steps if checkpoint else 0, "former": {k: v[0] for k, v in changed.items()}}
    metadata = {
        name: value for name, value in stored.metadata.items() if name not in ("may_be_a_subclass", "diverged")
    } | given.metadata
    return given._replace(changes=[*stored.changes, *[record] * bool(changed)], metadata=metadata), checkpoint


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
