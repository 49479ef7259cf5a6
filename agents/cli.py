"""The `fenv` command."""

import contextlib
import dataclasses
import json
import os
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import tyro

import fenv

from . import runs
from .actions import without_bounds
from .flags import EnvOptions, Imports, Overrides, import_modules, parse_env_options
from .ppo import PPO
from .presets import preset_for
from .training import train_into

MAX_EPISODES = 1_000_000


def train(
    env: tyro.conf.Positional[str],
    *,
    seed: int = 0,
    out: Path | None = None,
    num_workers: int = 0,
    eval_episodes: int = 100,
    env_option: EnvOptions = [],  # noqa: B006
    modules: Imports = [],  # noqa: B006
    ppo: Annotated[Overrides, tyro.conf.arg(name="")] = Overrides(),  # type: ignore[valid-type]  # noqa: B008
) -> None:
    """Train PPO, evaluate it, and write a run folder.

    Args:
        env: An id such as CartPole-v1 or maniskill/PushCube-v1. See `fenv list`.
        seed: Decides the networks, the episodes and the actions.
        out: A new or empty folder. By default, a new one under runs/.
        num_workers: Processes that host a simulator's envs; 0 is this one.
        eval_episodes: Episodes of the final evaluation.
        env_option: A keyword for fenv.make, such as gravity=3.7 or frame_skip=4. May be repeated.
        modules: A module that registers your env. May be repeated.
    """
    started = time.monotonic()
    _check_range("--seed", seed, 0, 2**31 - 1)
    _check_range("--eval-episodes", eval_episodes, 1, MAX_EPISODES)
    if out is not None:
        runs.check_free(out := out.expanduser())
    import_modules(modules)
    preset = preset_for(env)
    agent = PPO(**preset.ppo | {name: value for name, value in vars(ppo).items() if value is not None})
    options = preset.env_options | parse_env_options(env_option)

    with _make(env, options, agent.num_envs, num_workers) as task:
        # Whatever can be wrong with the settings shows here, before a folder is made.
        state = jax.jit(PPO.init)(agent, task, jax.random.key(seed))
        jax.eval_shape(PPO.update, agent, task, state)
        folder = runs.create(out, runs.Run(env, options, seed, agent, task.observation_space, task.action_space))
        print(f"Training {env} into {folder}", file=sys.stderr)
        state, env_steps = train_into(folder, env, agent, task, state)
        scores = _score(task, agent.policy(state), seed, eval_episodes)
    summary = {"env_id": env, "env_steps": env_steps, **scores, "seconds": round(time.monotonic() - started, 1)}
    runs.write_summary(folder, summary)
    print(json.dumps(summary, indent=2))


@dataclasses.dataclass(frozen=True)
class Replay:
    """How to rebuild a run's env and policy.

    Attributes:
        seed: Decides the episodes. By default, the run's own.
        stochastic: Sample actions, as in training.
        env: Another id to use, with the same spaces.
        num_workers: Processes that host a simulator's envs; 0 is this one.
        env_option: A keyword for fenv.make, on top of the run's own. May be repeated.
        modules: A module that registers your env. May be repeated.
    """

    seed: int | None = None
    stochastic: bool = False
    env: str | None = None
    num_workers: int = 0
    env_option: EnvOptions = dataclasses.field(default_factory=list)
    modules: Imports = dataclasses.field(default_factory=list)

    def open(self, folder: Path, episodes: int, all_at_once: bool) -> tuple[fenv.Env, fenv.Policy, int]:
        """The env, the policy and the seed."""
        run = runs.read(folder := folder.expanduser())
        seed = run.seed if self.seed is None else self.seed
        _check_range("--seed", seed, 0, 2**31 - 1)
        if self.env is None and ":" in run.env_id:
            raise ValueError(
                f"This run's env id, {run.env_id!r}, imports a module, and a run folder may not choose what is "
                "imported. If you trust it, repeat the id with --env."
            )
        import_modules(self.modules)
        policy = runs.load_policy(folder, deterministic=not self.stochastic)
        env_id = self.env or run.env_id
        options = _options_for(env_id, run) | parse_env_options(self.env_option)
        num_envs = episodes if all_at_once else min(episodes, run.ppo.num_envs or episodes)
        with contextlib.ExitStack() as on_failure:
            env = on_failure.enter_context(_make(env_id, options, num_envs, self.num_workers))
            _check_spaces(env, run)
            on_failure.pop_all()
        return env, policy, seed


def _options_for(env_id: str, run: runs.Run) -> dict[str, Any]:
    """The run's options. Another back end gets only those that every env takes."""
    if env_id.rpartition("/")[0] == run.env_id.rpartition("/")[0]:
        return run.env_options
    kept = {name: value for name, value in run.env_options.items() if name in ("frame_skip", "max_episode_steps")}
    if dropped := sorted(set(run.env_options) - set(kept)):
        warnings.warn(f"The run's options {dropped} are not passed to {env_id}. See --env-option.", stacklevel=1)
    return kept


def _check_spaces(env: fenv.Env, run: runs.Run) -> None:
    for name in ("observation_space", "action_space"):
        given, trained = getattr(env, name), getattr(run, name)
        if without_bounds(given) != without_bounds(trained):
            raise ValueError(f"The env's {name} is {given}, but the policy was trained on {trained}.")
    if env.action_space != run.action_space:
        warnings.warn(f"The policy acts within {run.action_space}, not the env's {env.action_space}.", stacklevel=1)


ReplayFlags = Annotated[Replay, tyro.conf.arg(name="")]


def evaluate(run: tyro.conf.Positional[Path], *, episodes: int = 100, replay: ReplayFlags) -> None:
    """Score a run's policy, and print the result as JSON.

    Args:
        run: A folder that `fenv train` wrote.
        episodes: How many to play.
    """
    _check_range("--episodes", episodes, 1, MAX_EPISODES)
    env, policy, seed = replay.open(run, episodes, all_at_once=False)
    with env:
        print(json.dumps(_score(env, policy, seed, episodes), indent=2))


def record(
    run: tyro.conf.Positional[Path],
    *,
    out: Path | None = None,
    episodes: int = 16,
    tile_size: int = 256,
    fps: float | None = None,
    max_steps: int = 1000,
    replay: ReplayFlags,
) -> None:
    """Film a run's policy, as a grid of episodes.

    Args:
        run: A folder that `fenv train` wrote.
        out: An .mp4 or .gif file. By default, video.mp4 in the run folder.
        episodes: The number of tiles.
        tile_size: The longer side of a tile, in pixels.
        fps: Frames per second. By default, real time.
        max_steps: Where to stop if some episode is still going.
    """
    _check_range("--episodes", episodes, 1, 256)
    env, policy, seed = replay.open(run, episodes, all_at_once=True)
    with env:
        path, key = out or run / "video.mp4", _evaluation_key(seed)
        video = fenv.record(env, policy, key, path, episodes, tile_size=tile_size, fps=fps, max_steps=max_steps)
    print(f"Wrote {video.num_frames} frames to {path}")


def list_envs(*, modules: Imports = []) -> None:  # noqa: B006
    """List the env ids, and the prefixes of other simulators.

    Args:
        modules: A module that registers your env. May be repeated.
    """
    import_modules(modules)
    for env_id in fenv.registered():
        print(f"{env_id}<id>" if env_id.endswith("/") else env_id)


def _check_range(flag: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise ValueError(f"{flag} is {value}, but must be from {low} to {high:,}.")


def _make(env_id: str, options: dict[str, Any], num_envs: int | None, num_workers: int) -> fenv.Env:
    if clash := sorted({"num_envs", "num_workers"} & set(options)):
        raise ValueError(f"{clash[0]} is not an --env-option. Use --{clash[0].replace('_', '-')}.")
    return fenv.make(env_id, num_envs=num_envs, num_workers=num_workers, **options)


def _evaluation_key(seed: int) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), 2**31 - 1)  # apart from every key that training splits off


def _score(env: fenv.Env, policy: fenv.Policy, seed: int, episodes: int) -> dict[str, Any]:
    run_episodes = jax.jit(fenv.evaluate, static_argnames=("num_episodes", "num_envs"))
    batch = env.unwrapped.num_envs or min(episodes, 4096)
    result = jax.device_get(run_episodes(env, policy, _evaluation_key(seed), episodes, num_envs=batch))
    if unfinished := int((~result.finished).sum()):
        warnings.warn(f"{unfinished} episodes never ended, and were cut short. Set max_episode_steps.", stacklevel=1)
    scores = {
        "eval_return_mean": float(result.returns.mean(dtype=np.float64)),
        "eval_return_std": float(result.returns.std(dtype=np.float64)),
        "eval_length_mean": float(result.lengths.mean()),
        "eval_episodes": episodes,
    }
    if result.success_once is not None:
        scores["success_once"] = float(result.success_once.mean())
        scores["success_at_end"] = float(result.success_at_end.mean())
    return scores


def _is_ours(error: BaseException) -> bool:
    """Whether fenv raised it on purpose. An error from other code needs its traceback."""
    frame = error.__traceback__
    while frame and frame.tb_next:
        frame = frame.tb_next
    return frame is not None and frame.tb_frame.f_globals.get("__name__", "").startswith(("fenv.", "fenv_agents."))


def main(arguments: Sequence[str] | None = None) -> int:
    commands: dict[str, Any] = {"train": train, "eval": evaluate, "record": record, "list": list_envs}
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            tyro.extras.subcommand_cli_from_dict(commands, prog="fenv", args=arguments)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        if os.environ.get("FENV_TRACEBACK") or not (_is_ours(error) or isinstance(error, OSError)):
            raise
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
