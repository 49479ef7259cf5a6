"""Isaac Lab 2.3 and Kit, against a double."""

import atexit
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from paths import SUPPORT
from toys import heavy_rollout, keys

import fenv
from fenv.simulators import TrainerConfig, trainer_config

pytestmark = [pytest.mark.simulator("torch"), pytest.mark.filterwarnings("ignore:The task logged 'rare'")]


@pytest.fixture
def kit(monkeypatch):
    import kit_double

    for name, module in kit_double.modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    with monkeypatch.context() as patch:
        patch.setattr(atexit, "register", lambda function, *_: function)
        yield kit_double.Kit
    for task in kit_double.TASKS:
        kit_double.gymnasium.registry.pop(task, None)


def make(**options):
    return fenv.make("isaaclab/Double-Counter-Direct-v0", **{"num_envs": 2, "sim_device": "cpu", **options})


def play(env, num_steps=6):
    """Env 0 runs into the limit of 5 steps. Env 1 fails on its second."""
    actions = np.zeros((num_steps, 2, 1), np.float32)
    actions[1, 1] = 1
    scan = jax.jit(lambda: jax.lax.scan(jax.vmap(env.step), jax.vmap(env.reset)(keys(2))[0], actions)[1])
    return jax.device_get(fenv.run(scan))


def test_a_simulator_without_final_observations_gets_true_ones(kit):
    with make() as env:
        steps = play(env)
    assert steps.final_obs["critic"][..., 0].T.tolist() == [[1, 2, 3, 4, 5, 1], [1, 2, 1, 2, 3, 4]]
    assert steps.obs["critic"][..., 0].T.tolist() == [[1, 2, 3, 4, 0, 1], [1, 0, 1, 2, 3, 4]]
    assert (np.argwhere(steps.terminated).tolist(), np.argwhere(steps.truncated).tolist()) == ([[1, 1]], [[4, 0]])
    # The extra look at an episode's end must not shift anyone's frames.
    np.testing.assert_array_equal(steps.final_obs["policy"], steps.final_obs["critic"] - np.array([[[1, 0]]]))


def test_a_task_that_hides_its_resets_is_refused_rather_than_approximated(kit):
    with pytest.raises(RuntimeError, match="after a reset cannot stand in for the final one"):
        make(cfg={"resets_by_mask": True})
    assert kit.simulation is None


def test_final_observations_get_the_noise_and_a_finite_horizon_terminates(kit):
    with make(cfg={"observation_noise_model": True, "is_finite_horizon": True}) as env:
        steps = play(env)
    assert steps.final_obs["policy"][4, 0].tolist() == [4.25, 5.25]
    assert (steps.terminated[4, 0], steps.truncated.any()) == (True, False)


def test_what_a_step_logs_goes_to_every_env_and_what_a_reset_logs_to_those_that_ended(kit):
    with make() as env, pytest.warns(UserWarning, match=r"log_keys=\['rare'\]"):
        log = play(env).info["log"]
    assert set(log) == {"length", "push"}
    assert log["push"].T.tolist() == [[0, 0.5, 0, 0, 0, 0]] * 2
    assert {tuple(at): log["length"][tuple(at)] for at in np.argwhere(log["length"] > -1)} == {(1, 1): 2, (4, 0): 5}
    with make(log_keys=["rare"]) as env:
        np.testing.assert_array_equal(play(env).info["log"]["rare"][:, 0], [np.nan] * 3 + [7, np.nan, 7])


def test_play_builds_the_id_with_play_in_it(kit):
    with make(play=True):
        assert kit.simulation.cfg.decimation == 5
    with pytest.raises(ValueError, match="Double-Bare-v0 has no play config: no id Double-Bare-Play-v0"):
        fenv.make("isaaclab/Double-Bare-v0", sim_device="cpu", play=True)


def test_clip_actions_limits_what_the_task_receives(kit):
    with make(clip_actions=0.25) as env:
        steps = play(env)
    assert (steps.info["log"]["push"][1, 0], steps.terminated.any()) == (0.125, False)


@pytest.mark.parametrize("is_on", [False, True])
def test_a_direct_task_has_a_curriculum_if_a_setting_of_that_name_is_on(kit, is_on):
    with make(cfg={"use_curriculum": is_on}) as env:
        assert env.has_curriculum == is_on


def test_frame_skip_is_refused_where_a_curriculum_would_count_its_extra_resets(kit):
    with pytest.raises(ValueError, match="Raise the config's decimation"):
        make(cfg={"use_curriculum": True}, frame_skip=2)
    assert kit.simulation is None


def test_staggering_shortens_only_the_first_episodes(kit):
    with make(num_envs=32) as env:
        state, _ = fenv.run(jax.vmap(env.staggered().reset), keys(32))
        steps = fenv.run(jax.lax.scan, jax.vmap(env.step), state, np.zeros((10, 32, 1), np.float32))[1]
    first, second = np.argwhere(np.asarray(steps.truncated).T)[:, 1].reshape(32, 2).T
    assert set(first) == {0, 1, 2, 3, 4}
    np.testing.assert_array_equal(second, first + 5)


def test_reading_the_trainer_config_starts_kit_for_the_env_too(kit):
    found = trainer_config("isaaclab/Double-Counter-Direct-v0", sim_device="cpu")
    assert found == TrainerConfig("rl_games", {"params": {"seed": 42}}, num_envs=64, device="cpu")
    make().close()
    assert kit.events[:2] == ["launch", "create"]


def test_heavy_steps_from_creation_to_close_on_the_main_thread(kit):
    with make() as env:
        steps = fenv.run(heavy_rollout, env, 100)
    assert steps.reward.sum() == 200
    assert kit.events == ["launch", "create", "reset", "step", "step", "reset", *["step"] * 100, "close"]


def test_kit_starts_once_with_the_devices_and_the_config_takes_plain_data(kit):
    edits = {"sim": {"dt": 0.2}, "gains..*_joint": 5, "span": [2, 3], "seed": "None"}
    with make(cfg=edits, render_device="cuda:1", launch={"enable_cameras": True}, max_episode_steps=7):
        cfg = kit.simulation.cfg
        assert (cfg.sim.dt, cfg.gains, cfg.span, cfg.seed) == (0.2, {".*_joint": 5}, (2, 3), None)
        assert kit.simulation.max_episode_length == 7
        with pytest.raises(RuntimeError, match="one simulation per process"):
            make()
    make().close()
    assert kit.arguments == {
        "headless": True,
        "device": "cpu",
        "enable_cameras": True,
        "kit_args": "--/renderer/activeGpu=1",
    }
    assert (kit.events.count("launch"), kit.events.count("close"), kit.events.count("quit")) == (1, 2, 0)


def test_the_warm_up_comes_before_jax_starts_and_envs_close_before_kit():
    program = """
import atexit, os, sys, fenv, kit_double
sys.modules.update(kit_double.modules())
atexit.register(lambda: print(*kit_double.Kit.events))
env = fenv.make("isaaclab/Double-Counter-Direct-v0", sim_device="cpu")
assert not fenv.bridge.callback.transports.started_devices()
print(os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"])
"""
    settings = {name: value for name, value in os.environ.items() if not name.startswith("XLA_PYTHON")}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=str(SUPPORT), env=settings)
    assert output.decode().splitlines() == ["false", "launch create reset step step close quit"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cfg": {"rewards.alive.func": "os:system"}}, "names code"),
        ({"cfg": {"class_type": "my-tasks.arm:Arm"}}, "names code"),
        ({"cfg": {"events": {"terms": ["lambda env: 0"]}}}, "names code"),
        ({"cfg": {"sim.__class__": 1}}, "no setting '__class__'"),
        ({"cfg": Ellipsis}, "dict of dotted paths"),
        ({"presets": ["a=b"]}, "must list names"),
        ({"presets": ["physx"]}, "need Isaac Lab 3"),
        ({"play": "yes"}, "must be True or False"),
        ({"clip_actions": -1}, "must be a positive number"),
        ({"headless": False}, "no option 'headless'"),
        ({"render_device": "cpu"}, "draws on a GPU"),
        ({"rewind": True}, "rewind=True is not available"),
    ],
)
def test_bad_input(kit, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(**options)
    assert kit.simulation is None


def test_without_isaac_lab(monkeypatch):
    monkeypatch.setitem(sys.modules, "isaaclab", None)
    with pytest.raises(ModuleNotFoundError, match="make isaac"):
        make()
    with pytest.raises(TypeError, match="Expected an Isaac Lab"):
        fenv.from_isaaclab(fenv.make("CartPole-v1"))
