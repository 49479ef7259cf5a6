"""`fit`: all that `fenv train` does, as one call."""

import contextlib
import dataclasses
import json
import os
import sys
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

import fenv

from ..checks import check_count, import_extra
from ..ppo import PPO, TrainState
from ..ppo.settings import DEFAULT_NUM_ENVS
from ..storage import checkpoints, resuming, runs
from ..storage.files import locked, without_nan
from .loop import Plan, Training
from .scoring import MAX_EPISODES, MAX_SEED
from .trainer import Trainer, training_mesh


@dataclasses.dataclass(frozen=True)
class Fit:
    """A finished run. `summary` is what summary.json holds."""

    folder: Path
    policy: fenv.Policy
    state: TrainState = dataclasses.field(repr=False)
    summary: dict[str, Any]

    def __repr__(self) -> str:
        return f"Fit(folder={str(self.folder)!r}, summary={self.summary})"


def fit(
    ppo: PPO,
    env: fenv.Env | str,
    out: str | os.PathLike | None = None,
    *,
    seed: int = 0,
    resume: bool = False,
    env_options: Mapping[str, Any] | None = None,
    eval_every: int | None = None,
    eval_episodes: int = 100,
    eval_env: fenv.Env | None = None,
    checkpoint_seconds: float = 60.0,
    tensorboard: bool = False,
    callback: Callable[[dict[str, Any]], object] | None = None,
    progress: bool = True,
    data_parallel: bool = False,
) -> Fit:
    """Train with progress, logs and checkpoints, evaluate, and leave a run folder.

    Args:
        ppo: The settings.
        env: An env, or an id for `fenv.make`. The folder records an id, so that `fenv eval` can rebuild the env.
        out: A new or empty folder. By default, a new one under runs/.
        seed: Decides the networks, the episodes and the actions.
        resume: Go on with the run in `out`, if there is one.
        env_options: With an id, keywords for `fenv.make`.
        eval_every: Env steps between evaluations. The policy with the best mean return is kept.
        eval_episodes: Episodes of each evaluation, the final one included.
        eval_env: Where to evaluate. By default in `env`, whose episodes then restart if it is a simulator.
        checkpoint_seconds: The time between checkpoints.
        tensorboard: Also log to the folder's tensorboard/.
        callback: Called with each row of metrics.csv, as a dict without the missing values.
        progress: Show a progress bar.
        data_parallel: Split `num_envs` over all devices, those of other `jax.distributed` processes included.
    """
    started = time.monotonic()
    if not isinstance(ppo, PPO):
        raise TypeError(f"fit takes a PPO and then an env, but got {ppo!r} first.")
    plan = Plan(
        seed=check_count("seed", seed, most=MAX_SEED, least=0),
        eval_every=check_count("eval_every", eval_every, most=2**53, least=0) if eval_every else None,
        eval_episodes=check_count("eval_episodes", eval_episodes, most=MAX_EPISODES),
        eval_env=eval_env,
        checkpoint_seconds=check_seconds(checkpoint_seconds),
        tensorboard=bool(tensorboard and import_extra("tensorboardX", "tensorboard")),
        callback=callback,
        progress=progress,
    )
    env_id, options = identify(env, env_options)
    stem = runs.default_stem(env_id or type(env.unwrapped).__name__, plan.seed)  # type: ignore[union-attr]
    folder = runs.choose_folder(out, stem, resume)
    stored = runs.read(folder) if resume and folder and runs.exists(folder) else None
    if folder and not stored:
        runs.check_free(folder)

    with contextlib.ExitStack() as stack:
        trainer = _trainer(stack, ppo, env, options, data_parallel)
        spaces = trainer.env.observation_space, trainer.env.action_space
        reporting = {name: getattr(plan, name) for name in runs.REPORTING}
        run = runs.Run(env_id, recorded(options), plan.seed, trainer.ppo, *spaces, reporting=reporting)
        if stored and folder and trainer.leads:
            stack.enter_context(locked(folder))
        # Whatever can be wrong with the settings shows here, before anything is written.
        run, state, env_steps = _starting_point(trainer, run, folder, stored)
        if trainer.leads:
            folder = folder or runs.claim_default_folder(stem)
            if not stored:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(folder))
                runs.check_free(folder)
            _prepare(folder, run, env_steps, is_finished=int(state.update_count) >= run.ppo.num_updates(trainer.env))
        folder = folder or runs.latest_default_folder(stem)
        if progress and trainer.leads:
            print(f"Resuming {folder} at step {env_steps:,}" if stored else f"Training into {folder}", file=sys.stderr)

        setting_up = time.monotonic() - started
        training = Training(trainer, plan, folder, state, env_steps)
        scores = training.finish(title=run.env_id or stem)
        seconds = round(setting_up + training.seconds, 1)
        summary = {"env_id": run.env_id, "env_steps": training.env_steps, **scores, "seconds": seconds}
        if trainer.leads:
            runs.write_summary(folder, summary)
        return Fit(folder, training.policy, trainer.gathered(training.state), without_nan(summary))


def check_seconds(value: Any) -> float:
    if not (isinstance(value, int | float) and value >= 0):
        raise ValueError(f"checkpoint_seconds is {value!r}, but must be a number of at least 0.")
    return value


def identify(env: fenv.Env | str, env_options: Mapping[str, Any] | None) -> tuple[str, dict[str, Any]]:
    """The id, which is empty for an env built by hand, and the keywords for `fenv.make`."""
    if not isinstance(env, fenv.Env | str):
        raise TypeError(f"Expected a fenv.Env or an id such as 'CartPole-v1', got {env!r}.")
    if env_options and not isinstance(env, str):
        raise TypeError("env_options go to fenv.make, but this env is already made. Give its id, or leave them out.")
    if "num_envs" in (env_options or {}):
        raise ValueError("num_envs is not among env_options. Set it on the PPO.")
    return env if isinstance(env, str) else "", dict(env_options or {})


def recorded(env_options: Mapping[str, Any]) -> dict[str, Any]:
    """The number of workers belongs to the machine, not to the run."""
    return {name: value for name, value in env_options.items() if name != "num_workers"}


def _trainer(
    stack: contextlib.ExitStack, ppo: PPO, env: fenv.Env | str, options: dict[str, Any], data_parallel: bool
) -> Trainer:
    mesh = training_mesh(data_parallel)
    devices = mesh.size if mesh else 1
    if isinstance(env, str):
        ppo = ppo.replace(num_envs=ppo.num_envs or DEFAULT_NUM_ENVS)
        env = stack.enter_context(fenv.make(env, num_envs=max(1, (ppo.num_envs or 0) // devices), **options))
    per_simulator = env.unwrapped.num_envs
    if mesh and per_simulator and jax.local_device_count() > 1:
        raise ValueError(
            f"This process has {jax.local_device_count()} devices, but a simulator serves one. "
            "Start one process for each device: see docs/scaling.md."
        )
    num_envs = ppo.num_envs or (per_simulator * devices if per_simulator else env.num_envs or DEFAULT_NUM_ENVS)
    return Trainer(ppo.replace(num_envs=num_envs), env, mesh)


def _starting_point(
    trainer: Trainer, run: runs.Run, folder: Path | None, stored: runs.Run | None
) -> tuple[runs.Run, TrainState, int]:
    checkpoint = runs.newest_checkpoint(folder, stored) if folder and stored else None
    env_steps = checkpoint.env_steps if checkpoint else 0
    if folder and stored:
        run = resuming.continued(folder, stored, run, env_steps)
    config = runs.config_of(run)
    digest = zlib.crc32(json.dumps([config["ppo"], run.seed, env_steps]).encode()) >> 1
    if trainer.largest(digest, -digest) != [digest, -digest]:
        raise ValueError(
            "The processes differ in their settings, their seed or the checkpoint that they see. "
            "Give all the same arguments, and resume from a folder that they share."
        )

    state = trainer.init(run.seed)
    if checkpoint:
        state, is_exact = resuming.restored(checkpoint, trainer.gathered(state), trainer.env.is_pure)
        state = trainer.spread(state) if is_exact else trainer.restart(trainer.spread(state))
    trainer.check(state)
    return run, state, env_steps


def _prepare(folder: Path, run: runs.Run, env_steps: int, is_finished: bool) -> None:
    runs.write_config(folder, run)
    checkpoints.set_aside_after(folder / runs.CHECKPOINTS, env_steps)
    if not is_finished:
        (folder / "summary.json").unlink(missing_ok=True)  # it would describe an earlier policy
