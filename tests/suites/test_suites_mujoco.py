"""Brax and Playground, against their own steps. Physics is slow to compile, so few programs are."""

import copy
import functools
import importlib
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import roles_of

import fenv
from fenv_agents import PPO

KEY = jax.random.key(0)
needs_brax, needs_playground = pytest.mark.simulator("brax"), pytest.mark.simulator("mujoco_playground")
pytestmark = pytest.mark.filterwarnings("ignore:Brax System")
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


@pytest.fixture(autouse=True)
def outside_the_checkout(monkeypatch, tmp_path):
    """MuJoCo writes its warnings to MUJOCO_LOG.TXT in the current folder."""
    monkeypatch.chdir(tmp_path)


@needs_brax
def test_brax_conformance():
    fenv.check_env(fenv.make("brax/fast", max_episode_steps=3), num_steps=8)


@needs_brax
def test_brax_steps_as_it_does_itself_but_starts_afresh():
    env, again = (fenv.make("brax/inverted_pendulum", backend="spring") for _ in range(2))
    assert jax.tree.structure(env) == jax.tree.structure(again)
    assert env.env.max_episode_steps == 1000
    theirs = importlib.import_module("brax.envs").get_environment("inverted_pendulum", backend="spring")

    def step_both(state, action):
        with jax.numpy_rank_promotion("allow"):
            expected = theirs.step(state.inner.inner, action)
        state, timestep = env.step(state, action)
        return state, (timestep, expected)

    steps, expected = jax.jit(lambda: jax.lax.scan(step_both, env.reset(KEY)[0], jnp.ones((30, 1)))[1])()
    assert_close(steps.final_obs, expected.obs)
    assert_close(steps.reward, expected.reward)
    assert steps.terminated.tolist() == expected.done.tolist()
    starts = np.asarray(steps.obs)[np.asarray(steps.done)]
    assert np.abs(starts).max() <= 0.011
    assert len(np.unique(starts, axis=0)) == len(starts) > 1


@needs_brax
def test_the_swimmer_steps_although_brax_calls_clip_by_its_old_keywords():
    env = fenv.make("brax/swimmer")
    assert jax.eval_shape(env.reset, KEY)[1].obs.shape == (8,)  # a reset traces the step too


@needs_playground
@pytest.mark.parametrize("impl", ["mujoco", "jax"])
def test_playgrounds_parameters_move_as_if_they_were_compiled(impl):
    mujoco, env = importlib.import_module("mujoco"), fenv.make("playground/CartpoleBalance", impl=impl).unwrapped
    model = copy.copy(env.task.mj_model)
    model.dof_frictionloss[0], model.opt.viscosity, model.body_gravcomp[2] = 3, 2, 0.5
    model.body_mass[1] *= 4
    mujoco.mj_setConst(model, data := mujoco.MjData(model))
    names = ("dof_frictionloss", "body_gravcomp", "body_mass")
    changed = env.replace(**{name: getattr(model, name) for name in names}, **{"opt.viscosity": 2.0})
    assert jax.tree.leaves(jax.eval_shape(changed.reset, KEY)) == jax.tree.leaves(jax.eval_shape(env.reset, KEY))

    @jax.jit
    def play(env):
        first = env.reset(KEY)[0]
        return first.data, jax.lax.scan(lambda state, _: env.step(state, jnp.ones(1)), first, length=40)[0].data

    first, last = play(changed)
    data.qpos, data.qvel, data.ctrl = first.qpos, first.qvel, 1
    mujoco.mj_step(model, data, 40 * env.task.n_substeps)
    np.testing.assert_allclose([*last.qpos, *last.qvel], [*data.qpos, *data.qvel], atol=2e-3)


@needs_playground
def test_a_task_that_settles_computes_its_starts_ahead():
    assert jax.eval_shape(fenv.make("playground/CheetahRun").reset, KEY)[0].next_start is not None


@pytest.fixture
def opengl():
    camera = importlib.import_module("fenv.physics.camera")
    try:
        camera.require_opengl()
    except RuntimeError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@needs_playground
@pytest.mark.parametrize(
    ("env_id", "options"), [("brax/inverted_pendulum", {"backend": "spring"}), ("playground/CartpoleBalance", {})]
)
def test_pictures_follow_the_pose(opengl, env_id, options):
    env = fenv.make(env_id, **options).unwrapped
    shapes = jax.eval_shape(env.reset, KEY)[0]

    def draw(position):
        def fill(leaf):
            return jax.lax.full(leaf.shape, position if leaf.dtype == np.float32 else 0, leaf.dtype)

        return env.render(jax.tree.map(fill, shapes))

    pictures = np.asarray(jax.jit(jax.vmap(draw))(jnp.array([0, 0.3, 0])))
    assert (pictures.shape, pictures.dtype) == ((3, 240, 320, 3), np.uint8)
    assert [(picture == pictures[0]).all() for picture in pictures] == [True, False, True]


@needs_playground
def test_a_task_that_observes_its_clock_ends_on_the_true_time():
    env = fenv.make("playground/AlohaHandOver", max_episode_steps=2)
    steps = jax.jit(lambda: jax.lax.scan(env.step, env.reset(KEY)[0], jnp.zeros((3, 14)))[1])()
    assert steps.truncated.tolist() == [False, True, False]
    assert (steps.final_obs[:, -1].tolist(), steps.obs[:, -1].tolist()) == ([0.5, 1, 0.5], [0.5, 0, 0.5])


@needs_playground
def test_a_robot_has_privileged_observations_and_playgrounds_own_randomiser():
    env = fenv.make("playground/Go1JoystickFlatTerrain", randomize=True)
    roles = roles_of(PPO(), env.observation_space, env.action_space)
    assert (roles.actor, roles.critic) == (("state",), ("privileged_state",))
    drawn = jax.jit(jax.vmap(env.env.env.physics))(jax.random.split(KEY, 4))
    assert {"body_mass", "geom_friction", "qpos0"} < set(drawn) < set(env.unwrapped.default_params())
    assert len(np.unique(drawn["body_mass"], axis=0)) == 4


@needs_playground
def test_a_tasks_own_curriculum_goes_on_in_the_next_episode():
    env = fenv.make("playground/PandaRobotiqPushCube", max_episode_steps=1, frame_skip=1)

    def next_start():
        state = env.reset(KEY)[0]
        state.inner.inner.info["curriculum_id"] += 3
        state, timestep = env.step(state, jnp.ones(7))
        return timestep.done, state.inner.inner.info["curriculum_id"], state.inner.inner.info["last_action"].any()

    assert jax.jit(next_start)() == (True, 3, False)


@needs_playground
def test_a_task_without_a_choice_of_impl_loads():
    assert fenv.make("playground/AeroCubeRotateZAxis").action_space.shape == (7,)


@needs_playground
def test_a_robot_says_which_packages_are_missing(monkeypatch):
    monkeypatch.setattr("fenv.suites.menagerie._PACKAGES", ("absent_package",))
    monkeypatch.setattr("mujoco_playground._src.mjx_env._clone_with_progress", lambda *_: pytest.fail("A download."))
    with pytest.raises(FileNotFoundError, match=r"franka_emika_panda is not installed.*pip install absent-package"):
        fenv.make("playground/PandaPickCube")


@needs_playground
def test_warp_is_chosen_only_for_cuda():
    mjx_impl = importlib.import_module("fenv.suites.playground").mjx_impl
    devices = [jax.devices("cpu")[0], "TPU_0(process=0,(0,0,0,0))", "rocm:0", "cuda:0"]  # as they print
    assert [mjx_impl(device) for device in devices] == ["jax", "jax", "jax", "warp"]


@needs_playground
@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        ("brax/half_cheetah", {}, "Did you mean 'halfcheetah'"),
        ("brax/ant", {"backend": "bullet"}, "backend is 'bullet', but must be one of"),
        ("brax/fast", {"gravity": 1}, "no setting 'gravity'"),
        ("playground/CartpoleBalance", {"ctrl_td": 1}, "Did you mean 'ctrl_dt'"),
        ("playground/CartpoleBalance", {"impl": "c"}, "impl is 'c', but must be one of"),
        ("playground/CartpoleBalance", {"action_repeat": 2}, "Write frame_skip=2"),
        ("playground/CartpoleBalance", {"body_mass": 2}, r"must be an array of shape \(3,\)"),
        ("playground/CartpoleBalance", {"impl": "jax", "geom_gap": np.ones(5)}, "geom_gap cannot .* MJX ignores it"),
        ("playground/CartpoleBalance", {"dof_invweight0": np.ones(2)}, "dof_invweight0 cannot .* derives it"),
        ("playground/CartpoleBalance", {"impl": "warp", "opt.viscosity": 1}, "Pass impl='jax'"),
        ("playground/CartpoleBalance", {"randomize": True}, "no domain randomiser.*Go1"),
        ("playground/CartpoleBalance", {"vision": True}, "Leave vision out"),
    ],
)
def test_bad_ids_and_options(env_id, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fenv.make(env_id, **options)
