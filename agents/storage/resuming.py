"""Going on with a stored run: what may change, and what is restored."""

import contextlib
import dataclasses
import warnings
from pathlib import Path

from ..ppo import TrainState
from . import checkpoints, runs
from .checkpoints import Checkpoint
from .runs import Run

# The rest set a shape, or the meaning of something in the checkpoint.
_MAY_CHANGE = {
    *("total_steps", "num_epochs", "num_minibatches", "sequence_length", "learning_rate", "anneal_learning_rate"),
    *("adaptive_kl", "gamma", "gae_lambda", "clip_range", "entropy_coef", "value_coef", "max_grad_norm", "target_kl"),
    "bootstrap_terminations",
}


def continued(folder: Path, stored: Run, given: Run, env_steps: int) -> Run:
    """`given`, with a record of how it differs from `stored`. A difference that cannot be resumed is refused."""

    def facts(run: Run) -> dict:
        spaces = {"observation_space": run.observation_space, "action_space": run.action_space}
        return {"env": run.env_id, "seed": run.seed, **spaces, **run.settings(), "env_options": run.env_options}

    if not (given.env_id and stored.env_id):  # an env built by hand is known only by its spaces
        given = dataclasses.replace(given, env_id=stored.env_id, env_options=stored.env_options)
    before, after = facts(stored), facts(given)
    changed = {name: value for name, value in before.items() if value != after[name]}
    if refused := [name for name in changed if name not in {*_MAY_CHANGE, "env_options"}]:
        differences = "; ".join(f"{name} was {before[name]!r}, and is now {after[name]!r}" for name in refused)
        raise ValueError(f"Cannot resume {folder}: {differences}. Keep the former, or train into a new folder.")
    record = [{"env_steps": env_steps, "former": changed}] if changed else []
    return dataclasses.replace(given, changes=(*stored.changes, *record))


def restored(checkpoint: Checkpoint, fresh: TrainState, env_is_pure: bool) -> tuple[TrainState, bool]:
    """The stored state, and whether its envs are the stored ones too. If not, they are those of `fresh`."""
    state = checkpoints.from_arrays(checkpoint, runs.learnt(fresh))
    if env_is_pure:
        with contextlib.suppress(ValueError):  # it holds none, or new options have changed their state's layout
            return checkpoints.from_arrays(checkpoint, fresh), True
    reason = (
        "The checkpoint holds no envs like these, so they"
        if env_is_pure
        else "A simulator cannot be stored, so the simulator"
    )
    warnings.warn(f"{reason} restarted with new episodes: the result will differ from an unbroken run's.", stacklevel=2)
    return state.replace(rollout=fresh.rollout, episodes=fresh.episodes), False
