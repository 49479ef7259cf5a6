"""Real Isaac Lab 3 on Newton. test_contract.py compares both workflows with a plain loop."""

import contextlib
import re
import threading

import gymnasium
import jax
import numpy as np
import pytest
from isaac_toys import CARTPOLES, ROBOT_FILE, cartpole, offline, open_isaac_env
from toys import KEY, keys, random_policy, rollout

import fenv
from fenv_agents import PPO, sweep

pytestmark = [pytest.mark.simulator("isaaclab"), pytest.mark.filterwarnings("ignore::FutureWarning")]
# Unbounded actions, of which the large ones soon drive a cart off its rail, each at its own time.
PUSHES = np.array([[0.0], [3.0], [-8.0], [0.0]], np.float32)


@jax.jit
def push(env, actions):
    state, first = jax.vmap(env.reset)(keys(4))
    return first, jax.lax.scan(jax.vmap(env.step), state, actions)[1]


def pushed(env, num_steps=30):
    return jax.device_get(push(env, np.repeat(PUSHES[None], num_steps, axis=0)))


def assert_boundaries_are_true(steps, state_of=lambda obs: obs["policy"]):
    """A cart ends beyond 3 m, and starts within 1 m, at under 0.5 m/s."""
    final, following = state_of(steps.final_obs), state_of(steps.obs)
    assert steps.terminated.any(axis=0).tolist() == [False, True, True, False]
    assert (steps.terminated[:, 1] != steps.terminated[:, 2]).any()
    np.testing.assert_array_equal(np.abs(final[..., 0]) > 3, steps.terminated)
    assert (np.abs(following[steps.done][:, [0, 2]]) <= [1, 0.5]).all()
    np.testing.assert_array_equal(final[~steps.done], following[~steps.done])


@pytest.fixture(scope="class", params=CARTPOLES)
def env(request):
    with cartpole(request.param, num_envs=4, max_episode_steps=25) as env:
        yield env


class TestBothWorkflows:
    def test_final_observations_are_true_and_masked(self, env):
        assert (env.action_space, env.has_curriculum) == (fenv.spaces.Box(-np.inf, np.inf, (1,)), False)
        _, steps = pushed(env)
        assert_boundaries_are_true(steps)
        assert np.flatnonzero(steps.truncated[:, 0]).tolist() == [24]
        assert len(np.unique(steps.reward[:, 0])) == 30  # each step's own, though the buffer is reused

    def test_they_are_true_too_when_the_buffers_are_tensors(self, env, as_on_cuda):
        assert_boundaries_are_true(pushed(env)[1])

    def test_the_log_is_fresh_for_the_envs_that_ended_and_nan_otherwise(self, env):
        first, steps = pushed(env)
        assert all(np.isnan(value).all() for value in first.info["log"].values())
        for value in steps.info["log"].values():
            assert value.dtype == np.float32
            np.testing.assert_array_equal(~np.isnan(value), steps.done)
        survived = steps.info["log"]["Metrics/success_rate"]
        assert (survived[steps.terminated].max(), survived[steps.truncated].min()) == (0, 1)

    def test_the_task_is_reached_and_described(self, env):
        description = env.describe()
        assert (description["control_hz"], env.get_attr("cfg.decimation")) == (pytest.approx(60), (2,))
        if "action" in description:  # only a manager-based task declares these
            assert (description["action"]["scale"], description["joints"][0]) == ([100], "slider_to_cart")
            assert description["observation"] == {"policy": [("joint_pos_rel", 2), ("joint_vel_rel", 2)]}
        assert ("action" in description) == ("ManagerBased" in type(env.get_attr("unwrapped")[0]).__name__)

    def test_staggering_shortens_only_the_first_episodes(self, env):
        idle = np.zeros((50, 4, 1), np.float32)
        state, _ = jax.vmap(env.staggered().reset)(keys(4))
        truncated = np.asarray(jax.lax.scan(jax.vmap(env.step), state, idle)[1].truncated)
        first, second = np.argwhere(truncated.T)[:, 1].reshape(4, 2).T
        assert len(set(first)) >= 3
        np.testing.assert_array_equal(second, first + 25)

    def test_a_second_simulation_is_refused_and_the_first_lives_on(self, env):
        with pytest.raises(RuntimeError, match=r"one simulation per process.*training and evaluation"):
            cartpole("manager", num_envs=2)
        with pytest.raises(ValueError, match="bridged already"):
            fenv.from_isaaclab(open_isaac_env())
        assert pushed(env)[1].done.any()


def test_one_simulation_serves_a_sweep_and_then_its_evaluation():
    ppo = PPO(num_steps=6, total_steps=12, num_epochs=1, num_minibatches=1, hidden_sizes=())
    with cartpole("manager", num_envs=4, max_episode_steps=5) as env:
        result = sweep(ppo, env, {"learning_rate": [1e-4, 1e-3]}, 1, eval_episodes=2, progress=False)
    assert np.isfinite(result.scores).all()
    assert [curve["episode_length"].tolist() for curve in result.curves] == [[5], [5]]


def test_histories_end_on_the_newest_frame_and_filters_advance_once():
    def edit(cfg):
        from isaaclab.utils.modifiers import IntegratorCfg

        cfg.scene.ground, cfg.scene.robot.spawn.usd_path = None, ROBOT_FILE
        cfg.compute_final_obs = True  # as Isaac Lab's template for new tasks has it
        cfg.observations.critic = critic = cfg.observations.policy.copy()
        critic.concatenate_terms = False
        critic.joint_pos_rel.history_length, critic.joint_pos_rel.flatten_history_dim = 3, False
        critic.joint_vel_rel.modifiers = [IntegratorCfg(dt=1.0)]

    with fenv.make("isaaclab/Isaac-Cartpole", num_envs=4, cfg=edit) as env:
        assert env.observation_space.shape == {
            "policy": (4,),
            "critic": {"joint_pos_rel": (3, 2), "joint_vel_rel": (2,)},
        }
        _, steps = pushed(env)
    assert_boundaries_are_true(steps)
    before, after = (
        jax.tree.map(lambda leaf: leaf[:-1], steps.obs),
        jax.tree.map(lambda leaf: leaf[1:], steps.final_obs),
    )
    frames = after["critic"]["joint_pos_rel"]
    np.testing.assert_array_equal(frames[:, :, 2], after["policy"][..., :2])
    np.testing.assert_array_equal(frames[:, :, :2], before["critic"]["joint_pos_rel"][:, :, 1:])
    gained = after["critic"]["joint_vel_rel"] - before["critic"]["joint_vel_rel"]
    np.testing.assert_allclose(gained, (after["policy"] + before["policy"])[..., 2:] / 2, atol=1e-3)


def test_under_frame_skip_an_episodes_first_frame_stays_in_its_history():
    edits = {"observations.policy.history_length": 3, "observations.policy.flatten_history_dim": False}
    with cartpole("manager", edits, num_envs=4, frame_skip=2, max_episode_steps=7) as env:
        _, steps = pushed(env, 9)
        assert [stack["size"] for stack in env.describe()["observation_wrappers"]] == [3, 3]
    assert np.flatnonzero(steps.done[:, 0]).tolist() == [3, 7]  # each on the first of its two steps
    whole = ~steps.done[1:]
    np.testing.assert_array_equal(steps.final_obs["policy"][1:, :, 0][whole], steps.obs["policy"][:-1, :, 2][whole])


@pytest.mark.parametrize("compute_final_obs", [False, True])
def test_a_task_that_resets_by_mask_advances_its_history_once_and_logs_its_scalars(compute_final_obs):
    import torch
    from isaaclab.app import launch_simulation
    from isaaclab_tasks.core.cartpole.cartpole_direct_env import CartpoleEnv
    from isaaclab_tasks.utils import parse_env_cfg

    class ByMask(CartpoleEnv):
        looks = torch.zeros(4, 1)

        def _reset_envs_from_buffer(self):
            if self.cfg.compute_final_obs:  # as Isaac Lab asks of an override
                return super()._reset_envs_from_buffer()
            if self.reset_buf.any():
                CartpoleEnv._reset_idx(self, self.reset_buf.nonzero().flatten().int())

        def _get_observations(self):
            self.looks = self.looks + 1
            return {**super()._get_observations(), "looks": self.looks}

        def _get_rewards(self):
            self.extras |= {
                "push": self.actions[:, 0] / self.action_scale,
                "goal": {"count": 2},
                "pose": self.joint_pos,
            }
            return super()._get_rewards()

    cfg = parse_env_cfg("Isaac-Cartpole-Direct", device="cpu", num_envs=4)
    cfg.scene.ground, cfg.scene.cartpole.spawn.usd_path, cfg.compute_final_obs = None, ROBOT_FILE, compute_final_obs
    with launch_simulation(cfg, {"device": "cpu"}), fenv.from_isaaclab(ByMask(cfg)) as env:
        _, steps = pushed(env)
    assert_boundaries_are_true(steps)
    np.testing.assert_array_equal(np.diff(steps.obs["looks"], axis=0), 1)
    np.testing.assert_array_equal(steps.final_obs["looks"], steps.obs["looks"])
    log = steps.info["log"]
    assert set(log) == {"push", "goal/count", "Metrics/success_rate"}
    assert (np.unique(log["push"]).tolist(), np.unique(log["goal/count"]).tolist()) == ([PUSHES.mean()], [2])


@pytest.mark.slow
def test_an_env_for_evaluation_leaves_the_curriculum_of_training_alone():
    def edit(cfg):
        from isaaclab.managers import CurriculumTermCfg

        def count_resets(env, env_ids):
            env.level = getattr(env, "level", 0) + 1
            return env.level

        cfg.scene.ground, cfg.scene.robot.spawn.usd_path = None, ROBOT_FILE
        cfg.curriculum = {"level": CurriculumTermCfg(func=count_resets)}

    options = {"num_envs": 4, "cfg": edit, "max_episode_steps": 5}
    with fenv.make("isaaclab/Isaac-Cartpole", **options) as training:
        isaac = open_isaac_env()
        level, steps_taken = isaac.level, isaac.common_step_counter
        with fenv.make("isaaclab/Isaac-Cartpole", **options) as evaluation:  # so it gets a process of its own
            result = fenv.evaluate(evaluation, random_policy(evaluation), KEY, 4)
            assert result.lengths.tolist() == [5] * 4
        assert (training.has_curriculum, isaac.level, isaac.common_step_counter) == (True, level, steps_taken)


def test_the_play_config_keeps_the_batch_and_comes_before_the_users_edits():
    from fenv.simulators.isaaclab.launch import _load_config, import_tasks
    from fenv.simulators.isaaclab.options import IsaacOptions

    task, device = import_tasks("Isaac-Lift-Franka", IsaacOptions(sim_device="cpu"))
    edits = {"observations.proprio.enable_corruption": True}
    train, play = (_load_config(task, IsaacOptions(edits, play=on), device, 64)[1] for on in (False, True))
    assert [cfg.curriculum.adr.params["init_difficulty"] for cfg in (train, play)] == [0, 10]
    assert [cfg.observations.policy.enable_corruption for cfg in (train, play)] == [True, False]
    assert (play.scene.num_envs, play.observations.proprio.enable_corruption) == (64, True)


@pytest.mark.parametrize("workflow", CARTPOLES)
def test_an_env_built_by_the_user_takes_a_limit_and_a_frame_skip(workflow):
    from isaaclab.app import launch_simulation
    from isaaclab_tasks.utils import parse_env_cfg

    task, robot = CARTPOLES[workflow]
    cfg = parse_env_cfg(task, device="cpu", num_envs=4)
    cfg.scene.ground, getattr(cfg.scene, robot).spawn.usd_path = None, ROBOT_FILE
    with launch_simulation(cfg, {"device": "cpu"}), contextlib.closing(gymnasium.make(task, cfg=cfg)) as built:
        with pytest.raises(RuntimeError, match="one simulation per process"):
            cartpole(workflow)
        with pytest.raises(ValueError, match="wrapped in Wrapper"):
            fenv.from_isaaclab(gymnasium.Wrapper(built))
        with fenv.from_isaaclab(built, max_episode_steps=25, frame_skip=4) as env:
            _, steps = pushed(env, 15)
    assert_boundaries_are_true(steps)
    assert np.flatnonzero(steps.truncated[:, 0]).tolist() == [6, 13]


def test_main_thread_mode_with_discrete_actions_and_nested_observations(monkeypatch):
    task = "isaaclab/IsaacContrib-Cartpole-Showcase-Direct"
    options = {"presets": ["dict_discrete"], "main_thread": True, "max_episode_steps": 3}
    with fenv.make(task, num_envs=4, cfg=offline("direct"), **options) as env:
        isaac, threads = open_isaac_env(), set()
        step = isaac.step
        monkeypatch.setattr(isaac, "step", lambda action: threads.add(threading.current_thread()) or step(action))
        assert env.action_space == fenv.spaces.Discrete(3)
        steps = jax.device_get(fenv.run(rollout, env, random_policy(env), KEY, num_steps=12))
    assert threads == {threading.main_thread()}
    # These observations are views of the simulator's own state, which a reset overwrites.
    before, after = (obs["policy"]["joint-velocities"][..., 0] for obs in (steps.obs, steps.final_obs))
    moved = steps.action > 0
    np.testing.assert_array_equal(np.sign(after - before)[moved], np.where(steps.action == 1, -1, 1)[moved])


def test_a_worker_holds_a_second_simulation():
    with cartpole("direct", num_envs=4) as here, cartpole("direct", num_envs=4, num_workers=1) as there:
        ours, theirs = pushed(here)[1], pushed(there)[1]
    assert_boundaries_are_true(theirs)
    np.testing.assert_array_equal(ours.final_obs["policy"], theirs.final_obs["policy"])


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("Isaac-Cartpol", {}, "Did you mean 'Isaac-Cartpole'"),
        ("Isaac-Cartpole", {"cfg": {"scene.env_spasing": 1}}, "cfg.scene has no setting.*Did you mean 'env_spacing'"),
        ("Isaac-Cartpole", {"cfg": {"decimation": "two"}}, "cannot be set to the text"),
        ("Isaac-Cartpole", {"cfg": {"scene.num_envs": 3}}, "num_envs=3"),
        ("Isaac-Cartpole", {"sim_device": "cuda:63"}, "torch sees only 'cpu'"),
        ("Isaac-Cartpole", {"presets": ["warp_speed"]}, "warp_speed"),
    ],
)
def test_bad_input(task, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fenv.make(f"isaaclab/{task}", **options)


def test_the_example_in_the_manual(pytestconfig, capsys):
    page = (pytestconfig.rootpath / "docs" / "isaac.md").read_text()
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], {})
    assert 0 < float(capsys.readouterr().out.split()[-1]) <= 300
