"""PPO's mathematics, piece by piece."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from toys import IDLE, KEY, Counter, keys, looping, rollout

from fenv.spaces import Box, Dict, Discrete, MultiDiscrete
from fenv_agents.algorithms.returns import generalized_advantages
from fenv_agents.networks.actions import ActionHead, RawAction
from fenv_agents.networks.normalization import Normalizer

advantages_of = jax.jit(generalized_advantages)


@pytest.mark.parametrize(
    ("env", "bootstrap_terminations", "target"),
    [(looping(Counter(), 3), False, 32.5), (looping(Counter(3)), False, 1), (looping(Counter(3)), True, 32.5)],
)
def test_the_last_target_of_an_episode(env, bootstrap_terminations, target):
    steps = jax.tree.map(lambda leaf: leaf[:, 0], rollout(env, IDLE, KEY, 1, 5))
    values, final_values = (10 * obs[:, 0] + 5 for obs in (steps.obs, steps.final_obs))
    flags = steps.terminated, steps.truncated
    advantages = advantages_of(steps.reward, values, final_values, *flags, 0.9, 0.95, bootstrap_terminations)
    assert advantages[2] + values[2] == pytest.approx(target)


def test_advantages_do_not_leak_across_a_truncation():
    rewards, zeros, truncated = jnp.array([0.0, 0, 0, 100, 100]), jnp.zeros(5), jnp.arange(5) == 2
    advantages = advantages_of(rewards, zeros, zeros, zeros > 0, truncated, 0.9, 1.0)
    assert advantages.tolist() == [0, 0, 0, 190, 100]


@given(st.integers(0, 999), st.floats(0, 1), st.floats(0, 1))
def test_advantages_equal_their_definition(seed, gamma, decay):
    rng = np.random.default_rng(seed)
    rewards, values, final_values = rng.normal(size=(3, 12)).astype(np.float32)
    terminated, truncated = rng.random((2, 12)) < 0.25
    errors = rewards + gamma * final_values * ~terminated - values
    ends = [next((u for u in range(t, 12) if terminated[u] or truncated[u]), 11) for t in range(12)]
    expected = [sum((gamma * decay) ** (u - t) * errors[u] for u in range(t, ends[t] + 1)) for t in range(12)]
    actual = advantages_of(rewards, values, final_values, terminated, truncated, gamma, decay)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@given(st.integers(0, 999), st.sampled_from([0, 1000]), st.sampled_from([1, 8, 32]))
def test_running_statistics_equal_those_of_all_the_data(seed, offset, batches):
    data = (offset + np.random.default_rng(seed).normal(size=(32, 2)) * [1, 5]).astype(np.float32)
    normalizer = Normalizer.create((2,), True).replace(mean=jnp.asarray(data[0]))
    for batch in np.split(data, batches):
        normalizer = normalizer.updated(jnp.asarray(batch), jnp.ones(len(batch), bool))
    np.testing.assert_allclose(normalizer.mean, data.mean(0, np.float64), atol=1e-3)
    np.testing.assert_allclose(normalizer.variance, data.var(0, np.float64), rtol=1e-3)


SPACE = Dict(
    gear=Discrete(3, start=-1),
    grip=MultiDiscrete([2]),
    move=Box([0, -np.inf, 0], [10, np.inf, np.inf]),
    z=Box(-4, 4, ()),
)


def test_the_distribution_matches_scipy_and_its_own_samples():
    head, outputs, log_std = ActionHead.for_space(SPACE), np.linspace(-1, 1, 9) ** 3, np.linspace(-1, 0.5, 4)
    distribution = head.distribution(jnp.float32(outputs), jnp.float32(log_std))
    normal = stats.norm(outputs[:4], np.exp(log_std))
    odds = [np.exp(logits) / np.exp(logits).sum() for logits in (outputs[4:7], outputs[7:])]
    assert distribution.entropy() == pytest.approx(normal.entropy().sum() + sum(map(stats.entropy, odds)), 1e-5)
    log_prob = distribution.log_prob(RawAction(jnp.ones(4), jnp.array([2, 0])))
    assert log_prob == pytest.approx(normal.logpdf(1).sum() + np.log(odds[0][2] * odds[1][0]), 1e-5)

    samples = jax.vmap(distribution.sample)(keys(20_000))
    assert stats.kstest(normal.cdf(samples.continuous).ravel(), "uniform").pvalue > 0.01
    for choices, expected in zip(samples.choices.T, odds, strict=True):
        np.testing.assert_allclose(np.bincount(choices) / 20_000, expected, atol=0.015)


def test_actions_are_scaled_clipped_and_offset():
    action = ActionHead.for_space(SPACE).to_env(RawAction(jnp.array([0.5, -7, -7, 3]), jnp.array([0, 1])))
    assert jax.tree.map(lambda leaf: leaf.tolist(), action) == {"gear": -1, "grip": [1], "move": [7.5, -7, 0], "z": 4}
