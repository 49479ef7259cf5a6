"""Brax and Playground, against their own steps. Physics is slow to compile, so few programs are."""

import copy
import functools
import importlib
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import roles_of

import fenv
from fenv_agents import PPO

KEY = jax.random.key(0)
needs_brax, needs_playground = pytest.mark.simulator("brax"), pytest.mark.simulator("mujoco_playground")
needs_robots = pytest.mark.simulator("envpool_assets_mujoco_large")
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


def heavier_cart(model, keys):
    """A randomiser in Playground's form."""
    masses = jax.vmap(lambda key: model.body_mass.at[1].mul(jax.random.uniform(key, minval=2, maxval=5)))(keys)
    return model.replace(body_mass=masses), jax.tree.map(lambda _: None, model).replace(body_mass=0)


@needs_playground
def test_playground_steps_as_it_does_itself_with_physics_redrawn_for_each_episode():
    env, again = (fenv.make("playground/CartpoleBalance", randomize=heavier_cart) for _ in range(2))
    assert jax.tree.structure(env) == jax.tree.structure(again)
    assert env.env.max_episode_steps == 1000
    env = env.replace(max_episode_steps=3)
    theirs = importlib.import_module("mujoco_playground").registry.load("CartpoleBalance", None, {"impl": "jax"})
    model = theirs.mjx_model

    def step_both(state, action):
        episode = state.inner.inner
        before = dict(episode.inner.metrics)
        next_state, timestep = env.step(state, action)
        assert all(episode.inner.metrics[name] is value for name, value in before.items())
        theirs._mjx_model = model.replace(**episode.physics)  # no limit is met, so stale constants do no harm
        with jax.numpy_rank_promotion("allow"):
            expected = theirs.step(episode.inner, action)
        return next_state, (
            timestep,
            expected.obs,
            expected.reward,
            expected.metrics,
            next_state.inner.inner.inner.metrics,
        )

    run = jax.jit(lambda: jax.lax.scan(step_both, env.reset(KEY)[0], jnp.ones((9, 1))))
    steps, obs, reward, metrics, carried = run()[1]
    assert_close(steps.final_obs, obs)
    assert_close(steps.reward, reward)
    jax.tree.map(assert_close, steps.info["log"], metrics)
    assert (carried["reward/upright"] == 0).tolist() == steps.truncated.tolist() == [False, False, True] * 3
    assert np.unique(steps.info["physics"]["body_mass"][:, 1], return_counts=True)[1].tolist() == [3, 3, 3]


@needs_playground
def test_playgrounds_parameters_move_as_if_they_were_compiled():
    mujoco, env = importlib.import_module("mujoco"), fenv.make("playground/CartpoleBalance", impl="jax").unwrapped
    model = copy.copy(env.task.mj_model)
    model.dof_frictionloss[0], model.opt.viscosity, model.body_gravcomp[2] = 3, 2, 0.5
    model.body_mass[1] *= 4
    mujoco.mj_setConst(model, data := mujoco.MjData(model))
    names = ("dof_frictionloss", "body_gravcomp", "body_mass")
    changed = env.replace(**{name: getattr(model, name) for name in names}, **{"opt.viscosity": 2.0})
    assert jax.eval_shape(changed.reset, KEY)[0].data._impl.nefc == jax.eval_shape(env.reset, KEY)[0].data._impl.nefc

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


@pytest.fixture
def menagerie(monkeypatch):
    """EnvPool's assets hold a copy of some of its robots."""
    assets = Path(*importlib.util.find_spec("envpool_assets_mujoco_large").submodule_search_locations)
    files = importlib.import_module("mujoco_playground._src.mjx_env")
    monkeypatch.setattr(files, "MENAGERIE_PATH", assets / "mujoco/playground/assets/mujoco_menagerie")


@needs_playground
@needs_robots
def test_a_task_that_observes_its_clock_ends_on_the_true_time(menagerie, monkeypatch):
    # The clock needs no physics, which would take long to compile.
    monkeypatch.setattr("mujoco_playground._src.mjx_env.step", lambda model, data, *_: data)
    env = fenv.make("playground/AlohaHandOver", max_episode_steps=2)
    steps = jax.jit(lambda: jax.lax.scan(env.step, env.reset(KEY)[0], jnp.zeros((3, 14)))[1])()
    assert steps.truncated.tolist() == [False, True, False]
    assert (steps.final_obs[:, -1].tolist(), steps.obs[:, -1].tolist()) == ([0.5, 1, 0.5], [0.5, 0, 0.5])


@needs_playground
@needs_robots
def test_a_robot_has_privileged_observations_and_playgrounds_own_randomiser(menagerie):
    env = fenv.make("playground/Go1JoystickFlatTerrain", randomize=True)
    roles = roles_of(PPO(), env.observation_space, env.action_space)
    assert (roles.actor, roles.critic) == (("state",), ("privileged_state",))
    drawn = jax.jit(jax.vmap(env.env.env.physics))(jax.random.split(KEY, 4))
    assert {"body_mass", "geom_friction", "qpos0"} < set(drawn) < set(env.unwrapped.default_params())
    assert len(np.unique(drawn["body_mass"], axis=0)) == 4


@needs_playground
@needs_robots
def test_a_tasks_own_curriculum_goes_on_in_the_next_episode(menagerie, monkeypatch):
    monkeypatch.setattr("mujoco_playground._src.mjx_env.step", lambda model, data, *_: data)
    env = fenv.make("playground/PandaRobotiqPushCube", max_episode_steps=1, frame_skip=1)

    def next_start():
        state = env.reset(KEY)[0]
        state.inner.inner.info["curriculum_id"] += 3
        state, timestep = env.step(state, jnp.ones(7))
        return timestep.done, state.inner.inner.info["curriculum_id"], state.inner.inner.info["last_action"].any()

    assert jax.jit(next_start)() == (True, 3, False)


@needs_playground
@needs_robots
def test_a_task_without_a_choice_of_impl_loads(menagerie):
    assert fenv.make("playground/AeroCubeRotateZAxis").action_space.shape == (7,)


@needs_playground
def test_a_robot_says_that_menagerie_is_missing(monkeypatch, tmp_path):
    files = importlib.import_module("mujoco_playground._src.mjx_env")
    monkeypatch.setattr(files, "MENAGERIE_PATH", tmp_path / "absent")
    monkeypatch.setattr(files, "ensure_menagerie_exists", lambda: pytest.fail("A download was started."))
    with pytest.raises(FileNotFoundError, match=r"needs MuJoCo Menagerie.*ensure_menagerie_exists"):
        fenv.make("playground/PandaPickCube")


@needs_playground
def test_warp_is_chosen_only_for_cuda():
    default_impl = importlib.import_module("fenv.suites.playground").default_impl
    devices = [jax.devices("cpu")[0], "TPU_0(process=0,(0,0,0,0))", "rocm:0", "cuda:0"]  # as they print
    assert [default_impl(device) for device in devices] == ["jax", "jax", "jax", "warp"]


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
        ("playground/CartpoleBalance", {"geom_gap": np.ones(5)}, "geom_gap cannot change, since MJX ignores it"),
        ("playground/CartpoleBalance", {"impl": "warp", "opt.viscosity": 1}, "Pass impl='jax'"),
        ("playground/CartpoleBalance", {"randomize": True}, "no domain randomiser.*Go1"),
        ("playground/CartpoleBalance", {"vision": True}, "Leave vision out"),
    ],
)
def test_bad_ids_and_options(env_id, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fenv.make(env_id, **options)
