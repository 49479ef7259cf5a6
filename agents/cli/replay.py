"""`fenv eval`, `fenv record` and `fenv export`: the commands that take a run folder."""

import contextlib
import dataclasses
import json
import warnings
from pathlib import Path
from typing import Annotated

import tyro

import fenv

from ..policy.actions import without_bounds
from ..storage import runs
from ..storage.export import export_onnx
from ..storage.files import without_nan
from ..training.scoring import MAX_EPISODES, MAX_SEED, evaluation_key, score
from . import stored
from .flags import EncoderName, Imports, Pairs, build_encoder, check_range, import_modules, parse_env_options


@dataclasses.dataclass(frozen=True)
class Weights:
    """Which policy of the run.

    Attributes:
        best: The best of the periodic evaluations, rather than the newest.
        actor_encoder: Your own module, if the run was trained with one.
    """

    best: bool = False
    actor_encoder: EncoderName = None

    def load(self, folder: Path, deterministic: bool = True) -> fenv.Policy:
        return runs.load_policy(folder, deterministic, best=self.best, actor_encoder=build_encoder(self.actor_encoder))


@dataclasses.dataclass(frozen=True)
class Replay(Weights):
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
    env_option: Pairs = dataclasses.field(default_factory=list)
    modules: Imports = dataclasses.field(default_factory=list)

    def open(self, folder: Path, episodes: int, all_at_once: bool) -> tuple[fenv.Env, fenv.Policy, int]:
        """The env, the policy and the seed."""
        run = runs.read(folder := folder.expanduser())
        seed = run.seed if self.seed is None else self.seed
        check_range("--seed", seed, 0, MAX_SEED)
        env_id = stored.env_id_of(run, self.env, "with --env")
        options = stored.env_options_of(run, env_id, parse_env_options(self.env_option))
        import_modules(self.modules)
        num_envs = episodes if all_at_once else min(episodes, run.ppo.num_envs or episodes)
        with contextlib.ExitStack() as on_failure:
            env = on_failure.enter_context(
                fenv.make(env_id, num_envs=num_envs, num_workers=self.num_workers, **options)
            )
            _check_spaces(env, run)
            policy = self.load(folder, deterministic=not self.stochastic)  # after the simulator has had the GPU
            on_failure.pop_all()
        return env, policy, seed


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
    check_range("--episodes", episodes, 1, MAX_EPISODES)
    env, policy, seed = replay.open(run, episodes, all_at_once=False)
    with env:
        print(json.dumps(without_nan(score(env, policy, seed, episodes)), indent=2))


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
    check_range("--episodes", episodes, 1, 256)
    env, policy, seed = replay.open(run, episodes, all_at_once=True)
    with env:
        path, key = out or run / "video.mp4", evaluation_key(seed)
        video = fenv.run(
            fenv.record, env, policy, key, path, episodes, tile_size=tile_size, fps=fps, max_steps=max_steps
        )
    print(f"Wrote {video.num_frames} frames to {path}")


def export(
    run: tyro.conf.Positional[Path], *, out: Path | None = None, weights: Annotated[Weights, tyro.conf.arg(name="")]
) -> None:
    """Write a run's actor as ONNX, and print its inputs and outputs.

    Args:
        run: A folder that `fenv train` wrote.
        out: An .onnx file. By default, policy.onnx in the run folder.
    """
    path = out or run / "policy.onnx"
    print(json.dumps({"path": str(path)} | export_onnx(weights.load(run), path), indent=2))
