"""Our own envs, against Gymnasium's."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import KEY, count_compilations, keys, random_policy, rollout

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


@pytest.mark.parametrize("env_id", IDS)
def test_every_step_matches_gymnasium(env_id):
    step = jax.jit(fenv.make(env_id).unwrapped.step)
    theirs, rng, ends = gymnasium.make(env_id).unwrapped, np.random.default_rng(0), 0
    theirs.action_space.seed(0)
    for index in range(2000):
        if index % 4 == 0:
            theirs.reset(seed=index)
            if index % 8 == 0:
                theirs.state = rng.uniform(*STATE_RANGES[env_id])
        theirs.state = np.float32(theirs.state).astype(np.float64)
        action = theirs.action_space.sample()
        action = action * 1.5 if action.dtype == np.float32 else action  # past the bounds too
        _, ours = step(np.float32(theirs.state), action)
        obs, reward, terminated, _, _ = theirs.step(action)
        np.testing.assert_allclose(ours.obs, obs, rtol=2e-4, atol=2e-4 if env_id == "Acrobot-v1" else 1e-5)
        np.testing.assert_allclose(ours.reward, reward, rtol=1e-5, atol=1e-5)
        assert ours.terminated == terminated
        if terminated:
            ends += 1
            theirs.reset(seed=index)
    assert ends > 5 or env_id == "Pendulum-v1"


@pytest.mark.parametrize("env_id", IDS)
def test_spaces_limits_and_starts_match_gymnasium(env_id):
    ours, theirs = fenv.make(env_id), gymnasium.make(env_id)
    with fenv.make(f"gymnasium/{env_id}") as bridged:
        assert (ours.observation_space, ours.action_space) == (bridged.observation_space, bridged.action_space)
    assert ours.env.max_episode_steps == theirs.spec.max_episode_steps
    our_starts = jax.vmap(ours.reset)(keys(4000))[1].obs
    their_starts = np.array([theirs.reset(seed=seed)[0] for seed in range(4000)])
    gaps = np.quantile(our_starts, [0, 0.3, 0.7, 1], axis=0) - np.quantile(their_starts, [0, 0.3, 0.7, 1], axis=0)
    assert (np.abs(gaps) <= 0.05 * np.ptp(their_starts, axis=0)).all()


@pytest.mark.parametrize("env_id", IDS)
def test_conformance(env_id):
    fenv.check_env(fenv.make(env_id))


@pytest.mark.parametrize("env_id", IDS)
def test_sweeping_gravity_compiles_once(env_id):
    env = fenv.make(env_id)
    policy, usual = random_policy(env), env.unwrapped.gravity
    sweep = jax.jit(jax.vmap(lambda gravity: fenv.rollout(env.replace(gravity=gravity), policy, KEY, 2, 5).final_obs))
    first, second = (np.float32([usual, factor * usual]) for factor in (2, 3))
    with count_compilations() as compiled:
        results = sweep(first), sweep(second)
    assert len(compiled) == 1
    assert not np.allclose(results[0][1], results[1][1])
    alone = rollout(fenv.make(env_id, gravity=3 * usual), policy, KEY, 2, 5).final_obs
    np.testing.assert_allclose(results[1][1], alone, atol=1e-5)


def test_derived_physics_follows_a_changed_mass():
    theirs = gymnasium.make("CartPole-v1").unwrapped
    state, _ = theirs.reset(seed=0)
    theirs.masspole, theirs.total_mass, theirs.polemass_length = 0.7, 1.7, 0.35
    ours = fenv.make("CartPole-v1").replace(pole_mass=0.7).unwrapped
    np.testing.assert_allclose(ours.step(state, 1)[1].obs, theirs.step(1)[0], atol=1e-6)


def test_gradients_flow_through_pendulum():
    @jax.jit
    def total_reward(inputs):
        policy = fenv.as_policy(lambda key, obs: inputs[:1])
        return fenv.rollout(fenv.make("Pendulum-v1", gravity=inputs[1]), policy, KEY, 1, 10).reward.sum()

    inputs = jnp.array([0.3, 10.0])
    differences = [(total_reward(inputs + step) - total_reward(inputs - step)) / 0.02 for step in 0.01 * jnp.eye(2)]
    assert np.abs(differences).min() > 0.1
    np.testing.assert_allclose(jax.grad(total_reward)(inputs), differences, rtol=0.01)


@pytest.mark.parametrize("env_id", IDS)
def test_pictures_follow_the_state(env_id):
    env = fenv.make(env_id)
    pictures = jax.jit(jax.vmap(env.render))(jax.vmap(env.reset)(keys(2))[0])
    assert (pictures.shape, pictures.dtype) == ((2, 256, 256, 3), np.uint8)
    assert (pictures[0] != pictures[1]).any()
