"""What `fit` and `sweep` share as they start: checking their arguments, and saying what they will do."""

import sys
from typing import Any

import fenv

from ..networks.actor import actor_in
from ..networks.observations import parts_of
from ..storage.config import RunConfig


def announce(first_line: str, run: RunConfig, env: fenv.Env, policy: Any, is_shown: bool) -> None:
    """Say what a user should know before training starts. An unused GPU gets a warning in any case."""
    lines, actor = [first_line, fenv.describe_devices(env)], actor_in(policy)
    if run.preset:
        lines.append(f"Settings: {run.preset}")
    if run.not_carried_over:
        lines.append(f"Not carried over: {'; '.join(run.not_carried_over)}")
    if actor and (unread := {part.name for part in parts_of(env.observation_space)} - set(actor.normalizers)):
        lines.append(f"No network reads {sorted(unread)}. See actor_keys and critic_keys.")
    if is_shown:
        print(*lines, sep="\n", file=sys.stderr)
