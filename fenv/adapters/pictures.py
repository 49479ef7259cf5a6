"""Drawing a batch, for trainers that expect to see how an episode ended although the next has begun."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..env import Env, TimeStep, Wrapper


class Camera:
    """A native env takes its last step again, without the restart. A simulator repeats its last picture."""

    def __init__(self, env: Env):
        self._env = env
        self._can_replay = not env.unwrapped.auto_resets
        self._last_step: Any = None
        # The latest picture of each row that is not of a waiting episode, and whether it is of the present one.
        self._kept: np.ndarray | None = None
        self._is_kept: Any = False

    def stepped(self, state: Any, action: Any, rows: np.ndarray) -> None:
        if self._can_replay:
            self._last_step = state, action, rows

    def restarted(self, rows: np.ndarray) -> None:
        self._is_kept = self._is_kept & ~rows

    def draw(self, state: Any, ended: np.ndarray) -> np.ndarray:
        pictures = np.array(self._render(state))
        is_missing = ended.copy()
        if self._last_step is not None and (replayed := ended & self._last_step[2]).any():
            last_state = _step_on(_without_restarts(self._env), *self._last_step[:2])
            pictures[replayed] = np.asarray(self._render(last_state))[replayed]
            is_missing &= ~replayed
        if self._kept is not None:
            repeated = is_missing & self._is_kept
            pictures[repeated] = self._kept[repeated]
            is_missing &= ~repeated
        if is_missing.any():
            warnings.warn(
                "This episode has ended and its env has restarted, so the picture is of the next episode. "
                "Render on every step to get the ended episode's last picture instead.",
                stacklevel=2,
            )
        self._kept = pictures.copy()
        self._is_kept = ~is_missing
        return pictures

    @functools.cached_property
    def _render(self) -> Any:
        return jax.jit(jax.vmap(self._env.render))


class _Endless(Wrapper):
    def step(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        state, timestep = self.env.step(state, action)
        never = jnp.zeros_like(timestep.terminated)
        return state, timestep.replace(terminated=never, truncated=never)


def _without_restarts(env: Any) -> Env:
    """Hide every end from the wrapper that restarts episodes. The state keeps its structure."""
    return env.replace(env=_without_restarts(env.env) if env.env.auto_resets else _Endless(env.env))


@jax.jit
def _step_on(env: Env, state: Any, action: Any) -> Any:
    return jax.vmap(env.step)(state, action)[0]
