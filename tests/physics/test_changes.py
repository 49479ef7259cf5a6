"""Changed geoms, terrain and servo gains, against the edited MJCF as MuJoCo compiles it."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from toys import count_compilations, keys, looping

import fenv
from fenv.physics import MuJoCo
from fenv.physics.row_models import RowModels
from fenv.wrappers import RandomizePhysics

pytestmark = pytest.mark.simulator("mujoco")

compiled = mujoco.MjModel.from_xml_string
STEPS = 150
MESH = '<asset><mesh name="tet" vertex="0 0 0  .2 0 0  0 .2 0  0 0 .2"/></asset>'


def words(values):
    return " ".join(map(repr, np.ravel(values).tolist()))


def by_mujoco(model):
    data = mujoco.MjData(model)
    data.ctrl = 1
    mujoco.mj_step(model, data, STEPS)
    return data.qpos


@jax.jit
def by_fenv(physics):
    return physics.step(physics.make_data(), jnp.ones(physics.nu), STEPS).qpos


def solids(rng, kinds):
    """A body for each list of shapes. The geoms take turns to have a density, a mass, or a group that is left out."""
    weights = ['density="300"', 'mass="2"', "", 'group="4"']
    bodies = [
        "".join(
            f'<geom type="{kind}" size="{words(rng.uniform(0.02, 0.3, 3))}" pos="{words(rng.normal(0, 0.1, 3))}" '
            f'quat="{words(rng.normal(size=4))}" {weight}/>'
            for kind, weight in zip(shapes, weights, strict=False)
        )
        for shapes in kinds
    ]
    world = "".join(f"<body><freejoint/>{geoms}</body>" for geoms in bodies)
    return f'<mujoco><compiler inertiagrouprange="0 3"/><worldbody>{world}</worldbody></mujoco>'


def tensors(inertia, quats):
    axes = np.zeros((len(quats), 9))
    for matrix, quat in zip(axes, np.float64(quats), strict=True):
        mujoco.mju_quat2Mat(matrix, quat)
    return np.einsum("bij,bj,bkj->bik", axes.reshape(-1, 3, 3), inertia, axes.reshape(-1, 3, 3))


SHAPES = ["sphere", "capsule", "ellipsoid", "cylinder", "box"]


@pytest.mark.parametrize(
    "kinds", [[[shape] for shape in SHAPES], [["box"], SHAPES[:4], SHAPES[:0:-1], ["capsule"] * 2]]
)
def test_any_geoms_give_the_inertia_that_the_compiler_does(kinds):
    rng = np.random.default_rng(0)
    physics = MuJoCo.from_xml_string(solids(rng, kinds), "mujoco")
    for _ in range(20):  # each from the one before
        model = compiled(solids(rng, kinds))
        physics = physics.replace(geom_size=model.geom_size, geom_pos=model.geom_pos, geom_quat=2 * model.geom_quat)
        np.testing.assert_allclose(physics.body_mass, model.body_mass, rtol=1e-5)
        np.testing.assert_allclose(physics.body_ipos, model.body_ipos, atol=1e-6)
        ours, theirs = (tensors(one.body_inertia, one.body_iquat)[1:] for one in (physics, model))
        assert (np.abs(ours - theirs).max(axis=(1, 2)) < 1e-5 * theirs.max(axis=(1, 2))).all()


def ball(size=0.1, geom="", body="", top=""):
    return f"""<mujoco>{top}<worldbody>
      <body name="ball"><freejoint/>{body}<geom name="skin" size="{size}" {geom}/></body>
    </worldbody></mujoco>"""


def test_a_mass_that_is_given_stays_whenever_it_was_given():
    physics, larger = MuJoCo.from_xml_string(ball(), "mujoco"), compiled(ball(0.2))
    size = {"geom_size": larger.geom_size}
    assert physics.replace(body_mass=physics.body_mass, **size).body_mass[1] == physics.body_mass[1]
    heavy = physics.replace(body_mass=[0, 7]).replace(**size)
    assert heavy.body_mass[1] == 7
    np.testing.assert_allclose(heavy.body_inertia, larger.body_inertia, rtol=1e-5)
    explicit = MuJoCo.from_xml_string(ball(body='<inertial pos="0 0 0" mass="3" diaginertia="1 1 1"/>'), "mujoco")
    assert explicit.replace(**size).body_mass[1] == 3


@pytest.mark.parametrize(
    "load",
    [
        lambda: compiled(ball()),
        lambda: mujoco.MjSpec.from_string(ball(geom='shellinertia="true"')),
        lambda: mujoco.MjSpec.from_string(ball(top='<compiler boundmass="50"/>')),
        lambda: mujoco.MjSpec.from_string(ball(top='<compiler boundinertia="1"/>')),
        lambda: mujoco.MjSpec.from_string(
            ball(top='<compiler discardvisual="true"/>', body='<geom size="0.1" contype="0" conaffinity="0"/>')
        ),
        lambda: mujoco.MjSpec.from_string(ball(top=MESH, body='<geom type="mesh" mesh="tet"/>')),
    ],
    ids=["compiled", "shell", "boundmass", "boundinertia", "discardvisual", "mesh"],
)
def test_a_mass_that_cannot_be_followed_must_be_given(load):
    physics = MuJoCo.from_model(load(), "mujoco")
    size = physics.geom_size.at[-1, 0].set(0.2)
    with pytest.raises(ValueError, match=r"body 'ball' .* Pass body_mass and body_inertia"):
        physics.replace(geom_size=size)
    assert physics.replace(geom_size=size, body_mass=2, body_inertia=1).body_mass[1] == 2
    assert physics.replace(geom_size=physics.geom_size).body_mass[1] == physics.body_mass[1]


def test_models_that_differ_only_in_how_a_mass_is_written_share_no_program():
    by_density = MuJoCo.from_xml_string(ball("0.5 0.5 0.5", 'type="box" density="8"'), "mujoco")
    by_mass = MuJoCo.from_xml_string(ball("0.5 0.5 0.5", 'type="box" mass="8"'), "mujoco")
    assert [one.replace(geom_size=1).body_mass[1] for one in (by_density, by_mass)] == [64, 8]


def terrain(elevation=(0,) * 16, height=0.1, radius=0.05, step=(3, 0, 0), gravity=-9.81):
    """A ball, a mesh and a dumbbell drop onto a height field or a step. MJCF lists the last row first."""
    return f"""
    <mujoco>
      <option timestep="0.004" gravity="0 0 {gravity}"/>{MESH}
      <asset>
        <hfield name="other" nrow="2" ncol="2" size="1 1 1 1" elevation="0 1 1 0"/>
        <hfield name="hills" nrow="4" ncol="4" size="1 1 {height} 0.1"
                elevation="{words(np.reshape(elevation, (4, 4))[::-1])}"/>
      </asset>
      <worldbody>
        <geom type="hfield" hfield="hills"/><geom name="step" type="box" size="0.2 0.2 0.1" pos="{words(step)}"/>
        <body pos="0.4 0.3 0.6"><freejoint/><geom name="ball" size="{radius}"/></body>
        <body pos="-0.5 -0.4 0.6"><freejoint/><geom type="mesh" mesh="tet"/></body>
        <body pos="-0.5 0.5 0.6"><freejoint/><geom size="0.05" pos="0.1 0 0"/><geom size="0.05" pos="-0.1 0 0"/></body>
      </worldbody>
    </mujoco>"""


@pytest.mark.parametrize("x64", [True], indirect=True)  # so that rounding in a bounce hides nothing
@pytest.mark.parametrize("names", [("hfield_data", "hfield_size"), ()], ids=["terrain", "geoms_alone"])
def test_each_env_moves_as_its_own_edited_file(names, x64):
    rng, physics = np.random.default_rng(0), MuJoCo.from_xml_string(terrain(), "mujoco")
    run = jax.jit(jax.vmap(lambda changes: by_fenv(physics.replace(**changes))))

    def draw():
        own = {"elevation": rng.integers(0, 64, 16), "height": rng.uniform(0.2, 0.5)} if names else {}
        step = rng.uniform([-0.5, 0.4, 0.1], [-0.3, 0.6, 0.4])
        return compiled(terrain(radius=rng.uniform(0.03, 0.1), step=step, gravity=rng.uniform(-12, -8), **own))

    models = [draw() for _ in range(3)]
    for _ in range(3):
        models[1] = draw()  # as when one episode ends
        changes = {name: np.stack([getattr(one, name) for one in models]) for name in (*names, "geom_pos", "geom_size")}
        changes["geom_size"][:, 0] = physics.geom_size[0]
        changes["gravity"] = np.stack([one.opt.gravity for one in models])
        np.testing.assert_allclose(run(changes), [by_mujoco(one) for one in models], atol=1e-7)


def test_elevations_are_normalised_as_in_the_file():
    elevation = np.random.default_rng(0).uniform(-3, 5, 16)
    changed = MuJoCo.from_xml_string(terrain(), "mujoco").replace(hfield_data=[2, 0, 0, 2, *elevation])
    np.testing.assert_allclose(changed.hfield_data, compiled(terrain(elevation)).hfield_data, atol=1e-6)
    assert not changed.replace(hfield_data=np.full(20, 0.5)).hfield_data.any()


def test_rays_meet_each_rows_terrain_and_the_meshes_that_rows_share():
    models = [compiled(terrain(np.random.default_rng(seed).random(16), height=0.2 * seed)) for seed in (1, 2)]
    params = {name: np.stack([getattr(one, name) for one in models]) for name in ("hfield_data", "hfield_size")}
    rows = RowModels(compiled(terrain()), 2, params)
    rows.set(params)
    origins, down = np.array([[0, 0, 2], [0.7, -0.2, 2], [-0.45, -0.35, 2]]), np.array([0, 0, -1.0])
    distances, geoms = rows.batch.ray(origins, down)
    assert geoms.tolist() == [[0, 0, 3]] * 2
    for model, row in zip(models, distances, strict=True):
        mujoco.mj_forward(model, data := mujoco.MjData(model))
        np.testing.assert_allclose(row, [mujoco.mj_ray(model, data, x, down, None, True, -1, None) for x in origins])


@pytest.mark.parametrize("paths", [(), ("hfield_data",)])
def test_a_batch_has_a_thread_for_each_usable_cpu_and_no_more_than_rows(paths, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {4, 5, 9}, raising=False)
    assert [RowModels(compiled(terrain()), size, paths).batch.nthread for size in (1, 2, 8)] == [1, 2, 3]


def servos(kp=10, kv=1):
    kinds = [
        f'position kp="{kp}" kv="{kv}"',
        f'position kp="{kp}" dampratio="0.5"',
        f'intvelocity kp="{kp}" kv="{kv}" actrange="-2 2"',
        f'pid kp="{kp}" kv="{kv}" ki="3"',
        f'general biastype="affine" gainprm="{kp / 4}" biasprm="0 {-kp} {-kv}"',
        f'velocity kv="{kv}"',
        'motor name="motor"',
    ]
    body = '<body><joint name="j{}" type="slide" axis="1 0 0"/><geom size="0.1" mass="0.1" contype="0"/></body>'
    actuators = "".join(f'<{kind} joint="j{n}"/>' for n, kind in enumerate(kinds))
    world = "".join(map(body.format, range(len(kinds))))
    return f"<mujoco><worldbody>{world}</worldbody><actuator>{actuators}</actuator></mujoco>"


def test_gains_are_those_of_the_edited_file_for_each_kind_of_servo_and_compile_nothing():
    physics = MuJoCo.from_xml_string(servos(), "mujoco")
    assert physics.actuator_kp.tolist() == [10] * 5 + [0, 0]
    stiffer = physics.replace(actuator_kp=4 * physics.actuator_kp)
    damped = stiffer.replace(actuator_kv=stiffer.actuator_kv * np.array([3, 1, 3, 3, 3, 3, 3]))
    by_fenv(physics)
    for changed, model in [(stiffer, compiled(servos(40))), (damped, compiled(servos(40, 3)))]:
        np.testing.assert_allclose(changed.actuator_gainprm, model.actuator_gainprm, rtol=1e-6)
        np.testing.assert_allclose(changed.actuator_biasprm, model.actuator_biasprm, rtol=1e-6)
        with count_compilations() as compilations:
            qpos = by_fenv(changed)
        assert not compilations
        np.testing.assert_allclose(qpos, by_mujoco(model), atol=1e-5)


class Rest(fenv.Env):
    """A servo and a ball come to rest within each step."""

    physics: MuJoCo

    observation_space = fenv.spaces.Box(-np.inf, np.inf, (2,))
    action_space = fenv.spaces.Box(-1, 1, (1,))

    def reset(self, key):
        data = self.physics.make_data()
        return data, fenv.TimeStep.of(data.qpos)

    def step(self, data, action):
        data = self.physics.step(data, action, 400)
        return data, fenv.TimeStep.of(data.qpos)


REST = """
<mujoco>
  <option timestep="0.005"/>
  <asset><hfield name="ground" nrow="3" ncol="2" size="1 1 1 0.1"/></asset>
  <worldbody>
    <geom type="hfield" hfield="ground"/>
    <body pos="0 0 5"><joint name="x" type="slide" axis="1 0 0"/><geom size="0.1" mass="0.1"/></body>
    <body pos="0.3 0.6 0.5"><joint type="slide"/><geom size="0.1"/></body>
  </worldbody>
  <actuator><position joint="x" kp="10" kv="2"/></actuator>
</mujoco>"""


def test_gains_sizes_and_terrain_are_drawn_for_each_episode():
    env = Rest(MuJoCo.from_xml_string(REST, "mujoco"))
    plateau = np.array([[0, 0], [1, 1], [1, 1]])
    ranges = {
        "actuator_kp": (10, 30),
        "geom_size": (env.physics.geom_size, env.physics.geom_size.at[2].multiply(2)),
        "hfield_size": ([[1, 1, 0.1, 0.1]], [[1, 1, 0.3, 0.1]]),
        "hfield_data": (plateau, plateau),
    }
    env = RandomizePhysics(looping(env, 1), ranges)
    run = jax.jit(lambda: jax.lax.scan(jax.vmap(env.step), jax.vmap(env.reset)(keys(3))[0], jnp.ones((2, 3, 1)))[1])
    steps = jax.device_get(run())
    drawn = steps.info["physics"]
    heights = drawn["hfield_size"][..., 0, 2] + drawn["geom_size"][..., 2, 0]
    assert len(np.unique(drawn["actuator_kp"])) == len(np.unique(heights)) == 6
    np.testing.assert_allclose(steps.final_obs[..., 0], 1, atol=1e-4)
    np.testing.assert_allclose(steps.final_obs[..., 1] + 0.5, heights, atol=1e-3)


@pytest.mark.parametrize(
    ("xml", "change", "message"),
    [
        (terrain(), lambda p: {"geom_size": p.geom_size.at[3].multiply(2)}, "geom 3 .* mesh's scale"),
        (terrain(), lambda p: {"geom_size": p.geom_size.at[0].multiply(2)}, "geom 0 .* hfield_size"),
        (terrain(), lambda p: {"geom_size": p.geom_size.at[1, 2].set(0)}, "geom 'step' .* above 0"),
        (terrain(), lambda p: {"geom_pos": p.geom_pos.at[2].add(0.1)}, 'body 1 cannot move.*simple="false"'),
        (terrain(), lambda p: {"hfield_size": p.hfield_size.at[1, 2].set(0)}, "'hills' must be above 0"),
        (terrain(), lambda p: {"hfield_data": np.zeros(16)}, r"this model's is \(20,\)"),
        (REST, lambda p: {"hfield_data": np.zeros((2, 3))}, r"this model's is \(3, 2\)"),
        (terrain(), lambda p: {"hfield_data": 0.5}, "flat ground"),
        (ball(), lambda p: {"hfield_data": 0}, "no height field"),
        (ball(), lambda p: {"body_ipos": 0.1}, "body 'ball' cannot move"),
        (servos(), lambda p: {"actuator_kp": p.actuator_kp.at[6].set(1)}, "actuator 'motor' .* position servo"),
        (servos(), lambda p: {"actuator_kv": -p.actuator_kv}, "negative"),
        (REST, lambda p: {"actuator_kp": 1, "actuator_gainprm": 1}, "actuator_kp sets a part of actuator_gainprm"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) and "<" not in value else "",
)
def test_what_cannot_be_followed_is_refused_by_name(xml, change, message):
    physics = MuJoCo.from_xml_string(xml, "mujoco")
    with pytest.raises((ValueError, TypeError), match=message):
        physics.replace(**change(physics))


def test_a_range_or_a_traced_value_is_refused_too():
    physics = MuJoCo.from_xml_string(servos(), "mujoco")
    with pytest.raises(ValueError, match="actuator 'motor'"):
        RandomizePhysics(Rest(physics), {"actuator_kv": (0, 2)})
    traced = jax.jit(lambda kv: physics.replace(actuator_kv=kv))(2.0)
    with pytest.raises(Exception, match="actuator 'motor'"):
        by_fenv(traced).block_until_ready()


def test_a_tendon_that_wraps_a_changed_geom_rests_at_its_new_length():
    xml = """
    <mujoco>
      <worldbody>
        <site name="hook" pos="-0.5 0 1"/><geom name="drum" size="{}" pos="0 0 1" contype="0"/>
        <site name="above" pos="0 0 2"/>
        <body pos="0.5 0 1"><joint type="slide"/><geom size="0.05" contype="0"/><site name="load"/></body>
      </worldbody>
      <tendon>
        <spatial stiffness="200"><site site="hook"/><geom geom="drum" sidesite="above"/><site site="load"/></spatial>
      </tendon>
    </mujoco>"""
    model = compiled(xml.format(0.3))
    changed = MuJoCo.from_xml_string(xml.format(0.1), "mujoco").replace(geom_size=model.geom_size)
    np.testing.assert_allclose(by_fenv(changed), by_mujoco(model), atol=1e-5)
    with pytest.raises(ValueError, match="tendons wrap"):
        changed.replace(engine="mjx")


def test_a_servo_that_inherits_its_range_follows_it_unless_it_was_given_one():
    xml = """
    <mujoco>
      <worldbody><body><joint name="j" range="-20 {0}" damping="1"/><geom size="0.1"/></body></worldbody>
      <tendon><fixed name="t" range="-{0} 2"><joint joint="j" coef="1"/></fixed></tendon>
      <actuator>
        <position joint="j" inheritrange="0.5" kp="9"/><intvelocity joint="j" inheritrange="1" ctrlrange="-1 1"/>
        <position tendon="t" inheritrange="1"/><motor joint="j" ctrlrange="0 0.1"/>
      </actuator>
    </mujoco>"""
    model, physics = compiled(xml.format(90)), MuJoCo.from_xml_string(xml.format(10), "mujoco")
    changed = physics.replace(jnt_range=3 * model.jnt_range)
    changed = changed.replace(jnt_range=model.jnt_range, tendon_range=model.tendon_range)
    np.testing.assert_allclose(changed.actuator_ctrlrange, model.actuator_ctrlrange, atol=1e-5)
    np.testing.assert_allclose(changed.actuator_actrange, model.actuator_actrange, atol=1e-5)
    np.testing.assert_allclose(by_fenv(changed), by_mujoco(model), atol=1e-5)
    own = np.tile([-0.5, 0.5], (4, 1))
    assert (physics.replace(actuator_ctrlrange=own).replace(jnt_range=model.jnt_range).actuator_ctrlrange == own).all()


def test_starting_poses_and_total_masses_are_read_as_the_edited_file_has_them():
    xml = """
    <mujoco>
      <worldbody>
        <body pos="{0} 0 1" mocap="true"/>
        <body pos="0 {0} 1"><freejoint/><geom size="{0}"/><body><joint/><geom size="{0}"/></body></body>
      </worldbody>
      <keyframe><key name="start"/></keyframe>
    </mujoco>"""
    model = compiled(xml.format(0.2))
    changed = MuJoCo.from_xml_string(xml.format(0.1), "mujoco").replace(
        body_pos=model.body_pos, geom_size=model.geom_size
    )
    ours = changed.qpos0, changed.keyframe("start").qpos, changed.keyframe("start").mpos, changed.body_subtreemass
    theirs = model.qpos0, model.key_qpos[0], model.key_mpos[0], model.body_subtreemass
    np.testing.assert_allclose(np.concatenate(ours), np.concatenate(theirs), rtol=1e-5)


def test_a_welds_pose_can_be_given_where_the_file_has_none():
    xml = ball(top='<equality><weld body1="ball" {}/></equality>')
    model = compiled(xml.format('relpose="0.2 0 0 1 0 0 0"'))
    physics = MuJoCo.from_xml_string(xml.format(""), "mujoco")
    changed = physics.replace(eq_data=physics.eq_data.at[0, 3].set(0.2))
    np.testing.assert_allclose(by_fenv(changed), by_mujoco(model), atol=1e-5)
