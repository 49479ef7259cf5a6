"""Swing a two-link arm above a line (Sutton and Barto's equations), with the constants of Acrobot-v1."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from ..env import Env, TimeStep
from ..keys import fast_key
from ..spaces import Box, Discrete
from .drawing import BLUE, GREY, INK, ORANGE, Canvas
from .fast_math import side_by_side, sin_cos, wrapped


class Acrobot(Env):
    """State: two joint angles from hanging down, and their velocities. Actions: elbow torque -1, 0, +1.

    The observation is the cos and sin of each angle, then the velocities. As in Gymnasium, the goal's
    height is measured as if both links had length 1.
    """

    gravity: float = 9.8
    upper_length: float = 1.0
    upper_mass: float = 1.0
    lower_mass: float = 1.0
    upper_centre: float = 0.5
    lower_centre: float = 0.5
    link_inertia: float = 1.0
    torque: float = 1.0
    max_shoulder_speed: float = 4 * math.pi
    max_elbow_speed: float = 9 * math.pi
    dt: float = 0.2

    action_space = Discrete(3)
    render_fps = 15.0

    @property
    def observation_space(self) -> Box:
        high = [1, 1, 1, 1, self.max_shoulder_speed, self.max_elbow_speed]
        return Box([-bound for bound in high], high, (6,))

    def reset(self, key: jax.Array) -> tuple[jax.Array, TimeStep]:
        state = jax.random.uniform(fast_key(key), (4,), jnp.float32, -0.1, 0.1)
        return state, TimeStep.of(_observe(state))

    def step(self, state: jax.Array, action: Any) -> tuple[jax.Array, TimeStep]:
        torque = self.torque * (self.action_space.cast(action, "action").astype(jnp.float32) - 1)

        def moved(rates: Any, seconds: Any) -> list[jax.Array]:
            return [value + seconds * rate for value, rate in zip(state, rates, strict=True)]

        # One classical Runge-Kutta step.
        k1 = self._rates(state, torque)
        k2 = self._rates(moved(k1, self.dt / 2), torque)
        k3 = self._rates(moved(k2, self.dt / 2), torque)
        k4 = self._rates(moved(k3, self.dt), torque)
        rates = [(a + 2 * b + 2 * c + d) / 6 for a, b, c, d in zip(k1, k2, k3, k4, strict=True)]
        shoulder, elbow, shoulder_speed, elbow_speed = moved(rates, self.dt)
        state = side_by_side(
            wrapped(shoulder),
            wrapped(elbow),
            jnp.clip(shoulder_speed, -self.max_shoulder_speed, self.max_shoulder_speed),
            jnp.clip(elbow_speed, -self.max_elbow_speed, self.max_elbow_speed),
        ).astype(jnp.float32)
        reached = -sin_cos(state[0])[1] - sin_cos(state[0] + state[1])[1] > 1
        return state, TimeStep.of(_observe(state), jnp.where(reached, 0.0, -1.0), reached)

    def _rates(self, state: Any, torque: jax.Array) -> tuple[jax.Array, ...]:
        """Solve `mass matrix @ accelerations = forces` for the two joints."""
        shoulder, elbow, shoulder_speed, elbow_speed = state
        elbow_sin, elbow_cos = sin_cos(elbow)
        coupling = self.lower_mass * self.upper_length * self.lower_centre
        upper = self.upper_mass * self.upper_centre**2 + self.lower_mass * self.upper_length**2
        m22 = self.lower_mass * self.lower_centre**2 + self.link_inertia
        m12 = m22 + coupling * elbow_cos
        m11 = upper + self.link_inertia + m22 + 2 * coupling * elbow_cos

        upper_moment = self.upper_mass * self.upper_centre + self.lower_mass * self.upper_length
        upper_weight = self.gravity * upper_moment * sin_cos(shoulder)[0]
        lower_weight = self.gravity * self.lower_mass * self.lower_centre * sin_cos(shoulder + elbow)[0]
        swing = coupling * elbow_sin
        f1 = swing * elbow_speed * (elbow_speed + 2 * shoulder_speed) - upper_weight - lower_weight
        f2 = torque - swing * shoulder_speed**2 - lower_weight

        determinant = m11 * m22 - m12**2
        accelerations = (m22 * f1 - m12 * f2) / determinant, (m11 * f2 - m12 * f1) / determinant
        return shoulder_speed, elbow_speed, *accelerations

    def render(self, state: jax.Array) -> jax.Array:
        elbow = jnp.sin(state[0]), -jnp.cos(state[0])
        hand = elbow[0] + jnp.sin(state[0] + state[1]), elbow[1] - jnp.cos(state[0] + state[1])
        canvas = Canvas.blank((0.0, 0.0), 4.4).box((0.0, 1.0), 2.2, 0.015, GREY)
        canvas = canvas.rod((0.0, 0.0), elbow, 0.09, BLUE).rod(elbow, hand, 0.09, ORANGE)
        return canvas.disc((0.0, 0.0), 0.06, INK).disc(elbow, 0.06, INK).image()


def _observe(state: jax.Array) -> jax.Array:
    (shoulder_sin, shoulder_cos), (elbow_sin, elbow_cos) = sin_cos(state[0]), sin_cos(state[1])
    return side_by_side(shoulder_cos, shoulder_sin, elbow_cos, elbow_sin, state[2], state[3])
