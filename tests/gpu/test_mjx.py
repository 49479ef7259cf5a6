"""MJX on the device, through Playground's cartpole and the arm, which need no download."""

import jax
import mujoco
import numpy as np
import pytest
from gpu_setup import QUICK

import fenv


def test_a_batch_follows_mujocos_own_physics(timed, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # where MuJoCo leaves its log
    env, num_envs, num_steps = fenv.make("playground/CartpoleBalance", impl="jax"), 4 if QUICK else 8192, 50
    policy = fenv.as_policy(lambda key, obs: env.action_space.sample(key))
    play = jax.jit(lambda key: fenv.rollout(env, policy, key, num_envs, num_steps))
    steps = timed(f"MJX cartpole, {num_envs:,} envs", num_envs * num_steps, play, jax.random.key(0))
    assert steps.obs.devices() == {jax.devices()[0]}

    task, steps = env.unwrapped.task, jax.device_get(steps)
    for row in (0, num_envs - 1):
        data = mujoco.MjData(task.mj_model)
        position, cos, sin, *data.qvel = steps.obs[0, row]
        data.qpos = position, np.arctan2(sin, cos)
        for action in steps.action[:, row]:
            data.ctrl = action
            mujoco.mj_step(task.mj_model, data, task.n_substeps)
        last = steps.final_obs[-1, row]
        np.testing.assert_allclose([last[0], *last[3:]], [data.qpos[0], *data.qvel], rtol=1e-2, atol=1e-2)


def test_the_arm_moves_alike_on_mjx_and_on_mujoco_called_from_the_device(timed):
    num_envs, results = 4 if QUICK else 1024, []
    for engine in ("mjx", "mujoco"):
        env = fenv.make("mujoco/ArmReach", engine=engine)
        policy = fenv.as_policy(lambda key, obs: fenv.spaces.Box(-1, 1, (3,)).sample(key))
        play = jax.jit(lambda key, env=env, policy=policy: fenv.rollout(env, policy, key, num_envs, 8).final_obs)
        results.append(timed(f"The arm on {engine}, {num_envs:,} envs", num_envs * 8, play, jax.random.key(0)))
    np.testing.assert_allclose(*results, atol=1e-3)


@pytest.mark.gpu
def test_mjx_is_the_default_only_where_it_simulates_the_change(caplog):
    env, policy = fenv.make("mujoco/ArmReach"), fenv.as_policy(lambda key, obs: np.ones(3, np.float32))
    damped = env.replace(actuator_damping=30)
    assert (env.engine, damped.engine) == ("mjx", "mujoco") and "actuator_damping" in caplog.text
    play = jax.jit(lambda env: fenv.rollout(env, policy, jax.random.key(0), 4, 8).final_obs)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = play(fenv.make("mujoco/ArmReach", engine="mujoco", actuator_damping=30))
    np.testing.assert_allclose(play(damped), expected, atol=1e-4)


@pytest.mark.gpu
def test_a_task_that_settles_in_reset_restarts(timed):
    """CheetahRun's reset takes 200 physics steps, and in a staggered batch some env ends at every step."""
    env, num_envs, num_steps = fenv.make("playground/CheetahRun", impl="jax").staggered(), 4096, 1000
    policy = fenv.as_policy(lambda key, obs: env.action_space.sample(key))
    play = jax.jit(lambda key: fenv.rollout(env, policy, key, num_envs, num_steps, keep=("done", "reward")))
    steps = timed(f"MJX CheetahRun, {num_envs:,} envs", num_envs * num_steps, play, jax.random.key(0), repeats=1)
    assert (steps.done.sum(axis=0) == 1).all() and np.isfinite(steps.reward).all()
