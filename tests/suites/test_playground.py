"""Playground's task code on real MuJoCo, against MJX and against plain `mujoco`."""

import concurrent.futures
import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from paths import TESTS

import fenv
from fenv.keys import with_unrolled_keys
from fenv.physics.numerics import physics_numerics
from fenv_agents import PPO, fit, load_env

pytestmark = pytest.mark.simulator("mujoco_playground")
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def libraries(monkeypatch, tmp_path):
    """They are imported here, since the core install collects this file too."""
    global mujoco, mjx, playground, Cartpole
    import mujoco
    import mujoco_playground as playground
    from mujoco import mjx
    from mujoco_playground._src.dm_control_suite.cartpole import Balance as Cartpole

    monkeypatch.chdir(tmp_path)  # MuJoCo writes its warnings to MUJOCO_LOG.TXT in the current folder


def played(env, actions):
    """The state before each step, and the timesteps."""

    def step(state, action):
        next_state, timestep = env.step(state, action)
        return next_state, (state, timestep)

    return jax.jit(lambda: jax.lax.scan(step, env.reset(KEY)[0], actions)[1])()


def mj_data_of(model, data):
    own = mujoco.MjData(model)
    mujoco.mj_setState(model, own, np.asarray(data.internal).view(np.float64), mujoco.mjtState.mjSTATE_INTEGRATION)
    return own


def cartpole(kind):
    return kind(swing_up=True, sparse=False, config_overrides={"impl": "jax"})


@pytest.mark.parametrize("name", ["FingerTurnEasy", "Go1JoystickFlatTerrain"])
def test_a_step_gives_what_playground_gives_on_mjx(name):
    env = fenv.make(f"playground/{name}").unwrapped
    task, actions = env.task, jax.random.uniform(KEY, (20, *env.action_space.shape), minval=-0.3, maxval=0.3)
    assert env.on_mujoco
    states, ours = played(env, actions)
    blank = mjx.make_data(task.mj_model, impl="jax")
    step, differences = jax.jit(task.step), []
    for index, action in enumerate(actions):
        state, timestep = jax.tree.map(lambda x, index=index: x[index], (states, ours))
        warm_start = jnp.float32(mj_data_of(task.mj_model, state.data).qacc_warmstart)
        with physics_numerics():
            theirs = step(state.replace(data=blank.replace(**state.data.values, qacc_warmstart=warm_start)), action)
        pairs = zip(*map(jax.tree.leaves, [(timestep.obs, timestep.reward), (theirs.obs, theirs.reward)]), strict=True)
        differences.append(max(np.max(np.abs(one - other) / np.maximum(np.abs(other), 1)) for one, other in pairs))
    assert np.median(differences) < 1e-4


def heavier_cart(model, keys):
    """A randomiser in Playground's form."""
    masses = jax.vmap(lambda key: model.body_mass.at[1].mul(jax.random.uniform(key, minval=2, maxval=5)))(keys)
    return model.replace(body_mass=masses), jax.tree.map(lambda _: None, model).replace(body_mass=0)


def test_both_engines_draw_the_same_physics_and_starts_for_each_episode():
    ours, again, theirs = (
        fenv.make("playground/CartpoleBalance", randomize=heavier_cart, impl=impl) for impl in (None, "mujoco", "mjx")
    )
    assert jax.tree.structure(ours) == jax.tree.structure(again) != jax.tree.structure(theirs)
    assert ours.env.max_episode_steps == 1000
    (states, steps), (_, expected) = (played(x.replace(max_episode_steps=3), jnp.ones((9, 1))) for x in (ours, theirs))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-5), steps, expected)
    assert (states.inner.inner.inner.metrics["reward/upright"] == 0).tolist() == [True, False, False] * 3
    assert np.unique(steps.info["physics"]["body_mass"][:, 1], return_counts=True)[1].tolist() == [3, 3, 3]


def test_the_hands_randomiser_moves_the_cubes_centre_of_mass_as_the_edited_file_would():
    env = fenv.make("playground/LeapCubeRotateZAxis", randomize=True)
    states, steps = played(env, jnp.zeros((8, 16)))
    task = env.unwrapped.task
    spec = mujoco.MjSpec.from_file(task.xml_path, include=task.model_assets, assets=task.model_assets)
    spec.body("cube").simple = False
    model = spec.compile()
    model.opt.timestep, model.opt.ccd_iterations = task.sim_dt, task.mj_model.opt.ccd_iterations
    for name, values in steps.info["physics"].items():
        setattr(model, name, values[0])
    mujoco.mj_setConst(model, mujoco.MjData(model))
    assert np.abs(model.body("cube").ipos).max() > 1e-3
    before, after = (jax.tree.map(lambda x, index=index: x[index], states.inner.inner.inner.data) for index in (6, 7))
    data = mj_data_of(model, before)
    data.ctrl = after.ctrl
    mujoco.mj_step(model, data, task.n_substeps)
    np.testing.assert_allclose(after.qvel, data.qvel, atol=1e-4)


def test_a_subclass_reads_other_fields_and_changes_its_own_model():
    class Windy(Cartpole):
        def __init__(self):
            super().__init__(swing_up=True, sparse=False, config_overrides={"impl": "jax"})
            self._mjx_model = self._mjx_model.tree_replace({"dof_damping": jnp.array([2.0, 0.1])})

        def step(self, state, action):
            gusts = 1 + jax.random.poisson(state.info["rng"], 0)
            model = self.mjx_model.tree_replace({"opt.gravity": jnp.array([3.0, 0, -9]) * gusts})
            data = state.data.replace(qfrc_applied=jnp.array([0, 0.2]))
            data = mjx.step(model, playground.step(model, data, action, 2))
            return state.replace(data=data, reward=data.cvel[2, 1])

    env = fenv.from_playground(Windy)
    states, steps = played(env, jnp.ones((5, 1)))
    model = cartpole(Cartpole).mj_model
    model.dof_damping, model.opt.gravity = [2, 0.1], [3, 0, -9]
    data = mj_data_of(model, jax.tree.map(lambda x: x[0], states.inner.inner.data))
    data.ctrl, data.qfrc_applied = 1, [0, 0.2]
    mujoco.mj_step(model, data, 15)
    assert steps.reward[-1] == pytest.approx(data.cvel[2, 1], rel=1e-5)


def test_a_task_may_jit_its_own_methods_and_still_be_called_directly():
    task = cartpole(Cartpole)
    task.reset = jax.jit(task.reset)
    jitted, plain = (jax.jit(fenv.from_playground(one).reset)(KEY)[1].obs for one in (task, cartpole(Cartpole)))
    np.testing.assert_allclose(jitted, plain, rtol=1e-6)
    with physics_numerics():
        assert isinstance(jax.eval_shape(task.reset, with_unrolled_keys(KEY)).data, mjx.Data)


def test_a_task_may_swap_its_model_while_it_steps():
    class Swapping(Cartpole):
        def step(self, state, action):
            with mock.patch.object(self, "_mjx_model", self.mjx_model.tree_replace({"opt.gravity": jnp.ones(3)})):
                return super().step(state, action)

    envs = fenv.from_playground(cartpole(Swapping)), fenv.from_playground(cartpole(Cartpole))
    swapped, replaced = (
        played(x, jnp.ones((9, 1)))[1] for x in (envs[0], envs[1].replace(**{"opt.gravity": jnp.ones(3)}))
    )
    np.testing.assert_allclose(swapped.obs, replaced.obs, rtol=1e-6)


def test_a_subclass_of_a_robot_finds_its_meshes():
    from mujoco_playground._src.manipulation.franka_emika_panda.pick import PandaPickCube

    class Mine(PandaPickCube):
        pass

    env = fenv.from_playground(Mine)  # its config asks for Warp
    assert env.unwrapped.on_mujoco
    assert np.isfinite(played(env, jnp.zeros((2, 8)))[1].obs).all()


def test_a_subclass_that_needs_mjx_stays_on_it(caplog):
    class Counting(Cartpole):
        def step(self, state, action):
            return super().step(state, action).replace(reward=jnp.sum(state.data._impl.efc_force))

    assert not fenv.from_playground(cartpole(Counting)).unwrapped.on_mujoco
    assert "runs on MJX, which is slow on a CPU, since it uses data._impl" in caplog.text
    with pytest.raises(ValueError, match=r"Counting cannot run on MuJoCo, since it uses data._impl.*impl='mjx'"):
        fenv.from_playground(cartpole(Counting), impl="mujoco")


def test_playground_itself_stays_on_mjx_even_while_fenv_traces_in_another_thread():
    def directly():
        with jax.numpy_rank_promotion("allow"):
            return type(jax.eval_shape(cartpole(Cartpole).reset, KEY).data)

    class Waiting(Cartpole):
        def reset(self, rng):
            with concurrent.futures.ThreadPoolExecutor() as pool:
                kinds.append(pool.submit(directly).result())
            return super().reset(rng)

    kinds, before = [], (dict(vars(mjx)), dict(vars(playground._src.mjx_env)))
    assert fenv.from_playground(lambda: cartpole(Waiting)).unwrapped.on_mujoco
    assert [*kinds, directly()] == [mjx.Data] * 2
    assert before == (vars(mjx), vars(playground._src.mjx_env))


def test_a_run_keeps_the_engine_that_it_was_trained_on(monkeypatch, tmp_path):
    agent = PPO(total_steps=8, num_envs=2, num_steps=4, num_minibatches=1, hidden_sizes=(4,))
    fit(agent, "playground/CartpoleBalance", tmp_path, env_options={"max_episode_steps": 4})
    monkeypatch.setattr("fenv.suites.playground._engine", lambda name, task, impl: impl or "mjx")  # as on a GPU
    assert load_env(tmp_path).unwrapped.impl == "mujoco"
    assert load_env(tmp_path, impl="mjx").unwrapped.impl == "mjx"


def test_a_run_of_an_earlier_format_stays_on_mjx(tmp_path):
    config = json.loads((TESTS / "stored_runs/format-3/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"env_id": "playground/CartpoleBalance"}))
    assert not load_env(tmp_path).unwrapped.on_mujoco
