"""Real ManiSkill on the CPU. test_contract.py compares it with a plain loop."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from maniskill_toys import simulator_of, task
from toys import KEY, keys, random_policy, rollout

import fenv
from fenv.simulators import vulkan
from fenv_agents import PPO, preset

pytestmark = [pytest.mark.simulator("mani_skill"), pytest.mark.usefixtures("one_renderer")]


def push_cube(num_envs=2, **options):
    return fenv.make("maniskill/PushCube-v1", num_envs=num_envs, sim_backend="physx_cpu", **options)


def test_a_batch_collects_garbage_once_as_it_is_built_and_once_as_it_closes(monkeypatch):
    monkeypatch.setattr("gc.collect", collect := Mock())
    push_cube(3).close()
    assert collect.call_count == 2


@pytest.mark.parametrize("reseeds", [True, False], ids=["as on CPU", "as in a CUDA batch"])
def test_the_key_decides_every_start_and_torchs_generator_none(reseeds):
    import torch

    def cube_starts(key, torch_seed):
        before = torch.manual_seed(torch_seed).get_state()
        obs = np.asarray(rollout(env, policy, key, num_steps=10).obs)
        assert torch.equal(before, torch.get_rng_state())
        return obs[:, 0, -7].tolist()

    with push_cube(1, max_episode_steps=1) as env:
        policy = random_policy(env)
        simulator_of(env).reseeds_every_episode = reseeds
        starts = cube_starts(KEY, 1)
        assert len(set(starts) | set(cube_starts(jax.random.key(1), 1))) == 20
        assert cube_starts(KEY, 2) == starts


@pytest.mark.parametrize("ignore", [False, True])
def test_success_survives_the_reset_and_can_be_ignored(ignore):
    with push_cube(1, ignore_terminations=ignore, reward_mode="sparse") as env:
        state, first = env.reset(KEY)
        scene = simulator_of(env).env
        goal = scene.goal_region.pose
        scene.obj.set_pose(type(goal).create_from_pq(goal.p + goal.p.new([0, 0, 0.019])))
        _, timestep = env.step(state, jnp.zeros(8))
    assert not first.info["success"]
    assert timestep.info["success"]
    assert (timestep.reward.dtype, timestep.reward) == (np.float32, 1)
    assert timestep.terminated != ignore
    goal_to_cube = lambda obs: float(jnp.linalg.norm(obs[-7:-5] - obs[-10:-8]))  # noqa: E731
    assert goal_to_cube(timestep.final_obs) == pytest.approx(0, abs=0.01)
    assert goal_to_cube(timestep.obs) == pytest.approx(0 if ignore else 0.2, abs=0.01)


def test_the_tasks_limit_is_fifty_steps():
    with push_cube() as env:
        result = fenv.evaluate(env, fenv.as_policy(lambda key, obs: jnp.zeros(8)), KEY, 2)
    assert (result.lengths.tolist(), result.success_once.tolist()) == ([50, 50], [False, False])


def test_cameras_keep_their_dtypes_and_final_frames():
    import gymnasium

    with push_cube(obs_mode="rgbd", max_episode_steps=1) as env:
        state, _ = jax.vmap(env.reset)(keys(2))
        timestep = jax.device_get(jax.vmap(env.step)(state, jnp.ones((2, 8)))[1])
    original = gymnasium.make("PushCube-v1", obs_mode="rgbd", render_backend="cpu")
    original.reset(seed=int(fenv.bridge.seed_from_key(keys(2)[-1])))
    expected = original.step(np.ones(8, np.float32))[0]["sensor_data"]["base_camera"]
    final, fresh = (obs["sensor_data"]["base_camera"] for obs in (timestep.final_obs, timestep.obs))
    assert {name: image.dtype.name for name, image in final.items()} == {"rgb": "uint8", "depth": "int16"}
    for name, image in final.items():
        np.testing.assert_array_equal(image[-1], expected[name][0])
        assert (image != fresh[name]).any()


def test_conformance():
    with push_cube(max_episode_steps=3) as env:
        fenv.check_env(env, num_steps=9)


def test_state_dict_holds_the_numbers_of_state():
    with push_cube(obs_mode="state_dict") as nested, push_cube() as flat:
        parts, vector = (jax.vmap(env.reset)(keys(2))[1].obs for env in (nested, flat))
    np.testing.assert_array_equal(parts["agent"]["qpos"], vector[:, :9])
    np.testing.assert_array_equal(parts["extra"]["obj_pose"], vector[:, -7:])


@pytest.mark.parametrize(
    ("control_mode", "num_envs", "num_workers"),
    [("pd_joint_target_delta_pos", 2, 1), ("pd_ee_target_delta_pos", 2, 0)],
)
def test_rewind_is_exact_across_episode_ends(control_mode, num_envs, num_workers):
    options = {"control_mode": control_mode, "num_workers": num_workers, "max_episode_steps": 30}
    with push_cube(num_envs, rewind=True, ignore_terminations=True, **options) as env:
        # One sequence for all envs, biased downwards so that the arm meets the table.
        actions = (
            jax.vmap(env.action_space.sample)(keys(40))
            .at[:, 2 if "ee" in control_mode else 1]
            .set(-1 if "ee" in control_mode else 1)
        )
        play = jax.jit(lambda state, actions: jax.lax.scan(jax.vmap(env.step, (0, None)), state, actions))
        middle, _ = play(jax.vmap(env.reset)(keys(num_envs))[0], actions[:20])
        end, first = play(middle, actions[20:])
        assert np.flatnonzero(first.done[:, 0]).tolist() == [9]
        assert first.info["elapsed_steps"][8:11, 0].tolist() == [29, 30, 1]
        play(end, actions[:20])
        chex.assert_trees_all_equal((end, first), play(middle, actions[20:]))

        last = np.full(num_envs, -1)
        _, branched = play(jax.tree.map(lambda leaf: leaf[last], middle), actions[20:])
        chex.assert_trees_all_equal(branched, jax.tree.map(lambda leaf: leaf[:, last], first))


def test_rewind_is_exact_while_the_gripper_pushes_the_cube():
    with push_cube(1, rewind=True, ignore_terminations=True, control_mode="pd_ee_delta_pos") as env:
        step, history = jax.jit(env.step), []
        state, timestep = start = env.reset(KEY)
        for t in range(30):
            target = timestep.obs[-7:-4] + jnp.array([-0.05 if t < 9 else 0.05, 0, 0])
            action = jnp.append(jnp.clip(8 * (target - timestep.obs[18:21]), -1, 1), -1)
            history.append((state, action, step(state, action)))
            state, timestep = history[-1][2]
        assert timestep.obs[-7] - start[1].obs[-7] > 0.1
        for index in np.random.default_rng(0).integers(30, size=30):
            state, action, result = history[index]
            chex.assert_trees_all_equal(step(state, action), result)


def test_rewind_leaves_free_motion_and_cameras_as_they_are():
    def play(rewind):
        with push_cube(1, obs_mode="rgb", rewind=rewind) as env:
            return jax.device_get(rollout(env, random_policy(env), KEY, num_steps=4).final_obs)

    plain, rewound = play(False), play(True)
    chex.assert_trees_all_close(plain["agent"], rewound["agent"], atol=1e-4)
    assert np.mean(plain["sensor_data"]["base_camera"]["rgb"] != rewound["sensor_data"]["base_camera"]["rgb"]) < 1e-3


def test_rewind_restores_what_a_task_keeps_outside_the_physics():
    with fenv.make("maniskill/RollBall-v1", sim_backend="physx_cpu", rewind=True) as env:
        state, _ = env.reset(KEY)
        reward = env.step(state, jnp.zeros(8))[1].reward
        simulator_of(env).env.reached_status[:] = 1  # as if another branch had touched the ball
        assert env.step(state, jnp.zeros(8))[1].reward == reward


def test_rewind_restores_numbers_that_are_no_tensors_or_lie_inside_other_objects():
    with task("Counting", 1, rewind=True) as env:
        start, _ = env.reset(KEY)
        later, _ = env.step(start, jnp.full(8, 0.5))
        rewards = [env.step(state, jnp.zeros(8))[1].reward for state in (start, later, start, later)]
    np.testing.assert_allclose(rewards, [1, 4, 1, 4], atol=1e-5)
    with pytest.raises(ValueError, match=r"cannot restore this task's self.history\[0\], which comes and goes"):
        task("Counting", 1, rewind=True, keeps=["history"])


def test_a_planner_that_branches_from_one_state_beats_random_actions(pytestconfig):
    planner = runpy.run_path(str(pytestconfig.rootpath / "examples" / "random_shooting.py"))
    with push_cube(8, rewind=True, ignore_terminations=True, control_mode="pd_ee_delta_pos") as env:
        planned = jax.jit(planner["play"], static_argnums=2)(env, KEY, 12)
        random = rollout(env, random_policy(env), KEY, num_steps=12)
    assert planned.info["elapsed_steps"].tolist() == list(range(1, 13))
    assert planned.reward.sum() > 1.3 * random.reward.sum(axis=0).mean()


def test_ppo_acts_on_cameras_while_its_critic_reads_the_state():
    ppo = PPO(num_steps=4, total_steps=16, num_epochs=1, actor_keys="sensor_data", critic_keys="state")
    with push_cube(obs_mode="state+rgb+depth", max_episode_steps=3) as env:
        start = jax.jit(PPO.init)(ppo, env, KEY)
        state, metrics = jax.jit(PPO.update)(ppo, env, start)
    images = [part for part in state.actor.roles.parts if part.is_image]
    assert [(part.name, part.space.dtype) for part in images] == [
        ("sensor_data/base_camera/depth", np.int16),
        ("sensor_data/base_camera/rgb", np.uint8),
    ]
    assert state.critic_network.inputs == ("state",)
    assert (metrics["episodes"], metrics["nonfinite_steps"], metrics["nonfinite_gradients"]) == (2, 0, 0)
    encoders = [one.actor.params["network"]["encoder"] for one in (start, state)]
    assert all(jax.tree.leaves(jax.tree.map(lambda old, new: (old != new).any(), *encoders)))


@pytest.mark.simulator("torchrl")
def test_torchrl_gets_the_cameras():
    import torch
    from torchrl.envs import check_env_specs

    options = {"obs_mode": "rgbd", "max_episode_steps": 2, "sensor_configs": {"width": 16, "height": 16}}
    with fenv.make("maniskill/PushCube-v1", num_envs=2, **options) as simulator:
        env = fenv.adapters.to_torchrl(simulator)
        check_env_specs(env, break_when_any_done=False)
        env.set_seed(0)
        steps = env.rollout(3, break_when_any_done=False)

        # The same episodes without the adapter.
        keys = jax.vmap(jax.random.wrap_key_data)(np.array([divmod(s, 2**32) for s in env._batch.spread(0)], np.uint32))
        state, timestep = jax.vmap(simulator.reset)(keys)
        for action in steps["action"].unbind(1)[:2]:
            state, timestep = jax.vmap(simulator.step)(state, action.numpy())
    assert steps["next", "truncated"][:, :, 0].tolist() == [[False, True, False]] * 2
    camera = "observation", "sensor_data", "base_camera"
    assert (steps[(*camera, "rgb")].dtype, steps[(*camera, "depth")].dtype) == (torch.uint8, torch.int16)
    final, start = steps["next", "observation"][:, 1], steps["observation"][:, 2]
    for ours, theirs in [(final, timestep.final_obs), (start, timestep.obs)]:
        np.testing.assert_allclose(ours["agent", "qpos"], theirs["agent"]["qpos"], atol=1e-4)
        np.testing.assert_allclose(ours[(*camera[1:], "depth")], theirs["sensor_data"]["base_camera"]["depth"], atol=1)
    assert (final["agent", "qvel"] != 0).any(1).all() and (start["agent", "qvel"] == 0).all()


def test_recording(tmp_path):
    from videos import read_frames

    with push_cube(max_episode_steps=3) as env:
        frames = read_frames(fenv.record(env, random_policy(env), KEY, tmp_path / "push.mp4", tile_size=128))
    assert frames.shape == (4, 128, 258, 3)
    assert np.abs(frames[2] - frames[0]).max() > 50


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("PushCub-v1", {}, "Did you mean 'PushCube-v1'"),
        ("PushCube-v1", {"num_envs": 4096}, "limit is 512"),
        ("PushCube-v1", {"rewind": True, "reconfiguration_freq": 1}, "rebuilds its scene"),
    ],
)
def test_bad_input(name, options, message):
    with pytest.raises(ValueError, match=message):
        fenv.make(f"maniskill/{name}", sim_backend="physx_cpu", **options)


@pytest.mark.parametrize("num_envs", [1, 2])
def test_reward_terms_nested_values_and_those_of_steps_alone_are_kept_and_logged(num_envs):
    with task("Talkative", num_envs, sim_device="cpu") as env:
        steps = rollout(env, fenv.as_policy(lambda key, obs: jnp.full(8, 0.25)), KEY, num_steps=3)
    info = jax.tree.map(lambda leaf: leaf[:, -1].tolist(), steps.info)
    np.testing.assert_array_equal(info["log"].pop("sometimes"), [1, np.nan, 3])
    terms = {"r_reach": [2, 4, 6], "r_ctrl": [-0.25] * 3}
    assert info == terms | {
        "success": [False] * 3,
        "elapsed_steps": [1, 2, 3],
        "stage": {"far": [False, True, True], "where": [[1, 1], [2, 2], [3, 3]]},
        "log": terms | {"reach": [3, 6, 9], "arm/mean": [1, 2, 3], "scale": [0.5] * 3, "stage/far": [0, 1, 1]},
    }


def test_values_that_cannot_be_kept_are_named():
    with pytest.warns(UserWarning, match=r"Dropped info\['phase'\]. Only a number"):
        env = task("Unruly", 1)
    with env, pytest.warns(UserWarning, match=r"Dropped info\['late'\].*the first step") as caught:
        steps = jax.device_get(rollout(env, random_policy(env), KEY, num_steps=3))
    assert set(steps.info) == {"success", "elapsed_steps", "listed", "log"}
    assert sum("Dropped" in str(warning.message) for warning in caught) == 1


def test_success_is_kept_if_it_comes_late_and_not_made_up_if_it_never_can():
    with task("Shy", 1, reward_mode="none") as env:
        assert rollout(env, random_policy(env), KEY, num_steps=3).info["success"].ravel().tolist() == [0, 0, 1]
    with task("MS-CartpoleBalance", 1) as env:
        assert "success" not in env.spec.info_space.spaces


@pytest.mark.parametrize("ignore", [False, True])
def test_a_failure_is_logged_and_ends_the_episode_unless_terminations_are_ignored(ignore):
    with task("Uneven", 1, ignore_terminations=ignore) as env:
        state, _ = env.reset(KEY)
        steps = jax.lax.scan(env.step, state, jnp.array([[-1.0] * 8, [1.0] * 8]))[1]
    assert (steps.info["log"]["fail"].tolist(), steps.terminated.tolist()) == ([0, 1], [False, not ignore])


@pytest.mark.parametrize(
    ("name", "agent", "options", "controller"),
    [
        ("MS-HumanoidStand-v1", "ppo", {}, "pd_joint_delta_pos"),
        ("PushCube-v1", "sac", {"obs_mode": "rgb"}, "pd_ee_delta_pos"),
    ],
)
def test_a_preset_builds_the_env_that_the_baseline_does(name, agent, options, controller):
    options = preset(f"maniskill/{name}", "cpu", agent=agent, **options)[1]
    with fenv.make(f"maniskill/{name}", **options) as env:
        assert env.get_attr("control_mode") == (controller,)
        if "obs_mode" in options:
            assert env.observation_space.shape["sensor_data"]["base_camera"]["rgb"] == (64, 64, 3)


def test_cuda_is_refused_where_torch_sees_none(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(ValueError, match=r"torch sees no CUDA device.*sim_device='cpu'"):
        task(sim_backend="physx_cuda")


@pytest.mark.parametrize("has_gpu", [False, True])
@pytest.mark.parametrize("has_file", [False, True])
def test_the_software_driver_stands_behind_nvidias(has_gpu, has_file, monkeypatch, tmp_path):
    software, nvidia = tmp_path / "share/vulkan/icd.d/lvp_icd.json", tmp_path / "nvidia_icd.json"
    software.parent.mkdir(parents=True)
    for path in (software, nvidia)[: 1 + has_file]:
        path.touch()
    if not has_file:
        nvidia = Path(vulkan.import_sapien().__file__).with_name("vulkan_library") / nvidia.name
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(vulkan, "_SYSTEM_FOLDERS", [tmp_path])
    monkeypatch.setattr(vulkan, "_has_nvidia_gpu", lambda: has_gpu)
    assert vulkan.driver_files() == ([nvidia, software] if has_gpu else [software])


@pytest.mark.parametrize("has_gpu", [False, True])
def test_the_advice_on_vulkan_fits_the_machine(has_gpu, monkeypatch):
    monkeypatch.setattr(vulkan, "_has_nvidia_gpu", lambda: has_gpu)
    monkeypatch.setattr(vulkan.import_sapien().render, "RenderMaterial", Mock(side_effect=RuntimeError))
    with pytest.raises(RuntimeError, match="make vulkan") as caught:
        vulkan.require_device()
    assert ("NVIDIA_DRIVER_CAPABILITIES=all" in str(caught.value)) == has_gpu


@pytest.mark.slow
def test_a_missing_vulkan_device_is_explained(tmp_path):
    command = [sys.executable, "-m", "fenv_agents", "train", "maniskill/PushCube-v1"]
    settings = os.environ | dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"], str(tmp_path / "none.json"))
    result = subprocess.run(command, env=settings, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert "needs a Vulkan device" in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_one_batched_scene_on_cuda():
    # In a new process, since PhysX must be told of the GPU before any CPU scene exists.
    program = """
import fenv
for transport in ("dlpack", "host"):
    with fenv.make("maniskill/PushCube-v1", num_envs=64, max_episode_steps=4, transport=transport) as env:
        assert env.spec.torch_device.startswith("cuda")
        fenv.check_env(env, num_steps=20)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
