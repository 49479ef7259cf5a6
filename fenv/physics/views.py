"""From where a model is seen."""

import functools
from typing import Any, NamedTuple

import mujoco
import numpy as np

_ROOM = 1.2  # the picture's height, in diameters of the robot


class View(NamedTuple):
    """One of the model's cameras, or one that follows `body` at a `distance`, or else MuJoCo's free camera."""

    camera: int | None = None
    body: int | None = None
    distance: float = np.inf

    def as_camera(self, model: Any, data: Any) -> Any:
        camera = mujoco.MjvCamera()
        mujoco.mjv_defaultFreeCamera(model, camera)
        if self.camera is not None:
            camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, self.camera
        elif self.body is not None:
            camera.lookat, camera.distance = np.nan_to_num(data.subtree_com[self.body]), self.distance
        return camera

    def near_plane(self, model: Any) -> float:
        """As a share of the model's extent. On wide terrain, the file's would cut a small robot away."""
        return min(model.vis.map.znear, 0.1 * self.distance / model.stat.extent)


@functools.lru_cache(maxsize=4)
def default_view(model: Any) -> View:
    """The camera "track", or else a view that follows a robot that can travel, or else the model's first camera."""
    if (track := mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_CAMERA, "track")) >= 0:
        return View(camera=track)
    mujoco.mj_fwdPosition(model, data := mujoco.MjData(model))
    if (root := travelling_robot(model, data)) is None:
        return View(camera=0 if model.ncam else None)
    modes = mujoco.mjtCamLight
    is_aimed = model.cam_mode >= int(modes.mjCAMLIGHT_TARGETBODY)
    subjects = model.body_treeid[np.where(is_aimed, model.cam_targetbodyid, model.cam_bodyid)]
    follows = (model.cam_mode != int(modes.mjCAMLIGHT_FIXED)) & (subjects == model.body_treeid[root])
    if follows.any():
        return View(camera=int(follows.argmax()))
    return View(body=root, distance=distance_to_see(model, data, root))


def distance_to_see(model: Any, data: Any, root: int) -> float:
    """The whole tree of that body."""
    geoms = model.body_treeid[model.geom_bodyid] == model.body_treeid[root]
    reaches = np.linalg.norm(data.geom_xpos[geoms] - data.subtree_com[root], axis=1) + model.geom_rbound[geoms]
    radius = reaches.max() if reaches.size else model.stat.extent
    return float(_ROOM * radius / np.tan(np.radians(model.vis.global_.fovy / 2)))


def travelling_robot(model: Any, data: Any) -> int | None:
    """The first body of the first tree that has actuators, and a base that is free or slides without end in a plane."""
    actuated = model.dof_treeid[data.moment_colind[: data.moment_rownnz.sum()]]
    slides = (model.jnt_type == int(mujoco.mjtJoint.mjJNT_SLIDE)) & ~model.jnt_limited.astype(bool)
    is_free = model.jnt_type == int(mujoco.mjtJoint.mjJNT_FREE)
    for tree in np.unique(actuated):
        root = int(np.argmax(model.body_treeid == tree))
        joints = model.jnt_bodyid == root
        if is_free[joints].any() or slides[joints].sum() >= 2:
            return root
    return None
