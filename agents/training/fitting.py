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

from ..agent import DEFAULT_NUM_ENVS, Agent
from ..checks import check_count, import_extra
from ..networks.actor import actor_in
from ..networks.observations import parts_of
from ..storage import checkpoints, folders, resuming, runs
from ..storage.checkpoints import Checkpoint
from ..storage.files import without_nan
from .arguments import also_taking_ppo, check_seconds, identify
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
    env_options: Mapping[str, Any] | None = None,
    eval_every: int | None = None,
    eval_episodes: int = 100,
    eval_env: fenv.Env | str | None = None,
    eval_env_options: Mapping[str, Any] | None = None,
    checkpoint_seconds: float = 60.0,
    tensorboard: bool = False,
    callback: Callable[[dict[str, Any]], object] | None = None,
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
        env_options: With an id, keywords for `fenv.make`.
        eval_every: Env steps between evaluations. The policy with the best mean return is kept.
        eval_episodes: Episodes of each evaluation, the final one included.
        eval_env: An env or an id to evaluate in. By default `env`, whose episodes then restart if it is a simulator.
        eval_env_options: Keywords for making that env. If it has `env`'s id, they are added to `env_options`.
        checkpoint_seconds: The time between checkpoints.
        tensorboard: Also log to the folder's tensorboard/.
        callback: Called with each row of metrics.csv, as a dict without missing values. It may raise `StopTraining`.
        progress: Say what is trained and where, and show a progress bar.
        data_parallel: Split `num_envs` over all devices, those of other `jax.distributed` processes included.
        metadata: Anything to keep in config.json.
    """
    started, (env_id, options) = time.monotonic(), identify(agent, env, env_options)
    seed = check_count("seed", seed, most=MAX_SEED, least=0)
    eval_id, eval_options = identify(agent, eval_env or env, eval_env_options)
    reporting = {
        "eval_every": check_count("eval_every", eval_every, most=2**53, least=0) if eval_every else None,
        "eval_episodes": check_count("eval_episodes", eval_episodes, most=MAX_EPISODES),
        "eval_env": eval_env if isinstance(eval_env, str) else None,
        "eval_env_options": eval_options,
        "checkpoint_seconds": check_seconds(checkpoint_seconds),
        "tensorboard": bool(tensorboard and import_extra("tensorboardX", "tensorboard")),
    }
    stem = f"{env_id or type(env.unwrapped).__name__}-seed{seed}"  # type: ignore[union-attr]
    folder = None if out is None else Path(out).expanduser()
    stored = runs.read(folder) if resume and folder and runs.exists(folder) else None
    if folder and not stored:
        folders.check_free(folder)

    with contextlib.ExitStack() as stack:
        # Whatever can be wrong with the settings shows here, before anything is written.
        trainer = _trainer(stack, resuming.inheriting(agent, stored) if stored else agent, env, options, data_parallel)
        agent, env, shapes = trainer.agent, trainer.env, trainer.shapes()
        policy = jax.eval_shape(agent.policy, shapes)
        run = runs.Run.of(agent, env, policy, env_id, options, seed)._replace(
            reporting=reporting, metadata=dict(metadata or {})
        )
        if eval_id and (eval_env or eval_options):
            size = min(reporting["eval_episodes"], agent.num_envs)
            eval_env = stack.enter_context(fenv.make(eval_id, num_envs=size, **run.evaluation_options(options)))
        assert not isinstance(eval_env, str)
        _check_evaluation(env, eval_env, eval_every)

        if resume and out is None:
            folder = folders.latest_default(
                stem, lambda one: not resuming.differences(runs.read(one), run, type(agent))
            )
            stored = folder and runs.read(folder)
        checkpoint = None
        if folder and stored:
            stack.enter_context(
                folders.writing(folder, is_new=False) if trainer.is_primary else contextlib.nullcontext()
            )
            run, checkpoint = resuming.continued(folder, stored, run, type(agent))
        state, env_steps = _first_state(trainer, run, shapes, checkpoint), checkpoint.env_steps if checkpoint else 0
        if trainer.is_primary:
            folder = folder or folders.claim_default(stem)
            stack.enter_context(contextlib.nullcontext() if stored else folders.writing(folder, is_new=True))
            runs.write_config(folder, run)
            checkpoints.set_aside_after(folder / runs.CHECKPOINTS, env_steps)
            if int(state.update_count) < agent.num_updates(env):
                (folder / "summary.json").unlink(missing_ok=True)  # it would describe an earlier policy
        folder = folder or folders.latest_default(stem) or Path("runs")
        start = f"Resuming {folder} at step {env_steps:,}" if stored else f"Training into {folder}"
        lines, progress = [start, *describe(run, env, policy)], progress and trainer.is_primary
        print(*lines, sep="\n", file=sys.stderr) if progress else None

        setting_up, loop = time.monotonic() - started, RunLoop(trainer, run, folder, state, eval_env)
        scores = loop.finish(callback, progress)
        summary = {"env_id": run.env_id, "env_steps": loop.done * loop.batch, **scores}
        summary |= {
            "eval_env_id": eval_id,
            "eval_env_options": run.evaluation_options(run.env_options) if eval_id else {},
        }
        summary |= {"stopped_early": loop.done < loop.total, "seconds": round(setting_up + loop.seconds, 1)}
        if trainer.is_primary:
            runs.write_summary(folder, summary)
        return Fit(folder, loop.policy, trainer.gathered(loop.state), without_nan(summary))


def describe(run: runs.Run, env: fenv.Env, policy: Any) -> list[str]:
    """What a user should know before training starts."""
    lines = [fenv.describe_devices(env)]
    lines += [f"Settings: {source}"] if (source := run.metadata.get("preset")) else []
    lines += [f"Not carried over: {'; '.join(missing)}"] if (missing := run.metadata.get("not_carried_over")) else []
    if (actor := actor_in(policy)) and (
        unread := {one.name for one in parts_of(env.observation_space)} - {*actor.normalizers}
    ):
        lines.append(f"No network reads {sorted(unread)}. See actor_keys and critic_keys.")
    return lines


def _trainer(stack: contextlib.ExitStack, agent: Agent, env: Any, options: dict, data_parallel: bool) -> Trainer:
    mesh = training_mesh(data_parallel)
    devices = mesh.size if mesh else 1
    if isinstance(env, str):
        agent = agent.replace(num_envs=agent.num_envs or DEFAULT_NUM_ENVS)
        env = stack.enter_context(fenv.make(env, num_envs=max(1, (agent.num_envs or 0) // devices), **options))
    per_simulator = env.unwrapped.num_envs
    if mesh and per_simulator and jax.local_device_count() > 1:
        raise ValueError(
            f"This process has {jax.local_device_count()} devices, but a simulator serves one. "
            "Start one process for each device: see docs/scaling.md."
        )
    num_envs = agent.num_envs or (per_simulator * devices if per_simulator else env.num_envs or DEFAULT_NUM_ENVS)
    return Trainer(agent.replace(num_envs=num_envs).resolve(env), env, mesh)


def _check_evaluation(env: fenv.Env, eval_env: fenv.Env | None, eval_every: int | None) -> None:
    if eval_env is not None:
        check_spaces(eval_env, env, "The evaluation env's")
    if eval_every and env.has_curriculum and (eval_env or env).unwrapped is env.unwrapped:
        raise ValueError(
            "This task has a curriculum, which evaluating in the training simulator would change. "
            "Leave eval_every out, or give a second simulator as eval_env."
        )


def _first_state(trainer: Trainer, run: runs.Run, shapes: Any, checkpoint: Checkpoint | None) -> Any:
    digest = zlib.crc32(json.dumps([run.config()["settings"], run.seed, checkpoint and checkpoint.env_steps]).encode())
    if trainer.largest(digest >> 1, -(digest >> 1)) != [digest >> 1, -(digest >> 1)]:
        raise ValueError(
            "The processes differ in their settings, their seed or the checkpoint that they see. "
            "Give all the same arguments, and resume from a folder that they share."
        )
    if checkpoint is None:
        return trainer.init(run.seed)
    state = trainer.spread(resuming.restored(checkpoint, "state", shapes, trainer.env.is_pure))
    return trainer.restart(state) if state.rollout is None else state
