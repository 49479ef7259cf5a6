"""`fenv play`, which follows a run that is still training."""

import contextlib
import dataclasses
import threading
import time
import warnings
from pathlib import Path

import fenv

from ..storage import checkpoints, envs, runs
from ..storage.history import steps_trained
from ..training.scoring import evaluation_key
from ..waiting import saying
from .replay import Replaying

_POLL_SECONDS = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Play(Replaying):
    host: str = "127.0.0.1"
    """The address to listen on. Whoever can reach it can watch and steer."""
    port: int = 8080
    """The first port to try."""

    def run(self) -> None:
        with self.opened(1) as (made, seed):
            with saying("Waiting for the run's first checkpoint"):
                while self.named.step is None and not self.newest():
                    time.sleep(_POLL_SECONDS)
            follower = _Follower(self, made.env)
            env, policy, _ = follower.latest
            if self.named.step in (None, "best"):
                threading.Thread(target=follower.follow, name="fenv-follow", daemon=True).start()
            with contextlib.ExitStack() as stack:
                stack.enter_context(saying("Compiling"))

                def latest() -> tuple[fenv.Env, fenv.Policy, str]:
                    stack.close()
                    return follower.latest

                fenv.play(env, policy, evaluation_key(seed), host=self.host, port=self.port, latest=latest)

    def newest(self) -> list[Path]:
        return checkpoints.finished(self.named.folder / (runs.BEST if self.named.step else runs.CHECKPOINTS))[-1:]


class _Follower:
    """Loading takes longer than a step, so it has a thread of its own."""

    def __init__(self, command: Play, env: fenv.Env):
        self._command = command
        self._env = env
        self._load()

    def follow(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            try:
                if self._command.newest() != self._seen:
                    self._load()
            except (OSError, ValueError) as error:
                warnings.warn(f"Keeping the policy that is playing. {error}", stacklevel=1)

    def _load(self) -> None:
        command, env = self._command, self._env
        self._seen = command.newest()
        run = runs.read(command.named.folder)
        checkpoint = command.named.checkpoint(run)
        policy = command.policy_in(run, checkpoint, not command.stochastic)
        has_own_env = command.env is None and not command.env_option
        if run.as_scored().curriculum and command.named.step is None and has_own_env:
            env = envs.at_level(env, checkpoint)
        steps = steps_trained(checkpoint, run)
        self.latest = env, policy, f"{command.named.folder.resolve().name}, after {steps:,} steps"
