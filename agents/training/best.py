"""best/: the policy with the highest mean return of a run's periodic evaluations."""

import math
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

import fenv

from ..storage import checkpoints, runs
from ..storage.config import RunConfig
from ..storage.metrics import Row


class BestPolicy:
    """`mean` is its return, or None until it has been scored in the task as that is now."""

    def __init__(self, folder: Path, run: RunConfig):
        self.mean: float | None = None
        self._folder = folder / runs.BEST
        self._run = run

    def rescore(self, template: fenv.Policy, score: Callable[[fenv.Policy], Row]) -> None:
        """The task or its evaluation may have changed since a stored best was scored."""
        try:
            best = runs.newest_checkpoint(self._folder, self._run)
        except ValueError as error:
            warnings.warn(f"{error} The next evaluation becomes the best.", stacklevel=1)
            best = None
        checkpoints.set_aside_after(self._folder, best.env_steps if best else 0)
        mean = score(best.read("policy", template))["eval_return_mean"] if best else math.nan
        if best and mean != best.arrays.get("score"):
            self.save(best.env_steps, best.arrays, mean)
        self.mean = -math.inf if math.isnan(mean) else mean

    def is_beaten_by(self, mean: float) -> bool:
        return self.mean is not None and mean > self.mean

    def save(self, env_steps: int, arrays: checkpoints.Arrays, mean: float) -> None:
        # The old best stays until the new one is whole, even if both are of the very same step.
        env_steps += (self._folder / str(env_steps)).exists()
        checkpoints.save(self._folder, env_steps, arrays | {"score": np.array(mean)}, keep=1)
        self.mean = mean
