"""`fenv.physics.MuJoCo` against MuJoCo's own `mj_step`."""

import copy

import jax
import jax.numpy as jnp
import mujoco
import mujoco.batch
import numpy as np
import pytest
from agent_toys import QUIET, SMALL
from toys import KEY, count_compilations, keys, looping, rollout

import fenv
from fenv.physics import MuJoCo
from fenv.spaces import Box
from fenv.wrappers import RandomizePhysics
from fenv_agents import fit, sweep

pytestmark = pytest.mark.simulator("mujoco")

# A box that drops onto the floor, where a paddle with a slow motor hits it.
XML = """
<mujoco>
  <option timestep="0.005"/>
  <worldbody>
    <geom name="floor" type="plane" size="2 2 0.1"/>
    <body name="box" pos="0.21 0.07 0.07">
      <freejoint name="free"/>
      <geom type="box" size="0.05 0.05 0.05" mass="0.3"/>
      <site name="skin" type="box" size="0.06 0.06 0.06"/>
    </body>
    <body name="paddle" pos="0 0 0.05">
      <joint name="hinge" axis="0 0 1" damping="0.01"/>
      <geom type="capsule" fromto="0 0 0 0.3 0 0" size="0.015"/>
      <site name="tip" pos="0.3 0 0"/>
    </body>
  </worldbody>
  <actuator><general name="motor" joint="hinge" dyntype="filter" dynprm="0.05"/></actuator>
  <sensor><touch name="touch" site="skin"/><framelinvel name="speed" objtype="site" objname="tip"/></sensor>
  <keyframe><key name="high" qpos="0.1 0.2 0.7 1 0 0 0 0.3"/></keyframe>
</mujoco>
"""
SLIDER = """
<mujoco>
  <option timestep="0.01"/>
  <worldbody>
    <body name="cart"><joint name="x" type="slide" axis="1 0 0"/><geom size="0.1" mass="2"/><site name="s"/></body>
  </worldbody>
  <actuator><motor name="push" joint="x"/></actuator>
  <sensor><accelerometer name="felt" site="s"/></sensor>
</mujoco>
"""
FIELDS = ("time", "qpos", "qvel", "act", "sensordata", "xpos", "xquat", "xmat", "site_xpos", "subtree_com")


@pytest.fixture(scope="module")
def physics():
    return MuJoCo.from_xml_string(XML, engine="mujoco")


@jax.jit
def play(physics, controls):
    return jax.lax.scan(lambda data, ctrl: (physics.step(data, ctrl, 3),) * 2, physics.make_data(), controls)[1]


step = jax.jit(MuJoCo.step, static_argnums=3)


def by_mj_step(model, controls):
    data, history = mujoco.MjData(model), []
    for ctrl in np.asarray(controls):
        data.ctrl = ctrl
        mujoco.mj_step(model, data, 3)
        mujoco.mj_forward(model, current := copy.copy(data))
        history.append({name: np.array(getattr(current, name)) for name in FIELDS})
    return {name: np.stack([one[name] for one in history]) for name in FIELDS}


def assert_same_bits(data, expected):
    for name, values in expected.items():
        ours = np.asarray(getattr(data, name))
        np.testing.assert_array_equal(ours, values.astype(ours.dtype).reshape(ours.shape), name)


def controls(*batch, seed=0):
    return np.random.default_rng(seed).uniform(-0.5, 2, (*batch, 60, 1)).astype(np.float32)


def test_it_matches_mj_step_bit_for_bit_through_contacts_and_actuator_state(x64):
    data = play(MuJoCo.from_xml_string(XML, "mujoco"), controls())
    assert data.qpos.dtype == (np.float64 if x64 else np.float32)
    assert_same_bits(data, by_mj_step(mujoco.MjModel.from_xml_string(XML), controls()))
    assert data.sensor("touch").max() > 2 and abs(data.qpos[-1, 1] - 0.07) > 0.05 and np.ptp(data.act) > 0.5


@pytest.mark.parametrize("on_copies", [False, True], ids=["buffers", "as_from_a_gpu"])
def test_nested_vmaps_are_one_call_and_each_env_has_its_own_parameters(physics, on_copies, monkeypatch):
    calls, step = [], mujoco.batch.Batch.step
    monkeypatch.setattr(mujoco.batch.Batch, "step", lambda self, *args: (calls.append(self.nsim), step(self, *args)))
    if on_copies:
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda inputs, cpu, default: default(inputs))
        jax.clear_caches()

    def heavier(mass):
        changed = physics.replace(body_mass=physics.body_mass.at[physics.body_id("box")].set(mass))
        return jax.vmap(play, (None, 0))(changed, controls(3))

    data = jax.device_get(jax.jit(jax.vmap(heavier))(np.array([0.5, 4.0])))
    assert calls == [6] * 60
    for row, mass in enumerate([0.5, 4.0]):
        model = mujoco.MjModel.from_xml_string(XML)
        model.body("box").mass = mass
        mujoco.mj_setConst(model, mujoco.MjData(model))
        assert_same_bits(jax.tree.map(lambda x: x[row, 2], data), by_mj_step(model, controls(3)[2]))  # noqa: B023


def test_any_old_state_steps_again_to_the_same_bits_whatever_ran_between(physics):
    for index, gravity in [(58, -9.81), (0, -1.6), (31, -1.6), (17, -9.81)]:
        world = physics.replace(gravity=[0, 0, gravity])
        history = jax.device_get(play(world, controls()))
        play(physics.replace(body_mass=2 * physics.body_mass), controls(seed=1))
        again = step(world, jax.tree.map(lambda x: x[index], history), controls()[index + 1], 3)  # noqa: B023
        np.testing.assert_array_equal(again.internal, history.internal[index + 1])


def test_a_changed_element_counts_and_the_others_keep_their_float64(physics):
    model, data = mujoco.MjModel.from_xml_string(XML), physics.step(physics.make_data(keyframe="high"), [1.0], 7)
    mujoco.mj_resetDataKeyframe(model, reference := mujoco.MjData(model), 0)
    reference.ctrl = 1
    mujoco.mj_step(model, reference, 7)
    reference.qvel[0], reference.xfrc_applied[1, 2] = 0.5, 2
    mujoco.mj_step(model, reference, 7)
    data = data.replace(qvel=data.qvel.at[0].set(0.5), xfrc_applied=data.xfrc_applied.at[1, 2].set(2))
    state = np.asarray(physics.step(data, substeps=7).internal).view(np.float64)
    np.testing.assert_array_equal(state[1:16], [*reference.qpos, *reference.qvel])


def test_things_are_found_by_name_and_derived_fields_are_current_from_the_start(physics):
    data = physics.make_data(qpos=[1, 2, 3, 1, 0, 0, 0, np.pi / 2], qvel=[0, 0, 0, 0, 0, 0, 2])
    np.testing.assert_allclose(data.site("tip").xpos, [0, 0.3, 0.05], atol=1e-6)
    np.testing.assert_allclose(data.sensor("speed"), [-0.6, 0, 0], atol=1e-6)
    np.testing.assert_allclose(data.body("paddle").xmat[:, 0], [0, 1, 0], atol=1e-6)
    assert (data.joint("hinge").qvel.tolist(), data.joint("free").qpos.tolist()) == ([2], [1, 2, 3, 1, 0, 0, 0])
    assert (physics.site_id("tip"), physics.nu, physics.opt.timestep) == (1, 1, 0.005)
    moved = physics.forward(data.replace(qpos=data.qpos.at[2].set(5)))
    assert (moved.body("box").xpos.tolist(), moved.time) == ([1, 2, 5], 0)


def test_an_edited_model_steps_alike_before_and_after_other_parameters():
    model = mujoco.MjModel.from_xml_string(XML)
    model.body_mass[1] *= 5
    edited = MuJoCo.from_model(model, "mujoco")
    first, _, again = (jax.device_get(play(x, controls())) for x in (edited, edited.replace(dof_damping=1), edited))
    np.testing.assert_array_equal(first.internal, again.internal)


def test_a_file_may_have_any_suffix(tmp_path):
    (tmp_path / "cart.mjcf").write_text(SLIDER)
    assert MuJoCo.from_xml_path(tmp_path / "cart.mjcf").nu == 1


def test_an_actuator_may_have_several_inputs():
    physics = MuJoCo.from_xml_string(SLIDER.replace("<motor ", '<pid name="pid" joint="x" kp="1" kv="1"/><motor '))
    assert (physics.describe()["actuators"], physics.actuator_id("push")) == (["pid", "pid", "push"], 1)


def test_a_reloaded_model_or_new_parameters_compile_nothing(physics):
    play(physics, controls())
    others = MuJoCo.from_xml_string(XML, "mujoco"), physics.replace(body_mass=[0, 1, 2], **{"opt.gravity": np.zeros(3)})
    with count_compilations() as compiled:
        results = [play(other, controls()) for other in others]
    assert not compiled
    np.testing.assert_allclose(results[1].qpos[0, 2], 0.07)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda p: MuJoCo.from_xml_path("absent.xml"), "no file .*absent.xml"),
        (lambda p: MuJoCo.from_xml_string("<mujoco><wordbody/></mujoco>"), "cannot load .*wordbody"),
        (lambda p: MuJoCo.from_xml_string("<mujoco><option><flag sleep='enable'/></option></mujoco>"), "sleep"),
        (lambda p: MuJoCo.from_model("arm.xml"), "from_xml_path"),
        (lambda p: p.replace(engine="bullet"), "'mujoco' or 'mjx'"),
        (lambda p: p.make_data().site("tipp"), "no site 'tipp'. Did you mean 'tip'"),
        (lambda p: p.make_data(keyframe="low"), r"It has \['high'\]"),
        (lambda p: p.make_data(qpos=[0, 0]), r"qpos has shape \(2,\), but this model's is \(8,\)"),
        (lambda p: p.step(p.make_data(), jnp.zeros((4, 1))), r"ctrl has shape \(4, 1\).*vmap"),
        (lambda p: p.step(p.make_data(), substeps=0), "substeps is 0"),
        (lambda p: p.step(play(p, controls())), "is a batch"),
        (lambda p: p.step(MuJoCo.from_xml_string(SLIDER).make_data()), "another model"),
        (lambda p: p.make_data().replace(xpos=0), "xpos cannot be set"),
        (lambda p: p.replace(body_mas=1), "Did you mean 'body_mass'"),
        (lambda p: p.replace(body_mass=[1]), r"this model's is \(3,\)"),
        (lambda p: p.replace(qpos0=p.qpos0), "fixes or derives"),
        (lambda p: jax.grad(lambda u: p.step(p.make_data(), u).qpos[7])(jnp.ones(1)), "engine='mjx'"),
    ],
)
def test_mistakes_are_named(physics, mistake, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        mistake(physics)


class Cart(fenv.Env):
    """It observes its velocity, and starts at rest."""

    physics: MuJoCo
    explodes_above: float = np.inf

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-np.inf, np.inf, (1,))

    def reset(self, key):
        data = self.physics.make_data(qpos=jax.random.uniform(key, (1,)))
        return data, fenv.TimeStep.of(data.qvel)

    def step(self, data, action):
        data = self.physics.step(data, jnp.where(data.qpos > self.explodes_above, 9e9, action), 500)
        return data, fenv.TimeStep.of(data.qvel, data.qvel[0])


def cart(engine="mujoco", **fields):
    return Cart(MuJoCo.from_xml_string(SLIDER, engine), **fields)


PUSH = fenv.as_policy(lambda key, obs: jnp.ones(1))


class Feeling(Cart):
    """Its reward is the acceleration that it senses."""

    def step(self, data, action):
        data, timestep = super().step(data, action)
        return data, timestep.replace(reward=data.sensor("felt")[0])


@jax.jit
def push_three(env, forces):
    return jax.lax.scan(jax.vmap(env.step), jax.vmap(env.reset)(keys(3))[0], forces[..., None])[1]


def pushed(engine, masses, limit, forces):
    """Four steps of three carts. The tests share this one program, since MJX is slow to compile."""
    task = Feeling(MuJoCo.from_xml_string(SLIDER, engine))
    env = RandomizePhysics(looping(task, limit), {"body_mass": ([0, masses[0]], [0, masses[1]])})
    return jax.device_get(push_three(env, np.float32(forces)))


@pytest.mark.parametrize("engine", ["mujoco", "mjx"])
class TestBothEngines:
    def test_randomised_masses_act_and_are_drawn_for_each_episode_and_force_sensors_are_current(self, engine):
        forces = np.tile([[1], [3]], (2, 3))
        steps = pushed(engine, (1, 4), 2, forces)
        mass = steps.info["physics"]["body_mass"][..., 1]
        assert len(np.unique(mass)) == 6
        np.testing.assert_allclose(steps.final_obs[..., 0] * mass, np.tile([[5], [20]], (2, 3)), rtol=1e-4)
        np.testing.assert_allclose(steps.reward * mass, forces, rtol=1e-5)

    def test_a_diverged_env_ends_its_own_episode_and_the_others_go_on(self, engine):
        steps = pushed(engine, (2, 2), 99, [[1, bad, 1] for bad in (9e9, 9e9, np.nan, 1)])
        assert steps.truncated.tolist() == [[False, True, False]] * 3 + [[False] * 3] and not steps.terminated.any()
        speeds = [2.5, 5, 7.5, 10]
        np.testing.assert_allclose(steps.final_obs[..., 0].T, [speeds, [np.nan] * 3 + [2.5], speeds], rtol=1e-4)
        np.testing.assert_allclose(steps.obs[..., 0].T, [speeds, [0, 0, 0, 2.5], speeds], rtol=1e-4)


def test_mjx_has_gradients():
    physics = cart("mjx").physics
    gradient = jax.jit(jax.grad(lambda ctrl: physics.step(physics.make_data(), ctrl, 10).qvel[0]))(jnp.ones(1))
    np.testing.assert_allclose(gradient, [0.1 / 2], rtol=1e-5)


def test_a_reset_that_settles_is_paid_about_once_an_episode(monkeypatch):
    class Settling(Cart):
        def reset(self, key):
            data, _ = super().reset(key)
            data = jax.lax.fori_loop(0, 3, lambda _, data: self.physics.step(data, jnp.ones(1), 7), data)
            return data, fenv.TimeStep.of(data.qvel)

    settled, step = [], mujoco.batch.Batch.step
    spy = lambda self, ids, count, stage: (settled.append(ids.sum() * (count == 7)), step(self, ids, count, stage))  # noqa: E731
    monkeypatch.setattr(mujoco.batch.Batch, "step", spy)
    steps = rollout(looping(Settling(cart().physics), 9).staggered(), PUSH, KEY, num_envs=3, num_steps=36)
    episodes = 3 + int(steps.done.sum())
    assert episodes <= sum(settled) / 3 <= episodes + 3
    np.testing.assert_allclose(steps.obs[1:][steps.done[:-1]], 0.21 / 2, rtol=1e-5)


def test_a_reset_with_a_jit_of_its_own_is_still_right():
    class Jitted(Cart):
        @jax.jit
        def reset(self, key):
            data = self.physics.make_data(qvel=jnp.ones(1))
            return data, fenv.TimeStep.of(data.qvel)

    steps = rollout(looping(Jitted(cart().physics), 2), PUSH, KEY, num_envs=2, num_steps=5)
    np.testing.assert_allclose(steps.obs[:, 0, 0], [1, 3.5, 1, 3.5, 1], rtol=1e-5)


@pytest.mark.slow
def test_training_counts_diverged_steps_and_goes_on(tmp_path):
    rows, agent = [], SMALL.replace(num_envs=8, num_steps=4, total_steps=128)
    with pytest.warns(UserWarning, match="nonfinite_steps"):
        fit(agent, looping(cart(explodes_above=0.8), 1), tmp_path / "run", callback=rows.append, **QUIET)
    assert all(row["nonfinite_steps"] + row["episodes"] == 32 for row in rows)
    assert 10 < sum(row["nonfinite_steps"] for row in rows) < 45  # a fifth of 128


@pytest.mark.slow
def test_a_sweep_varies_the_models_parameters():
    agent = SMALL.replace(num_envs=2, num_steps=4, total_steps=8, learning_rate=0, initial_log_std=-20)
    space = {"env.gravity": [np.array([-1.0, 0, 0]), np.array([2.0, 0, 0])]}
    result = sweep(agent, looping(cart(), 1), space, 1, confirm_seeds=0, **QUIET)
    np.testing.assert_allclose(result.scores[:, 0], [-5, 10], atol=0.1)
