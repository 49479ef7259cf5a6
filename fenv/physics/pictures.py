"""Drawing on the host, with Matplotlib or MuJoCo, from under jit and vmap."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..checks import is_traced
from ..keys import is_typed

_FIGURE_SIDE = 384


def draw_on_host(draw: Callable[[Any], np.ndarray], values: Any, height: int, width: int) -> jax.Array:
    """Call `draw` with concrete `values`, less their random keys, which a callback cannot take."""
    values = jax.tree.map(lambda leaf: None if isinstance(leaf, jax.Array) and is_typed(leaf) else leaf, values)
    if not is_traced(values):
        return jnp.asarray(draw(values))
    shape = jax.ShapeDtypeStruct((height, width, 3), np.uint8)
    return jax.pure_callback(draw, shape, values, vmap_method="sequential")


def draw_figure(paint: Callable[[Any, Any], Any], values: Any, inches: float) -> jax.Array:
    """The square picture that `paint(figure, values)` makes. It bypasses pyplot, so no window opens."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg  # slow to import
    from matplotlib.figure import Figure

    def draw(values: Any) -> np.ndarray:
        # The half pixel keeps the size from being rounded down.
        figure = Figure((inches, inches), (_FIGURE_SIDE + 0.5) / inches, layout="constrained")
        canvas = FigureCanvasAgg(figure)
        paint(figure, values)
        canvas.draw()
        return np.array(canvas.buffer_rgba())[..., :3]

    return draw_on_host(draw, values, _FIGURE_SIDE, _FIGURE_SIDE)
