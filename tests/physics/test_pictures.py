"""A picture shows the scene that is simulated."""

import os

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

from fenv.physics import MuJoCo, camera

pytestmark = pytest.mark.simulator("mujoco")

SCENE = """
<mujoco>
  <statistic center="0 0 0.3" extent="2"/>
  <visual><global {buffer}/><quality shadowsize="64"/></visual>
  <asset><hfield name="hills" nrow="2" ncol="3" size="0.4 0.4 {hfield_size} 0.1" elevation="{hfield_data}"/></asset>
  <worldbody>
    <geom type="plane" size="{floor} 1 0.1" rgba="0 0 1 1"/><geom type="hfield" hfield="hills" pos="0.6 0 0"/>
    <body pos="{body_pos}">
      <joint name="j"/><geom type="box" size="{geom_size}" pos="{geom_pos}" quat="{geom_quat}" rgba="{geom_rgba}"/>
      <inertial pos="0 0 0" mass="1" diaginertia="1 1 1"/>
    </body>
    <camera name="front" pos="0 -3 1" xyaxes="1 0 0 0 1 4" fovy="{cam_fovy}"/>
    <camera name="side" pos="3 0 1" xyaxes="0 1 0 -1 0 4"/>
  </worldbody>
</mujoco>"""
CHANGES = {
    "buffer": ("", ""),
    "floor": (1, 0.3),
    "hfield_size": (0.3, 0.7),
    "hfield_data": ("0 0 1 0 1 0", "1 0 0 1 0 1"),
    "body_pos": ("-0.5 0 0.5", "-0.2 0 0.8"),
    "geom_size": ("0.2 0.1 0.1", "0.2 0.3 0.3"),
    "geom_pos": ("0 0 0", "0 0 0.3"),
    "geom_quat": ("1 0 0 0", "1 0 1 0"),
    "geom_rgba": ("1 0 0 1", "0 1 0 1"),
    "cam_fovy": (45, 30),
}
SIZE = (60, 80)


def scene(*changed, **texts):
    return SCENE.format(**{name: pair[name in changed] for name, pair in CHANGES.items()} | texts)


def picture(xml, **options):
    model = mujoco.MjModel.from_xml_string(xml)
    return np.asarray(camera.draw_model(model, mujoco.MjData(model), **{"size": SIZE} | options))


def share_apart(one, other):
    return (np.abs(np.int32(one) - np.int32(other)).max(axis=-1) > 8).mean()


@pytest.fixture(autouse=True)
def opengl():
    try:
        camera.require_opengl()
    except RuntimeError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


def test_each_env_is_drawn_as_its_edited_file_under_jit_and_vmap():
    physics = MuJoCo.from_xml_string(scene(), "mujoco")
    names = sorted(CHANGES.keys() - {"buffer", "geom_rgba"})
    models = [mujoco.MjModel.from_xml_string(scene(name)) for name in names]
    changes = {name: np.stack([getattr(one, name) for one in models]) for name in names if name != "floor"}
    changes["geom_size"][:, 1] = physics.geom_size[1]  # the height field's follows hfield_size
    data = physics.make_data()
    pictures = np.asarray(jax.jit(jax.vmap(lambda x: physics.replace(**x).render(data, size=SIZE)))(changes))
    usual = physics.render(data, size=SIZE)
    assert share_apart(usual, picture(scene())) == 0  # no change outlasts its picture
    for name, ours in zip(names, pictures, strict=True):
        assert share_apart(ours, picture(scene(name))) < 0.001 < 0.005 < share_apart(ours, usual), name


def test_playgrounds_parameters_are_drawn():
    green = mujoco.MjModel.from_xml_string(scene("geom_rgba"))
    params = {"geom_rgba": green.geom_rgba, "opt.gravity": jnp.zeros(3), "qpos0": jnp.zeros(1)}
    assert share_apart(picture(scene(), params=params), picture(scene("geom_rgba"))) == 0


@pytest.mark.parametrize("buffer", ['offwidth="64" offheight="64"', 'offwidth="3840" offheight="2160"'])
def test_the_files_buffer_size_does_not_matter(buffer):
    ours = picture(scene(buffer=buffer), size=None)
    assert ours.shape == (240, 320, 3) and share_apart(ours, picture(scene(), size=None)) == 0


def test_a_camera_and_a_size_can_be_chosen():
    physics = MuJoCo.from_xml_string(scene(), "mujoco")
    small, large = (np.asarray(physics.render(physics.make_data(), "side", size)) for size in (SIZE, (480, 640)))
    assert share_apart(small, picture(scene(), camera="front")) > 0.1
    assert np.abs(large.reshape(60, 8, 80, 8, 3).mean(axis=(1, 3)) - small).mean() < 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"camera": "sid"}, r"no camera 'sid'. Did you mean 'side'.* \['front', 'side'\]"),
        ({"camera": 1}, "no camera 1"),
        ({"size": 64}, r"\(height, width\)"),
        ({"size": (0, 64)}, "height is 0"),
        ({"size": (64, 100_000)}, "width is 100000.* 4,096"),
    ],
)
def test_bad_cameras_and_sizes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        picture(scene(), **options)


ROVER = """
<mujoco>
  <statistic extent="{extent}"/>
  <worldbody>
    <camera pos="0 -2 0" xyaxes="1 0 0 0 0 1"/>
    <body>
      {base}<geom size="0.1" rgba="1 0 0 1"/>{camera}
      <body><joint name="wheel"/><geom size="0.01"/></body>
    </body>
  </worldbody>
  <actuator>{motor}</actuator>
</mujoco>"""
SLIDE = '<joint type="slide" axis="1 0 0"/>'


@pytest.mark.parametrize(
    ("parts", "is_followed"),
    [
        ({}, True),
        ({"extent": 500}, True),
        ({"base": SLIDE + '<joint type="slide"/>'}, True),
        ({"base": SLIDE}, False),
        ({"motor": ""}, False),
    ],
    ids=["free", "on_wide_terrain", "planar", "on_a_rail", "a_loose_object"],
)
def test_the_default_view_follows_a_robot_that_can_travel(parts, is_followed):
    usual = {"extent": 1, "base": "<freejoint/>", "camera": "", "motor": '<motor joint="wheel"/>'}
    model = mujoco.MjModel.from_xml_string(ROVER.format(**usual | parts))
    data = mujoco.MjData(model)
    near = np.asarray(camera.draw_model(model, data, size=SIZE))
    data.qpos[0] = 30
    far = np.asarray(camera.draw_model(model, data, size=SIZE))
    assert (near[..., 0] > 50).mean() > 0.005
    assert (share_apart(near, far) < 0.005) == far.any() == is_followed


def test_the_models_own_following_camera_comes_first():
    chase = '<camera name="chase" mode="trackcom" pos="0 -1 0" xyaxes="1 0 0 0 0 1"/>'
    xml = ROVER.format(extent=1, base="<freejoint/>", camera=chase, motor='<motor joint="wheel"/>')
    assert share_apart(picture(xml), picture(xml, camera="chase")) == 0
