"""Changing a run's task as it trains, without a new compilation, and bringing it back to that level on resume."""

import dataclasses
import math
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

import fenv
from fenv.bridge import own_code

from ..agent import Agent
from ..checks import check_count
from ..keys import is_typed
from ..storage import checkpoints, identity
from ..storage.config import RunConfig
from ..storage.envs import LEVEL, at_level
from ..storage.metrics import OF_EPISODES, Row, read_rows, without_missing

CALLS = "curriculum_calls"  # a column of metrics.csv, filled in the rows that the curriculum was called on


class _Level(NamedTuple):
    """The run whose curriculum has changed an open simulator, in how many calls, and the leaves of its env then."""

    folder: Path
    calls: int
    leaves: list[Any]


_LEVELS: weakref.WeakKeyDictionary[fenv.Env, _Level] = weakref.WeakKeyDictionary()


def describe_curriculum(function: Any, every: int | None, stored: RunConfig | None) -> dict[str, Any] | None:
    """What `RunConfig` holds of it."""
    if not (function is None or callable(function)):
        raise TypeError(f"curriculum is {function!r}, but must be a function of the env and a row of metrics.")
    every = every if every is not None or not (stored and stored.curriculum) else stored.curriculum.get("every")
    every = None if every is None else check_count("curriculum_every", every)
    if function is None:
        return None
    source = "".join(identity.source_of([function]).values())
    name = getattr(function, "__name__", type(function).__name__)
    return {"name": name, "source": source, "every": every} | own_code.identify(function)


def has_changed(env: fenv.Env) -> bool:
    """Whether it is a simulator that a curriculum has changed since it was made."""
    return env.unwrapped in _LEVELS


def check_level(env: fenv.Env, folder: Path | None = None, checkpoint: checkpoints.Checkpoint | None = None) -> None:
    """Only the run that has changed a simulator may go on in it, and only from a checkpoint that has got as far."""
    if level := _LEVELS.get(env.unwrapped):
        rows = (
            read_rows(folder, checkpoint.env_steps)
            if folder and checkpoint and folder.resolve() == level.folder
            else []
        )
        calls = [row.get(CALLS, 0) > 0 for row in rows]
        if not calls or sum(calls) < level.calls:
            raise ValueError(
                f"This simulator is at the level where the curriculum of {level.folder} left it. "
                "Make a new simulator, or give an id."
            )


@dataclasses.dataclass
class Curriculum:
    """It is called at fixed updates, and not whenever a chunk happens to end, so that a seed decides the run."""

    function: Callable[[fenv.Env, Row], fenv.Env | None]
    every: int  # updates
    original: fenv.Env
    folder: Path
    _recent: list[Row] = dataclasses.field(default_factory=list)
    _calls: int = 0

    @classmethod
    def of(cls, function: Callable, run: RunConfig, agent: Agent, env: fenv.Env, folder: Path) -> Self:
        steps = (run.curriculum or {}).get("every") or agent.total_steps / 100
        return cls(function, max(1, round(steps / math.prod(agent.batch_shape(env)))), env, folder.resolve())

    def next_call(self, done: int) -> int:
        return (done // self.every + 1) * self.every

    def follow(self, env: fenv.Env, rows: list[Row], is_due: bool) -> fenv.Env:
        """The env for the updates after `rows`. If the curriculum is due, the last row gains the new level."""
        self._recent += rows
        if not is_due:
            return env
        self._remember(env)  # it may change a simulator, and then raise
        row, self._recent, self._calls = _summary(self._recent), [], self._calls + 1
        before, env = env, _with_same_types(env, self.function(env, row))
        self._remember(env)
        level = {name.rpartition(".")[2]: x.item() + 0 for name, x in self.arrays(env).items() if not x.ndim}
        rows[-1] |= {CALLS: self._calls} | {f"{LEVEL}/{name}": value for name, value in level.items()}
        return before if _is_equal(before, env) else env

    def _remember(self, env: fenv.Env) -> None:
        if env.device is not None:
            _LEVELS[self.original.unwrapped] = _Level(self.folder, self._calls, jax.tree.leaves(env))

    def arrays(self, env: fenv.Env) -> checkpoints.Arrays:
        """Only what the curriculum has changed, so that other env options can still change on resume."""
        now, before = (checkpoints.to_arrays({LEVEL: _as_arrays(one)}) for one in (env, self.original))
        return {name: x for name, x in now.items() if not np.array_equal(x, before[name], equal_nan=True)}

    def resume(self, checkpoint: checkpoints.Checkpoint) -> fenv.Env:
        """A native env's level is in the checkpoint. A simulator gets the earlier calls that it has not had."""
        env, level = self.original, _LEVELS.get(self.original.unwrapped)
        env = jax.tree.unflatten(jax.tree.structure(env), level.leaves) if level else env
        for row in read_rows(self.folder, checkpoint.env_steps):
            was_called = row.get(CALLS, math.nan) > 0
            replays = env.device is not None and self._calls >= (level.calls if level else 0)
            env = self.follow(env, [row], was_called and replays)
            if was_called and not replays:
                self._recent, self._calls = [], self._calls + 1
        return env if env.device is not None else _with_same_types(env, at_level(env, checkpoint))


def _is_equal(one: fenv.Env, other: fenv.Env) -> bool:
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    return all(x is y or np.array_equal(x, y) for x, y in pairs)


def _as_arrays(env: fenv.Env) -> fenv.Env:
    """A Python float keeps its 64 bits, since a curriculum may compare it with a threshold."""
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else np.asarray(leaf), env)


def _summary(rows: list[Row]) -> Row:
    """The last row, with the episode metrics of all, and without missing values, as `callback` gets its rows."""
    counts = [row["episodes"] for row in rows]
    row = {name: value for name, value in rows[-1].items() if not name.startswith(LEVEL)} | {"episodes": sum(counts)}
    for name in (name for name in OF_EPISODES if name in row):
        total = sum(one[name] * count for one, count in zip(rows, counts, strict=True) if count)
        row[name] = total / sum(counts) if sum(counts) else math.nan
    return without_missing(row)


def _with_same_types(old: fenv.Env, new: Any) -> fenv.Env:
    """jit tells a Python float from an array, and would compile once for each."""
    if new is None and old.device is not None:  # it changed the simulator in place
        return old
    if not isinstance(new, fenv.Env):
        raise TypeError(f"The curriculum returned {new!r:.100}, but must return an env, such as env.replace(...).")
    if len({jax.tree.structure(new), jax.tree.structure(old)}) > 1:
        raise ValueError(
            "The curriculum changed a static field or the structure of the env, which would compile training again. "
            "It may change only numbers and arrays. To change a rare MuJoCo parameter, set it once before training."
        )

    def like(path: Any, before: Any, after: Any) -> Any:
        if after is before or is_typed(before):
            return after
        value, kind = np.asarray(after), np.asarray(before).dtype
        loses_digits = kind.kind != "f" and np.any(value != value.astype(kind))
        if value.shape != np.shape(before) or np.isnan(value).any() or loses_digits:
            raise ValueError(
                f"The curriculum set env{jax.tree_util.keystr(path)} to {after!r:.200}, "
                f"but it must stay {kind} of shape {np.shape(before)}, and not NaN."
            )
        if isinstance(before, jax.Array):
            return jnp.full_like(before, value.astype(kind))
        return value.astype(kind) if isinstance(before, np.ndarray) else type(before)(value)

    return jax.tree.map_with_path(like, old, new)
