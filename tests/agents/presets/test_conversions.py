"""The real trainer configs of Isaac Lab and MuJoCo Playground, and that of IsaacGymEnvs' double."""

import math
import sys

import pytest
from paths import SUPPORT

import fenv
from fenv.simulators import trainer_config
from fenv_agents import PPO
from fenv_agents.presets import preset_for
from fenv_agents.presets.conversions import from_rl_games, from_rsl_rl

isaaclab = pytest.mark.simulator("isaaclab")
playground = pytest.mark.simulator("mujoco_playground")


def assert_has(preset, **expected):
    assert {name: preset.settings.get(name) for name in expected} == expected
    PPO(**preset.settings)


@isaaclab
def test_isaac_labs_cartpole():
    preset = preset_for("isaaclab/Isaac-Cartpole", "cuda")
    assert preset.settings == {
        "total_steps": 150 * 16 * 4096,
        "num_envs": 4096,
        "num_steps": 16,
        "num_epochs": 5,
        "num_minibatches": 4,
        "learning_rate": 1e-3,
        "adaptive_kl": 0.01,
        "anneal_learning_rate": False,
        "max_grad_norm": 1.0,
        "gamma": 0.99,
        "gae_lambda": 0.95,
        "clip_range": 0.2,
        "clip_range_vf": 0.2,
        "entropy_coef": 0.005,
        "value_coef": 2.0,
        "initial_log_std": 0.0,
        "stagger_episodes": True,
        "hidden_sizes": (32, 32),
        "critic_hidden_sizes": None,
        "activation": "elu",
        "share_encoder": False,
        "normalize_observations": False,
        "normalize_rewards": False,
    }
    assert preset.source == "the rsl_rl config of isaaclab/Isaac-Cartpole"
    assert "the exact KL (estimated from samples here)" in preset.not_carried_over
    on_cpu = preset_for("isaaclab/Isaac-Cartpole", None, {"sim_device": "cpu"})
    assert on_cpu.settings == preset.settings | {"num_envs": 512, "total_steps": 150 * 16 * 512}
    assert on_cpu.source.endswith("scaled down for a CPU from 4,096 envs to 512")


@isaaclab
def test_the_networks_read_the_observation_groups_that_rsl_rl_does():
    groups = ("policy", "proprio", "perception")
    assert_has(preset_for("isaaclab/Isaac-Lift-Franka", "cuda"), actor_keys=groups, critic_keys=groups)
    camera = preset_for("isaaclab/Isaac-Cartpole-Camera", "cuda")
    assert_has(
        camera, actor_keys=("policy",), critic_keys=("critic",), hidden_sizes=(64,), critic_hidden_sizes=(32, 32)
    )
    assert camera.env_options == {"clip_actions": 1.0}
    assert "the CNN's layers" in camera.not_carried_over


@isaaclab
def test_an_isaac_lab_task_without_rsl_rl_settings_gets_those_for_rl_games_or_a_guess():
    preset = preset_for("isaaclab/IsaacContrib-Factory-PegInsert-Direct", "cuda")
    assert_has(preset, total_steps=200 * 128 * 128, num_envs=128, num_steps=128, num_minibatches=32, num_epochs=4)
    assert_has(preset, gamma=0.995, gae_lambda=0.95, learning_rate=1e-4, adaptive_kl=0.008, value_coef=2.0)
    assert_has(preset, memory_size=1024, sequence_length=128, critic_keys=("critic",), normalize_rewards=True)
    assert {"a 2-layer lstm (one GRU here)", "state-dependent noise"} < set(preset.not_carried_over)
    assert preset_for("isaaclab/IsaacContrib-Cartpole-Showcase-Direct").source.startswith("a guess")


@isaaclab
def test_the_older_form_with_one_policy_gives_the_same_settings():
    config = trainer_config("isaaclab/Isaac-Cartpole").config
    policy = {"actor_hidden_dims": [32, 32], "critic_hidden_dims": [8], "activation": "elu", "init_noise_std": 0.5}
    older = config | {"actor": None, "critic": None, "policy": policy, "empirical_normalization": True}
    changes = {"critic_hidden_sizes": (8,), "initial_log_std": math.log(0.5), "normalize_observations": True}
    assert from_rsl_rl(older, 64, "").settings == from_rsl_rl(config, 64, "").settings | changes


@isaaclab
@pytest.mark.slow
def test_every_isaac_lab_config_converts():
    import gymnasium
    import isaaclab_tasks  # noqa: F401

    tasks = [name for name, spec in gymnasium.registry.items() if "rsl_rl_cfg_entry_point" in spec.kwargs]
    for task in tasks:
        try:
            preset = preset_for(f"isaaclab/{task}", "cuda")
        except ModuleNotFoundError:  # the configs of these import torchvision or rsl_rl, which may be absent
            assert "Shadow-Camera" in task or "Particle-Push" in task
        else:
            assert preset.source.startswith("the rsl_rl config")
            PPO(**preset.settings)


@isaaclab
def test_a_config_that_cannot_be_read_gives_way_to_no_other(monkeypatch):
    monkeypatch.setattr("fenv.simulators.isaaclab.trainers._load", lambda *_: __import__("rsl_rl_is_absent"))
    with pytest.raises(ModuleNotFoundError, match=r"rsl_rl config of Isaac-Cartpole.*rsl_rl_is_absent.*--preset"):
        preset_for("isaaclab/Isaac-Cartpole", "cuda")


@isaaclab
@pytest.mark.parametrize(
    ("noise", "listed"),
    [
        ({}, ["learning the noise's deviation itself (its logarithm here)"]),
        ({"std_type": "log"}, []),
        ({"learn_std": False}, ["a fixed deviation of the noise (learnt here)"]),
        ({"std_type": "log", "std_range": (0.1, 2.0)}, ["the noise's std_range of 0.1 to 2"]),
    ],
)
def test_what_rsl_rl_does_with_the_noise_is_listed(noise, listed):
    config = trainer_config("isaaclab/Isaac-Cartpole").config
    config["actor"]["distribution_cfg"] |= noise
    assert [phrase for phrase in from_rsl_rl(config, 64, "").not_carried_over if "noise" in phrase] == listed


@isaaclab
def test_how_rl_games_adapts_its_rate_is_listed():
    config = trainer_config("isaaclab/IsaacContrib-Factory-PegInsert-Direct").config

    def listed(**changes):
        params = config["params"] | {"config": config["params"]["config"] | changes}
        return {phrase.partition(" (")[0] for phrase in from_rl_games({"params": params}, 128, "").not_carried_over}

    adaptive = {"the exact KL", "a KL that covers one epoch", "a lowest rate of 1e-6"}
    assert listed(schedule_type="legacy") - listed(lr_schedule=None) == adaptive
    assert listed(schedule_type="standard") - listed(schedule_type="legacy") == {"adapting the rate once an epoch"}


@pytest.mark.simulator("hydra")
@pytest.mark.slow
def test_isaacgymenvs_config_is_resolved_by_its_own_python(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT / "doubles"))
    preset = preset_for("isaacgym/Terrain", None, {"python": sys.executable})  # its file inherits and holds references
    assert_has(preset, total_steps=100 * 24 * 4096, num_envs=4096, num_steps=24, num_minibatches=6, num_epochs=5)
    assert_has(preset, learning_rate=3e-4, anneal_learning_rate=True, adaptive_kl=0, max_grad_norm=math.inf)
    assert_has(preset, gae_lambda=0.9, clip_range=0.1, clip_range_vf=0.1, initial_log_std=-1, reward_scale=0.01)
    assert_has(preset, hidden_sizes=(64, 32), activation="elu", actor_keys=("policy",), critic_keys=("policy",))
    assert set(preset.not_carried_over) == {
        "one MLP shared by the actor and the critic",
        "time-outs as terminations (bootstrapped here)",
        "advantages standardised over the whole batch",
        "bounds_loss_coef",
        "the activation selu (elu here)",
    }
    assert preset_for("isaacgym/SameStep", None, {"python": sys.executable}).source.startswith("a guess")
    with pytest.raises(ValueError, match=r"no task 'Terain'.*'Terrain'"):
        preset_for("isaacgym/Terain", None, {"python": sys.executable})


@playground
@pytest.mark.slow
def test_playgrounds_configs_take_braxs_defaults():
    cheetah = preset_for("playground/CheetahRun", "cuda")
    assert_has(cheetah, total_steps=60_000_000, num_envs=2048, num_steps=480, num_epochs=16, num_minibatches=32)
    assert_has(cheetah, gamma=0.995, gae_lambda=0.95, clip_range=0.3, max_grad_norm=math.inf, reward_scale=10)
    assert_has(cheetah, hidden_sizes=(32,) * 4, critic_hidden_sizes=(256,) * 5, activation="swish", actor_keys=None)
    go1 = preset_for("playground/Go1JoystickFlatTerrain", "cuda")
    assert_has(go1, total_steps=200_000_000, num_envs=8192, num_steps=20, gamma=0.97, learning_rate=3e-4)
    assert_has(go1, hidden_sizes=(512, 256, 128), actor_keys=("state",), critic_keys=("privileged_state",))
    assert "tanh-squashed actions (clipped here)" in go1.not_carried_over
    assert any(phrase.startswith("the entropy after tanh") for phrase in go1.not_carried_over)
    assert "advantages over 30 steps (480 here)" in cheetah.not_carried_over
    assert_has(preset_for("playground/AlohaSinglePegInsertion", "cuda"), total_steps=75_000_000)  # it repeats actions


@playground
@pytest.mark.slow
def test_on_a_cpu_playground_gets_fenvs_own_settings_or_a_smaller_batch():
    assert_has(preset_for("playground/CartpoleBalance", "cpu"), total_steps=400_000, num_envs=32)
    assert_has(preset_for("playground/CartpoleBalance", "cuda"), total_steps=60_000_000, num_envs=2048)
    assert_has(preset_for("playground/HopperHop", "cpu"), total_steps=7_500_000, num_envs=256)


@playground
@pytest.mark.slow
def test_every_playground_config_converts():
    for env_id in fenv.registered("playground/"):
        preset = preset_for(env_id, "cuda")
        assert preset.source == f"the Brax config of {env_id}"
        PPO(**preset.settings)
    assert trainer_config("playground/Unheard") is None
