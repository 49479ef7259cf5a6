"""Pictures of a MuJoCo model, for `MuJoCo`, Brax and Playground.

MuJoCo's own renderer opens a new OpenGL context each time, and needs a display unless MUJOCO_GL
was set before MuJoCo was imported.
"""

import concurrent.futures
import copy
import functools
import importlib
import os
import re
import sys
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from ..checks import check_count, suggest
from .parameters import Parameters, as_compiled
from .pictures import draw_on_host
from .posing import PosedModel
from .scenes import DEFAULT_SIZE, REQUESTS, Scene
from .views import View, default_view

POSE = ("qpos", "mocap_pos", "mocap_quat")
_MAX_SIDE = 4096
_MAX_GEOMS = 10_000
_MESH_CELLS = 48  # along a mesh's longest side
_MAX_FACES = 2000
_MAX_SHADOW = 4096  # MuJoCo's default. Without a GPU, a larger shadow map takes most of a picture's time
# The parameters that can show. A camera may follow a centre of mass.
_VISIBLE = re.compile(
    r"(body|geom|site|jnt)_(pos|quat|size|axis|rgba)|(cam|light|mat|hfield)_\w+|tendon_(width|rgba)|body_(mass|ipos)|qpos0"
)
# An OpenGL context belongs to one thread, and JAX calls back from many.
_GL_THREAD = concurrent.futures.ThreadPoolExecutor(1, "fenv-opengl")


def draw_model(
    model: Any,
    data: Any,
    params: Parameters | None = None,
    camera: str | None = None,
    size: tuple[int, int] | None = None,
) -> jax.Array:
    """`data` has some of the fields in `POSE`, and `params` go by their paths in the `mujoco.MjModel`."""
    size = _checked_size(DEFAULT_SIZE if size is None else size)
    pose = {name: getattr(data, name) for name in POSE if hasattr(data, name)}
    visible = {path: jnp.asarray(value) for path, value in (params or {}).items() if _VISIBLE.fullmatch(path)}
    scene = Scene(pose, as_compiled(model, visible), model, camera, size)
    if (requests := REQUESTS.get()) is None:
        return draw_scene(scene)
    requests.append((scene, blank := jnp.zeros((*size, 3), np.uint8)))
    return blank


def draw_scene(scene: Scene) -> jax.Array:
    model = scene.model
    view = default_view(model) if scene.camera is None else View(camera=_camera_id(model, scene.camera))
    require_opengl()  # here, since an error from a callback is hard to read

    def draw(scene: Scene) -> np.ndarray:
        scene = jax.device_get(scene)
        return _GL_THREAD.submit(lambda: _studio(model).draw(scene, view)).result()

    return draw_on_host(draw, scene, *scene.size)


def _checked_size(size: Any) -> tuple[int, int]:
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise ValueError(f"size is {size!r}, but must be (height, width) in pixels, such as (480, 640).")
    return check_count("The height", size[0], most=_MAX_SIDE), check_count("The width", size[1], most=_MAX_SIDE)


def _camera_id(model: Any, name: Any) -> int:
    names = [model.camera(index).name for index in range(model.ncam)]
    if not isinstance(name, str) or not name or name not in names:
        known = [name for name in names if name]
        raise ValueError(
            f"The model has no camera {name!r}.{suggest(str(name), known)} It has {known}. Name one of those, leave "
            "`camera` out, or add a <camera> to the MJCF."
        )
    return names.index(name)


def require_opengl() -> None:
    _GL_THREAD.submit(_open_context).result()


@functools.cache
def _open_context() -> Any:
    is_headless = sys.platform == "linux" and not (os.environ.get("MUJOCO_GL") or os.environ.get("DISPLAY"))
    try:
        context = importlib.import_module("mujoco.egl" if is_headless else "mujoco").GLContext(*DEFAULT_SIZE[::-1])
        context.make_current()
    except Exception as error:  # each back end fails in a way of its own
        raise RuntimeError(
            f"MuJoCo needs OpenGL to draw, and got no context: {error!r}. Without a display it uses EGL: install "
            "your GPU's driver, or Mesa's software one (apt install libegl1 libopengl0 libgl1-mesa-dri), "
            "or set MUJOCO_GL."
        ) from error
    return context


class _Studio:
    """A copy of a model to draw, and what OpenGL holds of it. Only for `_GL_THREAD`."""

    def __init__(self, original: Any):
        model = _with_coarse_meshes(original)
        model.vis.global_.offheight, model.vis.global_.offwidth = DEFAULT_SIZE  # the file's may be tiny, or huge
        model.vis.quality.shadowsize = min(model.vis.quality.shadowsize, _MAX_SHADOW)
        self._posed = PosedModel(original, model)
        self._scene = mujoco.MjvScene(model, _MAX_GEOMS)
        self._context = _context_for(model)

    def draw(self, scene: Scene, view: View) -> np.ndarray:
        model, data = self._posed.model, self._posed.data
        height, width = scene.size
        self._show(scene)
        if (self._context.offHeight, self._context.offWidth) != (height, width):
            mujoco.mjr_resizeOffscreen(width, height, self._context)
        model.vis.map.znear = view.near_plane(self._posed.original)
        camera, everything = view.as_camera(model, data), mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(model, data, mujoco.MjvOption(), None, camera, everything, self._scene)
        viewport, pixels = mujoco.MjrRect(0, 0, width, height), np.empty((height, width, 3), np.uint8)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        mujoco.mjr_render(viewport, self._scene, self._context)
        mujoco.mjr_readPixels(pixels, None, viewport, self._context)
        return pixels[::-1].copy()

    def _show(self, scene: Scene) -> None:
        model = self._posed.model
        planes = _planes(model)
        changed = self._posed.show(scene)
        if not np.array_equal(planes, _planes(model)):  # a context draws its planes once
            self._context.free()
            self._context = _context_for(model)
        elif changed & {"hfield_size", "hfield_data"}:
            for index in range(model.nhfield):
                mujoco.mjr_uploadHField(model, self._context, index)


_studio = functools.lru_cache(maxsize=1)(_Studio)


def _context_for(model: Any) -> Any:
    return mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_100)


def _planes(model: Any) -> np.ndarray:
    return model.geom_size[model.geom_type == int(mujoco.mjtGeom.mjGEOM_PLANE)]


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
