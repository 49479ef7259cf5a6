"""One task is one robot: on each engine, a changed parameter moves as a model that was compiled with it does."""

import copy
import re
import string

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from toys import keys

import fenv
from fenv.physics import MuJoCo
from fenv.struct import partition
from fenv.wrappers import RandomizePhysics

pytestmark = pytest.mark.simulator("mujoco")

# A two-link arm with tendons, a slider that is tied to it, and a ball and a tray that drop onto the floor.
ROBOT = string.Template("""
<mujoco>
  <compiler angle="radian"/>
  <size nuser_body="1" nuser_jnt="1" nuser_geom="1" nuser_site="1" nuser_cam="1" nuser_tendon="1" nuser_actuator="1"
        nuser_sensor="1"/>
  <option cone="elliptic" timestep="$timestep" gravity="$gravity" impratio="$impratio" density="$density" wind="$wind"
          viscosity="$viscosity" magnetic="$magnetic" tolerance="$tolerance" ls_tolerance="$ls_tolerance"/>
  <default><geom contype="0" conaffinity="0"/></default>
  <worldbody>
    <light/><site name="hook" pos="0.1 0.1 1.4"/>
    <geom name="floor" type="plane" size="2 2 0.1" conaffinity="1" friction="0.001" solref="0.03 0.1"/>
    <body name="marker" mocap="true" pos="$body_pos" quat="$body_quat"><site name="marker"/></body>
    <body name="upper" pos="0 0 1" gravcomp="$body_gravcomp">
      <inertial pos="$body_ipos" quat="$body_iquat" mass="$body_mass" diaginertia="$body_inertia"/>
      <joint name="shoulder" pos="$jnt_pos" axis="$jnt_axis" armature="$dof_armature" range="$jnt_range"
             damping="$dof_damping $dof_dampingpoly" stiffness="$jnt_stiffness $jnt_stiffnesspoly"
             frictionloss="$dof_frictionloss" springref="$qpos_spring" actuatorfrcrange="$jnt_actfrcrange"/>
      <camera name="eye" pos="$cam_pos" quat="$cam_quat"/>
      <body name="lower" pos="$body_pos" quat="$body_quat">
        <joint name="elbow" axis="0 1 0" range="-0.035 0.035" margin="$jnt_margin" solreflimit="$jnt_solref"
               solimplimit="$jnt_solimp" frictionloss="0.3" solreffriction="$dof_solref" solimpfriction="$dof_solimp"/>
        <geom type="capsule" size="0.02" fromto="0 0 0 0.3 0 0" fluidshape="$geom_fluid"/>
        <site name="tip" pos="$site_pos" quat="$site_quat"/>
      </body>
    </body>
    <geom name="wall" size="0.1" pos="$geom_pos" conaffinity="2"/>
    <body pos="1 0 1">
      <joint name="slide" type="slide" axis="1 0 0" damping="1"/>
      <geom size="0.05" contype="2" adhesion="$geom_adhesion"/>
    </body>
    <body name="ball" pos="$body_pos" simple="false">
      <freejoint/><site name="skin" size="$site_size"/>
      <inertial pos="0 0 0" mass="$body_mass" diaginertia="0.004 0.004 0.004"/>
      <geom size="0.1" contype="1" friction="$geom_friction" solref="$geom_solref" solimp="$geom_solimp"
            margin="$geom_margin" gap="$geom_gap" surfacevel="$geom_surfacevel"/>
    </body>
    <body pos="-1 0 0.08" euler="0.2 0.3 0" simple="false">
      <freejoint/><geom name="tray" type="box" size="$geom_size" quat="$geom_quat"/>
    </body>
  </worldbody>
  <contact>
    <pair geom1="floor" geom2="tray" friction="$pair_friction" solref="$pair_solref" solimp="$pair_solimp"
          solreffriction="$pair_solreffriction" margin="$pair_margin" gap="$pair_gap" adhesion="$pair_adhesion"/>
  </contact>
  <equality>
    <joint joint1="slide" joint2="shoulder" polycoef="$eq_data" solref="$eq_solref" solimp="$eq_solimp"/>
  </equality>
  <tendon>
    <spatial name="rope" stiffness="$tendon_stiffness $tendon_stiffnesspoly" armature="$tendon_armature"
             damping="$tendon_damping $tendon_dampingpoly" frictionloss="$tendon_frictionloss"
             springlength="$tendon_lengthspring" actuatorfrcrange="$tendon_actfrcrange">
      <site site="hook"/><site site="tip"/>
    </spatial>
    <fixed range="$tendon_range" margin="$tendon_margin" solreflimit="$tendon_solref_lim"
           solimplimit="$tendon_solimp_lim" frictionloss="1"
           solreffriction="$tendon_solref_fri" solimpfriction="$tendon_solimp_fri">
      <joint joint="shoulder" coef="$wrap_prm"/>
    </fixed>
  </tendon>
  <actuator>
    <general joint="shoulder" gear="$actuator_gear" gainprm="$actuator_gainprm" biastype="affine" dyntype="filter"
             biasprm="$actuator_biasprm" dynprm="$actuator_dynprm" ctrlrange="$actuator_ctrlrange"
             forcerange="$actuator_forcerange" actrange="$actuator_actrange" armature="$actuator_armature"
             damping="$actuator_damping $actuator_dampingpoly"/>
    <muscle tendon="rope" lengthrange="$actuator_lengthrange" scale="20"/>
  </actuator>
  <sensor>
    $sensor<magnetometer site="tip"/><subtreelinvel body="upper"/>
    <framepos objtype="site" objname="marker"/>
    <framepos objtype="camera" objname="eye"/><framexaxis objtype="camera" objname="eye"/>
    <framexaxis objtype="site" objname="marker"/><jointvel joint="shoulder" cutoff="$sensor_cutoff"/>
  </sensor>
</mujoco>""")
SOLREF, SOLIMP = ("0.02 1", "0.08 0.6"), ("0.9 0.95 0.001", "0.3 0.5 0.01")
# Each parameter's text in the file, and a change of it.
CHANGES = {
    **dict.fromkeys(["jnt_solref", "dof_solref", "pair_solref", "eq_solref"], SOLREF),
    **dict.fromkeys(["jnt_solimp", "dof_solimp", "geom_solimp", "pair_solimp", "eq_solimp"], SOLIMP),
    **dict.fromkeys(["tendon_solref_lim", "tendon_solref_fri"], SOLREF),
    **dict.fromkeys(["tendon_solimp_lim", "tendon_solimp_fri"], SOLIMP),
    **dict.fromkeys(["jnt_margin", "geom_margin", "pair_margin", "tendon_margin"], ("0", "0.03")),
    **dict.fromkeys(["body_quat", "body_iquat", "site_quat", "cam_quat"], ("1 0 0 0", "0.8 0.36 0 0.48")),
    **dict.fromkeys(["dof_armature", "actuator_armature", "tendon_armature", "dof_frictionloss"], ("0", "0.7")),
    **dict.fromkeys(["actuator_damping", "tendon_damping", "dof_damping", "tendon_frictionloss"], ("0", "3")),
    **dict.fromkeys(["actuator_dampingpoly", "tendon_dampingpoly", "dof_dampingpoly"], ("0 0", "5 5")),
    **dict.fromkeys(["jnt_stiffnesspoly", "tendon_stiffnesspoly"], ("0 0", "300 300")),
    **dict.fromkeys(["jnt_stiffness", "tendon_stiffness"], ("10", "40")),
    **dict.fromkeys(["geom_adhesion", "pair_adhesion"], ("0", "300")),
    **dict.fromkeys(["geom_gap", "pair_gap"], ("0", "0.01")),
    **dict.fromkeys(["jnt_range", "jnt_actfrcrange", "tendon_actfrcrange"], ("0 0", "-0.05 0.05")),
    **dict.fromkeys(["actuator_ctrlrange", "actuator_forcerange", "actuator_actrange"], ("0 0", "-0.05 0.05")),
    **dict.fromkeys(["tolerance", "ls_tolerance"], ("1e-8", "1e-7")),
    "timestep": ("0.004", "0.003"),
    "gravity": ("0 0 -9.81", "1 0 -5"),
    "impratio": ("1", "0.05"),
    "density": ("0", "500"),
    "viscosity": ("0.5", "3"),
    "wind": ("0 0 0", "50 0 0"),
    "magnetic": ("0 -0.5 0", "1 0 0"),
    "body_pos": ("0.3 0 0.12", "0.2 0.1 0.15"),
    "body_ipos": ("0.15 0 0", "0.05 0 0.1"),
    "body_mass": ("1", "20"),
    "body_inertia": ("0.01 0.05 0.05", "0.2 0.3 0.2"),
    "body_gravcomp": ("0", "1"),
    "jnt_pos": ("0 0 0", "0.1 0 0"),
    "jnt_axis": ("0 1 0", "0 0.6 0.8"),
    "qpos_spring": ("0", "-0.4"),
    "cam_pos": ("0 0 0", "0.1 0 0"),
    "site_pos": ("0.3 0 0", "0.1 0 0.1"),
    "site_size": ("0.11", "0.01"),
    "geom_size": ("0.1 0.08 0.03", "0.15 0.06 0.02"),
    "geom_pos": ("0.851 0 1", "0.87 0 1"),
    "geom_quat": ("1 0 0 0", "0.96 0 0 0.28"),
    "geom_friction": ("1", "0.002"),
    "geom_solref": ("0.02 0.2", "0.08 0.6"),
    "geom_fluid": ("none", "ellipsoid"),
    "geom_surfacevel": ("0 0 0 0 0 0", "1 0 0 0 0 0"),
    "pair_friction": ("1 1", "0.1 0.1"),
    "pair_solreffriction": ("0 0", "0.2 1"),
    "eq_data": ("0 0.5 0 0 0", "0.1 -1 0 0 0"),
    "tendon_lengthspring": ("-1", "0.3"),
    "tendon_range": ("-0.07 0.07", "-0.01 0.01"),
    "wrap_prm": ("1", "3"),
    "actuator_gear": ("1", "-2"),
    "actuator_gainprm": ("4", "-4"),
    "actuator_biasprm": ("0 -4 0", "0 -40 -2"),
    "actuator_dynprm": ("0.05", "0.5"),
    "actuator_lengthrange": ("0.3 0.9", "0.5 0.6"),
    "sensor_cutoff": ("0", "0.1"),
}
# Too small to show here, or only of use to contact sensors and adhesion.
SUBTLE = {"tolerance", "ls_tolerance", "geom_gap", "pair_gap"}
# For the user's own code and for pictures, or read only under a flag or a transmission that MJX is refused.
IDLE = r"\w+_user|light_\w+|cam_(ipd|fovy)|tendon_width|o_\w+|(ccd|noslip|sleep)_tolerance|actuator_cranklength"
REFUSED = {
    "sensor_noise": "ObservationNoise",
    **dict.fromkeys(["actuator_delay", "sensor_delay", "sensor_interval"], "nsample"),
    **dict.fromkeys(["jnt_springyield", "tendon_springyield"], "springyield. in the MJCF"),
    "wrap_capstan": "Edit the MJCF",
}
NOT_ON_MJX = {
    name
    for name in CHANGES
    if re.search(r"poly|adhesion|gap|fluid|surfacevel|wrap|cutoff|site_size|^actuator_(arm|damp)", name)
}
TOUCH = '<touch site="skin"/>'
STEPS, SUBSTEPS = 10, 8


def edited(*changed, sensor=TOUCH):
    return ROBOT.substitute({name: pair[name in changed] for name, pair in CHANGES.items()}, sensor=sensor)


def compiled(*changed, sensor=TOUCH):
    return mujoco.MjModel.from_xml_string(edited(*changed, sensor=sensor))


def value_in(model, name):
    return np.array(getattr(model.opt if hasattr(model.opt, name) else model, name))


def velocities(model):
    return np.random.default_rng(0).normal(size=model.nv).astype(np.float32) / 2


def by_mujoco(model):
    data, history = mujoco.MjData(model), []
    data.qvel, data.ctrl = velocities(model), 1
    for _ in range(STEPS):
        mujoco.mj_step(model, data, SUBSTEPS)
        mujoco.mj_forward(model, current := copy.copy(data))
        history.append(np.concatenate([current.qpos, current.qvel / 10, np.arcsinh(current.sensordata) / 10]))
    return np.array(history)


@jax.jit
def by_fenv(physics):
    def step(data, _):
        data = physics.step(data, jnp.ones(physics.nu), SUBSTEPS)
        return data, jnp.concatenate([data.qpos, data.qvel / 10, jnp.arcsinh(data.sensordata) / 10])

    return jax.lax.scan(step, physics.make_data(qvel=velocities(physics)), length=STEPS)[1]


def mistaken(engine, names, sensor):
    """The names whose change is not that of the compiled model. All share one program, as in a sweep."""
    base = compiled(sensor=sensor)
    physics = MuJoCo.from_xml_string(edited(sensor=sensor), engine)
    usual = by_mujoco(base)
    expected = {name: by_mujoco(compiled(name, sensor=sensor)) for name in names}
    effects = {name: np.abs(history - usual).max() for name, history in expected.items()}
    assert {name for name, effect in effects.items() if effect < 2e-4} <= SUBTLE
    values = {
        path: np.stack([value_in(compiled(name) if name == path else base, path) for name in names]) for path in names
    }
    geoms, others = partition(values, ("geom_size", "geom_pos", "geom_quat"))  # last, so that masses follow them
    got = jax.vmap(lambda geoms, others: by_fenv(physics.replace(**others).replace(**geoms)))(geoms, others)
    errors = {
        name: np.abs(history - expected[name]).max() for name, history in zip(names, np.asarray(got), strict=True)
    }
    return {name: (error, effects[name]) for name, error in errors.items() if not error < max(1e-4, effects[name] / 50)}


def test_every_parameter_is_tested_refused_or_moves_nothing():
    physics = MuJoCo.from_model(compiled(), "mujoco")
    names = {name for name in physics.model.parameters if not re.fullmatch(IDLE, name)}
    assert names == {*CHANGES, *REFUSED}
    for name, cure in REFUSED.items():
        with pytest.raises(TypeError, match=cure):
            physics.replace(**{name: 0.1})


@pytest.mark.parametrize("x64", [True], indirect=True)  # so that rounding in a bounce hides nothing
@pytest.mark.parametrize("engine", ["mujoco", pytest.param("mjx", marks=pytest.mark.slow)])
def test_every_parameter_moves_as_if_it_were_compiled(engine, x64, monkeypatch):
    # Nothing here reads the first derived fields, and MJX is slow to trace.
    monkeypatch.setattr(MuJoCo, "forward", lambda self, data: data)
    names = sorted(set(CHANGES) - (NOT_ON_MJX if engine == "mjx" else set()))
    # Only site_size needs the touch sensor, which would make MJX compile its solver twice.
    assert mistaken(engine, names, TOUCH if "site_size" in names else "") == {}


@pytest.mark.slow
def test_a_touch_sensor_on_mjx_reads_what_it_does_on_mujoco():
    model = mujoco.MjModel.from_xml_string("""
    <mujoco>
      <worldbody>
        <geom type="plane" size="1 1 1"/>
        <body pos="0 0 0.099"><joint type="slide"/><geom size="0.1"/><site name="skin" size="0.11"/></body>
      </worldbody>
      <sensor><touch site="skin"/></sensor>
    </mujoco>""")
    mujoco.mj_forward(model, expected := mujoco.MjData(model))
    assert expected.sensordata[0] > 1
    np.testing.assert_allclose(MuJoCo.from_model(model, "mjx").make_data().sensordata, expected.sensordata, rtol=1e-3)


PENDULUM = """
<mujoco>
  <option timestep="0.01" {option}/>
  <worldbody>
    {world}
    <body name="bob"><joint name="j" axis="0 1 0"/><geom size="0.05" pos="0.5 0 0" {geom}/><site name="s"/></body>
  </worldbody>
  <actuator><position joint="j" {actuator}/></actuator>
  {more}
</mujoco>
"""
PLANE = '<geom type="plane" size="1 1 1" pos="0 0 -1"/>'
GAPS = {
    "actuator_damping": {"actuator": 'damping="1"'},
    "actuator_armature": {"actuator": 'armature="1"'},
    "actuator_delay": {"actuator": 'delay="0.05" nsample="8"'},
    "sensor_delay": {"more": '<sensor><jointpos joint="j" delay="0.05" nsample="8"/></sensor>'},
    "noslip_iterations": {"option": 'noslip_iterations="3"'},
    "a connect equality": {"more": '<equality><connect body1="bob" anchor="0 0 0"/></equality>'},
    "contacts of sphere with cylinder": {"world": '<geom type="cylinder" size="1 1" pos="0 0 -2"/>'},
    "a rangefinder sensor": {"more": '<sensor><rangefinder site="s"/></sensor>'},
    "the implicit integrator": {"option": 'integrator="implicit"'},
    "a servo's forcerange": {"option": 'integrator="implicitfast"', "actuator": 'kv="1" forcerange="-1 1"'},
    "ls_iterations below 10": {"option": 'iterations="1" ls_iterations="5"', "world": PLANE},
    "a margin between a sphere and a box": {"world": '<geom type="box" size="1 1 1" pos="0 0 -2" margin="0.01"/>'},
    "mjENBL_PRIMALNOSLIP": {"more": '<option><flag primalnoslip="enable"/></option>'},
    "mjSOL_PGS": {"option": 'solver="PGS"'},
}


def pendulum(**parts):
    return PENDULUM.format(**dict.fromkeys(["option", "world", "geom", "actuator", "more"], "") | parts)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    fenv.physics.engine._say_once.cache_clear()


@pytest.mark.parametrize("feature", GAPS)
def test_a_model_that_mjx_gets_wrong_runs_on_mujoco_and_mjx_is_refused(feature, as_on_a_gpu, caplog):
    assert MuJoCo.from_xml_string(pendulum(world=PLANE)).engine == "mjx"
    physics, again = (MuJoCo.from_xml_string(pendulum(**GAPS[feature])) for _ in range(2))
    assert (physics.engine, again.engine) == ("mujoco", "mujoco")
    assert [feature in line for line in caplog.messages] == [True]
    with pytest.raises(ValueError, match=f"{feature}.*Use engine='mujoco'"):
        physics.replace(engine="mjx")


@pytest.mark.parametrize("name", sorted(NOT_ON_MJX))
def test_a_parameter_that_mjx_ignores_moves_the_model_to_mujoco_or_is_refused(name, as_on_a_gpu):
    change = {name: value_in(compiled(name), name)}
    assert MuJoCo.from_model(compiled()).replace(**change).engine == "mujoco"
    with pytest.raises(ValueError, match=f"a change of {name}"):
        MuJoCo.from_model(compiled(), "mjx").replace(**change)


class Swing(fenv.Env):
    physics: MuJoCo

    observation_space = action_space = fenv.spaces.Box(-np.inf, np.inf, (1,))

    def reset(self, key):
        data = self.physics.make_data()
        return data, fenv.TimeStep.of(data.qpos)

    def step(self, data, action):
        data = self.physics.step(data, action, 20)
        return data, fenv.TimeStep.of(data.qpos)


@pytest.mark.parametrize(
    "changes",
    [
        {"dof_frictionloss": 1.0, "viscosity": 0.2, "body_gravcomp": 0.3},  # the file has none of these
        {"actuator_damping": 1.0},  # this one needs MuJoCo
    ],
)
def test_physics_that_is_drawn_on_a_laptop_is_drawn_on_a_gpu(changes, monkeypatch):
    def angles(physics):
        env = RandomizePhysics(Swing(physics), {name: (x / 2, x) for name, x in changes.items()})
        return jax.jit(jax.vmap(lambda key: env.step(env.reset(key)[0], jnp.zeros(1))[1].obs))(keys(4))

    on_laptop = MuJoCo.from_xml_string(pendulum(), "mujoco")
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        on_gpu = MuJoCo.from_xml_string(pendulum())
    expected = angles(on_laptop)
    assert on_gpu.params.keys() == on_laptop.params.keys()  # which a curriculum stores
    assert on_gpu.engine == "mjx" and np.diff(np.sort(expected, axis=None)).min() > 1e-4
    np.testing.assert_allclose(angles(on_gpu), expected, atol=2e-5)


def test_what_the_file_leaves_to_the_compiler_follows_a_change():
    xml = """
    <mujoco>
      <worldbody>
        <body name="hand" mocap="true" pos="{0}"/>
        <body name="held" pos="{1}" quat="{2}"><freejoint/><geom size="0.05"/></body>
      </worldbody>
      <equality><weld body1="hand" body2="held"/></equality>
    </mujoco>"""
    physics = MuJoCo.from_xml_string(xml.format("0 0 1", "0.2 0 1", "1 0 0 0"), "mujoco")
    for x in (0.5, -0.3):  # twice, since a workspace is used again
        changed = physics.replace(
            body_pos=[[0, 0, 0], [0, x, 1], [x, 0, 2]], body_quat=[[1, 0, 0, 0]] * 2 + [[2, 2, 0, 0]]
        )
        expected = by_mujoco(mujoco.MjModel.from_xml_string(xml.format(f"0 {x} 1", f"{x} 0 2", "2 2 0 0")))
        np.testing.assert_allclose(by_fenv(changed), expected, atol=1e-4)


def test_contacts_are_found_where_a_centre_of_mass_or_a_fixed_body_has_moved():
    xml = """
    <mujoco>
      <worldbody>
        <body pos="{0} 0 0"><geom type="box" size="0.3 0.3 0.1"/><geom size="0.01" pos="0 0 -1"/></body>
        <body pos="0 0 0.16" simple="false">
          <freejoint/><inertial pos="0 0 {1}" mass="1" diaginertia="0.1 0.1 0.1"/>
          <geom size="0.05" pos="0.1 0 0"/><geom size="0.05" pos="-0.1 0 0"/>
        </body>
      </worldbody>
    </mujoco>"""
    moved = mujoco.MjModel.from_xml_string(xml.format(0, 0.3))
    physics = MuJoCo.from_xml_string(xml.format(2, 0), "mujoco").replace(
        body_pos=moved.body_pos, body_ipos=moved.body_ipos
    )
    np.testing.assert_allclose(by_fenv(physics), by_mujoco(moved), atol=1e-4)


def test_mjx_multiplies_at_full_precision_and_leaves_lapack_to_the_gpu():
    physics = MuJoCo.from_xml_string(pendulum(geom='contype="0"').replace("<joint ", '<joint type="ball" '), "mjx")
    step = jax.jit(jax.vmap(lambda ctrl: physics.step(physics.make_data(), ctrl).qpos)).trace(jnp.ones((4, 1)))
    for_cuda, for_cpu = (step.lower(lowering_platforms=(platform,)).as_text() for platform in ("cuda", "cpu"))
    assert {"HIGHEST" in line for line in for_cuda.splitlines() if "dot_general" in line} == {True}
    assert "triangular_solve" in for_cuda and "callback" not in for_cuda
    assert "lapack" not in for_cpu  # batched calls of it can wait for each other for ever
