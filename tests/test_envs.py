"""Our own envs, against Gymnasium's."""

import gymnasium
import jax
import numpy as np
import pytest
from toys import IDLE, KEY, count_compilations, keys, rollout

import fenv

IDS = ["Acrobot-v1", "CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"]
# Random play alone never reaches a wall, a speed limit or a goal, so steps also start from these ranges.
STATE_RANGES = {
    "Acrobot-v1": ([-3.1, -3.1, -6, -12], [3.1, 3.1, 6, 12]),
    "CartPole-v1": ([-2.5, -3, -0.25, -3], [2.5, 3, 0.25, 3]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "Pendulum-v1": ([-9, -8], [9, 8]),
}
pytestmark = pytest.mark.simulator("gymnasium")


def gymnasiums_steps(env_id, count=2000):
    """States and actions, and the observations, rewards and terminations that follow them."""
    env = gymnasium.make(env_id).unwrapped
    env.action_space.seed(0)
    rng = np.random.default_rng(0)
    rows = []
    for index in range(count):
        if index % 4 == 0 or rows[-1][-1]:
            env.reset(seed=index)
        if index % 8 == 0:
            env.state = rng.uniform(*STATE_RANGES[env_id])
        state = np.float32(env.state)
        env.state = state.astype(np.float64)
        action = env.action_space.sample()
        action = action * 1.5 if action.dtype == np.float32 else action  # past the bounds too
        rows.append((state, action, *env.step(action)[:3]))
    return map(np.array, zip(*rows, strict=True))


@pytest.mark.parametrize("env_id", IDS)
def test_every_step_matches_gymnasium_and_gravity_is_a_leaf(env_id):
    env = fenv.make(env_id).unwrapped
    step = jax.jit(jax.vmap(lambda env, state, action: env.step(state, action)[1], (None, 0, 0)))
    states, actions, obs, rewards, terminated = gymnasiums_steps(env_id)
    ours = step(env, states, actions)
    np.testing.assert_allclose(ours.obs, obs, rtol=2e-4, atol=2e-4 if env_id == "Acrobot-v1" else 1e-5)
    np.testing.assert_allclose(ours.reward, rewards, rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(ours.terminated, terminated)
    assert jax.jit(jax.vmap(env.observation_space.contains))(ours.obs).all()
    assert terminated.sum() > 5 or env_id == "Pendulum-v1"
    with count_compilations() as compiled:
        heavier = step(env.replace(gravity=2 * env.gravity), states, actions)
    assert not compiled and not np.allclose(heavier.obs, ours.obs)


@pytest.mark.parametrize("env_id", IDS)
def test_spaces_limits_and_starts_match_gymnasium(env_id):
    ours, theirs = fenv.make(env_id), gymnasium.make(env_id)
    with fenv.make(f"gymnasium/{env_id}") as bridged:
        assert (ours.observation_space, ours.action_space) == (bridged.observation_space, bridged.action_space)
    assert ours.env.max_episode_steps == theirs.spec.max_episode_steps
    our_starts = jax.jit(jax.vmap(ours.unwrapped.reset))(keys(4000))[1].obs
    their_starts = np.array([theirs.reset(seed=None if index else 0)[0] for index in range(4000)])
    gaps = np.quantile(our_starts, [0, 0.3, 0.7, 1], axis=0) - np.quantile(their_starts, [0, 0.3, 0.7, 1], axis=0)
    assert (np.abs(gaps) <= 0.05 * np.ptp(their_starts, axis=0)).all()


@pytest.mark.parametrize("env_id", IDS)
def test_conformance(env_id):
    fenv.check_env(fenv.make(env_id))


def test_a_member_of_a_sweep_over_gravity_is_that_env_alone():
    env = fenv.make("CartPole-v1")
    sweep = jax.jit(jax.vmap(lambda gravity: fenv.rollout(env.replace(gravity=gravity), IDLE, KEY, 2, 5).final_obs))
    alone = rollout(fenv.make("CartPole-v1", gravity=30), IDLE, KEY, 2, 5).final_obs
    np.testing.assert_allclose(np.asarray(sweep(np.float32([9.8, 30])))[1], alone, atol=1e-5)


def test_derived_physics_follows_a_changed_mass():
    theirs = gymnasium.make("CartPole-v1").unwrapped
    state, _ = theirs.reset(seed=0)
    theirs.masspole, theirs.total_mass, theirs.polemass_length = 0.7, 1.7, 0.35
    ours = fenv.make("CartPole-v1").replace(pole_mass=0.7).unwrapped
    np.testing.assert_allclose(jax.jit(ours.step)(state, 1)[1].obs, theirs.step(1)[0], atol=1e-6)


def test_gradients_flow_through_pendulum():
    @jax.jit
    @jax.value_and_grad
    def total_reward(inputs):
        policy = fenv.as_policy(lambda key, obs: inputs[:1])
        return fenv.rollout(fenv.make("Pendulum-v1", gravity=inputs[1]), policy, KEY, 1, 10).reward.sum()

    inputs = np.array([0.3, 10.0])
    differences = [(total_reward(inputs + step)[0] - total_reward(inputs - step)[0]) / 0.02 for step in np.eye(2) / 100]
    assert np.abs(differences).min() > 0.1
    np.testing.assert_allclose(total_reward(inputs)[1], differences, rtol=0.01)


@pytest.mark.parametrize("env_id", IDS)
def test_pictures_follow_the_state(env_id):
    env = fenv.make(env_id)
    pictures = np.asarray(jax.jit(jax.vmap(lambda key: env.render(env.reset(key)[0])))(keys(2)))
    assert (pictures.shape, pictures.dtype) == ((2, 256, 256, 3), np.uint8)
    assert (pictures[0] != pictures[1]).any()
