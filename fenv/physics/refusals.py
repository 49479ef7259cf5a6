"""Changes that can be followed for some of a model's objects, and not for others.

Under jit, only the simulation sees which objects were changed. So their values become `REFUSED`, and whoever first
holds the numbers raises the error. MJX cannot raise one, and diverges.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

REFUSED = -np.inf
SIMPLE_BODY_CURE = 'Give it simple="false" in the MJCF.'
_UNKNOWN_INERTIA = (
    "The geoms of body {} cannot change alone, since how its mass follows from them is not known. Pass body_mass and "
    "body_inertia in the same call, or give it an <inertial>. The mass follows by itself where solid primitives make "
    "it up, in a model from a file or an MjSpec without fusestatic, discardvisual, settotalmass or bounds on masses."
)
_SIMPLE_BODY = f"The inertial frame of body {{}} cannot move, since MuJoCo compiled it as simple. {SIMPLE_BODY_CURE}"
_REASONS = {
    "geom_size": "geom_size of geom {} is not allowed. A primitive's sizes must be above 0. A mesh or a height field "
    "has the size of its asset, so leave its row as it is, and change the mesh's scale in the MJCF, or hfield_size.",
    "hfield_size": "hfield_size of height field {} must be above 0 in all four numbers.",
    "actuator_biasprm": "actuator_kp or actuator_kv of actuator {} is not allowed. Neither may be negative. Only a "
    "position servo has kp, and only a position or velocity servo has kv, so leave the others at 0.",
    **dict.fromkeys(["body_mass", "body_inertia"], _UNKNOWN_INERTIA),
    **dict.fromkeys(["body_ipos", "body_iquat"], _SIMPLE_BODY),
}
PATHS = frozenset(_REASONS)


def refuse(rows: Any, values: jax.Array) -> jax.Array:
    return jnp.where(jnp.reshape(rows, (-1,) + (1,) * (values.ndim - 1)), REFUSED, values)


def raise_if_refused(mj: Any, path: str, values: np.ndarray) -> None:
    """`values` may have axes in front of the field's own."""
    if path in _REASONS and (places := np.argwhere(values == REFUSED)).size:
        index = int(places[0, -getattr(mj, path).ndim])
        name = getattr(mj, path.partition("_")[0])(index).name
        raise ValueError(_REASONS[path].format(repr(name or index)))
