"""Catch a falling ball, from pixels alone."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..env import Env, TimeStep
from ..keys import fast_key
from ..spaces import Box, Discrete
from .drawing import BLUE, ORANGE, PAPER, SIZE

CELLS, PIXELS_PER_CELL = 8, 3


class Catch(Env):
    """State: the ball's row and column, and the paddle's column. Actions: left, stay, right.

    The last step pays 1 for a catch, and -1 for a miss. Every ball can be reached.
    """

    observation_space = Box(0, 255, (CELLS * PIXELS_PER_CELL, CELLS * PIXELS_PER_CELL, 3), np.uint8)
    action_space = Discrete(3)
    render_fps = 8.0

    def reset(self, key: jax.Array) -> tuple[jax.Array, TimeStep]:
        state = jax.random.randint(fast_key(key), (3,), 0, CELLS, jnp.int32).at[0].set(0)
        return state, TimeStep.of(_picture(state, PIXELS_PER_CELL), info={"success": False})

    def step(self, state: jax.Array, action: Any) -> tuple[jax.Array, TimeStep]:
        row, column, paddle = state
        paddle = jnp.clip(paddle + self.action_space.cast(action, "action") - 1, 0, CELLS - 1)
        state, landed = jnp.stack([row + 1, column, paddle]), row + 1 == CELLS - 1
        caught = landed & (paddle == column)
        reward = jnp.where(landed, jnp.where(caught, 1, -1), 0)
        return state, TimeStep.of(_picture(state, PIXELS_PER_CELL), reward, landed, info={"success": caught})

    def render(self, state: jax.Array) -> jax.Array:
        return _picture(state, SIZE // CELLS)


def _picture(state: jax.Array, pixels_per_cell: int) -> jax.Array:
    row, column, paddle = state
    rows, columns, _ = np.indices((CELLS * pixels_per_cell,) * 2 + (1,), np.int32) // pixels_per_cell
    orange, blue, paper = (np.array([[colour]], np.uint8) for colour in (ORANGE, BLUE, PAPER))
    background = jnp.where((rows == CELLS - 1) & (columns == paddle), blue, paper)
    return jnp.where((rows == row) & (columns == column), orange, background)
