"""Contacts with a plane as MuJoCo finds them, for the shapes for which MJX finds others."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx
from mujoco.mjx._src import collision_primitive, math

Collision = tuple[jax.Array, jax.Array, jax.Array]  # distances, positions and frames

_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))
# A cylinder's lowest point on each rim, and two more on the lower one: toward the plane, sideways, and along the axis.
_RIM_POINTS = np.array([[1, 0, 1], [1, 0, -1], [-0.5, 0.75**0.5, 1], [-0.5, -(0.75**0.5), 1]])
_ROUNDING = 1e-6


@collision_primitive.collider(ncon=4)
def _plane_box(plane: Any, box: Any) -> Collision:
    """The four lowest corners. MJX's own leaves out those that are a millimetre above the lowest."""
    corners = box.pos + (_CORNERS * box.size) @ box.mat.T
    _, lowest = jax.lax.top_k(-corners @ plane.mat[:, 2], 4)
    return _touching(plane, corners[lowest], math.make_frame(plane.mat[:, 2]))


@collision_primitive.collider(ncon=4)
def _plane_cylinder(plane: Any, cylinder: Any) -> Collision:
    """MJX's own leaves out the upper rim, unless the cylinder lies level."""
    down = -plane.mat[:, 2] @ cylinder.mat
    x, y = _direction(down[:2], np.array([1, 0]))
    axes = jnp.array([[x, y, 0], [y, -x, 0], [0, 0, jnp.where(down[2] < 0, -1, 1)]])
    points = (_RIM_POINTS * cylinder.size[np.array([0, 0, 1])]) @ axes @ cylinder.mat.T
    return _touching(plane, cylinder.pos + points, math.make_frame(plane.mat[:, 2]))


@collision_primitive.collider(ncon=2)
def _plane_capsule(plane: Any, capsule: Any) -> Collision:
    """The friction's axes follow the capsule's. MJX's own do not once it is steep, and are then askew on a slope."""
    normal, axis = plane.mat[:, 2], capsule.mat[:, 2]
    along = plane.mat[:, :2] @ _direction(axis @ plane.mat[:, :2], math.make_frame(normal)[1] @ plane.mat[:, :2])
    ends = capsule.pos + jnp.outer(np.array([1, -1]), capsule.size[1] * axis)
    return _touching(plane, ends - capsule.size[0] * normal, jnp.array([normal, along, jnp.cross(normal, along)]))


def _touching(plane: Any, points: jax.Array, frame: jax.Array) -> Collision:
    normal = plane.mat[:, 2]
    distances = (points - plane.pos) @ normal
    return distances, points - jnp.outer(distances / 2, normal), jnp.tile(frame, (len(points), 1, 1))


def _direction(vector: jax.Array, otherwise: Any) -> jax.Array:
    vector = jnp.where(vector @ vector > _ROUNDING**2, vector, otherwise)
    return vector / jnp.linalg.norm(vector)


COLLIDERS = {
    (mjx.GeomType.PLANE, mjx.GeomType.BOX): _plane_box,
    (mjx.GeomType.PLANE, mjx.GeomType.CYLINDER): _plane_cylinder,
    (mjx.GeomType.PLANE, mjx.GeomType.CAPSULE): _plane_capsule,
}
