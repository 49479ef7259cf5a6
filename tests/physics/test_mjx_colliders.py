"""The contacts that MJX is trusted with are MuJoCo's, at any pose."""

from unittest import mock

import jax
import mujoco
import numpy as np
import pytest
from mujoco import mjx
from mujoco.mjx._src import collision_driver

from fenv.physics.mjx_colliders import COLLIDERS
from fenv.physics.mjx_gaps import _EXACT_CONTACTS
from fenv.physics.numerics import physics_numerics

pytestmark = pytest.mark.simulator("mujoco")

PAIR = """
<mujoco>
  <worldbody>
    <geom type="{}" size="0.1 0.15 0.2" euler="10 20 0"/>
    <body><freejoint/><geom type="{}" size="0.08 0.12 0.1"/></body>
  </worldbody>
</mujoco>"""


def in_order(distances, positions, frames):
    """The contacts that touch. Friction's axes may point either way."""
    rows = np.column_stack([distances, positions, frames[:, 0], np.abs(frames[:, 1])])[distances < 0]
    return rows[np.argsort(rows[:, 1])]


@pytest.mark.parametrize("shapes", sorted(_EXACT_CONTACTS), ids="-".join)
def test_contacts_have_mujocos_depths_places_and_axes(shapes):
    model = mujoco.MjModel.from_xml_string(PAIR.format(*shapes))
    rng, data, poses, expected = np.random.default_rng(0), mujoco.MjData(model), [], []
    while len(poses) < 200:
        data.qpos = rng.normal(0, 0.15, 7)
        mujoco.mj_fwdPosition(model, data)
        if data.ncon and data.contact.dist.min() > -0.03:
            poses.append(data.qpos.copy())
            expected.append(in_order(data.contact.dist, data.contact.pos, data.contact.frame.reshape(-1, 3, 3)))
    with physics_numerics(), mock.patch.dict(collision_driver._COLLISION_FUNC, COLLIDERS):
        ours, blank = mjx.put_model(model, impl="jax"), mjx.make_data(model, impl="jax")
        collide = jax.vmap(
            lambda qpos: mjx.collision(ours, mjx.kinematics(ours, blank.replace(qpos=qpos)))._impl.contact
        )
        found = jax.device_get(jax.jit(collide)(np.array(poses)))
    for *contacts, theirs in zip(found.dist, found.pos, found.frame, expected, strict=True):
        np.testing.assert_allclose(in_order(*contacts), theirs, atol=1e-3)
