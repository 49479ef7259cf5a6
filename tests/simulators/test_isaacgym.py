"""IsaacGymEnvs, against a double: Isaac Gym is closed, and needs a GPU."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from paths import SUPPORT
from toys import gym_python, keys

import fenv

TIMINGS = ["AfterPhysics", "BeforePhysics", "SameStep"]
needs_double = pytest.mark.simulator("hydra")


@pytest.fixture(autouse=True)
def doubles(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT / "doubles"))


def make(task, **options):
    return fenv.make(f"isaacgym/{task}", **{"num_envs": 2, "python": sys.executable, "sim_device": "cpu", **options})


def play(env, failing_steps, num_steps):
    """Env 0 runs into the limit. Env 1 fails on the given steps."""
    actions = np.zeros((num_steps, 2, 1), np.float32)
    actions[failing_steps, 1] = 1
    state, first = jax.vmap(env.reset)(keys(2))
    return jax.device_get((first, jax.lax.scan(jax.vmap(env.step), state, actions)[1]))


@needs_double
@pytest.mark.parametrize("task", TIMINGS)
def test_every_reset_timing_gives_the_same_episodes(task):
    with make(task) as env:
        first, steps = play(env, [1, 2], 8)
        fenv.check_env(env, num_steps=12)
    assert first.obs["policy"][:, 0].tolist() == [0, 0]
    assert steps.final_obs["policy"][..., 0].T.tolist() == [[1, 2, 3, 4, 5, 1, 2, 3], [1, 2, 1, 1, 2, 3, 4, 5]]
    assert steps.obs["policy"][..., 0].T.tolist() == [[1, 2, 3, 4, 0, 1, 2, 3], [1, 0, 0, 1, 2, 3, 4, 0]]
    assert np.argwhere(steps.terminated).tolist() == [[1, 1], [2, 1]]
    assert np.argwhere(steps.truncated).tolist() == [[4, 0], [7, 1]]
    np.testing.assert_array_equal(steps.final_obs["critic"], -steps.final_obs["policy"])
    # The start that the policy saw is the one that was then stepped: a second reset draws no other.
    starts = np.concatenate([first.obs["policy"][None], steps.obs["policy"][:-1]])[..., 1]
    np.testing.assert_array_equal(steps.final_obs["policy"][..., 1], starts)
    assert len(np.unique(starts)) == 5


@needs_double
@pytest.mark.parametrize("task", TIMINGS)
def test_a_longer_limit_a_frame_skip_and_an_edited_config(task):
    with make(task, max_episode_steps=8, frame_skip=3, cfg={"env.clipObservations": 7.0}) as env:
        _, steps = play(env, [0], 4)
    assert steps.final_obs["policy"][..., 0].T.tolist() == [[3, 6, 7, 3], [1, 3, 6, 7]]
    assert steps.obs["policy"][..., 0].T.tolist() == [[3, 6, 0, 3], [0, 3, 6, 0]]
    assert steps.reward.T.tolist() == [[3, 3, 2, 3], [1, 3, 3, 2]]
    assert np.argwhere(steps.truncated).tolist() == [[2, 0], [3, 1]]


@needs_double
@pytest.mark.parametrize("task", ["AfterPhysics", "BeforePhysics"])  # the second repeats its resets
def test_staggering_shortens_only_the_first_episodes(task):
    with make(task, num_envs=32) as env:
        state, _ = jax.vmap(env.staggered().reset)(keys(32))
        steps = jax.lax.scan(jax.vmap(env.step), state, np.zeros((10, 32, 1), np.float32))[1]
    first, second = np.argwhere(np.asarray(steps.truncated).T)[:, 1].reshape(32, 2).T
    assert set(first) == {0, 1, 2, 3, 4}
    np.testing.assert_array_equal(second, first + 5)


@needs_double
def test_a_task_like_anymal_terrain_has_a_curriculum_unbounded_actions_and_a_log():
    with make("Terrain") as env:
        assert (env.has_curriculum, env.action_space) == (True, fenv.spaces.Box(-np.inf, np.inf, (1,)))
        log = play(env, [1], 5)[1].info["log"]
    assert set(log) == {"push", "episode/length"}
    assert log["push"][:, 0].tolist() == [0, 0.5, 0, 0, 0]
    np.testing.assert_array_equal(log["episode/length"][1:, 0], [2, 2, 2, 5])
    with make("Terrain", cfg={"env.terrain.curriculum": False}) as env:
        assert not env.has_curriculum


@needs_double
def test_a_task_like_factorys_composes_configs_as_it_starts():
    with make("FactoryTaskPick") as env:
        assert env.action_space == fenv.spaces.Box(-1, 1, (1,))
        _, steps = play(env, [], 6)
        with pytest.raises(Exception, match="FactoryTaskPick resets all its envs together"):
            jax.block_until_ready(jax.vmap(env.staggered().reset)(keys(2)))
    assert np.flatnonzero(steps.truncated[:, 0]).tolist() == [2, 5]
    assert steps.info["log"]["successes"][2].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        pytest.param("Dextreme", {}, "Dextreme is not supported: its reset method steps", marks=needs_double),
        pytest.param("FactoryBase", {}, "FactoryBase is a part that several configs", marks=needs_double),
        pytest.param("SameStap", {}, "no task 'SameStap'.*'SameStep'", marks=needs_double),
        pytest.param("SameStep", {"cfg": {"env.gravity": 1}}, "no setting 'env.gravity'", marks=needs_double),
        ("Ant", {"python": None}, "needs Python 3.8.*python="),
        ("Ant", {"headless": False}, "no option 'headless'"),
        ("Ant", {"sim_device": "gpu0"}, "'cpu', 'cuda' or 'cuda:N'"),
    ],
)
def test_bad_input(task, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(task, **options)


@pytest.mark.simulator("gym-0.23")
def test_the_workers_side_loads_under_python_3_8():
    program = "import boot, sys, fenv_guest.simulators.isaacgym.isaacgym_task; assert sys.version_info[:2] == (3, 8)"
    subprocess.run(
        [gym_python("0.23"), "-c", program], cwd=Path(fenv.__file__).parent / "bridge/workers/guest", check=True
    )
