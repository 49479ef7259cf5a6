"""`fenv eval`, `fenv record` and `fenv export`: the commands that take a run folder."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tyro

import fenv

from ..checks import check_count
from ..storage import envs, runs
from ..storage.checkpoints import Checkpoint
from ..storage.config import RunConfig
from ..storage.export import export_onnx
from ..storage.files import without_nan
from ..storage.history import RunAt
from ..storage.policies import policy_in
from ..training.scoring import MAX_EPISODES, MAX_SEED, check_spaces, evaluation_key, score, within_bounds
from ..training.setup import TILES
from ..waiting import saying
from .flags import (
    Imports,
    Name,
    OptionalCount,
    OptionalPath,
    Pairs,
    agent_named,
    given_settings,
    imported,
    parse_env_options,
)

_DRAWING_SECONDS = 35


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loading:
    folder: tyro.conf.Positional[Path]
    """A folder that `fenv train` wrote. RUN@STEP or RUN@best names one of its earlier policies."""
    best: bool = False
    """Take the best of the periodic evaluations, rather than the newest policy."""
    agent: Name = None
    """Your own agent as MODULE:CLASS, if its policy is no Actor."""
    settings: tyro.conf.Suppress[Any] = None

    @property
    def named(self) -> RunAt:
        return RunAt.parse(self.folder, best=self.best)

    def policy(self, deterministic: bool = True) -> fenv.Policy:
        run = runs.read(self.named.folder)
        return self.policy_in(run, self.named.checkpoint(run), deterministic)

    def policy_in(self, run: RunConfig, checkpoint: Checkpoint, deterministic: bool) -> fenv.Policy:
        agent = agent_named(self.agent) if self.agent else None
        return policy_in(run, checkpoint, deterministic, agent, given_settings(self.settings))

    def default_path(self, stem: str, suffix: str) -> Path:
        """What is made of an earlier policy must not replace that of the newest."""
        folder, step = RunAt.parse(self.folder)
        return folder / f"{stem}{'' if step is None else f'-{step}'}{suffix}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Replaying(Loading):
    seed: int | None = None
    """Decides the episodes. By default, that of the run's own evaluation."""
    stochastic: bool = False
    """Sample actions, as in training."""
    env: Name = None
    """Another id with the same spaces. By default, the env of the run's own evaluations."""
    num_workers: int = 0
    """Processes that host a simulator's envs; 0 is this one."""
    env_option: Pairs = ()
    """A keyword for fenv.make, on top of the run's own. May be repeated."""
    modules: Imports = ()
    """A module that registers your env. May be repeated."""

    @contextlib.contextmanager
    def opened(self, episodes: int, is_drawn: bool = False) -> Iterator[tuple[envs.Opened, int]]:
        """The env and the seed. Load the policy within, after the simulator has had the GPU."""
        run = runs.read(folder := self.named.folder)
        self.named.check(run)
        seed = runs.read_summary(folder).get("eval_seed", run.seed) if self.seed is None else self.seed
        check_count("--seed", seed, least=0, most=MAX_SEED)
        options = parse_env_options(self.env_option, num_workers=self.num_workers)
        env_id = self.env or run.as_scored().env_id
        options = envs.drawing_options(env_id) | options if is_drawn else options
        size = episodes if is_drawn else min(episodes, run.settings.get("num_envs") or episodes)
        with envs.importing(imported(self.modules), run.as_scored()), saying(f"Loading {env_id}"):
            made = envs.opened(folder, self.env, size, options)
        with made.env as env:
            check_spaces(env, run)
            yield made._replace(env=within_bounds(env, run)), seed


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluate(Replaying):
    episodes: int = 100
    """How many episodes to play."""

    def run(self) -> None:
        episodes = check_count("--episodes", self.episodes, most=MAX_EPISODES)
        with self.opened(episodes) as (made, seed), saying("Evaluating"):
            scores = without_nan(score(made.env, self.policy(not self.stochastic), seed, episodes))
        scores |= {"eval_env_id": made.env_id, "eval_env_options": made.options}
        print(json.dumps(scores | ({"changed": made.changed} if made.changed else {}), indent=2))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record(Replaying):
    out: OptionalPath = None
    """An .mp4 or .gif file. By default, video.mp4 in the run folder."""
    episodes: OptionalCount = None
    """The number of tiles. By default 1 of a MuJoCo model, and otherwise 4."""
    tile_size: OptionalCount = None
    """The longer side of a tile, in pixels. By default 256, or 480 for a single tile."""
    camera: Name = None
    """One of a MuJoCo model's cameras. By default the env's own, which follows a robot that can travel."""
    fps: float | None = None
    """Steps per second of video. By default, real time."""
    max_steps: OptionalCount = None
    """Where to stop if some episode is still going. By default after 1,000 steps, or 35 seconds of drawing."""

    def run(self) -> None:
        path = self.out or self.default_path("video", ".mp4")
        limit = {"max_seconds": _DRAWING_SECONDS} if self.max_steps is None else {"max_steps": self.max_steps}
        options: Any = {"tile_size": self.tile_size, "camera": self.camera, "fps": self.fps, "progress": True} | limit
        tiles = TILES if self.episodes is None else check_count("--episodes", self.episodes, most=256)
        with self.opened(tiles, is_drawn=True) as (made, seed), saying("Recording"):
            policy = self.policy(not self.stochastic)
            video = fenv.run(fenv.record, made.env, policy, evaluation_key(seed), path, self.episodes, **options)
        print(f"Wrote {video.num_frames} frames to {path}")
        if video.timed_out:
            print(f"It ends after {_DRAWING_SECONDS} s of drawing. With --max-steps, it takes as long as it needs.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Export(Loading):
    out: OptionalPath = None
    """An .onnx file. By default, policy.onnx in the run folder."""

    def run(self) -> None:
        path, run = self.out or self.default_path("policy", ".onnx"), runs.read(self.named.folder)
        written = export_onnx(self.policy(), path, run.observation_space, description=run.description())
        lines = [
            f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in ({"path": str(path)} | written).items()
        ]
        print("{", ",\n".join(lines), "}", sep="\n")
