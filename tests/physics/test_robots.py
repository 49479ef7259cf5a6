"""The arm, Go1 and Spot. benchmarks/robots.py trains the first two in full, and the arm on MJX too."""

import json
import runpy
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from paths import ROOT
from toys import KEY, rollout

import fenv
from fenv_agents import fit, preset
from fenv_agents.cli import main

pytestmark = pytest.mark.simulator("mujoco")
needs_go1 = pytest.mark.simulator("envpool_assets_mujoco_large")


def test_the_arm_keeps_the_contract_and_learns(tmp_path):
    env = fenv.make("mujoco/ArmReach")
    fenv.check_env(env, num_steps=64)
    agent = preset("mujoco/ArmReach")[0].replace(total_steps=60_000)
    summary = fit(agent, env, tmp_path / "run", eval_episodes=32, progress=False).summary
    assert summary["success_at_end"] > 0.8


def test_the_arm_is_drawn():
    env = fenv.make("mujoco/ArmReach")
    red, green, blue = np.asarray(env.render(jax.jit(env.reset)(KEY)[0]), int).transpose(2, 0, 1)
    assert (red > blue + 80).sum() > 300 and (green > red + 40).sum() > 30  # the orange arm and the green target


@needs_go1
def test_go1_keeps_the_contract():
    fenv.check_env(fenv.make("mujoco/Go1Walk", max_episode_steps=12), num_steps=32)


@needs_go1
def test_go1_stands_when_idle_and_is_pushed_and_randomised():
    idle = fenv.as_policy(lambda key, obs: jnp.zeros(12))
    env = fenv.make("mujoco/Go1Walk", seconds_per_push=0.2)
    still, pushed = (rollout(env.replace(max_push=x), idle, KEY, num_envs=4, num_steps=60) for x in (0, 0.5))
    assert not still.done.any() and np.all(np.abs(still.obs["critic"][-1, :, 42] - 0.26) < 0.03)
    speeds = [np.linalg.norm(steps.obs["critic"][40:, :, :2], axis=-1).max() for steps in (still, pushed)]
    assert speeds[0] < 0.1 < 0.2 < speeds[1]
    drawn = jax.tree.map(lambda x: x[0], still.info["physics"])
    assert len(np.unique(drawn["body_mass"][:, 1])) == len(np.unique(drawn["geom_friction"][:, 0, 0])) == 4


@needs_go1
def test_go1_moves_and_is_rewarded_as_its_mirror_says():
    from fenv.physics.tasks import go1

    task = go1.Go1Walk(max_push=0, seconds_per_command=1e9)
    actions = np.random.default_rng(0).uniform(-0.5, 0.5, (4, 12)).astype(np.float32)

    def play(command, half_periods, spin, actions):
        data = task.physics.make_data(keyframe="home")
        data = data.replace(time=data.time + half_periods / task.gait_hz / 2, qvel=data.qvel.at[3:6].set(spin))
        return jax.lax.scan(task.step, go1.State(data, command, KEY, 0), actions)[1]

    steps = jax.jit(play)(jnp.array([0.2, 0.3, -1.0]), 0, jnp.array([1.0, 1.0, -2.0]), actions)
    obs, mirrored = jax.vmap(task.mirror)(steps.obs, actions)
    other = jax.jit(play)(obs["policy"][0, 33:36], 1, jnp.array([-1.0, 1.0, 2.0]), mirrored)
    # The trunk's mass is 2 mm off the middle, so the two drift apart, and within a few steps land differently.
    scale = np.maximum(np.abs(obs["critic"]).max(axis=0), 0.2)
    assert np.all(np.median(np.abs(other.obs["critic"] - obs["critic"]), axis=0) < 0.1 * scale)
    np.testing.assert_array_equal(obs["policy"], obs["critic"][:, : go1.POLICY_SIZE])
    for term, tolerance in {"gait": 0.01, "turn": 0.01, "speed_error": 0.15}.items():
        np.testing.assert_allclose(other.info["log"][term], steps.info["log"][term], atol=tolerance)


@needs_go1
@pytest.mark.slow
def test_spot_scans_its_own_terrain_stands_on_its_feet_and_ends_on_its_back():
    spot = runpy.run_path(str(ROOT / "examples" / "spot_rough.py"))
    task = spot["SpotRough"]()
    slope = np.broadcast_to(np.linspace(0, 1, 41), spot["GRID"])  # it rises by 1 cm for each metre along x

    def drop(terrain, quat):
        env = task.replace(hfield_data=terrain)
        state = env.reset(KEY)[0]
        state = state.replace(data=state.data.replace(qpos=state.data.qpos.at[3:7].set(quat)))
        return jax.lax.scan(env.step, state, jnp.zeros((100, 12)))

    upright, upside_down = np.eye(4)[:2]
    state, steps = jax.jit(jax.vmap(drop))(np.stack([slope, slope.T, slope]), np.stack([upright, upright, upside_down]))
    assert steps.terminated.any(axis=1).tolist() == [False, False, True]
    weight = state.data.contact("feet").force[:2, :, 2].sum(axis=1)
    np.testing.assert_allclose(weight, 9.81 * task.physics.body_mass.sum(), rtol=0.02)
    scans = steps.obs[:2, -1, -21:].reshape(2, 7, 3)
    np.testing.assert_allclose(scans[:, 0, 0] - scans[:, -1, -1], [0.012, 0.004], atol=3e-4)


@needs_go1
@pytest.mark.simulator("onnxruntime")
def test_go1s_export_drives_a_plain_mujoco_loop(tmp_path, capsys):
    """The example must build the very observation that the task does, from the export's metadata alone."""
    agent = preset("mujoco/Go1Walk")[0].replace(total_steps=16, num_envs=2, num_steps=8, num_minibatches=1)
    options = {"action_scale": 0.4, "max_episode_steps": 5}
    fit(agent, "mujoco/Go1Walk", tmp_path / "run", env_options=options, eval_episodes=2, progress=False)
    main(["export", str(tmp_path / "run")])
    about = json.loads(capsys.readouterr().out)
    assert (about["env_id"], about["env_options"], about["control_hz"]) == ("mujoco/Go1Walk", options, 50)
    assert (about["joints"][1:3], about["action"]["scale"][0]) == (["FR_hip_joint", "FR_thigh_joint"], 0.4)
    assert list(about["observation"]) == ["policy"] and about["observation"]["policy"][-1] == ["last_action", 12]

    script = f"""
import json, runpy, sys, onnxruntime
seen, run = [], onnxruntime.InferenceSession.run
onnxruntime.InferenceSession.run = lambda *args: (seen.append(args[2]["policy"][0].tolist()), run(*args))[1]
runpy.run_path({str(ROOT / "examples" / "go1_onnx.py")!r})["walk"]({about["path"]!r}, [0.5, 0, 0.2], 0.2)
assert not {{"jax", "fenv"}} & set(sys.modules)
print(json.dumps(seen))"""
    seen = np.array(json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout))

    from fenv.physics.tasks import go1

    task = go1.Go1Walk(action_scale=0.4, max_push=0, seconds_per_command=1e9)
    state = go1.State(task.physics.make_data(keyframe="home"), jnp.array([0.5, 0, 0.2]), KEY, 0)
    steps = jax.lax.scan(task.step, state, jnp.array(seen[1:, -12:]))[1]
    np.testing.assert_allclose(steps.obs["policy"], seen[1:, :-12], atol=2e-3)
