"""`fenv sweep`, and the text of its lists and ranges."""

import re
from pathlib import Path
from typing import Any

import tyro

from .. import sweeps
from ..storage import runs
from .flags import (
    NO_OVERRIDES,
    Count,
    Imports,
    OptionalCount,
    OverrideFlags,
    Pairs,
    Table,
    from_preset,
    given_settings,
    import_modules,
    parse_env_options,
    parse_value,
    split_pair,
)
from .jax_setup import use_cpu_devices, use_every_core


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
    overrides: OverrideFlags = NO_OVERRIDES,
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
    ppo, options = from_preset(env, given_settings(overrides), parse_env_options(env_option, env_options))
    given = _dotted(space or {}) | dict(split_pair("--vary", pair, "gamma=0.9,0.99") for pair in vary)
    result = sweeps.sweep(
        ppo,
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
        out=runs.choose_folder(out, f"{env}-sweep", resume) or runs.next_default_folder(f"{env}-sweep"),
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
