"""fenv's own presets, ManiSkill's table, and fitting a preset to another batch."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fenv_agents import PPO, SAC
from fenv_agents import preset as public_preset
from fenv_agents.presets import Preset, preset_for
from fenv_agents.presets.conversions import with_num_envs
from fenv_agents.presets.lookup import ROWS

BATCH = ("total_steps", "num_envs", "num_steps", "num_minibatches", "gamma", "gae_lambda")
IDS = {key.replace("*", "Any") for row in ROWS for key in row["ids"]}
MANISKILL = {key.partition("/")[2] for key in IDS if key.startswith("maniskill/")} - {"Any"}


def values(preset, names=BATCH):
    return tuple(preset.settings.get(name) for name in names)


@pytest.mark.parametrize(
    ("task", "obs_mode", "expected"),
    [
        ("PushCube-v1", "state", (50_000_000, 4096, 4, 32, 0.8, 0.9)),
        ("PegInsertionSide-v1", "state_dict", (75_000_000, 2048, 16, 32, 0.97, 0.95)),
        ("MS-CartpoleBalance-v1", "state", (4_000_000, 1024, 250, 32, 0.99, 0.95)),
        ("PushCube-v1", "rgb", (50_000_000, 256, 50, 8, 0.8, 0.9)),
        ("PushT-v1", "state+rgb", (50_000_000, 1024, 16, 32, 0.99, 0.9)),
    ],
)
def test_maniskill_on_cuda_gets_its_published_row(task, obs_mode, expected):
    preset = preset_for(f"maniskill/{task}", "cuda", {"obs_mode": obs_mode})
    assert values(preset) == expected
    network = ([512], True, 0.2) if "rgb" in obs_mode else ([256] * 3, None, 0.1)
    assert values(preset, ("hidden_sizes", "share_encoder", "target_kl")) == network
    assert values(preset, ("bootstrap_terminations", "normalize_observations", "num_epochs")) == (True, False, 8)
    assert preset.source.startswith(f"ManiSkill's published PPO settings for {task}")
    assert preset.env_options == {}


def test_maniskill_on_a_cpu_keeps_the_tasks_discount_and_its_failures():
    push, cartpole = (preset_for(f"maniskill/{task}-v1", "cpu") for task in ("PushCube", "MS-CartpoleBalance"))
    assert (values(push), push.env_options) == ((250_000, 16, 50, 8, 0.8, 0.9), {"ignore_terminations": True})
    assert (values(cartpole), cartpole.env_options) == ((250_000, 16, 50, 8, 0.99, 0.95), {})


@pytest.mark.parametrize(
    ("options", "num_envs"),
    [
        ({"sim_backend": "physx_cuda:1"}, 4096),
        ({"sim_device": "cuda"}, 4096),
        ({"sim_kwargs": {"sim_backend": "gpu"}}, 4096),
        ({"sim_backend": "physx_cpu"}, 16),
        ({"num_workers": 2}, 16),
        ({"num_envs": 1}, 1),
    ],
)
def test_the_env_options_choose_the_device(options, num_envs):
    found = preset_for("maniskill/PickCube-v1", None, options)
    assert (found.settings["num_envs"], "for a CPU" in found.source) == (num_envs, num_envs < 4096)
    assert ("for a CPU" in preset_for("maniskill/PickCube-v1", None, options, "sac").source) == (num_envs < 4096)


def test_sac_gets_a_wide_batch_where_the_physics_is_and_not_where_jax_is(monkeypatch):
    assert preset_for("isaaclab/Any", None, {"sim_device": "cuda:1"}, "sac").settings["num_envs"] == 1024
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    assert preset_for("brax/ant", None, {}, "sac").settings["num_envs"] == 1024
    assert "num_envs" not in preset_for("isaaclab/Any", None, {"sim_device": "cpu"}, "sac").settings


@pytest.mark.parametrize("agent", ["ppo", "sac"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_maniskill_gets_the_published_controller_unless_you_choose_one(agent, device):
    def controller(task, **options):
        return public_preset(f"maniskill/{task}-v1", device, agent=agent, **options)[1].get("control_mode")

    for task in ("MS-HumanoidStand", "MS-HumanoidWalk", "MS-HumanoidRun", "UnitreeH1Stand", "UnitreeG1Stand"):
        assert controller(task) == "pd_joint_delta_pos"
    assert controller("StackCube", robot_uids="ur_10e") == "pd_joint_delta_pos"
    assert controller("MS-HumanoidStand", control_mode="pd_joint_pos") == "pd_joint_pos"
    assert controller("MS-HumanoidStand", sim_kwargs={"control_mode": "pd_joint_pos"}) is None


@pytest.mark.parametrize("options", [{"obs_mode": "rgb"}, {"sim_kwargs": {"obs_mode": "state+rgb"}}], ids=str)
@pytest.mark.parametrize("task", ["PickCube-v1", "Mine-v1"])
def test_sacs_buffer_of_pictures_comes_with_their_published_size(task, options):
    sac, env_options = public_preset(f"maniskill/{task}", "cuda", agent="sac", **options)
    assert (sac.buffer_size, env_options["sensor_configs"]) == (300_000, {"width": 64, "height": 64})


@pytest.mark.simulator("torch")
def test_maniskill_takes_a_gpu_that_torch_sees(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    assert preset_for("maniskill/PickCube-v1").settings["num_envs"] == 4096


@pytest.mark.parametrize(
    ("env_id", "device", "options", "expected"),
    [
        ("Unheard-v0", None, {}, (500_000, 16, 128, 16, None, None)),
        ("brax/ant", None, {}, (20_000_000, 1024, 32, 16, None, None)),
        ("gymnax/Freeway-MinAtar", None, {}, (4_000_000, 64, 32, 4, None, None)),
        ("maniskill/Mine-v1", "cpu", {}, (250_000, 16, 50, 8, 0.8, 0.9)),
        ("maniskill/Mine-v1", "cuda", {}, (50_000_000, 4096, 16, 32, 0.8, 0.9)),
        ("maniskill/RollBall-v1", "cuda", {"obs_mode": "rgb"}, (50_000_000, 1024, 16, 32, 0.95, 0.9)),
    ],
)
def test_a_guess_says_that_it_is_one(env_id, device, options, expected):
    preset = preset_for(env_id, device, options)
    assert preset.source.startswith("a guess")
    assert values(preset) == expected


def test_an_env_of_another_back_end_shares_the_settings_tuned_for_its_name():
    preset = preset_for("gymnasium/CartPole-v1")
    assert values(preset) == (100_000, 16, 32, 2, 0.98, None)
    assert preset.source == "fenv's own settings for CartPole-v1, tuned on a CPU"
    preset.settings.clear()
    assert preset_for("CartPole-v1").settings["gamma"] == 0.98


@pytest.mark.simulator("envpool_assets_mujoco_large")
def test_go1_gets_a_wide_batch_only_where_its_physics_is_on_the_gpu(monkeypatch):
    assert preset_for("mujoco/Go1Walk").settings["num_envs"] == 128
    assert preset_for("mujoco/Go1Walk", "cuda").settings["num_envs"] == 4096
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    for engine, num_envs in [("mujoco", 128), ("mjx", 4096)]:
        assert preset_for("mujoco/Go1Walk", None, {"engine": engine}).settings["num_envs"] == num_envs


@pytest.mark.parametrize(("device", "obs_mode"), [("cpu", "state"), ("cuda", "state"), ("cuda", "rgbd")])
def test_the_agents_accept_every_row_of_the_table(device, obs_mode, monkeypatch):
    monkeypatch.setattr("fenv_agents.presets.lookup.trainer_config", lambda *_, **__: None)
    for env_id in IDS:
        SAC(**preset_for(env_id, device, {"obs_mode": obs_mode}, "sac").settings)
        agent = PPO(**preset_for(env_id, device, {"obs_mode": obs_mode}).settings)
        assert agent.num_envs * agent.num_steps % agent.num_minibatches == 0


@pytest.mark.simulator("mani_skill")
def test_the_table_names_real_tasks():
    import mani_skill.envs  # noqa: F401
    from mani_skill.agents import REGISTERED_AGENTS
    from mani_skill.utils.registration import REGISTERED_ENVS

    assert MANISKILL - set(REGISTERED_ENVS) == set()
    assert {name for row in ROWS for name in row.get("robots", ())} <= {*REGISTERED_ENVS, *REGISTERED_AGENTS}


@given(st.integers(1, 5000), st.sampled_from([{}, {"memory_size": 8}, {"memory_size": 8, "sequence_length": 4}]))
def test_any_batch_splits_into_equal_minibatches(num_envs, memory):
    settings = {"total_steps": 10**6, "num_envs": 4096, "num_steps": 24, "num_minibatches": 32, **memory}
    fitted = with_num_envs(Preset(settings, {}, ""), num_envs).settings
    count, length = fitted["num_minibatches"], memory.get("sequence_length", 24) if memory else 1
    assert fitted == settings | {"num_envs": num_envs, "num_minibatches": count}
    assert num_envs * 24 // length % count == 0
    assert count == 1 or num_envs * 24 // count >= 32


def test_a_small_batch_gets_fewer_minibatches():
    assert values(preset_for("maniskill/PushCube-v1", "cuda", {"num_envs": 24}))[1:4] == (24, 4, 3)


def test_an_unknown_device_is_refused():
    with pytest.raises(ValueError, match="device is 'tpu', but must be 'cpu', 'cuda' or None"):
        preset_for("CartPole-v1", "tpu")
