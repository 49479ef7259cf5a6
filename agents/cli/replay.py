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
from ..storage.export import export_onnx
from ..storage.files import without_nan
from ..storage.policies import load_policy
from ..training.scoring import MAX_EPISODES, MAX_SEED, check_spaces, evaluation_key, score, within_bounds
from .flags import Imports, Name, OptionalPath, Pairs, agent_named, given_settings, imported, parse_env_options


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loading:
    folder: tyro.conf.Positional[Path]
    """A folder that `fenv train` wrote."""
    best: bool = False
    """Take the best of the periodic evaluations, rather than the newest policy."""
    agent: Name = None
    """Your own agent as MODULE:CLASS, if its policy is no Actor."""
    settings: tyro.conf.Suppress[Any] = None

    def policy(self, deterministic: bool = True) -> fenv.Policy:
        agent = agent_named(self.agent) if self.agent else None
        return load_policy(self.folder, deterministic, best=self.best, agent=agent, **given_settings(self.settings))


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
    def opened(self, episodes: int, is_drawn: bool) -> Iterator[tuple[envs.Opened, int]]:
        """The env and the seed. Load the policy within, after the simulator has had the GPU."""
        run = runs.read(folder := self.folder.expanduser())
        seed = runs.read_summary(folder).get("eval_seed", run.seed) if self.seed is None else self.seed
        check_count("--seed", seed, least=0, most=MAX_SEED)
        options = parse_env_options(self.env_option, num_workers=self.num_workers)
        if is_drawn and (self.env or run.as_scored().env_id).startswith("gymnasium/"):
            options.setdefault("render_mode", "rgb_array")
        size = episodes if is_drawn else min(episodes, run.settings.get("num_envs") or episodes)
        with envs.importing(imported(self.modules), run.as_scored()):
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
        with self.opened(episodes, is_drawn=False) as (made, seed):
            scores = without_nan(score(made.env, self.policy(not self.stochastic), seed, episodes))
        scores |= {"eval_env_id": made.env_id, "eval_env_options": made.options}
        print(json.dumps(scores | ({"changed": made.changed} if made.changed else {}), indent=2))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record(Replaying):
    out: OptionalPath = None
    """An .mp4 or .gif file. By default, video.mp4 in the run folder."""
    episodes: int = 16
    """The number of tiles."""
    tile_size: int = 256
    """The longer side of a tile, in pixels."""
    fps: float | None = None
    """Frames per second. By default, real time."""
    max_steps: int = 1000
    """Where to stop if some episode is still going."""

    def run(self) -> None:
        path = self.out or self.folder / "video.mp4"
        options = {"tile_size": self.tile_size, "fps": self.fps, "max_steps": self.max_steps}
        with self.opened(check_count("--episodes", self.episodes, most=256), is_drawn=True) as (made, seed):
            policy = self.policy(not self.stochastic)
            video = fenv.run(fenv.record, made.env, policy, evaluation_key(seed), path, self.episodes, **options)
        print(f"Wrote {video.num_frames} frames to {path}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Export(Loading):
    out: OptionalPath = None
    """An .onnx file. By default, policy.onnx in the run folder."""

    def run(self) -> None:
        path, run = self.out or self.folder / "policy.onnx", runs.read(self.folder.expanduser())
        written = export_onnx(self.policy(), path, run.observation_space, description=run.description())
        lines = [
            f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in ({"path": str(path)} | written).items()
        ]
        print("{", ",\n".join(lines), "}", sep="\n")
