"""`fenv train`."""

import json
from pathlib import Path
from typing import Any

import jax
import tyro

from ..ppo.settings import ENCODERS
from ..storage import runs
from ..training import fitting
from ..training.scoring import MAX_EPISODES, MAX_SEED
from . import stored
from .flags import (
    NO_OVERRIDES,
    Imports,
    OptionalCount,
    OverrideFlags,
    Pairs,
    Seconds,
    Table,
    check_range,
    from_preset,
    given_settings,
    import_modules,
    parse_env_options,
)
from .jax_setup import Address, join_processes, use_cpu_devices


def train(
    env: tyro.conf.Positional[str] = "",
    *,
    config: Path | None = None,
    seed: OptionalCount = None,
    out: Path | None = None,
    resume: bool = False,
    num_workers: int = 0,
    eval_every: OptionalCount = None,
    eval_episodes: OptionalCount = None,
    checkpoint_seconds: Seconds = None,
    tensorboard: bool = False,
    env_option: Pairs = [],  # noqa: B006
    env_options: Table = None,
    modules: Imports = [],  # noqa: B006
    data_parallel: bool = False,
    cpu_devices: OptionalCount = None,
    distributed: bool = False,
    coordinator: Address = None,
    num_processes: OptionalCount = None,
    process_id: OptionalCount = None,
    overrides: OverrideFlags = NO_OVERRIDES,
) -> None:
    """Train PPO, evaluate it, and write a run folder.

    Args:
        env: An id such as CartPole-v1 or maniskill/PushCube-v1. See `fenv list`.
        config: A TOML file with any of these flags as keys. Flags win over it.
        seed: Decides the networks, the episodes and the actions. By default 0.
        out: A new or empty folder. By default, a new one under runs/.
        resume: Go on with the run in --out, from its own settings, if there is one.
        num_workers: Processes that host a simulator's envs; 0 is this one.
        eval_every: Env steps between evaluations, of which the best policy is kept.
        eval_episodes: Episodes of each evaluation, the final one included. By default 100.
        checkpoint_seconds: The time between checkpoints. By default 60.
        tensorboard: Also log for TensorBoard.
        env_option: A keyword for fenv.make, such as gravity=3.7 or frame_skip=4. May be repeated.
        modules: A module that registers your env. May be repeated.
        data_parallel: Split the envs over all devices.
        cpu_devices: Make JAX treat the CPU as this many devices.
        distributed: Train data-parallel with the other processes of this SLURM or MPI job.
        coordinator: Without such a job: where process 0 listens.
        num_processes: Without such a job: how many take part.
        process_id: Without such a job: which one this is, from 0.
    """
    check_range("--seed", seed or 0, 0, MAX_SEED)
    check_range("--eval-episodes", 1 if eval_episodes is None else eval_episodes, 1, MAX_EPISODES)
    use_cpu_devices(cpu_devices)
    if distributed := distributed or (coordinator, num_processes, process_id) != (None, None, None):
        join_processes(coordinator, num_processes, process_id)
    import_modules(modules)
    options, settings = parse_env_options(env_option, env_options), given_settings(overrides)

    flags = zip(runs.REPORTING, (eval_every, eval_episodes, checkpoint_seconds, tensorboard or None), strict=True)
    reporting: dict[str, Any] = {name: value for name, value in flags if value is not None}

    out = runs.choose_folder(out, runs.default_stem(env, seed or 0), resume)
    if resume and out and runs.exists(out):
        run = runs.read(out)
        if missing := [name for name in ENCODERS if name in run.encoders and name not in settings]:
            raise ValueError(f"A run folder holds no code. Repeat --{missing[0].replace('_', '-')} MODULE:CLASS.")
        env, seed = stored.env_id_of(run, env or None, "as the first argument"), run.seed if seed is None else seed
        ppo, options = run.ppo.replace(**settings), stored.env_options_of(run, env, options)
        reporting = run.reporting | reporting
    else:
        ppo, options = from_preset(env, settings, options)
    result = fitting.fit(
        ppo,
        env,
        out,
        seed=seed or 0,
        resume=resume,
        env_options=options | {"num_workers": num_workers},
        data_parallel=data_parallel or distributed,
        **reporting,
    )
    if jax.process_index() == 0:
        print(json.dumps(result.summary, indent=2))
