"""The stateful core of every adapter: a batch of envs, and where each of its rows stands."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..bridge.callback.main_thread import run
from ..checks import MAX_ENVS, check_count
from ..env import Env, TimeStep
from ..spaces import MultiDiscrete
from ..struct import select
from ..wrappers.info import LAST_SUCCESS
from .pictures import Camera

MOVES_AS_ONE = (
    "A simulator moves its whole batch at once. Make the env with rewind=True or num_envs=1, or reset every env."
)
_MAX_SEED = 2**64 - 1


class Batch:
    """Steps and resets `num_envs` envs, all of them or only some `rows`.

    An env has restarted by the time it reports an end. So an unseeded reset of a row that has just ended
    costs nothing: it takes up the episode that is waiting. That is all that most trainers ask of a simulator.

    Attributes:
        ended: The rows whose last step ended an episode, and that have not been reset since.
    """

    def __init__(self, env: Env, num_envs: int | None):
        self.env = env
        self.num_envs = check_count("num_envs", (env.num_envs or 1) if num_envs is None else num_envs, most=MAX_ENVS)
        if env.unwrapped.num_envs not in (None, self.num_envs):
            raise ValueError(
                f"num_envs is {self.num_envs}, but this simulator has {env.unwrapped.num_envs} envs. "
                "Leave num_envs out, or pass it to fenv.make."
            )
        self.ended = np.zeros(self.num_envs, bool)
        self._actions = env.action_space.tree()
        self._camera = Camera(env)
        # Inputs tied to one device give results that are, so the first step compiles as all later ones do.
        self._zero = jax.device_put(0, jax.device_put(0).device)
        self._placed_env = jax.device_put(env, self.device)
        self._seeds = np.random.default_rng().integers(_MAX_SEED, size=self.num_envs, dtype=np.uint64)
        # Rows of a simulator that are no longer where the trainer last saw them.
        self._astray = np.zeros(self.num_envs, bool)
        self._state: Any = None
        self._timestep: TimeStep | None = None

    @property
    def device(self) -> Any:
        return self._zero.device

    @property
    def moves_as_one(self) -> bool:
        """Whether one row cannot be reset or held still while the others go on."""
        return not self.env.is_pure and self.num_envs > 1

    @property
    def timestep(self) -> TimeStep:
        """The latest of every row. After a reset it holds the first observation, and zeros."""
        if self._timestep is None:
            raise RuntimeError("This env has not started. Call reset() first, for all of its envs.")
        return self._timestep

    def reset(self, seeds: Sequence[int | None] | None = None, rows: np.ndarray | None = None) -> TimeStep:
        """Start new episodes. A row's seed `s` stands for `jax.random.key(s)`, and fixes its later starts too."""
        rows = np.ones(self.num_envs, bool) if rows is None else rows
        if seeds is not None and len(seeds) != self.num_envs:
            raise ValueError(f"Got {len(seeds)} seeds, but there are {self.num_envs} envs. Give one for each.")
        given = {row: check_seed(seed) for row, seed in enumerate(seeds or ()) if rows[row] and seed is not None}
        restart = rows & (~self.ended | self._astray)
        restart[list(given)] = True
        if restart.any() and rows.all():
            self._restart(rows, given)
        elif restart.any():
            before = self._state, self.timestep
            if self.moves_as_one:
                raise ValueError(
                    f"Cannot reset envs {np.flatnonzero(restart).tolist()} alone, other than unseeded and just "
                    f"after their episodes end. {MOVES_AS_ONE}"
                )
            self._restart(restart, given)
            self._state, self._timestep = _select_rows(restart, (self._state, self._timestep), before)
        self._timestep = _begin(rows, self.timestep)
        self.ended = self.ended & ~rows
        self._astray &= ~rows
        self._camera.restarted(rows)
        return self._timestep

    def step(self, action: Any, rows: np.ndarray | None = None) -> TimeStep:
        """Take one action in each of `rows`. The others repeat their last timestep, with no reward.

        `action` holds NumPy arrays, which are copied, or JAX arrays that nobody else can write to.
        """
        before = self._state, self.timestep
        rows = np.ones(self.num_envs, bool) if rows is None else rows
        action = self._checked(action, rows)
        if (lost := rows & self._astray).any():
            raise RuntimeError(
                f"Cannot step envs {np.flatnonzero(lost).tolist()}: they ran on while they were to be held still, "
                f"or their last step failed. {MOVES_AS_ONE}"
            )
        if not rows.any():
            self._timestep = _unpaid(self.timestep)
            return self._timestep
        self._astray[:] = not self.env.is_pure  # until the step has succeeded
        self._state, self._timestep = run(_step, self._placed_env, self._state, action)
        self._astray &= ~rows
        if not rows.all():
            self._timestep = _select_rows(rows, self._timestep, _unpaid(before[1]))
            if self.env.is_pure:
                self._state = _select_rows(rows, self._state, before[0])
        self.ended = np.asarray(self.timestep.terminated) | np.asarray(self.timestep.truncated)
        self._camera.stepped(before[0], action, rows)
        return self.timestep

    def render(self, *, endings: bool) -> np.ndarray:
        """Every env's picture. With `endings`, a row that has just ended shows how, and not its next start."""
        self.timestep  # noqa: B018 (it raises before the first reset)
        return run(self._camera.draw, self._state, self.ended & endings)

    def require_reset_after_end(self, rows: Any = True) -> None:
        """For the contracts in which the trainer restarts episodes."""
        if overdue := np.flatnonzero(self.ended & rows).tolist():
            raise RuntimeError(f"The episodes of envs {overdue} have ended. Reset them before stepping.")

    def spread(self, seed: int) -> list[int]:
        """A seed for each row, where the trainer has no rule. With `seed + row`, runs 0 and 1 would share envs."""
        return np.random.SeedSequence(check_seed(seed)).generate_state(self.num_envs, np.uint64).tolist()

    def _restart(self, rows: np.ndarray, given: dict[int, int]) -> None:
        # Each row has a congruential generator of its own, so its starts do not depend on the other rows.
        self._seeds[rows] = self._seeds[rows] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        self._seeds[list(given)] = np.array(list(given.values()), np.uint64)
        words = np.stack([self._seeds >> np.uint64(32), self._seeds], axis=1).astype(np.uint32)
        self._state, self._timestep = run(_reset, self._placed_env, jax.device_put(words, self.device))

    def _checked(self, action: Any, rows: np.ndarray) -> Any:
        def check(space: Any, part: Any) -> Any:
            # JAX may share a NumPy array's memory, and an env may keep its action in its state.
            part = part if isinstance(part, jax.Array) else np.array(part)
            if part.shape != (shape := (self.num_envs, *space.shape)):
                raise ValueError(
                    f"The actions have shape {part.shape}, but {self.num_envs} of {space} have shape {shape}."
                )
            is_cheap_to_check = isinstance(part, np.ndarray) and isinstance(space, MultiDiscrete)
            if is_cheap_to_check and (outside := (part[rows] < space.low) | (part[rows] > space.high)).any():
                raise ValueError(f"An action is {part[rows][outside][0]}, but must lie in {space}.")
            return part

        structure: Any = jax.tree.structure(self._actions)
        try:
            parts = structure.flatten_up_to(action)
        except (ValueError, TypeError):
            raise ValueError(f"The action is {action!r}, but must be nested as {self.env.action_space} is.") from None
        return jax.tree.unflatten(structure, map(check, jax.tree.leaves(self._actions), parts))


def check_seed(seed: Any) -> int:
    return check_count("seed", seed, least=0, most=_MAX_SEED)


def refuse_options(options: Any) -> None:
    if options:
        raise ValueError(f"reset got the options {list(options)}, but fenv's envs take none. Pass them to fenv.make.")


def success_at_end(info: dict[str, np.ndarray]) -> np.ndarray | None:
    """Whether each env's task was achieved as its step ended, if the task says."""
    flags = info.get(LAST_SUCCESS, info.get("success"))
    return None if flags is None else np.asarray(np.asarray(flags).reshape(len(flags), -1).all(axis=1))


@jax.jit
def _reset(env: Env, words: jax.Array) -> tuple[Any, TimeStep]:
    return jax.vmap(env.reset)(jax.random.wrap_key_data(words, impl="threefry2x32"))


@jax.jit
def _step(env: Env, state: Any, action: Any) -> tuple[Any, TimeStep]:
    return jax.vmap(env.step)(state, action)


_select_rows = jax.jit(jax.vmap(select))


@jax.jit
@jax.vmap
def _begin(is_chosen: jax.Array, timestep: TimeStep) -> TimeStep:
    """`info` describes a transition, and a waiting episode has made none."""
    start = jax.tree.map(jnp.zeros_like, timestep).replace(obs=timestep.obs, final_obs=timestep.obs)
    return select(is_chosen, start, timestep)


def _unpaid(timestep: TimeStep) -> TimeStep:
    return timestep.replace(reward=jnp.zeros_like(timestep.reward))
