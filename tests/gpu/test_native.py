"""Native envs, PPO, SAC and a sweep on the device."""

import functools

import jax
import numpy as np
import pytest
from gpu_setup import QUICK

import fenv
from fenv_agents import PPO, SAC, fit, load_policy, sweep

KEY = jax.random.key(0)
ENV_IDS = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]


@pytest.mark.parametrize("env_id", ENV_IDS[:2] if QUICK else ENV_IDS)
def test_a_scanned_batch_takes_the_steps_that_the_cpu_takes(env_id, timed):
    """Each step is repeated from its own state, so that rounding does not add up."""
    env, num_envs, num_steps = fenv.make(env_id, max_episode_steps=20), 64 if QUICK else 16_384, 100

    def step(state, key):
        action = jax.vmap(env.action_space.sample)(jax.random.split(key, num_envs))
        next_state, timestep = jax.vmap(env.step)(state, action)
        return next_state, (state, action, timestep)

    @jax.jit
    def play(key):
        state, _ = jax.vmap(env.reset)(jax.random.split(key, num_envs))
        return jax.lax.scan(step, state, jax.random.split(jax.random.fold_in(key, 1), num_steps))[1]

    steps = timed(f"{env_id}, {num_envs:,} envs, storing every step", num_envs * num_steps, play, KEY)
    assert steps[2].obs.devices() == {jax.devices()[0]}
    state, action, got = jax.device_put(steps, jax.devices("cpu")[0])
    _, expected = jax.jit(jax.vmap(jax.vmap(env.step)))(state, action)
    agree = np.asarray(got.terminated == expected.terminated)
    assert agree.mean() > 0.9999  # a state on the very threshold may round either way
    for field in ("obs", "final_obs", "reward", "truncated"):
        ours, theirs = (np.asarray(getattr(timestep, field))[agree] for timestep in (got, expected))
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3, err_msg=field)
    assert np.all(got.done.sum(axis=0) >= num_steps // 20)


def test_ppo_solves_cartpole(timed):
    env, num_envs = fenv.make("CartPole-v1"), 64 if QUICK else 1024
    rate, sizes = (1e-2, (16,)) if QUICK else (3e-3, (64, 64))
    ppo = PPO(num_envs * 32 * 60, num_envs, 32, learning_rate=rate, hidden_sizes=sizes)
    state, _ = timed(f"PPO on CartPole, {num_envs:,} envs", ppo.total_steps, jax.jit(PPO.train), ppo, env, KEY)
    assert fenv.evaluate(env, ppo.policy(state), KEY).returns.mean() >= 475


@pytest.mark.gpu
def test_sac_learns_pendulum_across_a_resume(timed, tmp_path):
    def train(total_steps):
        return fit(SAC(total_steps=total_steps, num_envs=4), "Pendulum-v1", tmp_path, resume=True, progress=False)

    timed("SAC on Pendulum, 4 envs, with compiling, scoring and saving", 10_000, train, 10_000, repeats=0)
    assert train(30_000).summary["eval_return_mean"] > -250


def test_a_sweep_ranks_its_members_and_stores_the_best(timed, tmp_path):
    env, seeds = fenv.make("CartPole-v1", max_episode_steps=100), 8 if QUICK else 64
    ppo = PPO(16 * 32 * 50, 16, 32, hidden_sizes=(16,) if QUICK else (64, 64))
    run = functools.partial(
        sweep, ppo, env, {"learning_rate": [1e-8, 3e-3]}, seeds, out=tmp_path, progress=False, confirm_seeds=0
    )
    name = f"A sweep of {2 * seeds} members, with compiling, scoring and saving"
    result = timed(name, 2 * seeds * ppo.total_steps, run, repeats=0)
    untrained, trained = np.median(result.scores, axis=1)
    assert untrained < 70 and trained > 95
    assert result.best == {"learning_rate": 3e-3}
    assert fenv.evaluate(env, load_policy(tmp_path / "best"), KEY).returns.mean() > 95
