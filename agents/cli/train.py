"""`fenv train` and `fenv sweep`."""

import json
import re
from pathlib import Path
from typing import Any

import jax
import tyro

from .. import sweeps
from ..ppo import PPO
from ..ppo.settings import ENCODERS
from ..presets import preset_for
from ..storage import runs
from ..training import fitting
from ..training.scoring import MAX_EPISODES, MAX_SEED
from . import stored
from .flags import (
    Count,
    Imports,
    OptionalCount,
    OverrideFlags,
    Overrides,
    Pairs,
    Seconds,
    Table,
    check_range,
    given_settings,
    import_modules,
    parse_env_options,
    parse_value,
    split_pair,
)
from .jax_setup import Address, join_processes, use_cpu_devices, use_every_core

_NO_OVERRIDES = Overrides()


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
    ppo: OverrideFlags = _NO_OVERRIDES,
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
    options, settings = parse_env_options(env_option, env_options), given_settings(ppo)

    flags = zip(runs.REPORTING, (eval_every, eval_episodes, checkpoint_seconds, tensorboard or None), strict=True)
    reporting: dict[str, Any] = {name: value for name, value in flags if value is not None}

    out = fitting.choose_folder(out, fitting.default_stem(env, seed or 0), resume)
    if resume and out and runs.exists(out):
        run = runs.read(out)
        if missing := [name for name in ENCODERS if name in run.encoders and name not in settings]:
            raise ValueError(f"A run folder holds no code. Repeat --{missing[0].replace('_', '-')} MODULE:CLASS.")
        env, seed = stored.env_id_of(run, env or None, "as the first argument"), run.seed if seed is None else seed
        agent, options = run.ppo.replace(**settings), stored.env_options_of(run, env, options)
        reporting = run.reporting | reporting
    else:
        agent, options = _from_preset(env, settings, options)
    result = fitting.fit(
        agent,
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


def _from_preset(env: str, settings: dict[str, Any], options: dict[str, Any]) -> tuple[PPO, dict[str, Any]]:
    if not env:
        raise ValueError("No env was given, and no run to resume. Name one, such as CartPole-v1; see `fenv list`.")
    preset = preset_for(env)
    return PPO(**preset.ppo | settings), preset.env_options | options


def sweep(
    env: tyro.conf.Positional[str] = "",
    *,
    config: Path | None = None,
    vary: Pairs = [],  # noqa: B006
    space: Table = None,
    seeds: Count = 3,
    samples: OptionalCount = None,
    sampler: str = "sobol",
    search_seed: Count = 0,
    pbt_every: OptionalCount = None,
    metric: str = "eval_return_mean",
    eval_episodes: Count = 100,
    max_members: OptionalCount = None,
    out: Path | None = None,
    resume: bool = False,
    num_workers: int = 0,
    checkpoint_seconds: float = 60.0,
    env_option: Pairs = [],  # noqa: B006
    env_options: Table = None,
    modules: Imports = [],  # noqa: B006
    cpu_devices: OptionalCount = None,
    ppo: OverrideFlags = _NO_OVERRIDES,
) -> None:
    """Search over settings and seeds in one program, and rank the results.

    Args:
        env: An id such as CartPole-v1. A simulator is made with --num-envs envs for each member.
        config: A TOML file with any of these flags as keys, and the search space under [vary].
        vary: A list, gamma=0.9,0.99, or a range, gamma=0.9..0.99 or learning_rate=log:1e-4..1e-2. Write the
            env's settings as env.gravity=5,10. May be repeated.
        seeds: How many to train at each point.
        samples: How many points to draw from the ranges.
        sampler: sobol, which is quasi-random, or random.
        search_seed: Decides those draws, and the choices of population-based training.
        pbt_every: Train as one population, whose worst are replaced after every so many env steps.
        metric: What to rank by: eval_return_mean, success_once or success_at_end.
        eval_episodes: Episodes of each member's evaluation.
        max_members: The most to train at a time. By default, as many as fit in memory.
        out: A new or empty folder. By default, a new one under runs/.
        resume: Go on with this same command's sweep, if there is one.
        num_workers: Processes that host a simulator's envs; 0 is this one.
        checkpoint_seconds: The time between checkpoints.
        env_option: A keyword for fenv.make, such as frame_skip=4. May be repeated.
        modules: A module that registers your env. May be repeated.
        cpu_devices: Make JAX treat the CPU as this many devices, over which the members spread. By default, one
            for each core.
    """
    if cpu_devices is None:
        use_every_core()
    use_cpu_devices(cpu_devices)
    import_modules(modules)
    agent, options = _from_preset(env, given_settings(ppo), parse_env_options(env_option, env_options))
    given = _dotted(space or {}) | dict(split_pair("--vary", pair, "gamma=0.9,0.99") for pair in vary)
    result = sweeps.sweep(
        agent,
        env,
        {name: _values(values) for name, values in given.items()},
        seeds,
        samples=samples,
        sampler=sampler,
        search_seed=search_seed,
        pbt_every=pbt_every,
        metric=metric,
        eval_episodes=eval_episodes,
        max_members=max_members,
        out=fitting.choose_folder(out, f"{env}-sweep", resume) or runs.next_default_folder(f"{env}-sweep"),
        resume=resume,
        env_options=options | {"num_workers": num_workers},
        checkpoint_seconds=checkpoint_seconds,
    )
    print(result)
    if result.best is None:
        raise FloatingPointError("Every member diverged. Try lower learning rates, or fenv.check_env on the env.")
    print(f"The best policy is in {Path(result.folder or '', 'best')}")


def _dotted(space: dict[str, Any]) -> dict[str, Any]:
    """TOML reads `env.gravity = ...` as a table."""
    nested = space["env"] if isinstance(space.get("env"), dict) else {}
    flat = {name: values for name, values in space.items() if values is not nested}
    return flat | {f"env.{name}": values for name, values in nested.items()}


def _values(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    if ends := re.fullmatch(r"\s*(log:)?(.+?)\.\.(.+)", given):
        return sweeps.Range(_number_or_text(ends[2]), _number_or_text(ends[3]), log=bool(ends[1]))
    # A comma within brackets belongs to one value, as in hidden_sizes=[64,64],[256].
    words = re.findall(r"\s*\[[^\]]*\]|[^,]+", given)
    return [_number_or_text(word) for word in words if word.strip()]


def _number_or_text(word: str) -> Any:
    value = parse_value(word.strip())
    try:
        return float(value) if isinstance(value, str) else value  # .5 and inf, which JSON lacks
    except ValueError:
        return value
