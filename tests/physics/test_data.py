"""What a task reads from `Data`, against plain MuJoCo: fields, contacts, rays and equalities."""

import copy

import jax
import jax.numpy as jnp
import mujoco
import mujoco.batch
import numpy as np
import pytest
from toys import KEY, count_compilations, looping

import fenv
from fenv.physics import Contact, MuJoCo
from fenv.physics.data import DYNAMICS, FOR_SENSORS, KINEMATICS
from fenv_agents.storage import checkpoints, migrations

pytestmark = pytest.mark.simulator("mujoco")
ENGINES = ["mujoco", pytest.param("mjx", marks=pytest.mark.slow)]

# A hopper, whose foot is pressed into the floor. No sensor makes MuJoCo compute cfrc_ext or subtree_linvel.
HOPPER = """
<mujoco>
  <option timestep="0.004" viscosity="0.1"/>
  <worldbody>
    <light pos="0 0 3"/><camera pos="1 0 0"/>
    <geom name="floor" type="plane" size="1 1 1"/>
    <body name="trunk" pos="0 0 0.345" gravcomp="0.2">
      <joint name="rise" type="slide"/><geom name="trunk" size="0.05" mass="2"/><site name="top" pos="0 0 0.1"/>
      <body name="leg">
        <joint name="hip" axis="0 1 0" damping="0.1" stiffness="1"/><site name="toe" pos="0.1 0 -0.3"/>
        <geom name="foot" size="0.05" pos="0.02 0 -0.3"/><geom name="leg" size="0.02" pos="0 0 -0.1"/>
      </body>
    </body>
  </worldbody>
  <tendon><spatial stiffness="1"><site site="top"/><site site="toe"/></spatial></tendon>
  <actuator><position joint="hip" kp="5" timeconst="0.02"/></actuator>
  <sensor><jointvel joint="hip"/></sensor>
  <keyframe><key name="home" qpos="0.1 0.2" ctrl="0.3"/></keyframe>
</mujoco>"""
CONTACTS = {
    "parts": Contact(["foot", "trunk"], "floor"),
    "floor": Contact("floor", "body:leg"),
    "leg": Contact("body:leg"),
    "standing": Contact("foot", "world"),
}
NOT_ON_MJX = {
    *("xiquat", "geom_xquat", "site_xquat", "light_xpos", "light_xdir", "qfrc_spring", "qfrc_damper"),
    *("qfrc_fluid", "qfrc_adhesion", "flexvert_xpos", "flexedge_length", "flexedge_velocity"),
}
LAZY = (*KINEMATICS, *DYNAMICS, *FOR_SENSORS)
MASSES = np.array([[0, 2, 0.5], [0, 6, 1.5]], np.float32)
SUBSTEPS = 12

step = jax.jit(MuJoCo.step, static_argnums=3)


def hopper(engine="mujoco", **options):
    return MuJoCo.from_xml_string(HOPPER, engine, **options)


def by_mujoco(body_mass=None, wind=0):
    """The data after a step, and the mean force on the foot during it."""
    model = mujoco.MjModel.from_xml_string(HOPPER)
    model.opt.wind = wind
    if body_mass is not None:
        model.body_mass = body_mass
    mujoco.mj_setConst(model, mujoco.MjData(model))
    data, forces = mujoco.MjData(model), []
    data.ctrl = 0.5
    for _ in range(SUBSTEPS):
        mujoco.mj_step(model, data)
        mujoco.mj_contactForce(model, data, 0, wrench := np.zeros(6))
        forces.append(wrench[:3] @ data.contact[0].frame.reshape(3, 3))
    for compute in (mujoco.mj_forward, mujoco.mj_rnePostConstraint, mujoco.mj_subtreeVel):
        compute(model, data)
    return data, np.mean(forces, axis=0)


def assert_close(ours, theirs, name=""):
    np.testing.assert_allclose(ours, np.reshape(theirs, np.shape(ours)), rtol=2e-3, atol=2e-3, err_msg=name)


@pytest.fixture(scope="module", params=ENGINES)
def stepped(request):
    """Two hoppers of different masses, after they have left a scan, a vmap and a jit."""
    physics = hopper(request.param, contacts=CONTACTS)

    def play(body_mass):
        heavy = physics.replace(body_mass=body_mass)
        return jax.lax.scan(lambda data, _: (heavy.step(data, [0.5], SUBSTEPS), None), heavy.make_data(), length=1)[0]

    return jax.jit(jax.vmap(play))(MASSES)


@pytest.fixture
def calls(monkeypatch):
    """The stage of each call of `Batch.forward`."""
    stages, forward = [], mujoco.batch.Batch.forward
    spy = lambda self, ids, stage: (stages.append(stage), forward(self, ids, stage))  # noqa: E731
    monkeypatch.setattr(mujoco.batch.Batch, "forward", spy)
    return stages


def test_each_field_is_mujocos_or_is_refused_by_name(stepped):
    refused = NOT_ON_MJX if stepped.engine == "mjx" else set()
    fields = {name: getattr(stepped, name) for name in LAZY if name not in refused}
    for row, masses in enumerate(MASSES):
        expected, _ = by_mujoco(masses)
        for name, values in fields.items():
            scale = np.abs(getattr(expected, name)).max(initial=0)
            assert scale or name.startswith(("flex", "qfrc_adhesion")), name  # or a field of zeros would pass
            assert_close(values[row] / (scale or 1), getattr(expected, name) / (scale or 1), name)
    assert fields["geom_xmat"].shape == (2, 4, 3, 3) and fields["ximat"].shape == (2, 3, 3, 3)
    for name in refused:
        with pytest.raises(AttributeError, match=f"{name}. Use engine='mujoco'"):
            getattr(stepped, name)


def test_a_contacts_force_is_its_mean_on_the_part_in_the_worlds_frame(stepped):
    expected, force = (np.stack(side) for side in zip(*map(by_mujoco, MASSES), strict=True))
    assert force[:, 2].min() > 10 and np.abs(force[:, 0]).min() > 0.1
    assert stepped.contact("parts").found.tolist() == [[True, False]] * 2
    assert_close(stepped.contact("parts").force, np.stack([force, 0 * force], axis=1))
    for name, sign in {"floor": -1, "leg": 1, "standing": 1}.items():
        assert stepped.contact(name).found.tolist() == [True, True]
        assert_close(stepped.contact(name).force, sign * force, name)
    assert_close(stepped.sensordata, [one.sensordata for one in expected])


def test_contacts_change_no_bit_of_a_step_and_are_current_at_the_start():
    plain, sensed = (x.replace(sensor_cutoff=0.01) for x in (hopper(), hopper(contacts=CONTACTS)))
    ends = [step(physics, physics.make_data(), jnp.ones(1), SUBSTEPS) for physics in (plain, sensed)]
    for name in ("internal", "sensordata", "xpos"):
        np.testing.assert_array_equal(*(getattr(end, name) for end in ends))
    assert abs(ends[1].sensordata[0]) == np.float32(0.01)
    start = sensed.make_data()
    assert_close(start.contact("leg").force, start.cfrc_ext[2, 3:])
    assert start.contact("leg").found and not sensed.make_data(keyframe="home").contact("leg").found


def test_a_ball_touches_down_as_often_whatever_the_substeps():
    physics = MuJoCo.from_xml_string(
        """<mujoco><worldbody><geom type="plane" size="1 1 1" solref="-1e5 -20"/>
        <body pos="0 0 1"><freejoint/><geom name="ball" size="0.05" solref="-1e5 -20"/></body></worldbody></mujoco>""",
        "mujoco",
        contacts={"ball": Contact("ball")},
    )

    def bounce(substeps):
        play = lambda data, _: (physics.step(data, substeps=substeps),) * 2  # noqa: E731
        found, force = jax.lax.scan(play, physics.make_data(), length=1500 // substeps)[1].contact("ball")
        return np.sum(found[1:] & ~found[:-1]), force[:, 2].mean()

    (touches, force), (coarse_touches, coarse_force) = bounce(1), bounce(10)
    assert touches == coarse_touches >= 4
    assert_close(coarse_force, force)


@pytest.mark.optimized
def test_a_task_pays_for_no_field_unless_it_reads_one_and_once_for_several(calls):
    physics = hopper()
    data = jax.vmap(lambda _: physics.make_data())(np.arange(2))
    for names, runs in [(["qpos"], 0), (["actuator_force", "qacc", "qfrc_actuator"], 1)]:
        calls.clear()
        play = lambda data: [getattr(physics.step(data), name) for name in names]  # noqa: B023, E731
        jax.block_until_ready(jax.jit(jax.vmap(play))(data))
        assert calls == [int(mujoco.mjtStage.mjSTAGE_ACC)] * runs


def test_a_parameter_that_is_set_after_make_data_keeps_a_scans_carry_and_gives_no_wrong_field():
    physics, wind = hopper(), [30, 0, 0]
    windy, start = physics.replace(wind=wind), physics.make_data()

    def blow(data, _):
        data = windy.step(data, [0.5], SUBSTEPS)
        return data, data.replace(time=0).qfrc_fluid

    end, forces = jax.lax.scan(blow, start, length=1)
    assert_close(forces, by_mujoco(wind=wind)[0].qfrc_fluid)
    assert_close(step(windy, windy.make_data(), jnp.full(1, 0.5), SUBSTEPS).qfrc_fluid, forces)
    assert np.abs(forces[0] - by_mujoco()[0].qfrc_fluid).max() > 0.1
    for read in (lambda data: data.qacc, jax.jit(lambda data: data.qacc)):
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="same parameters before make_data"):
            read(end).block_until_ready()


class Hop(fenv.Env):
    physics: MuJoCo

    observation_space = action_space = fenv.spaces.Box(-np.inf, np.inf, (1,))

    def reset(self, key):
        return self.physics.make_data(), fenv.TimeStep.of(jnp.zeros(1))

    def step(self, data, action):
        data = self.physics.step(data, action, SUBSTEPS)
        return data, fenv.TimeStep.of(data.qfrc_fluid[1:])


def test_a_running_env_takes_a_parameter_that_it_did_not_start_with():
    env = looping(Hop(hopper()), 1)
    windy, state = env.replace(wind=[30, 0, 0]), env.reset(KEY)[0]
    steps = jax.lax.scan(windy.step, state, jnp.full((2, 1), 0.5))[1]
    assert_close(steps.final_obs, [by_mujoco(wind=[30, 0, 0])[0].qfrc_fluid[1]] * 2)


def test_reading_again_compiles_nothing_and_a_diverged_simulation_reads_nan():
    physics = hopper(contacts=CONTACTS)
    down = jnp.array([0.0, 0, -1])
    read = lambda data: [data.qacc, data.cfrc_ext, data.contact("leg").force, physics.ray(data, -down, down)]  # noqa: E731
    sound, diverged = (step(physics, physics.make_data(), jnp.array([ctrl]), SUBSTEPS) for ctrl in (0.5, np.nan))
    before = read(sound)
    with count_compilations() as compiled:
        after = read(diverged)
    assert not compiled and not diverged.contact("leg").found
    assert all(np.isfinite(x).all() for x in before) and all(np.isnan(x).all() for x in after)


YARD = """
<mujoco>
  <worldbody>
    <geom type="plane" size="1 1 1"/>
    <geom name="marker" size="0.1" pos="1 0 0.5" contype="0" conaffinity="0"/>
    <body name="kerb" pos="2 0 0"><geom type="box" size="0.2 0.2 0.25" euler="0 0 20" rgba="0 0 0 0" group="4"/></body>
    <body name="robot" pos="0 0 1">
      <joint type="slide"/><geom size="0.1"/><body name="foot" pos="0 0 -0.5"><geom size="0.1"/></body>
    </body>
    {}
  </worldbody>
</mujoco>"""


@pytest.mark.parametrize("engine", ENGINES)
def test_rays_hit_what_collides_and_is_not_left_out(engine, monkeypatch):
    monkeypatch.setattr(MuJoCo, "forward", lambda self, data: data)  # rays need none, and MJX is slow to compile
    physics = MuJoCo.from_xml_string(YARD.format(""), engine)
    data, origins, down = physics.make_data(qpos=[0.2]), np.array([[x, 0, 2] for x in range(4)]), [0, 0, -5]
    assert_close(physics.ray(data, origins, down), [0.7, 2, 1.75, 2])
    assert_close(physics.ray(data, origins, down, exclude="robot", visual=True), [2, 1.4, 1.75, 2])
    odd = physics.ray(data, origins[:, None], [[0, 0, 1], [0, 0, 0]])
    np.testing.assert_array_equal(odd, [[np.inf, np.nan]] * 4)

    def scan(height):
        return physics.replace(body_pos=physics.body_pos.at[1, 2].set(height)).ray(data, origins, down, exclude="robot")

    assert_close(jax.vmap(scan)(jnp.array([0, 0.5])), [[2, 2, 1.75, 2], [2, 2, 1.25, 2]])


def test_rays_see_changed_sizes_and_a_plane_has_no_end():
    physics = MuJoCo.from_xml_string(YARD.format(""), "mujoco")
    taller = physics.replace(geom_size=physics.geom_size.at[2, 2].set(0.75))
    assert_close(taller.ray(physics.make_data(), [[2, 0, 2], [9, 0, 2]], [0, 0, -1]), [1.25, 2])


def test_forces_are_those_on_each_rows_own_terrain():
    xml = """<mujoco><asset><hfield name="h" nrow="2" ncol="2" size="1 1 0.1 1" elevation="{}"/></asset><worldbody>
    <geom type="hfield" hfield="h"/><body pos="0.1 0.3 0.14"><freejoint/><geom size="0.1"/></body>
    </worldbody></mujoco>"""
    physics = MuJoCo.from_xml_string(xml.format("0 0 0 0"), "mujoco")
    models = [mujoco.MjModel.from_xml_string(xml.format(text)) for text in ("0 1 0 1", "1 1 0 0")]
    data = jax.vmap(lambda x: physics.replace(hfield_data=x).make_data())(np.stack([x.hfield_data for x in models]))
    for row, model in enumerate(models):
        mujoco.mj_forward(model, expected := mujoco.MjData(model))
        mujoco.mj_rnePostConstraint(model, expected)
        assert expected.ncon
        assert_close(data.qacc[row], expected.qacc)
        assert_close(data.cfrc_ext[row], expected.cfrc_ext)


def test_mjx_refuses_a_ray_that_it_would_pass_through_a_geom(monkeypatch):
    monkeypatch.setattr(MuJoCo, "forward", lambda self, data: data)
    physics = MuJoCo.from_xml_string(
        YARD.format('<geom type="cylinder" size="1 1" contype="0" conaffinity="0"/>'), "mjx"
    )
    with pytest.raises(ValueError, match="no ray at a cylinder"):
        physics.ray(physics.make_data(), [0, 0, 2], [0, 0, -1], visual=True)


LATCH = """
<mujoco>
  <worldbody><body><joint name="z" type="slide"/><geom size="0.1"/></body></worldbody>
  <equality><joint name="spare" joint1="z" active="false"/><joint name="latch" joint1="z"/></equality>
</mujoco>"""


@pytest.mark.parametrize("engine", ENGINES)
def test_an_equality_is_switched_and_stays_so(engine):
    physics = MuJoCo.from_xml_string(LATCH, engine)
    data, model = physics.make_data(eq_active=[0, 0]), physics.model.mj
    expected = mujoco.MjData(model)
    expected.eq_active, heights = False, []
    for switch in (None, True, None, False):
        if switch is not None:
            data = data.replace(eq_active=data.eq_active.at[physics.equality_id("latch")].set(switch))
            expected.eq_active[1] = switch
        data = step(physics, data, None, 50)
        mujoco.mj_step(model, expected, 50)
        assert_close(data.qvel, expected.qvel)
        heights.append(data.qpos[0])
    assert data.eq_active.dtype == bool and max(heights[0], heights[3]) < -0.04 < -0.002 < heights[2]


def test_a_checkpoint_from_before_data_held_switches_and_parameters_steps_on_alike(tmp_path):
    physics = MuJoCo.from_xml_string(LATCH, "mujoco")
    data = step(physics, physics.make_data(), None, 50)
    arrays = checkpoints.to_arrays({"envs": data})
    del arrays["envs.eq_active"], arrays["envs.packed_params"]
    template = jax.eval_shape(copy.copy, data)
    old = migrations.with_current_robots(checkpoints.Checkpoint(tmp_path, arrays), "envs", template)
    ends = [step(physics, start, None, 50) for start in (data, old.read("envs", template))]
    jax.tree.map(np.testing.assert_array_equal, *ends)


@pytest.mark.parametrize("contacts", [None, {"floor": Contact("world")}], ids=["plain", "with_contacts"])
@pytest.mark.parametrize("memory", ["14K", "40K"])
def test_a_full_arena_counts_as_diverged_and_the_cure_is_said_once(memory, contacts, caplog):
    boxes = "".join(f'<body pos="{x} 0 0.3"><freejoint/><geom type="box" size=".1 .1 .1"/></body>' for x in range(8))
    xml = f'<mujoco><size memory="{memory}"/><worldbody><geom type="plane" size="9 9 1"/>{boxes}</worldbody></mujoco>'
    physics = MuJoCo.from_xml_string(xml, "mujoco", contacts=contacts)
    fenv.physics.data.load("on_mujoco")._report_full_arena.cache_clear()
    falling = step(physics, physics.make_data(), None, 90)
    assert not falling.diverged and not caplog.messages
    assert all(step(physics, falling, None, 90).diverged for _ in range(2))
    assert ['<size memory="1M"/>' in line for line in caplog.messages] == [True]


def test_a_geom_that_is_only_within_its_gap_does_not_touch():
    xml = """<mujoco><option><flag sensor="{}"/></option><worldbody><geom type="plane" size="1 1 1"/>
    <body pos="0 0 0.15"><freejoint/><geom name="ball" size="0.1" gap="0.1"/></body></worldbody></mujoco>"""
    physics = MuJoCo.from_xml_string(xml.format("enable"), "mujoco", contacts={"ball": Contact("ball")})
    floating = physics.make_data()
    assert not floating.contact("ball").found
    assert physics.step(floating, substeps=200).contact("ball").found
    with pytest.raises(ValueError, match='sensor="disable"'):
        MuJoCo.from_xml_string(xml.format("disable"), contacts={"ball": Contact("ball")})


def test_a_keyframe_is_a_constant():
    physics = hopper()
    home = jax.jit(lambda: np.concatenate([physics.keyframe("home").qpos, physics.keyframe("home").ctrl]))()
    assert_close(home, [0.1, 0.2, 0.3])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda p: p.make_data().actuator_forces, "Did you mean 'actuator_force'"),
        (lambda p: p.make_data().qfrc_inverse, "does not give 'qfrc_inverse'"),
        (lambda p: p.make_data().contact("feet"), r"Load it with contacts=\{'feet'"),
        (lambda p: p.keyframe("hom"), "Did you mean 'home'"),
        (lambda p: p.step(hopper(contacts=CONTACTS).make_data()), "another model"),
        (lambda p: p.ray(p.make_data(), np.zeros((4, 3)), np.ones((2, 3))), r"\(4, 3\) and directions \(2, 3\)"),
        (lambda p: p.ray(p.make_data(), np.zeros(3), np.ones(3), exclude="trunc"), "Did you mean 'trunk'"),
        (lambda p: hopper(contacts={"a": Contact("fot")}), "no geom or body 'fot'. Did you mean 'foot'"),
        (lambda p: hopper(contacts={"a": Contact("leg")}), "'geom:leg' or 'body:leg'"),
        (lambda p: hopper(contacts={"a": ["foot"]}), "must be a dict such as"),
        (lambda p: Contact([]), "list of names"),
        (lambda p: Contact("foot", ["floor"]), "one geom or body"),
        (lambda p: MuJoCo.from_xml_string(YARD.format(""), contacts={"a": Contact("marker")}), "collides with nothing"),
        (lambda p: MuJoCo.from_model(p.model.mj, contacts=CONTACTS), "Give its mujoco.MjSpec"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((AttributeError, TypeError, ValueError), match=message):
        mistake(hopper())
