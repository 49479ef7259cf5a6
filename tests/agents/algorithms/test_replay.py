"""The replay buffer against a plain list of episodes, and the atoms' projection."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from toys import KEY

from fenv_agents.algorithms.replay import ReplayBuffer, Step
from fenv_agents.algorithms.sac import ATOMS, projected

ENVS, STEPS, CAPACITY, GAMMA = 2, 3, 11, 0.5
added, windows = jax.jit(ReplayBuffer.added), jax.jit(ReplayBuffer.windows, static_argnums=3)
EMPTY = ReplayBuffer.empty(
    Step({"obs": np.float32(0)}, np.float32(0), np.float32(0), np.False_, np.False_), ENVS, CAPACITY
)


def play(seed, updates, end_rate, buffer=EMPTY):
    """The buffer, and each env's steps. Every observation is a number of its own, and so is every action."""
    rng, history = np.random.default_rng(seed), [[] for _ in range(ENVS)]
    numbers = iter(range(1, 10**6))
    current = [next(numbers) for _ in range(ENVS)]
    for _ in range(updates):
        restarted = rng.random(ENVS) < 0.2
        for env, steps in enumerate(history):
            current[env] = next(numbers) if restarted[env] else current[env]
            for _ in range(STEPS):
                terminated, truncated, invalid = rng.random(3) < [end_rate, end_rate, 0.1]
                step = {"obs": current[env], "action": next(numbers), "reward": rng.normal(), "final": next(numbers)}
                steps.append(step | {"terminated": terminated, "done": terminated or truncated, "valid": not invalid})
                current[env] = next(numbers) if steps[-1]["done"] else step["final"]
        new = {
            name: np.array([[step[name] for step in steps[-STEPS:]] for steps in history]).T for name in history[0][0]
        }
        obs, final, action, reward = (np.float32(new[name]) for name in ("obs", "final", "action", "reward"))
        steps = Step({"obs": obs}, action, reward, new["terminated"], new["valid"])
        buffer = added(buffer, steps, {"obs": final}, new["done"], restarted)
    return buffer, history


def window_from(steps, start, n_steps):
    taken = [steps[start]]
    for step in steps[start + 1 : start + n_steps]:
        if step["obs"] != taken[-1]["final"] or not step["valid"]:
            break
        taken.append(step)
    reward = sum(GAMMA**index * step["reward"] for index, step in enumerate(taken))
    return [taken[0]["obs"], reward, GAMMA ** len(taken), taken[-1]["terminated"], taken[-1]["final"]]


def still_held(steps):
    """The newest steps whose rows fit: one each, and one more for the last of every run of steps."""
    rows = np.cumsum(
        [
            1 + (later is None or later["obs"] != step["final"])
            for step, later in zip(steps, [*steps[1:], None], strict=True)
        ][::-1]
    )
    return [index for index, step in enumerate(steps) if rows[::-1][index] <= CAPACITY and step["valid"]]


@settings(max_examples=100)
@given(st.integers(0, 10**6), st.integers(1, 8), st.sampled_from([0, 0.15, 0.6]), st.sampled_from([1, 3]))
def test_every_window_is_what_the_episodes_give(seed, updates, end_rate, n_steps):
    buffer, history = play(seed, updates, end_rate)
    for env, steps in enumerate(history):
        got = jax.device_get(windows(buffer, np.full(CAPACITY, env), np.arange(CAPACITY), n_steps, GAMMA))
        assert not got.valid[int(buffer.size.max()) :].any()  # `draw` reaches every step
        columns = np.stack([got.obs["obs"], got.reward, got.discount, got.terminated, got.next_obs["obs"]], axis=1)
        by_action = dict(zip(got.action[got.valid], columns[got.valid], strict=True))
        assert sorted(by_action) == [steps[index]["action"] for index in still_held(steps)]
        for index in still_held(steps):
            np.testing.assert_allclose(by_action[steps[index]["action"]], window_from(steps, index, n_steps), atol=1e-5)


@given(st.integers(0, 10**6), st.integers(1, 8), st.sampled_from([8, 60]))
def test_a_resized_buffer_keeps_its_newest_windows(seed, updates, capacity):
    def windows_by_action(buffer):
        rows = np.arange(buffer.capacity)
        got = jax.device_get(windows(buffer, 0 * rows, rows, 3, GAMMA))
        assert not got.valid[int(buffer.size.max()) :].any()
        columns = np.stack([got.obs["obs"], got.reward, got.discount, got.next_obs["obs"]], axis=1)
        return dict(zip(got.action[got.valid], columns[got.valid].tolist(), strict=True))

    other = ReplayBuffer.empty(jax.tree.map(lambda ring: ring[0, 0], EMPTY.rows), ENVS, capacity)
    before = windows_by_action(buffer := play(seed, updates, 0.15)[0])
    expected = before if capacity > CAPACITY else windows_by_action(play(seed, updates, 0.15, other)[0])
    assert windows_by_action(buffer.resized_like(other)) == expected


def test_draws_cover_the_rows_in_use_evenly():
    buffer, _ = play(0, 2, 0)
    envs, rows = buffer.draw(KEY, (6000,))
    counts = np.bincount(envs * (size := int(buffer.size.max())) + rows)
    assert len(counts) == ENVS * size < ENVS * CAPACITY
    assert stats.chisquare(counts).pvalue > 1e-3


@given(st.integers(0, 999), st.floats(-1, 1), st.floats(0, 0.8))
def test_a_projection_keeps_the_mass_and_the_mean(seed, shift, discount):
    odds = np.random.default_rng(seed).dirichlet(np.ones(len(ATOMS))).astype(np.float32)
    result = np.asarray(projected(jnp.asarray(odds), shift + discount * ATOMS))
    assert (result.sum(), result @ ATOMS) == pytest.approx((1, shift + discount * odds @ ATOMS), abs=1e-4)
    assert result.min() >= -1e-6
    assert projected(jnp.asarray(odds), ATOMS + 99)[-1] == pytest.approx(1, abs=1e-5)
