"""The policies that a run has kept, and their names: RUN, RUN@STEP and RUN@best."""

import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple, Self

from . import checkpoints, migrations, runs
from .checkpoints import Checkpoint
from .config import RunConfig

_MOST_LISTED = 200


class RunAt(NamedTuple):
    """`step` is a number of env steps, or "best", or None for the newest."""

    folder: Path
    step: int | str | None = None

    @classmethod
    def parse(cls, name: str | os.PathLike, step: Any = None, best: bool = False) -> Self:
        """A folder may have an @ in its own name."""
        path, given = Path(name).expanduser(), [step, "best" if best else None]
        head, _, tail = path.name.rpartition("@")
        if head and not path.exists() and (runs.exists(path.parent / head) or tail == "best" or tail.isdecimal()):
            path = path.parent / head
            given.append(tail)
        steps = {_step(one) for one in given if one is not None}
        if len(steps) > 1:
            raise ValueError(f"{path} is asked for at {' and at '.join(sorted(map(str, steps)))}. Give one step.")
        return cls(path, steps.pop() if steps else None)

    def __str__(self) -> str:
        return str(self.folder) if self.step is None else f"{self.folder}@{self.step}"

    def check(self, run: RunConfig) -> None:
        """Refuse a step that was not kept, before a simulator is started for it."""
        if self.step not in (None, "best"):
            self._path(run)

    def checkpoint(self, run: RunConfig) -> Checkpoint:
        if self.step not in (None, "best"):
            return migrations.current_checkpoint(checkpoints.read(self._path(run)), run.observation_space)
        if checkpoint := runs.newest_checkpoint(self.folder / (runs.BEST if self.step else runs.CHECKPOINTS), run):
            return checkpoint
        if self.step:
            raise FileNotFoundError(
                f"{self.folder} has no best policy: that is kept only by training with --eval-every."
            )
        raise FileNotFoundError(f"{self.folder} has no checkpoint: its training has not reached the first.")

    def _path(self, run: RunConfig) -> Path:
        """A run trains in whole updates, so a round number stands for the update that reached it, or for the last."""
        places = (self.folder / name for name in (runs.CHECKPOINTS, runs.HISTORY))
        kept = {int(path.name): path for place in places for path in checkpoints.finished(place)}
        if isinstance(self.step, int):
            batch = _batch_of(run)
            rounded_down = [self.step // batch * batch] * (self.step == run.settings["total_steps"])
            for step in kept.keys() & {self.step} or [-(-self.step // batch) * batch, *rounded_down]:
                if step in kept:
                    return kept[step]
        names = [str(step) for step in sorted(kept)] + ["best"] * bool(checkpoints.finished(self.folder / runs.BEST))
        listed = ", ".join(names[-_MOST_LISTED:] or ["none"]) + ", and earlier ones" * (len(names) > _MOST_LISTED)
        advice = "" if run.reporting.get("keep_every") else " Train with --keep-every to keep more."
        raise FileNotFoundError(f"{self.folder} has no policy at step {self.step}. It has kept: {listed}.{advice}")


def steps_trained(checkpoint: Checkpoint, run: RunConfig) -> int:
    """The name of a best that was scored again may be a step too high."""
    return checkpoint.env_steps - checkpoint.env_steps % _batch_of(run)


def _batch_of(run: RunConfig) -> int:
    """The env steps of one update."""
    return run.settings["num_steps"] * run.settings["num_envs"]


def _step(given: Any) -> int | str:
    """Also 2e6, 2_000_000 and 2,000,000. Anything else stays text."""
    with contextlib.suppress(ValueError):
        if (number := float(str(given).replace(",", ""))).is_integer():
            return int(number)
    return str(given)


def set_aside_after(folder: Path, env_steps: int) -> None:
    """What a run kept after the checkpoint that it resumes from. It trains those steps again, and maybe otherwise."""
    checkpoints.set_aside_after(folder / runs.HISTORY, env_steps, ".superseded")
    for path in (folder / runs.VIDEOS).glob("*.mp4"):
        if path.stem.isdecimal() and int(path.stem) > env_steps:
            path.replace(path.with_suffix(".superseded.mp4"))
