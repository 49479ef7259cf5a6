"""`fit`: all that `fenv train` does, as one call."""

import contextlib
import dataclasses
import importlib
import json
import math
import os
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

import fenv

from ..agent import Agent, envs_in, without_envs
from ..checks import check_count
from ..storage import checkpoints, envs, folders, identity, resuming, runs
from ..storage.checkpoints import Checkpoint
from ..storage.config import RunConfig, description_of
from ..storage.files import read_json, without_nan
from ..storage.metrics import read_rows
from ..storage.transfer import Source
from .arguments import announce
from .curriculum import Curriculum, check_level, describe_curriculum, has_changed
from .evaluating import evaluator, reporting_of
from .merging import Start, merged
from .programs import Population
from .running import RunLoop
from .scoring import MAX_SEED
from .trainer import Trainer, training_mesh


@dataclasses.dataclass(frozen=True)
class Fit:
    """A finished run. `summary` is what summary.json holds."""

    folder: Path
    policy: fenv.Policy = dataclasses.field(repr=False)
    state: Any = dataclasses.field(repr=False)
    summary: dict[str, Any]


def fit(
    agent: Agent | type[Agent] | str | None = None,
    env: fenv.Env | str | None = None,
    out: str | os.PathLike | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    preset: str | None = None,
    seed: int | None = None,
    resume: bool = False,
    init_from: str | os.PathLike | None = None,
    env_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
    eval_every: int | None = None,
    eval_episodes: int | None = None,
    eval_env: fenv.Env | str | None = None,
    eval_env_options: Mapping[str, Any] | None = None,
    checkpoint_seconds: float | None = None,
    tensorboard: bool | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    curriculum: Callable[[fenv.Env, dict[str, Any]], fenv.Env | None] | None = None,
    curriculum_every: int | None = None,
    progress: bool = True,
    data_parallel: bool = False,
    metadata: Mapping[str, Any] | None = None,
) -> Fit:
    """Train with progress, logs and checkpoints, evaluate, and leave a run folder. `fenv train` is this call.

    When a run resumes, whatever is not given is as it was.

    Args:
        agent: The algorithm with its settings, such as `PPO(gamma=0.9)`. Or its name or class, by default "ppo", to
            start from the env's preset: its settings and its env options.
        env: An env, or an id for `fenv.make`. The folder records an id, so that `load_env` can rebuild the env.
        out: A new or empty folder. By default, a new one under runs/.
        settings: Changes to the agent's settings. A teacher may be given as its run folder.
        preset: Start from the preset of this other id.
        seed: Random seed. By default 0.
        resume: Resume the run in `out`, or without `out` the newest that is the same as this. If there is none, start.
        init_from: A run folder whose weights and normalisers a new run starts from.
        env_options: With an id, keywords for `fenv.make`.
        imports: Modules that register the env. The folder names them to whoever evaluates it.
        eval_every: Env steps between evaluations, or 0 for none. The policy with the best mean return is kept.
        eval_episodes: Episodes of each evaluation, the final one included. By default 100.
        eval_env: An env or an id to evaluate in. By default `env`, or with `eval_every` a second copy of a simulator.
        eval_env_options: Keywords for making that env. If it has `env`'s id, they are added to `env_options`.
        checkpoint_seconds: The time between checkpoints: by default 60, and more if saving would take over a tenth of
            it. 0 saves as often as possible.
        tensorboard: Also log to the folder's tensorboard/.
        callback: Called with each row of metrics.csv, as a dict without missing values. It may raise `StopTraining`.
        curriculum: Called with the env and a row that covers the episodes since its last call. It returns the env to go
            on with, such as `env.replace(gravity=5.0)`, or changes a simulator with `env.call` or `env.set_attr`.
        curriculum_every: Env steps between its calls, rounded to whole updates. By default a hundredth of the run.
        progress: Say what is trained and where, and show a progress bar.
        data_parallel: Split `num_envs` over all devices, those of other `jax.distributed` processes included.
        metadata: Anything to keep in config.json.
    """
    arguments: Any = dict(locals())
    started, folder = time.monotonic(), None if out is None else Path(out).expanduser()
    for name in imports:
        importlib.import_module(name)
    stored = _stored_run(folder, resume)
    source = _source(init_from, folder, stored)
    given: dict[str, Any] = {"settings": settings, "env_options": env_options, "preset": preset}
    start = merged(agent, env, **given, stored=stored, source=source.run if source else None, folder=folder)
    seed = check_count("seed", (stored.seed if stored else 0) if seed is None else seed, most=MAX_SEED, least=0)
    given = {"eval_every": eval_every, "eval_episodes": eval_episodes, "tensorboard": tensorboard}
    reporting = reporting_of(start, stored, eval_env, eval_env_options, checkpoint_seconds=checkpoint_seconds, **given)
    origin = start.origin | {"imports": tuple(imports), "init_from": _origin(source, stored)}
    origin["curriculum"] = describe_curriculum(curriculum, curriculum_every, stored)
    if source and not stored:
        start = start._replace(agent=start.agent.transferring(source.has))

    with contextlib.ExitStack() as stack, envs.hinting_imports(stored, imports):
        # Whatever can be wrong with the request shows here, before anything is written.
        trainer, remade = _trainer(stack, start, stored, seed, data_parallel)
        start, shapes = start._replace(agent=trainer.agent), trainer.shapes.state
        scorer = evaluator(stack, start, trainer.env, eval_env, reporting, curriculum is not None)
        run = RunConfig.of(trainer.agent, trainer.env, shapes, start.env_id, start.env_options, seed, metadata, origin)
        eval_identity = identity.of_env(scorer.env, run.policy) if scorer.env else None
        run = run._replace(reporting=reporting, eval_identity=eval_identity)

        if resume and folder is None:
            folder = folders.latest_default(_stem(run, trainer), lambda one: _is_same(one, run, trainer))
            stored = runs.read(folder) if folder else None
            if stored and stored.has_former_defaults:  # it may need another env
                stack.close()
                arguments["out"] = folder
                return fit(**arguments)
        run, checkpoint = _resumed(stack, trainer, folder, stored, run, remade) if folder and stored else (run, None)
        check_level(trainer.env, folder, checkpoint)
        population = _first_population(trainer, run, checkpoint)
        folder = folder if folder and stored else _claimed(stack, trainer, folder, run)
        levels = Curriculum.of(curriculum, run, trainer.agent, trainer.env, folder) if curriculum else None
        if levels and checkpoint:
            trainer = dataclasses.replace(trainer, env=levels.resume(checkpoint, read_rows(folder)))
            if not trainer.env.is_pure:  # so that no episode starts at level 0
                population = trainer.restart(population)
            run = run._replace(env_description=description_of(trainer.env))
        loop = RunLoop(trainer, run, folder, population, scorer, levels)
        del checkpoint, population
        if stored:
            _check_score(loop, stored)

        _begin(loop, progress := progress and trainer.is_primary)
        setting_up = time.monotonic() - started
        summary = _summary(loop, loop.finish(callback, progress), setting_up, isinstance(eval_env, fenv.Env))
        if trainer.is_primary:
            runs.write_summary(folder, summary)
        return Fit(folder, loop.policy, trainer.gathered(loop.state), without_nan(summary))


def _stored_run(folder: Path | None, resume: bool) -> RunConfig | None:
    if resume and folder and runs.exists(folder):
        return runs.read(folder)
    if folder:
        folders.check_free(folder)
    return None


def _source(init_from: str | os.PathLike | None, folder: Path | None, stored: RunConfig | None) -> Source | None:
    """A run that has begun no longer needs the folder that it started from."""
    if init_from is None:
        return None
    path = Path(init_from).expanduser().resolve()
    if folder and path == folder.resolve():
        raise ValueError(f"init_from and out are both {folder}. Give a new folder, or resume without init_from.")
    return None if stored and stored.init_from and not path.exists() else Source.read(path)


def _origin(source: Source | None, stored: RunConfig | None) -> dict[str, Any] | None:
    if source is None:
        return stored.init_from if stored else None
    weights = identity.weights_in(source.checkpoint.arrays, "policy.params.")
    return {"run": str(source.folder), "env_steps": source.checkpoint.env_steps, "weights": weights}


def _trainer(
    stack: contextlib.ExitStack, start: Start, stored: RunConfig | None, seed: int, data_parallel: bool
) -> tuple[Trainer, envs.Remade | None]:
    agent, env, mesh, remade = start.agent, start.env, training_mesh(data_parallel), None
    devices = mesh.size if mesh else 1
    if isinstance(env, str):
        agent = agent.replace(num_envs=agent.num_envs or agent.default_num_envs)
        env = stack.enter_context(
            fenv.make(env, num_envs=max(1, (agent.num_envs or 0) // devices), **start.env_options)
        )
    env = start.adjusted(env)
    if stored and start.env_id and start.env_id == stored.env_id:
        env = (remade := envs.remade(env, stored, start.env_options, None)).env
    per_simulator = env.unwrapped.num_envs
    if mesh and per_simulator and jax.local_device_count() > 1:
        raise ValueError(
            f"This process has {jax.local_device_count()} devices, but a simulator serves one. "
            "Start one process for each device: see docs/devices.md."
        )
    num_envs = agent.num_envs or (per_simulator * devices if per_simulator else env.num_envs or agent.default_num_envs)
    return Trainer(agent.replace(num_envs=num_envs).resolve(env), env, mesh, seed), remade


def _stem(run: RunConfig, trainer: Trainer) -> str:
    return f"{run.env_id or type(trainer.env.unwrapped).__name__}-seed{run.seed}"


def _is_same(folder: Path, run: RunConfig, trainer: Trainer) -> bool:
    stored = runs.read(folder)
    return resuming.is_same(stored, _comparable(run, stored, trainer, None), type(trainer.agent))


def _resumed(
    stack: contextlib.ExitStack,
    trainer: Trainer,
    folder: Path,
    stored: RunConfig,
    run: RunConfig,
    remade: envs.Remade | None,
) -> tuple[RunConfig, Checkpoint | None]:
    """Hold the folder, and give the run as it now is, with the checkpoint to go on from."""
    agent, env = trainer.agent, trainer.env
    if trainer.is_primary:
        stack.enter_context(folders.writing(folder, is_new=False))
    checkpoint = resuming.checkpoint_of(folder, stored)
    stored = resuming.with_teachers_of(checkpoint, stored)
    changed = resuming.check_changes(folder, stored, _comparable(run, stored, trainer, remade), type(agent))
    if _was_scored_by_hand(folder, stored) and not run.is_scored_apart:
        raise ValueError(
            f"Cannot resume {folder}: it was scored in an env that was built in Python, which a folder cannot hold. "
            "Give that env, or the one to score in from now on, as eval_env or --eval-env."
        )
    # A default that an upgrade has changed keeps the run's value. The user's own was changed on purpose.
    if remade and (run.env_identity.source or run.env_identity.setup == stored.env_identity.setup):
        resuming.refuse(folder, remade.drift)
    env_steps = checkpoint.env_steps if checkpoint else 0
    left = agent.num_updates(env) * math.prod(agent.batch_shape(env)) - env_steps
    if left <= 0:
        unused = {name: pair for name, pair in changed.items() if left or name != "total_steps"}
        resuming.refuse(folder, unused, f"it has trained {env_steps:,} steps, and total_steps leaves no more, but ")
    if has_changed(env):  # so what it gave just now is not the first level
        run = run._replace(env_identity=stored.env_identity)
    return resuming.continued(stored, run, changed, env_steps), checkpoint


def _was_scored_by_hand(folder: Path, stored: RunConfig) -> bool:
    """In older formats, only a summary without the run's id tells."""
    summary = read_json(folder / runs.SUMMARY, dict) if (folder / runs.SUMMARY).exists() else {}
    is_unnamed = bool(stored.env_id) and summary.get("eval_env_id") == ""
    return not stored.names_eval_env and (stored.is_scored_apart or is_unnamed)


def _comparable(run: RunConfig, stored: RunConfig, trainer: Trainer, remade: envs.Remade | None) -> RunConfig:
    """`run`, with what its code computes under the stored settings and values, so that only an edit differs."""
    env, now = trainer.env, run.env_identity
    if has_changed(env):  # and with it the data that its code reads
        now = now._replace(values={k: v for k, v in now.values.items() if not k.startswith("simulator.code ")})
    if has_changed(env) or (remade and remade.former is None):
        now = now._replace(
            outputs={name: one for name, one in now.outputs.items() if remade is None and isinstance(one, str)}
        )
    elif remade and remade.former and run.env_options != stored.env_options:
        now = identity.of_env(remade.former, run.policy)._replace(values=now.values)
    elif not run.env_id and not now.source and identity.differing(stored.env_identity.values, now.values):
        now = now._replace(outputs={})  # fenv's own code, with other values
    return run._replace(env_identity=now, agent_identity=resuming.agent_identity(trainer.agent, env, stored, run))


def _claimed(stack: contextlib.ExitStack, trainer: Trainer, folder: Path | None, run: RunConfig) -> Path:
    """A new folder, held for writing."""
    if not trainer.is_primary:
        return folder or folders.latest_default(_stem(run, trainer)) or Path("runs")
    folder = folder or folders.claim_default(_stem(run, trainer))
    stack.enter_context(folders.writing(folder, is_new=True))
    return folder


def _check_score(loop: RunLoop, stored: RunConfig) -> None:
    """Where the env's code could not be compared whole, its last evaluation is repeated."""
    run, env, path = loop.run, loop.trainer.env, loop.folder / runs.SUMMARY
    is_traced = env.device is None and run.env_identity.setup == stored.env_identity.setup
    is_fenvs = env.device is None and not run.env_identity.source
    if is_traced or is_fenvs or env.has_curriculum or loop.trainer.is_distributed or not path.exists():
        return
    before, now = envs.scored_in(stored), envs.scored_in(run)
    is_same_env = (before.env_id, before.env_options) == (now.env_id, now.env_options)
    is_same_env &= not stored.task_differences(run).keys() - {"env recorded"}
    summary = read_json(path, dict)
    if is_same_env and summary.get("env_steps") == loop.done * loop.batch and not summary.get("eval_stochastic"):
        resuming.check_score(loop.folder, summary, loop.score_before_training())


def _begin(loop: RunLoop, progress: bool) -> None:
    """The first writes."""
    folder, trainer, env_steps = loop.folder, loop.trainer, loop.done * loop.batch
    if trainer.is_primary:
        runs.write_config(folder, loop.run)
        checkpoints.set_aside_after(folder / runs.CHECKPOINTS, env_steps)
        if loop.done < loop.total:
            (folder / runs.SUMMARY).unlink(missing_ok=True)  # it would describe an earlier policy
    line = f"Resuming {folder} at step {env_steps:,}" if env_steps else f"Training into {folder}"
    line += ". It has no steps left." * (loop.done >= loop.total)
    line += f"\nEnv options: {json.dumps(loop.run.env_options)}" * bool(loop.run.env_options)
    announce(line, loop.run, trainer.env, jax.eval_shape(trainer.agent.policy, loop.state), progress)


def _summary(loop: RunLoop, scores: dict[str, Any], setting_up: float, is_scored_by_hand: bool) -> dict[str, Any]:
    run, scored = loop.run, envs.scored_in(loop.run)
    where = {"eval_env_id": scored.env_id, "eval_env_options": scored.env_options}
    where = {"eval_env_id": "", "eval_env_options": {}} if is_scored_by_hand else where
    ending = {"stopped_early": loop.done < loop.total, "seconds": round(setting_up + loop.seconds, 1)}
    return {"env_id": run.env_id, "env_steps": loop.done * loop.batch, **scores, **where, **ending}


def _first_population(trainer: Trainer, run: RunConfig, checkpoint: Checkpoint | None) -> Population:
    digest = zlib.crc32(json.dumps([run.settings, run.seed, checkpoint and checkpoint.env_steps]).encode()) >> 1
    if trainer.max_over_processes(digest, -digest) != [digest, -digest]:
        raise ValueError(
            "The processes differ in their settings, their seed or the checkpoint that they see. "
            "Give all the same arguments, and resume from a folder that they share."
        )
    if checkpoint is not None:
        state, missing = resuming.restored(checkpoint, "state", trainer.shapes.state, trainer.env.is_pure)
        return trainer.restart(trainer.starting_at(state), missing)
    if run.init_from is None:
        return trainer.init()
    source = Source.read(Path(run.init_from["run"]))
    source.check_fits(run)
    fresh = trainer.init().state
    learnt = source.transferred(trainer.agent, trainer.gathered(without_envs(fresh)))
    return trainer.starting_at(learnt).with_state(**envs_in(fresh))
