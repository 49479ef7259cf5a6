"""Balance a pole on a cart (Barto, Sutton and Anderson, 1983), with the constants of Gymnasium's CartPole-v1."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from ..env import Env, TimeStep
from ..keys import fast_key
from ..spaces import Box, Dict, Discrete
from ..struct import static
from .drawing import BLUE, GREY, INK, ORANGE, Canvas
from .fast_math import side_by_side, sin_cos


class CartPole(Env):
    """State and observation: position, velocity, angle, angular velocity. Action 0 pushes left, 1 right."""

    gravity: float = 9.8
    cart_mass: float = 1.0
    pole_mass: float = 0.1
    pole_half_length: float = 0.5
    force: float = 10.0
    dt: float = 0.02
    max_position: float = 2.4
    max_angle: float = math.radians(12)

    action_space = Discrete(2)

    @property
    def observation_space(self) -> Box:
        # Twice the limits, so that the observation an episode ends on is still inside.
        high = [2 * self.max_position, math.inf, 2 * self.max_angle, math.inf]
        return Box([-bound for bound in high], high, (4,))

    @property
    def render_fps(self) -> float:
        return 1 / self.dt

    def reset(self, key: jax.Array) -> tuple[jax.Array, TimeStep]:
        state = jax.random.uniform(fast_key(key), (4,), jnp.float32, -0.05, 0.05)
        return state, TimeStep.of(self._observe(state))

    def step(self, state: jax.Array, action: Any) -> tuple[jax.Array, TimeStep]:
        _, velocity, angle, spin = state
        push = jnp.where(self.action_space.cast(action, "action") == 1, self.force, -self.force)
        sin, cos = sin_cos(angle)
        mass = self.cart_mass + self.pole_mass
        lever = self.pole_mass * self.pole_half_length / mass
        drive = push / mass + lever * spin**2 * sin
        spin_rate = (self.gravity * sin - drive * cos) / (4 / 3 * self.pole_half_length - lever * cos**2)
        acceleration = drive - lever * spin_rate * cos
        state = (state + self.dt * side_by_side(velocity, acceleration, spin, spin_rate)).astype(jnp.float32)
        fallen = (jnp.abs(state[0]) > self.max_position) | (jnp.abs(state[2]) > self.max_angle)
        return state, TimeStep.of(self._observe(state), 1.0, fallen)

    def _observe(self, state: jax.Array) -> Any:
        return state

    def render(self, state: jax.Array) -> jax.Array:
        position, _, angle, _ = state
        length = 2 * self.pole_half_length
        tip = position + length * jnp.sin(angle), length * jnp.cos(angle)
        canvas = Canvas.blank((0.0, 0.5), 2.2 * self.max_position)
        canvas = canvas.box((0.0, -0.2), self.max_position, 0.03, GREY).box((position, 0.0), 0.3, 0.17, BLUE)
        return canvas.rod((position, 0.0), tip, 0.06, ORANGE).disc((position, 0.0), 0.05, INK).image()


class CartPoleNoVelocity(CartPole):
    """Shows only the position and the angle, so that balancing takes a memory.

    With `privileged`, that is the part `policy`, and the part `critic` is the whole state, for a critic or a teacher.
    """

    privileged: bool = static(default=False)

    @property
    def observation_space(self) -> Any:
        whole = super().observation_space
        seen = Box(whole.low[::2], whole.high[::2], (2,))
        return Dict(policy=seen, critic=whole) if self.privileged else seen

    def _observe(self, state: jax.Array) -> Any:
        return {"policy": state[::2], "critic": state} if self.privileged else state[::2]
