"""`fit`: all that `fenv train` does, as one call."""

import contextlib
import dataclasses
import functools
import os
import time
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import fenv

from ..agent import Agent, without_envs
from ..checks import check_count
from ..reports.results import summary_of
from ..storage import envs, folders, provenance, runs, tracking
from ..storage.config import RunConfig, as_json
from ..storage.files import write_json
from ..storage.history import RunAt
from ..storage.metrics import read_rows
from ..storage.transfer import Source
from ..waiting import saying
from . import resuming
from .curriculum import check_level, describe_curriculum
from .merging import Start, merged
from .running import RunLoop
from .scoring import MAX_SEED
from .setup import Setup, reporting_of
from .videos import check_recordable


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
    keep_every: int | None = None,
    record_every: int | None = None,
    tensorboard: bool | None = None,
    wandb: str | None = None,
    callback: Callable[..., object] | None = None,
    curriculum: Callable[[fenv.Env, dict[str, Any]], fenv.Env | None] | None = None,
    curriculum_every: int | None = None,
    progress: bool = True,
    data_parallel: bool | Callable[[Agent, fenv.Env], bool] = False,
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
        preset: Start from the preset of this other id, or with "none" from the agent's defaults.
        seed: Random seed. By default 0.
        resume: Resume the run in `out`, or without `out` the newest that is the same as this. If there is none, start.
        init_from: A run whose weights and normalisers a new run starts from: a folder, "RUN@STEP" or "RUN@best".
        env_options: With an id, keywords for `fenv.make`.
        imports: Modules that register the env. The folder names them to whoever evaluates it.
        eval_every: Env steps between evaluations, or 0 for none. The policy with the best mean return is kept,
            and is scored again when a curriculum changes the level. A simulator must allow a second copy.
        eval_episodes: Episodes of each evaluation, the final one included. By default 100.
        eval_env: An env or an id to evaluate in. By default `env`, or with `eval_every` a second copy of a simulator.
        eval_env_options: Keywords for making that env. If it has `env`'s id, they are added to `env_options`.
        checkpoint_seconds: The time between checkpoints: by default 60, and more if saving would take over a tenth of
            it. 0 saves as often as possible.
        keep_every: Env steps between the policies that are kept in history/, or 0 for none.
        record_every: Env steps between the videos that are written to videos/, or 0 for none.
        tensorboard: Also log to the folder's tensorboard/.
        wandb: Also log to this Weights & Biases project, which may be "ENTITY/PROJECT". "" stops that.
        callback: Called with each row of metrics.csv, as a dict without missing values. It may raise `StopTraining`.
            If it has a parameter `policy`, it also gets the policy after that update.
        curriculum: Called with the env and a row that covers the episodes since its last call. It returns the env to go
            on with, such as `env.replace(gravity=5.0)`, or changes a simulator with `env.call` or `env.set_attr`.
        curriculum_every: Env steps between its calls, rounded to whole updates. By default a hundredth of the run.
        progress: Say what is trained and where, and show a progress bar.
        data_parallel: Split `num_envs` over all devices, those of other `jax.distributed` processes included. A
            function decides from the agent and the env.
        metadata: Anything to keep in config.json.
    """
    request = types.SimpleNamespace(**locals())
    started = time.monotonic()
    folder = None if out is None else Path(out).expanduser()
    if folder and (named := RunAt.parse(folder)).step is not None and runs.exists(named.folder):
        raise ValueError(f"A run resumes only from its end. To go back, start a new one with --init-from {folder}.")
    stored = folders.to_resume(folder, resume, lambda folder: runs.read(folder) if runs.exists(folder) else None)
    with contextlib.ExitStack() as stack, envs.importing(imports, stored):
        with saying(f"Loading {env if isinstance(env, str) and env else 'the env'}", progress):
            setup = Setup.open(stack, _start(request, folder, stored), stored, eval_env, data_parallel)
        if resume and folder is None:
            folder = folders.latest_default(setup.stem, functools.partial(resuming.is_same, setup))
            stored = runs.read(folder) if folder else None
            if stored and stored.has_former_defaults:  # it may need another env
                stack.close()
                request.out = folder
                return fit(**vars(request))
        project = tracking.project_of(wandb, folder)
        with saying("Compiling the first reset", progress and setup.trainer.is_primary):
            loop = _loop(stack, setup, folder, stored, curriculum)
            if stored:
                resuming.check_last_score(loop, stored)

        # Whatever can be wrong with the request has shown by now, before anything is written.
        setting_up = time.monotonic() - started
        tracked = _tracked(stack, loop, project, progress)
        scores = loop.finish(callback, tracked, progress)
        summary = summary_of(loop.run, loop.env_steps, scores, setting_up + loop.seconds, loop.done < loop.total)
        if loop.trainer.is_primary:
            write_json(loop.folder / runs.SUMMARY, summary)
        tracked.summarize(summary)
        return Fit(loop.folder, loop.policy, loop.trainer.gathered(loop.state), summary)


def _tracked(stack: contextlib.ExitStack, loop: RunLoop, project: str | None, progress: bool) -> tracking.TrackedRun:
    """Write down where the run comes from, and start any logger."""
    if not loop.trainer.is_primary:
        return tracking.TrackedRun(tracking.Tracker())
    runs.write_config(loop.folder, loop.run)  # first, since it is what makes the folder a run
    if loop.done < loop.total:
        stack.enter_context(provenance.recording(loop.folder, [loop.trainer.env], env_steps=loop.env_steps))
    rows = read_rows(loop.folder, loop.env_steps) if project else []
    with saying("Connecting to W&B", progress):
        tracker = tracking.Tracker.of(project, loop.folder)
        return stack.enter_context(tracker.run(loop.run, loop.folder.resolve().name, rows))


def _start(request: Any, folder: Path | None, stored: RunConfig | None) -> Start:
    """`fit`'s arguments, merged over the preset or the stored run."""
    checkpoint = (
        runs.newest_checkpoint(folder / runs.CHECKPOINTS, stored) if folder and stored and stored.teachers else None
    )
    source = _source(request.init_from, folder, stored)
    words = request.agent, request.env, request.settings, request.env_options, request.preset
    start = merged(*words, stored, checkpoint, source)
    seed = (stored.seed if stored else 0) if request.seed is None else request.seed
    origin = {
        "seed": check_count("seed", seed, least=0, most=MAX_SEED),
        "reporting": reporting_of(start, stored, vars(request)),
        "curriculum": describe_curriculum(request.curriculum, request.curriculum_every, stored),
        "init_from": source.record if source else stored and stored.init_from,
        "imports": tuple(request.imports),
        "metadata": as_json(request.metadata, "metadata"),
    }
    agent = start.agent.transferring(source.has) if source and not stored else start.agent
    return start._replace(agent=agent, origin=start.origin | origin)


def _source(init_from: str | os.PathLike | None, folder: Path | None, stored: RunConfig | None) -> Source | None:
    """A run that has begun no longer needs the policy that it started from."""
    if init_from is None:
        return None
    path, step = RunAt.parse(init_from)
    if folder and path.resolve() == folder.resolve():
        raise ValueError(f"init_from and out are both {folder}. Give a new folder, or resume without init_from.")
    try:
        return Source.read(RunAt(path.resolve(), step))
    except FileNotFoundError:
        if stored and stored.init_from:
            return None
        raise


def _loop(
    stack: contextlib.ExitStack, setup: Setup, folder: Path | None, stored: RunConfig | None, curriculum: Any
) -> RunLoop:
    """At the step to go on from, with its folder held for writing."""
    checkpoint, is_primary = None, setup.trainer.is_primary
    if folder and stored:
        if is_primary:
            stack.enter_context(folders.writing(folder, is_new=False))
        run, checkpoint = resuming.resumed(setup, folder, stored)
        setup = setup._replace(run=run)
    check_level(setup.trainer.env, folder, checkpoint)
    population = setup.first_population(checkpoint)
    if setup.recorder:
        policy = setup.trainer.agent.policy(setup.trainer.gathered(without_envs(population.state)))
        check_recordable(setup.recorder.env_for(setup.trainer.env), policy)
    if is_primary and not stored:
        stack.enter_context(folders.writing(folder := folder or folders.claim_default(setup.stem), is_new=True))
    loop = RunLoop(setup, folder or folders.latest_default(setup.stem) or Path("runs"), population)
    if curriculum:
        loop.follow(curriculum, checkpoint)
    return loop
