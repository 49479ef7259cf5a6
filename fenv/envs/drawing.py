"""Anti-aliased shapes in pure JAX, so that rendering can be jitted and vmapped like stepping."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from ..struct import Struct

SIZE = 256
PAPER, INK, BLUE, ORANGE, GREY = ((250, 250, 247), (45, 49, 58), (52, 120, 198), (232, 138, 48), (205, 209, 214))


class Canvas(Struct):
    """A square view of the world, with y pointing up. `x` and `y` hold each pixel's coordinates."""

    x: jax.Array
    y: jax.Array
    pixel: Any
    colours: jax.Array

    @classmethod
    def blank(cls, centre: tuple[Any, Any], width: Any) -> Self:
        offsets = (jnp.arange(SIZE, dtype=jnp.float32) - (SIZE - 1) / 2) * width / SIZE
        x, y = jnp.meshgrid(centre[0] + offsets, centre[1] - offsets)
        return cls(x, y, width / SIZE, jnp.broadcast_to(jnp.array(PAPER, jnp.float32), (SIZE, SIZE, 3)))

    def fill(self, distance: jax.Array, colour: tuple[int, int, int]) -> Self:
        """Paint where the signed `distance` from a shape is negative."""
        cover = jnp.clip(0.5 - distance / self.pixel, 0, 1)[..., None]
        paint = jnp.array(colour, jnp.float32)[None, None]
        return self.replace(colours=self.colours * (1 - cover) + paint * cover)

    def rod(self, start: tuple[Any, Any], end: tuple[Any, Any], radius: Any, colour: Any) -> Self:
        x, y, dx, dy = self.x - start[0], self.y - start[1], end[0] - start[0], end[1] - start[1]
        along = jnp.clip((x * dx + y * dy) / (dx**2 + dy**2 + 1e-12), 0, 1)
        return self.fill(jnp.hypot(x - along * dx, y - along * dy) - radius, colour)

    def disc(self, centre: tuple[Any, Any], radius: Any, colour: Any) -> Self:
        return self.rod(centre, centre, radius, colour)

    def box(self, centre: tuple[Any, Any], half_width: Any, half_height: Any, colour: Any) -> Self:
        beyond = jnp.abs(self.x - centre[0]) - half_width, jnp.abs(self.y - centre[1]) - half_height
        return self.fill(jnp.maximum(*beyond), colour)

    def image(self) -> jax.Array:
        return jnp.round(self.colours).astype(jnp.uint8)
