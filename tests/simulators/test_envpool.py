"""What is particular to EnvPool. test_contract.py holds the rest."""

import chex
import jax
import numpy as np
import pytest
from toys import IDLE, KEY, random_policy, rollout

import fenv

pytestmark = pytest.mark.simulator("envpool")


def test_no_dummy_reset_step_reaches_the_learner():
    with fenv.make("envpool/CartPole-v1", num_envs=4) as env:
        steps = rollout(env, random_policy(env), KEY, num_steps=300)
    assert steps.terminated.sum() > 20
    assert (steps.reward == 1).all()  # EnvPool's dummy step pays 0
    fallen = (np.abs(steps.final_obs[..., 2]) > 0.2094) | (np.abs(steps.final_obs[..., 0]) > 2.4)
    np.testing.assert_array_equal(fallen, steps.terminated)
    assert (np.abs(np.asarray(steps.obs)[1:][np.asarray(steps.done)[:-1]]) <= 0.05).all()


def test_a_failure_on_the_last_allowed_step_is_a_termination():
    with fenv.make("envpool/CartPole-v1") as env:
        length = int(np.argmax(rollout(env, IDLE, KEY, num_steps=20).terminated)) + 1
    with fenv.make("envpool/CartPole-v1", max_episode_steps=length) as env:
        steps = rollout(env, IDLE, KEY, num_steps=20)
    assert (steps.terminated[length - 1, 0], steps.truncated[length - 1, 0]) == (True, False)


def test_reaching_minigrids_goal_on_the_last_allowed_step_is_a_termination():
    class Route(fenv.Policy):
        def init(self):
            return 0

        def __call__(self, carry, key, obs):
            return carry + 1, jax.numpy.array([2, 2, 1, 2, 2])[carry]

    with fenv.make("envpool/MiniGrid-Empty-5x5-v0", max_episode_steps=5) as env:
        steps = rollout(env, Route(), KEY, num_steps=5)
    assert (steps.terminated[4, 0], steps.truncated[4, 0]) == (True, False)
    assert steps.reward[4, 0] == pytest.approx(0.1)


def test_the_tasks_own_limit_applies_by_default():
    with fenv.make("envpool/MountainCar-v0") as env:
        assert fenv.evaluate(env, IDLE, KEY, 2).lengths.tolist() == [200, 200]


def test_mujoco_needs_no_x64_and_follows_the_key():
    with fenv.make("envpool/HalfCheetah-v4", num_envs=2, info_keys=["x_velocity"]) as env:
        policy = random_policy(env)
        first, other, again = (rollout(env, policy, jax.random.key(seed), num_steps=5) for seed in (0, 1, 0))
    assert not jax.config.jax_enable_x64
    assert first.obs.dtype == first.action.dtype == first.info["x_velocity"].dtype == np.float32
    np.testing.assert_allclose(first.reward, first.info["x_velocity"] - 0.1 * (first.action**2).sum(-1), atol=1e-5)
    chex.assert_trees_all_equal(first, again)
    assert len(np.unique(np.concatenate([first.obs[0, :, 0], other.obs[0, :, 0]]))) == 4


def test_sim_kwargs_reach_a_keyword_that_the_bridge_also_has():
    def elapsed_frames(**options):
        with fenv.make("envpool/HalfCheetah-v4", **options) as env:
            return rollout(env, fenv.as_policy(lambda key, obs: np.zeros(6)), KEY, num_steps=1).final_obs

    np.testing.assert_allclose(elapsed_frames(sim_kwargs={"frame_skip": 10}), elapsed_frames(frame_skip=2), atol=1e-5)


def test_dm_control_observations_lie_in_their_space():
    with fenv.make("envpool/CheetahRun-v1", num_envs=2, max_episode_steps=4) as env:
        fenv.check_env(env, num_steps=16)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Pong-v9", {}, "Did you mean 'Pong-v5'"),
        ("CartPole-v1", {"info_keys": {"x": 0.0}}, r"info_keys names \['x'\]"),
        ("CartPole-v1", {"seed": 1}, "seeds it from the key"),
        ("CartPole-v1", {"reset_options": {}}, "takes no options"),
        ("CartPole-v1", {"rewind": True}, "rewind=True is not available"),
    ],
)
def test_bad_input(name, options, message):
    with pytest.raises(ValueError, match=message):
        fenv.make(f"envpool/{name}", **options)


@pytest.mark.slow
def test_success_is_kept_unasked():
    with fenv.make("envpool/FetchReach-v4", num_envs=32) as env:
        steps = rollout(env, fenv.as_policy(lambda key, obs: np.zeros(4)), KEY, num_steps=2)
    np.testing.assert_array_equal(steps.info["success"], steps.reward == 0)  # it pays -1 short of the goal
