"""`fit`: all that `fenv train` does, as one call."""

import contextlib
import dataclasses
import json
import math
import os
import time
import warnings
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

import fenv

from ..agent import Agent, with_envs_of, without_envs
from ..checks import check_count, import_extra
from ..storage import checkpoints, folders, resuming, runs
from ..storage.checkpoints import Checkpoint
from ..storage.files import without_nan
from ..storage.metrics import read_rows
from ..storage.transfer import Source
from .arguments import also_taking_ppo, announce, check_seconds, identify
from .curriculum import Curriculum
from .running import RunLoop
from .scoring import MAX_EPISODES, MAX_SEED, check_spaces
from .trainer import Trainer, training_mesh


@dataclasses.dataclass(frozen=True)
class Fit:
    """A finished run. `summary` is what summary.json holds."""

    folder: Path
    policy: fenv.Policy = dataclasses.field(repr=False)
    state: Any = dataclasses.field(repr=False)
    summary: dict[str, Any]


@also_taking_ppo
def fit(
    agent: Agent,
    env: fenv.Env | str,
    out: str | os.PathLike | None = None,
    *,
    seed: int = 0,
    resume: bool = False,
    init_from: str | os.PathLike | None = None,
    env_options: Mapping[str, Any] | None = None,
    eval_every: int | None = None,
    eval_episodes: int = 100,
    eval_env: fenv.Env | str | None = None,
    eval_env_options: Mapping[str, Any] | None = None,
    checkpoint_seconds: float = 60.0,
    tensorboard: bool = False,
    callback: Callable[[dict[str, Any]], object] | None = None,
    curriculum: Callable[[fenv.Env, dict[str, Any]], fenv.Env | None] | None = None,
    curriculum_every: int | None = None,
    progress: bool = True,
    data_parallel: bool = False,
    metadata: Mapping[str, Any] | None = None,
) -> Fit:
    """Train with progress, logs and checkpoints, evaluate, and leave a run folder.

    Args:
        agent: The algorithm and its settings.
        env: An env, or an id for `fenv.make`. The folder records an id, so that `fenv eval` can rebuild the env.
        out: A new or empty folder. By default, a new one under runs/.
        seed: Decides the networks, the episodes and the actions.
        resume: Resume the run in `out`, or without `out` the newest with these same settings. If there is none, start.
        init_from: A run folder whose weights and normalisers a new run starts from.
        env_options: With an id, keywords for `fenv.make`.
        eval_every: Env steps between evaluations. The policy with the best mean return is kept.
        eval_episodes: Episodes of each evaluation, the final one included.
        eval_env: An env or an id to evaluate in. By default `env`, whose episodes then restart if it is a simulator.
        eval_env_options: Keywords for making that env. If it has `env`'s id, they are added to `env_options`.
        checkpoint_seconds: The time between checkpoints.
        tensorboard: Also log to the folder's tensorboard/.
        callback: Called with each row of metrics.csv, as a dict without missing values. It may raise `StopTraining`.
        curriculum: Called with the env and a row that covers the episodes since its last call. It returns the env to go
            on with, such as `env.replace(gravity=5.0)`, or changes a simulator with `env.call` or `env.set_attr`.
        curriculum_every: Env steps between its calls, rounded to whole updates. By default a hundredth of the run.
        progress: Say what is trained and where, and show a progress bar.
        data_parallel: Split `num_envs` over all devices, those of other `jax.distributed` processes included.
        metadata: Anything to keep in config.json.
    """
    started, (env_id, options) = time.monotonic(), identify(agent, env, env_options)
    seed = check_count("seed", seed, most=MAX_SEED, least=0)
    eval_id, eval_options = identify(agent, eval_env or env, eval_env_options)
    reporting: dict[str, Any] = {
        "eval_every": check_count("eval_every", eval_every, most=2**53, least=0) if eval_every else None,
        "eval_episodes": check_count("eval_episodes", eval_episodes, most=MAX_EPISODES),
        "eval_env": eval_env if isinstance(eval_env, str) else None,
        "eval_env_options": runs.as_json(eval_options),
        "checkpoint_seconds": check_seconds(checkpoint_seconds),
        "tensorboard": bool(tensorboard and import_extra("tensorboardX", "tensorboard")),
    }
    if not (curriculum is None or callable(curriculum)):
        raise TypeError(f"curriculum is {curriculum!r}, but must be a function of the env and a row of metrics.")
    if curriculum_every is not None:
        curriculum_every = check_count("curriculum_every", curriculum_every, most=2**53)
    metadata = {**(metadata or {}), **({"curriculum": True} if curriculum else {})}
    folder = None if out is None else Path(out).expanduser()
    stored = runs.read(folder) if resume and folder and runs.exists(folder) else None
    if folder and not stored:
        folders.check_free(folder)
    if init_from is not None and folder and Path(init_from).expanduser().resolve() == folder.resolve():
        raise ValueError(f"init_from and out are both {folder}. Give a new folder, or resume without init_from.")
    if init_from is not None and not stored:
        source = Source.read(Path(init_from).expanduser().resolve())
        origin = {"run": str(source.folder), "env_steps": source.checkpoint.env_steps}
        agent, metadata = agent.transferring(source.has), metadata | {"init_from": origin}

    with contextlib.ExitStack() as stack:
        # Whatever can be wrong with the settings shows here, before anything is written.
        trainer = _trainer(stack, resuming.inheriting(agent, stored) if stored else agent, env, options, data_parallel)
        agent, env = trainer.agent, trainer.env
        run = runs.Run.of(agent, env, trainer.shapes, env_id, options, seed, metadata)._replace(reporting=reporting)
        if eval_id and (eval_env or eval_options or (eval_every and env.has_curriculum)):
            size = min(reporting["eval_episodes"], agent.batch_shape(env)[1])
            eval_env = stack.enter_context(fenv.make(eval_id, num_envs=size, **run.evaluation_options(options)))
        assert not isinstance(eval_env, str)
        _check_evaluation(env, eval_env, eval_every)

        folder, run, state, checkpoint = _open(stack, trainer, run, folder, resume)
        levels = None
        if curriculum:
            steps = curriculum_every or agent.total_steps / 100
            levels = Curriculum(
                curriculum, max(1, round(steps / math.prod(agent.batch_shape(env)))), env, folder.resolve()
            )
            if checkpoint:
                trainer = dataclasses.replace(trainer, env=levels.resume(checkpoint, read_rows(folder)))
                state = trainer.restart(state) if not env.is_pure else state  # so that no episode starts at level 0
        del checkpoint
        env_steps, progress = (
            int(state.update_count) * math.prod(agent.batch_shape(env)),
            progress and trainer.is_primary,
        )
        start = f"Resuming {folder} at step {env_steps:,}" if env_steps else f"Training into {folder}"
        if int(state.update_count) >= agent.num_updates(env):
            start += ". It has no steps left: to train again after an edit, use a new folder."
        announce(start, run, env, jax.eval_shape(agent.policy, trainer.shapes), progress)
        setting_up, loop = time.monotonic() - started, RunLoop(trainer, run, folder, state, eval_env, levels)
        scores = loop.finish(callback, progress)

        summary = {"env_id": run.env_id, "env_steps": loop.done * loop.batch, **scores, "eval_env_id": eval_id}
        summary["eval_env_options"] = run.evaluation_options(run.env_options) if eval_id else {}
        summary |= {"stopped_early": loop.done < loop.total, "seconds": round(setting_up + loop.seconds, 1)}
        if trainer.is_primary:
            runs.write_summary(folder, summary)
        return Fit(folder, loop.policy, trainer.gathered(loop.state), without_nan(summary))


def _trainer(stack: contextlib.ExitStack, agent: Agent, env: Any, options: dict, data_parallel: bool) -> Trainer:
    mesh = training_mesh(data_parallel)
    devices = mesh.size if mesh else 1
    if isinstance(env, str):
        agent = agent.replace(num_envs=agent.num_envs or agent.default_num_envs)
        env = stack.enter_context(fenv.make(env, num_envs=max(1, (agent.num_envs or 0) // devices), **options))
    per_simulator = env.unwrapped.num_envs
    if mesh and per_simulator and jax.local_device_count() > 1:
        raise ValueError(
            f"This process has {jax.local_device_count()} devices, but a simulator serves one. "
            "Start one process for each device: see docs/devices.md."
        )
    num_envs = agent.num_envs or (per_simulator * devices if per_simulator else env.num_envs or agent.default_num_envs)
    return Trainer(agent.replace(num_envs=num_envs).resolve(env), env, mesh)


def _check_evaluation(env: fenv.Env, eval_env: fenv.Env | None, eval_every: int | None) -> None:
    if eval_env is not None:
        check_spaces(eval_env, env, "The evaluation env's")
    if eval_every and env.has_curriculum and (eval_env or env).unwrapped is env.unwrapped:
        raise ValueError(
            "This task has a curriculum, which evaluating in the training simulator would change. "
            "Leave eval_every out, or give a second simulator as eval_env."
        )


def _open(
    stack: contextlib.ExitStack, trainer: Trainer, run: runs.Run, folder: Path | None, resume: bool
) -> tuple[Path, runs.Run, Any, Checkpoint | None]:
    """The folder, held for writing, with the run as it now records it, the state to start from, and its source."""
    stem, kind = f"{run.env_id or type(trainer.env.unwrapped).__name__}-seed{run.seed}", type(trainer.agent)
    if resume and folder is None:
        folder = folders.latest_default(stem, lambda one: resuming.is_same(runs.read(one), run, kind))
    checkpoint, stored, is_new = None, None, not (resume and folder and runs.exists(folder))
    if folder and not is_new:
        if trainer.is_primary:
            stack.enter_context(folders.writing(folder, is_new))
        run, checkpoint = resuming.continued(folder, stored := runs.read(folder), run, kind)
    state = _first_state(trainer, run, checkpoint)
    if not trainer.is_primary:
        return folder or folders.latest_default(stem) or Path("runs"), run, state, checkpoint
    folder = folder or folders.claim_default(stem)
    if is_new:
        stack.enter_context(folders.writing(folder, is_new))
    runs.write_config(folder, run)
    checkpoints.set_aside_after(folder / runs.CHECKPOINTS, checkpoint.env_steps if checkpoint else 0)
    if int(state.update_count) < trainer.agent.num_updates(trainer.env):
        (folder / "summary.json").unlink(missing_ok=True)  # it would describe an earlier policy
    elif stored and (unused := sorted(set(resuming.differences(stored, run, kind)) - {"total_steps"})):
        warnings.warn(
            f"{folder} has no steps left, so nothing is trained with the new {', '.join(unused)}. "
            "Raise total_steps, or train into a new folder.",
            stacklevel=1,
        )
    return folder, run, state, checkpoint


def _first_state(trainer: Trainer, run: runs.Run, checkpoint: Checkpoint | None) -> Any:
    digest = zlib.crc32(json.dumps([run.settings, run.seed, checkpoint and checkpoint.env_steps]).encode()) >> 1
    if trainer.largest(digest, -digest) != [digest, -digest]:
        raise ValueError(
            "The processes differ in their settings, their seed or the checkpoint that they see. "
            "Give all the same arguments, and resume from a folder that they share."
        )
    if checkpoint is not None:
        state, missing = resuming.restored(checkpoint, "state", trainer.shapes, trainer.env.is_pure)
        return trainer.restart(trainer.spread(state), missing) if missing else trainer.spread(state)
    if "init_from" not in run.metadata:
        return trainer.init(run.seed)
    (source := Source.read(Path(run.metadata["init_from"]["run"]))).check_fits(run)
    state = trainer.init(run.seed)
    return with_envs_of(state, trainer.spread(source.transferred(trainer.agent, trainer.gathered(without_envs(state)))))
