"""The videos of `record_every`. All show the same episodes, so that they differ only in the policy."""

import tempfile
from pathlib import Path

import fenv

from .scoring import evaluation_key

_SECONDS = 15  # of drawing


def check_recordable(env: fenv.Env, policy: fenv.Policy) -> None:
    """Now, rather than hours into training."""
    with tempfile.TemporaryDirectory() as folder:
        fenv.run(fenv.record, env, policy, evaluation_key(0), Path(folder, "trial.mp4"), max_steps=1)


def record_policy(env: fenv.Env, policy: fenv.Policy, seed: int, path: Path) -> Path:
    return fenv.run(fenv.record, env, policy, evaluation_key(seed), path, max_seconds=_SECONDS).path
