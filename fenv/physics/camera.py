"""Pictures of a MuJoCo model, for `MuJoCo`, Brax and Playground.

MuJoCo's own renderer opens a new OpenGL context each time, and needs a display unless MUJOCO_GL
was set before MuJoCo was imported.
"""

import concurrent.futures
import copy
import functools
import importlib
import os
import sys
from typing import Any

import jax
import mujoco
import numpy as np

from .pictures import draw_on_host

POSE = ("qpos", "mocap_pos", "mocap_quat")
_HEIGHT, _WIDTH = 240, 320
_MAX_GEOMS = 10_000
_MESH_CELLS = 48  # along a mesh's longest side
_MAX_FACES = 2000
# An OpenGL context belongs to one thread, and JAX calls back from many.
_GL_THREAD = concurrent.futures.ThreadPoolExecutor(1, "fenv-opengl")


def draw_model(
    model: Any, data: Any, params: Any = None, camera: str | None = None, size: tuple[int, int] | None = None
) -> jax.Array:
    """`data` has some of the fields in `POSE`."""
    pose = {name: getattr(data, name) for name in POSE if hasattr(data, name)}
    require_opengl()  # here, since an error from a callback is hard to read

    def draw(pose: dict[str, jax.Array]) -> np.ndarray:
        return _GL_THREAD.submit(_draw, model, jax.device_get(pose)).result()

    return draw_on_host(draw, pose, _HEIGHT, _WIDTH)


def require_opengl() -> None:
    _GL_THREAD.submit(_open_context).result()


@functools.cache
def _open_context() -> Any:
    is_headless = sys.platform == "linux" and not (os.environ.get("MUJOCO_GL") or os.environ.get("DISPLAY"))
    try:
        context = importlib.import_module("mujoco.egl" if is_headless else "mujoco").GLContext(_WIDTH, _HEIGHT)
        context.make_current()
    except Exception as error:  # each back end fails in a way of its own
        raise RuntimeError(
            f"MuJoCo needs OpenGL to draw, and got no context: {error!r}. Without a display it uses EGL: install "
            "your GPU's driver, or Mesa's software one (apt install libegl1 libopengl0 libgl1-mesa-dri), "
            "or set MUJOCO_GL."
        ) from error
    return context


@functools.lru_cache(maxsize=1)
def _studio(model: Any) -> tuple[Any, Any, Any]:
    context = mujoco.MjrContext(_with_coarse_meshes(model), mujoco.mjtFontScale.mjFONTSCALE_100)
    mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
    camera = mujoco.MjvCamera()
    mujoco.mjv_defaultFreeCamera(model, camera)
    if model.ncam:  # the free camera would lose sight of a robot that walks
        camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        camera.fixedcamid = max(0, mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_CAMERA, "track"))
    return context, camera, mujoco.MjvScene(model, _MAX_GEOMS)


def _with_coarse_meshes(model: Any) -> Any:
    """A robot's meshes have far more faces than the picture has pixels, which is slow without a GPU.

    In a copy, the vertices within one cell of a grid become one, and the faces that thus collapse are dropped.
    """
    model = copy.copy(model)
    for mesh in np.flatnonzero(model.mesh_facenum > _MAX_FACES):
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        rows = model.mesh_faceadr[mesh] + np.arange(model.mesh_facenum[mesh])
        cells = np.round(vertices * _MESH_CELLS / np.ptp(vertices, axis=0).max())
        _, first, cell_of = np.unique(cells, axis=0, return_index=True, return_inverse=True)
        vertices[:] = vertices[first][cell_of.ravel()]
        corners = cell_of.ravel()[model.mesh_face[rows]]
        kept = rows[(corners != np.roll(corners, 1, axis=1)).all(axis=1)]
        for faces in (model.mesh_face, model.mesh_facenormal, model.mesh_facetexcoord):
            faces[rows[: len(kept)]] = faces[kept]
        model.mesh_facenum[mesh] = len(kept)
    return model


def _draw(model: Any, pose: dict[str, np.ndarray]) -> np.ndarray:
    context, camera, scene = _studio(model)
    data = mujoco.MjData(model)
    for name, value in pose.items():
        setattr(data, name, value)
    mujoco.mj_forward(model, data)
    mujoco.mjv_updateScene(model, data, mujoco.MjvOption(), None, camera, mujoco.mjtCatBit.mjCAT_ALL, scene)
    viewport, pixels = mujoco.MjrRect(0, 0, _WIDTH, _HEIGHT), np.empty((_HEIGHT, _WIDTH, 3), np.uint8)
    mujoco.mjr_render(viewport, scene, context)
    mujoco.mjr_readPixels(pixels, None, viewport, context)
    return pixels[::-1].copy()
