"""Swing a pendulum upright with a weak motor, with the constants of Gymnasium's Pendulum-v1."""

from typing import Any

import jax
import jax.numpy as jnp

from ..env import Env, TimeStep
from ..keys import fast_key
from ..spaces import Box
from .drawing import INK, ORANGE, Canvas
from .fast_math import side_by_side, sin_cos, wrapped


class Pendulum(Env):
    """State: angle from upright, angular velocity. Observation: cos, sin, angular velocity. Differentiable."""

    gravity: float = 10.0
    mass: float = 1.0
    length: float = 1.0
    max_torque: float = 2.0
    max_speed: float = 8.0
    dt: float = 0.05

    @property
    def observation_space(self) -> Box:
        return Box([-1, -1, -self.max_speed], [1, 1, self.max_speed], (3,))

    @property
    def action_space(self) -> Box:
        return Box(-self.max_torque, self.max_torque, (1,))

    @property
    def render_fps(self) -> float:
        return 1 / self.dt

    def reset(self, key: jax.Array) -> tuple[jax.Array, TimeStep]:
        reach = jnp.array([jnp.pi, 1.0], jnp.float32)
        state = jax.random.uniform(fast_key(key), (2,), jnp.float32, -reach, reach)
        return state, TimeStep.of(_observe(state))

    def step(self, state: jax.Array, action: Any) -> tuple[jax.Array, TimeStep]:
        angle, spin = state
        torque = jnp.clip(self.action_space.cast(action, "action")[0], -self.max_torque, self.max_torque)
        cost = wrapped(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        inertia = self.mass * self.length**2 / 3
        weight_torque = self.mass * self.gravity * self.length / 2 * sin_cos(angle)[0]
        spin = jnp.clip(spin + (weight_torque + torque) / inertia * self.dt, -self.max_speed, self.max_speed)
        state = side_by_side(angle + spin * self.dt, spin).astype(jnp.float32)
        return state, TimeStep.of(_observe(state), -cost)

    def render(self, state: jax.Array) -> jax.Array:
        tip = -jnp.sin(state[0]), jnp.cos(state[0])
        canvas = Canvas.blank((0.0, 0.0), 2.6)
        return canvas.rod((0.0, 0.0), tip, 0.08, ORANGE).disc((0.0, 0.0), 0.045, INK).image()


def _observe(state: jax.Array) -> jax.Array:
    sin, cos = sin_cos(state[0])
    return side_by_side(cos, sin, state[1])
