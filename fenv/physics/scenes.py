"""What an env's `render` asks MuJoCo to draw, so that a video can choose the camera, or a browser draw it."""

import contextvars
from typing import Any

import jax

from ..env import Env
from ..struct import Struct, static

DEFAULT_SIZE = (240, 320)


class Scene(Struct):
    """`params` go by their paths in `model`, which is a `mujoco.MjModel`."""

    pose: dict[str, jax.Array]
    params: dict[str, jax.Array]
    model: Any = static()
    camera: str | None = static()
    size: tuple[int, int] = static()
    is_whole_picture: bool = static(default=True)  # `render` adds nothing to it


# While this is set, each scene joins it, beside a blank picture, and nothing is drawn.
REQUESTS = contextvars.ContextVar[list[tuple[Scene, jax.Array]] | None]("requests", default=None)


def scene_of(env: Env, state: Any) -> Scene | None:
    """The first that `env.render(state)` would draw. None for a picture of another kind."""
    if env.device is not None:
        return None
    requests: list[tuple[Scene, jax.Array]] = []
    token = REQUESTS.set(requests)
    try:
        with jax.disable_jit():  # a jitted `render` would keep the blank picture for later calls
            picture = env.render(state)
    finally:
        REQUESTS.reset(token)
    return next((scene.replace(is_whole_picture=picture is blank) for scene, blank in requests), None)


def scene_shapes(env: Env) -> Scene | None:
    return jax.eval_shape(lambda: scene_of(env, env.reset(jax.random.key(0))[0]))
