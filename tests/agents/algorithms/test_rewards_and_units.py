"""Scaling keeps the order of expected returns, and no result depends on the unit of an observation or a reward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import SMALL, train
from hypothesis import given
from hypothesis import strategies as st
from toys import KEY, looping

import fenv
from fenv import TimeStep
from fenv.spaces import Box, Discrete
from fenv_agents import PPO, SAC
from fenv_agents.networks.normalization import Normalizer

pytestmark = pytest.mark.slow


class Gamble(fenv.Env):
    """One step. Action 1 pays 0.1, but costs `cost` once in `odds`. Action 0 pays nothing."""

    cost: float
    odds: float = 5000.0

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)

    def reset(self, key):
        return key, TimeStep.of(jnp.ones(1))

    def step(self, key, action):
        reward = jnp.ravel(action)[0] * (0.1 - self.cost * (jax.random.uniform(key) < 1 / self.odds))
        return key, TimeStep.of(jnp.ones(1), reward, True)


@pytest.mark.optimized
@pytest.mark.parametrize(("cost", "odds", "best"), [(1000.0, 5000.0, 0), (250.0, 5000.0, 1), (100.0, 500.0, 0)])
def test_ppo_takes_a_rare_loss_only_if_the_gains_outweigh_it(cost, odds, best):
    ppo = PPO(total_steps=2_000_000, hidden_sizes=(4,), learning_rate=1e-2, num_epochs=1)
    actor = train(ppo, looping(Gamble(cost, odds)), KEY)[0].actor
    assert jnp.exp(actor.distribution(actor.outputs((), jnp.ones(1))[1]).log_probs[0, best]) > 0.8


def test_a_rare_loss_fits_sacs_atoms():
    env = looping(type("Continuous", (Gamble,), {"action_space": Box(0.999, 1, (1,))})(1e5, 500.0))
    sac = SAC(8192, 16, 8, gradient_steps=1, batch_size=2, hidden_sizes=(2,))
    assert jax.jit(SAC.train)(sac, env, KEY)[0].reward_unit == pytest.approx(1e5 / 5, rel=0.01)


class Aiming(fenv.Env):
    """One step, which pays for repeating the number shown. Beside it are a meaningless number and a constant."""

    unit: float = 1.0
    other_unit: float = 1.0
    reward_unit: float = 1.0

    observation_space = Box(-np.inf, np.inf, (3,))
    action_space = Box(-1, 1, (1,))

    def reset(self, key):
        target, other = jax.random.uniform(key, (2,), minval=-1)
        return target, TimeStep.of(jnp.stack([self.unit * target, self.other_unit * other, 0.7 * self.unit]))

    def step(self, target, action):
        return target, TimeStep.of(
            jnp.zeros(3).at[2].set(0.7 * self.unit), -self.reward_unit * (action[0] - target) ** 2, True
        )


@pytest.mark.parametrize("units", [(1e-6, 1e-6, 1.0), (1e-9, 1e3, 1.0), (1.0, 1.0, 1e-9), (1e6, 1e6, 1e6)])
def test_a_task_is_learnt_in_any_unit(units):
    state, metrics = train(SMALL.replace(total_steps=8192), looping(task := Aiming(*units)), KEY)
    assert fenv.evaluate(looping(task.replace(reward_unit=1.0)), state.actor, KEY).returns.mean() > -0.02
    assert metrics["outliers"].sum() == 0


@given(st.integers(0, 99), st.integers(-12, 6))
def test_a_normaliser_gives_the_same_in_any_unit(seed, power):
    rng, everywhere = np.random.default_rng(seed), jnp.ones(256, bool)
    data = rng.normal(size=(2, 256, 3)) * [1, 1e-3, 1] * (rng.random((2, 256, 3)) < [1, 1, 0.05]) + [0, 1e-2, 0]
    data[1, 7, 0] = 1e6

    def standardized(unit):
        normalizer = Normalizer.create((3,), True)
        for batch in jnp.float32(unit * data):
            limited, outliers = normalizer.limit_outliers(batch, everywhere, normalizer.mean)
            normalizer = normalizer.updated(limited, everywhere)
        assert outliers == 1
        return normalizer.standardize(batch)

    np.testing.assert_allclose(standardized(10.0**power), standardized(1), atol=1e-3)


@pytest.mark.optimized
@pytest.mark.parametrize("shape", [(8, 4), (32, 1024)])
def test_no_constant_is_amplified(shape):
    constants = jnp.float32(np.append(0, np.random.default_rng(0).lognormal(0, 6, 63)))
    batch, normalizer = jnp.broadcast_to(constants, (*shape, 64)), Normalizer.create((64,), True)
    for _ in range(3):
        normalizer = jax.jit(Normalizer.updated)(normalizer, batch, jnp.ones(shape, bool))
        assert (np.abs(normalizer.standardize(constants * 1.001)) <= 0.002 * constants).all()


def test_rewards_that_hardly_differ_keep_their_order():
    rewards = jnp.array([100.0, 100.1])
    low, high = Normalizer.create((), True, min_std=0).updated(rewards, jnp.ones(2, bool)).scale(rewards)
    assert 9 < low < high < 11
