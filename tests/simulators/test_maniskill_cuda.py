"""The real ManiSkill on its `physx_cuda` branch, over the doubles of `torch.cuda` and SAPIEN's GPU system."""

import collections
import csv
import json
import zipfile

import chex
import jax
import numpy as np
import physx_double
import pytest
import torch
from cuda_double import CudaDouble
from maniskill_toys import simulator_of, task
from toys import keys

import fenv
from fenv.bridge.callback import handle
from fenv.simulators.maniskill import backends
from fenv_agents.cli import main

pytestmark = [pytest.mark.simulator("mani_skill"), pytest.mark.usefixtures("one_renderer")]
ENABLE_GPU = physx_double.physx.enable_gpu
# Which of three envs give up at each step. With a limit of 4, the middle one times out alone, at step 3.
ENDS = np.array([[0, 0, 0], [0, 0, 1], [1, 0, 0], [0, 0, 0], [1, 1, 1], [0, 0, 0]], bool)
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (6, 3, 8)).astype(np.float32)
ACTIONS[..., 0] = np.where(ENDS, 0.5, -0.5)


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    physx_double.install(monkeypatch)
    return CudaDouble(monkeypatch)


@jax.jit
def start(env):
    return jax.vmap(env.reset)(keys(env.num_envs))


@jax.jit
def play(env, state, actions):
    return jax.lax.scan(jax.vmap(env.step), state, actions)


def seeds_of(num_envs):
    return np.asarray(jax.vmap(fenv.bridge.seed_from_key)(keys(num_envs)), np.int64)


def original(name, num_envs, **options):
    from mani_skill.utils.registration import REGISTERED_ENVS

    return REGISTERED_ENVS[f"{name}-v1"].make(num_envs=num_envs, sim_backend="physx_cuda", **options)


@pytest.mark.parametrize(("num_envs", "transport"), [(3, "dlpack"), (3, "host"), (1, "dlpack")])
def test_a_scan_equals_a_plain_loop_with_partial_resets(num_envs, transport, cuda):
    actions = ACTIONS[:, :num_envs]
    with task("Uneven", num_envs, sim_device="cuda", max_episode_steps=4, transport=transport) as env:
        assert (env.device, simulator_of(env).env.gpu_sim_enabled) == ("cuda", True)
        state, first = start(env)
        ours = jax.device_get(play(env, state, actions)[1])
    np.testing.assert_array_equal(ours.terminated, ENDS[:, :num_envs])
    assert np.argwhere(ours.truncated).tolist() == ([[3, 1]] if num_envs == 3 else [])
    with cuda.active():
        plain, seeds = original("Uneven", num_envs, obs_mode="state"), seeds_of(num_envs)
        np.testing.assert_array_equal(first.obs, plain.reset(seed=seeds.tolist())[0].cpu())
        for t, done in enumerate(ours.done):
            obs, reward, *_, info = plain.step(torch.tensor(actions[t], device="cuda"))
            np.testing.assert_allclose(ours.final_obs[t], obs.cpu(), atol=1e-5)
            np.testing.assert_allclose(ours.reward[t], reward.cpu(), atol=1e-5)
            np.testing.assert_array_equal(ours.info["elapsed_steps"][t], info["elapsed_steps"].cpu())
            if done.any():
                seeds[done] = (seeds[done] * 1103515245 + 12345) % 2**31
                torch.manual_seed(seed := int(seeds[done][0]))
                options = {"env_idx": torch.tensor(np.flatnonzero(done), device="cuda")}
                obs, _ = plain.reset(seed=seed if num_envs == 1 else None, options=options)
            np.testing.assert_allclose(ours.obs[t], obs.cpu(), atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"rewind": True}, {"control_mode": "pd_joint_target_delta_pos"}], ids=str)
def test_a_step_reads_once_and_neither_waits_nor_copies_whichever_envs_reset(options, cuda):
    with task("Uneven", max_episode_steps=4, **options) as env:
        state, _ = start(env)
        with cuda.counting() as counts:
            done = play(env, state, ACTIONS)[1].done
        assert done.sum(axis=1).tolist() == [0, 1, 1, 1, 3, 0]
        assert counts == {"read": len(ACTIONS)}


def test_all_in_all_it_stalls_the_gpu_no_more_than_maniskills_own_vector_env(cuda):
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    def stalls(run):
        run()  # ManiSkill builds some indices on first use
        with cuda.counting():
            run()
        return sum(cuda.counts.values(), collections.Counter())

    with task("Uneven") as env:
        states = [start(env)[0]]
        ours = stalls(lambda: states.append(play(env, states[-1], ACTIONS)[0]))
    with cuda.active():
        vector = ManiSkillVectorEnv(original("Uneven", 3, obs_mode="state"))
        actions = torch.tensor(ACTIONS, device="cuda")
        vector.reset(seed=0)
        theirs = stalls(lambda: [vector.step(action) for action in actions])
    assert ours <= theirs
    assert ours["wait"] == 0 < ours["read"]


@pytest.mark.slow
def test_conformance():
    with task("PickCube", sim_device="cuda", max_episode_steps=2) as env:
        assert (env.observation_space.shape, env.action_space.shape) == ((42,), (8,))
        fenv.check_env(env, num_steps=5)


def test_a_partial_reset_leaves_running_envs_and_their_controller_targets_alone():
    options = {"control_mode": "pd_ee_target_delta_pos", "max_episode_steps": 4}
    calm = ACTIONS[:3, :, :4].copy()
    calm[..., 0] = -0.5
    with task("Uneven", **options) as env:
        disturbed, alone = (play(env, start(env)[0], actions)[1] for actions in (ACTIONS[:3, :, :4], calm))
    assert disturbed.done[:, 1].tolist() == [False] * 3
    np.testing.assert_allclose(disturbed.final_obs[:, 1], alone.final_obs[:, 1], atol=1e-4)


@pytest.mark.slow
def test_cameras_give_the_final_frame_and_then_the_new_episodes(cuda):
    options = {"obs_mode": "rgbd", "sensor_configs": {"width": 32, "height": 32}}
    with task("Uneven", **options) as env:
        state, _ = start(env)
        with cuda.counting() as counts:
            steps = jax.device_get(play(env, state, ACTIONS[:2])[1])
        assert counts == {"read": 2}
    with cuda.active():
        plain = original("Uneven", 3, **options)
        plain.reset(seed=seeds_of(3).tolist())
        expected = [plain.step(torch.tensor(action, device="cuda"))[0] for action in ACTIONS[:2]][-1]
    final, fresh = (obs["sensor_data"]["base_camera"] for obs in (steps.final_obs, steps.obs))
    assert {name: image.dtype.name for name, image in final.items()} == {"rgb": "uint8", "depth": "int16"}
    for name, image in final.items():
        np.testing.assert_array_equal(image[1], expected["sensor_data"]["base_camera"][name])
        assert (image[1] != fresh[name][1]).any(axis=(1, 2, 3)).tolist() == [False, False, True]


@pytest.mark.parametrize("enhanced_determinism", [False, True])
def test_rewind_replays_and_branches_across_partial_resets(enhanced_determinism):
    with task("Uneven", rewind=True, max_episode_steps=4, enhanced_determinism=enhanced_determinism) as env:
        state, _ = start(env)
        end, first = play(env, state, ACTIONS)
        play(env, end, ACTIONS)
        chex.assert_trees_all_close(play(env, state, ACTIONS), (end, first), atol=1e-3)
        # Each env ends alone until step 4, so its next start follows from its own seed, in whichever row.
        order = np.array([2, 0, 1])
        moved = play(env, jax.tree.map(lambda leaf: leaf[order], state), ACTIONS[:, order])[1]
        np.testing.assert_allclose(moved.obs[:4], first.obs[:4, order], atol=1e-3)
        scene = simulator_of(env).env
        assert (scene.constant.tolist(), scene.rebuilt_constant.tolist()) == ([1, 2, 3], [4, 5, 6])


def test_rewind_reseeds_only_the_envs_that_ended():
    def generator_states():
        batches = scene._batched_main_rng, scene._batched_episode_rng
        return [[(id(rng), rng.get_state()[1].tobytes()) for rng in batch.rngs] for batch in batches]

    with task("Uneven", rewind=True) as env:
        scene, state = simulator_of(env).env, start(env)[0]
        jax.effects_barrier()
        before = generator_states()
        assert play(env, state, ACTIONS[:2])[1].done[1].tolist() == [False, False, True]
        for old, new in zip(before, generator_states(), strict=True):
            assert [one == other for one, other in zip(old, new, strict=True)] == [True, True, False]


@pytest.mark.parametrize("num_envs", [1, 3])
def test_task_state_is_the_same_for_every_batch_size(num_envs):
    with task("Uneven", num_envs, sim_device="cuda", rewind=True) as env:
        assert set(env.spec.snapshot_space.spaces["simulator"].spaces["task"].spaces) == {"_elapsed_steps", "gives_up"}


def test_rewind_restores_each_envs_own_numbers_and_refuses_one_that_they_share():
    with task("Counting", rewind=True, keeps=["dict", "numpy", "pose"]) as env:
        state, _ = start(env)
        for _ in range(2):
            np.testing.assert_allclose(play(env, state, ACTIONS[1:2])[1].reward, [[-0.75, -0.75, 2.25]], atol=1e-5)
    with pytest.raises(ValueError, match=r"self.total, which changes within an episode, and all the envs share it"):
        task("Counting", rewind=True)


@pytest.mark.slow
def test_the_command_line_trains_evaluates_and_resumes(cuda, tmp_path, monkeypatch, capsys):
    def counted_serve(operation, *arguments):
        before = cuda.counts["fenv"].copy()
        serve(operation, *arguments)
        if operation == "step":
            per_step.append(dict(cuda.counts["fenv"] - before))

    serve, per_step, run = handle.serve, [], tmp_path / "run"
    monkeypatch.setattr(handle, "serve", counted_serve)
    train = ["train", "maniskill/PushCube-v1", "--out", str(run), "--num-envs", "3", "--num-minibatches", "1"]
    train += ["--env-option", "max_episode_steps=3", "--eval-episodes", "3"]
    assert main([*train, "--total-steps", "24"]) == 0
    told = capsys.readouterr().err
    assert "simulator on cuda" in told and "ManiSkill's published PPO settings for PushCube-v1" in told
    assert main([*train, "--total-steps", "48", "--resume"]) == 0
    capsys.readouterr()
    assert main(["eval", str(run), "--episodes", "3"]) == 0
    assert json.loads(capsys.readouterr().out).items() <= json.loads((run / "summary.json").read_text()).items()
    with (run / "metrics.csv").open() as metrics:
        assert [int(row["env_steps"]) for row in csv.DictReader(metrics)] == [12, 24, 36, 48]
    assert len(per_step) >= 16 + 3 * 3 and all(counts == {"read": 1} for counts in per_step)


@pytest.mark.parametrize(
    ("options", "is_batch", "expected"),
    [
        ({}, True, ("physx_cuda", "gpu")),
        ({}, False, ("physx_cpu", "gpu")),
        ({"sim_device": "cpu", "render_device": "cuda:1"}, False, ("physx_cpu", "sapien_cuda:1")),
        ({"render_device": "cuda"}, True, ("physx_cuda", "sapien_cuda:0")),
        ({"sim_device": "cuda:1"}, True, ("physx_cuda:1", "gpu:1")),
        ({"sim_device": "cpu", "render_device": "cpu"}, True, ("physx_cpu", "sapien_cpu")),
    ],
)
def test_devices_become_maniskills_backends(options, is_batch, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    chosen = backends.choose({"obs_mode": "rgb"}, options.get("sim_device"), options.get("render_device"), is_batch)
    assert (chosen["sim_backend"], chosen["render_backend"]) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"sim_device": "cuda:0", "render_device": "cuda:1"},
        {"render_device": "cuda:1"},
        {"sim_kwargs": {"sim_backend": "physx_cuda:1", "render_backend": "gpu"}},
    ],
    ids=str,
)
def test_gpu_physics_and_a_renderer_on_another_card_are_refused(options, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(ValueError, match=r"SAPIEN needs both on one card\. Set sim_device='cuda:\d'"):
        task(**options)


def test_a_single_env_is_on_the_cpu_as_in_maniskill():
    with task(num_envs=1) as env:
        assert (env.device, simulator_of(env).env.backend.sim_backend) == ("cpu", "physx_cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"render_device": "cuda:1"}, "sees only 'cpu', 'cuda:0'"),
        ({"sim_device": "cpu", "sim_backend": "physx_cpu"}, "Give one of them"),
        ({"sim_device": "cuda", "num_workers": 2}, "Leave num_workers out"),
        ({"reconfiguration_freq": 1}, "Set reconfiguration_freq=0"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        task(**options)


def test_state_observations_need_no_gpu_that_draws(monkeypatch):
    physx_double.install(monkeypatch, has_vulkan=False)
    with task("Uneven") as env:
        state, steps = play(env, start(env)[0], ACTIONS)
        assert env.device == "cuda"
        np.testing.assert_array_equal(steps.done, ENDS)
        with pytest.raises(RuntimeError, match="NVIDIA_DRIVER_CAPABILITIES=all"):
            jax.vmap(env.render)(state)
    with pytest.raises(RuntimeError, match=r"obs_mode is 'state\+rgb'.*NVIDIA_DRIVER_CAPABILITIES=all"):
        task(obs_mode="state+rgb")


@pytest.fixture
def real_enable_gpu(monkeypatch, tmp_path):
    """SAPIEN's own function, with an empty home and no network. Returns the library's folder."""

    def refuse(url):
        raise ConnectionError("no route")

    monkeypatch.setattr(physx_double.physx, "enable_gpu", ENABLE_GPU)
    monkeypatch.setattr("requests.get", refuse)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".sapien" / "physx" / physx_double.physx.version()


def test_a_failed_download_of_gpu_physx_says_what_to_unzip_where(real_enable_gpu, monkeypatch):
    with pytest.raises(RuntimeError, match=f"no route.*linux-so.zip.*unzip it into {real_enable_gpu}"):
        task()
    monkeypatch.setattr("requests.get", lambda url: type("Page", (), {"content": b"<html>Sign in to the proxy"}))
    with pytest.raises(RuntimeError, match=f"{zipfile.BadZipFile.__name__}.*unzip it into"):
        task()


@pytest.mark.parametrize(
    ("unloadable", "message"),
    [
        ("libcuda", "a link to it named libcuda.so"),
        ("PhysXGpu", "cut short, delete"),
        ("none", "Make the CUDA env first"),
    ],
)
def test_gpu_physx_that_cannot_start_is_explained(unloadable, message, real_enable_gpu, monkeypatch):
    def load(name, mode):
        if unloadable in name:
            raise OSError(f"{name}: cannot open shared object file")

    real_enable_gpu.mkdir(parents=True)
    (real_enable_gpu / "libPhysXGpu_64.so").touch()
    with task(num_envs=1, render_device="cpu"), monkeypatch.context() as patch:
        patch.setattr("ctypes.CDLL", load)
        with pytest.raises(RuntimeError, match=message):
            task()
