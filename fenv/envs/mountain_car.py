"""Rock an underpowered car out of a valley (Moore, 1990), with the constants of Gymnasium's two versions."""

from typing import Any

import jax
import jax.numpy as jnp

from ..env import Env, TimeStep
from ..keys import fast_key
from ..spaces import Box, Discrete
from .drawing import BLUE, GREY, INK, ORANGE, Canvas

LEFT_WALL, RIGHT_WALL = -1.2, 0.6


class _Valley(Env):
    """State and observation: position, velocity."""

    gravity: float = 0.0025
    force: float = 0.001
    max_speed: float = 0.07
    goal_position: float = 0.5

    @property
    def observation_space(self) -> Box:
        return Box([LEFT_WALL, -self.max_speed], [RIGHT_WALL, self.max_speed], (2,))

    def reset(self, key: jax.Array) -> tuple[jax.Array, TimeStep]:
        state = jnp.zeros(2, jnp.float32).at[0].set(jax.random.uniform(fast_key(key), (), jnp.float32, -0.6, -0.4))
        return state, TimeStep.of(state)

    def _drive(self, state: jax.Array, throttle: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The next state, and whether it has reached the goal."""
        position, velocity = state
        velocity += throttle * self.force - self.gravity * jnp.cos(3 * position)
        velocity = jnp.clip(velocity, -self.max_speed, self.max_speed)
        position = jnp.clip(position + velocity, LEFT_WALL, RIGHT_WALL)
        velocity = jnp.where(position <= LEFT_WALL, jnp.maximum(velocity, 0), velocity)
        reached = (position >= self.goal_position) & (velocity >= 0)
        return jnp.stack([position, velocity]).astype(jnp.float32), reached

    def render(self, state: jax.Array) -> jax.Array:
        def height(x: Any) -> jax.Array:
            return 0.3 * jnp.sin(3 * x)

        canvas = Canvas.blank(((LEFT_WALL + RIGHT_WALL) / 2, 0.15), RIGHT_WALL - LEFT_WALL + 0.2)
        goal, ground = self.goal_position, height(self.goal_position)
        canvas = canvas.fill(canvas.y - height(canvas.x), GREY)
        canvas = canvas.box((goal + 0.05, ground + 0.17), 0.05, 0.035, ORANGE)
        canvas = canvas.rod((goal, ground), (goal, ground + 0.2), 0.008, INK)
        slope = jnp.arctan(0.9 * jnp.cos(3 * state[0]))
        x, y = state[0] - 0.05 * jnp.sin(slope), height(state[0]) + 0.05 * jnp.cos(slope)
        dx, dy = 0.05 * jnp.cos(slope), 0.05 * jnp.sin(slope)
        return canvas.rod((x - dx, y - dy), (x + dx, y + dy), 0.045, BLUE).image()


class MountainCar(_Valley):
    """Actions: accelerate left, coast, accelerate right. Every step costs 1."""

    action_space = Discrete(3)

    def step(self, state: jax.Array, action: Any) -> tuple[jax.Array, TimeStep]:
        state, reached = self._drive(state, self.action_space.cast(action, "action").astype(jnp.float32) - 1)
        return state, TimeStep.of(state, -1.0, reached)


class MountainCarContinuous(_Valley):
    """The action is the throttle, whose square is paid for. The goal pays 100."""

    force: float = 0.0015
    goal_position: float = 0.45

    action_space = Box(-1, 1, (1,))

    def step(self, state: jax.Array, action: Any) -> tuple[jax.Array, TimeStep]:
        throttle = self.action_space.cast(action, "action")[0]
        state, reached = self._drive(state, jnp.clip(throttle, -1, 1))
        return state, TimeStep.of(state, jnp.where(reached, 100.0, 0.0) - 0.1 * throttle**2, reached)
