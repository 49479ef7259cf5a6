"""Folders that each released format wrote open, act as they did, resume and export."""

import json
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import QUIET, rows_in
from paths import TESTS
from stored import STORED
from toys import KEY

import fenv
from fenv_agents import PPO, SAC, fit, load_env, load_policy, sweep
from fenv_agents.settings import from_json
from fenv_agents.storage import checkpoints, resuming, runs
from fenv_agents.storage.config import RunConfig
from fenv_agents.training.scoring import score


class Rows(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        return jnp.concatenate([nn.Dense(2)(inputs["planes"][0].mean(1)), inputs["constant"]])


def test_format_2_keeps_its_action_scale_its_image_layout_and_its_normalisers():
    folder = TESTS / "stored_policies" / "format-2-awkward"
    policy = load_policy(folder, actor_encoder=Rows())
    for index, expected in enumerate(json.loads((folder / "actions.json").read_text())):
        planes = np.random.default_rng(index).random((32, 16, 16), np.float32)
        action = policy((), KEY, {"planes": planes, "constant": np.float32([1 + index / 1000])})[1]
        np.testing.assert_allclose(action, expected, rtol=1e-4)


def test_a_run_of_format_1_can_be_trained_further_even_by_a_subclass(tmp_path):
    class Mine(PPO):
        """Formats 1 and 2 do not say whether a subclass wrote them."""

    folder = shutil.copytree(STORED / "format-1", tmp_path / "run")
    stored = checkpoints.newest(folder / "checkpoints").arrays
    ppo = Mine(**from_json(runs.read(folder).settings, {"total_steps": 50_176}))
    with pytest.warns(UserWarning, match="holds no envs"):
        result = fit(ppo, "CartPole-v1", folder, resume=True, **QUIET)
    assert result.state.optimizer[1].count == stored["optimizer.1.count"] + 20
    assert result.state.actor.normalizers["obs"].count == 50_176
    assert len(rows_in(folder)) == 98
    assert result.summary["eval_return_mean"] > 400
    assert runs.read(folder).agent.endswith("Mine")
    shutil.rmtree(folder / "checkpoints" / "50176")  # the new config beside the old checkpoint
    np.testing.assert_array_equal(
        load_policy(folder).params["network"]["output"]["bias"], stored["actor.params.network.output.bias"]
    )


@pytest.mark.parametrize("name", ["format-2", "format-3", "format-4"])
def test_every_stored_array_is_restored(name):
    run = runs.read(folder := STORED / name)
    fresh = jax.eval_shape(PPO.init, PPO(**from_json(run.settings, {})), fenv.make(run.env_id), KEY)
    checkpoint = runs.newest_checkpoint(folder / "checkpoints", run)
    restored = {
        array.tobytes()
        for array in checkpoints.to_arrays(resuming.restored(checkpoint, "state", fresh, True)[0]).values()
    }
    written = checkpoints.newest(folder / "checkpoints").arrays
    assert [name for name, array in written.items() if array.tobytes() not in restored] == []
    assert load_policy(folder, best=True).init().shape == (4,)


def test_an_unfinished_sweep_of_format_1_goes_on_as_it_would_have(tmp_path):
    folder = shutil.copytree(TESTS / "stored_sweeps" / "format-1-unfinished", tmp_path / "sweep")
    ppo = PPO(total_steps=128, num_envs=2, num_steps=8, hidden_sizes=(2,))
    result = sweep(
        ppo, "CartPole-v1", {"learning_rate": [0, 1e-2]}, out=folder, resume=True, **QUIET | {"eval_episodes": 4}
    )
    expected = json.loads((folder / "value_losses.json").read_text())
    np.testing.assert_allclose([curve["value_loss"] for curve in result.curves], expected, rtol=1e-3)


def delayed():
    return fenv.wrappers.ActionRatePenalty(fenv.wrappers.ActionDelay(fenv.envs.Pendulum(), 2, 2), 5.0)


def test_format_3_keeps_zero_as_the_action_before_the_first(tmp_path):
    fenv.register("Late-v0", delayed, max_episode_steps=10, replace=True)
    folder = shutil.copytree(TESTS / "stored_policies" / "format-3-delayed", tmp_path / "run")
    stored, policy = json.loads((folder / "summary.json").read_text())["eval_return_mean"], load_policy(folder)
    for _ in range(2):  # the second time, its config is of today's format
        assert score(load_env(folder), policy, 0, 8)["eval_return_mean"] == pytest.approx(stored, rel=1e-6)
        assert fit(out=folder, resume=True, progress=False).summary["eval_return_mean"] == pytest.approx(stored, 1e-6)
    assert score(fenv.make("Late-v0"), policy, 0, 8)["eval_return_mean"] != pytest.approx(stored, rel=1e-6)


@pytest.mark.simulator("gymnasium")
def test_format_3_leaves_a_mask_unused_where_it_did():
    folder = TESTS / "stored_policies" / "format-3-unmasked"
    with load_env(folder) as env:
        scores = score(env, load_policy(folder), 0, 8)
    assert scores.items() <= json.loads((folder / "summary.json").read_text()).items()


def test_format_3_keeps_summing_a_python_envs_info_and_leaving_its_nan():
    config = json.loads((STORED / "format-3" / "config.json").read_text())
    options = {"frame_skip": 4, "info_keys": ["cost", "x_position"], "last_info": ["x_position"]}
    run = RunConfig.from_config(config | {"env_id": "gymnasium/Ant-v5", "env_options": options})
    assert run.env_options == options | {"sum_info": ["cost"], "reset_nonfinite": False, "action_mask": False}
    assert RunConfig.from_config(run.config()).env_options == run.env_options


@pytest.mark.parametrize(("size", "given", "is_same"), [(64, None, True), (64, 64, True), (32, None, False)])
def test_format_3_does_not_say_who_chose_the_size_of_a_buffer(size, given, is_same):
    config = json.loads((STORED / "format-3" / "config.json").read_text())
    run = RunConfig.from_config(config | {"agent": "sac", "settings": {"total_steps": 64, "policy_delay": 1}})
    stored = RunConfig.from_config(config | {"agent": "sac", "settings": run.settings | {"buffer_size": size}})
    assert (
        bool(resuming.differences(stored, run._replace(settings=run.settings | {"buffer_size": given}), SAC)) != is_same
    )


@pytest.mark.parametrize("name", ["format-3", "format-4"])
def test_a_stored_run_is_no_edit_of_todays_code(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / "run")
    before = json.loads((folder / "summary.json").read_text())
    summary = fit(out=folder, resume=True, progress=False).summary
    assert summary["eval_return_mean"] == pytest.approx(before["eval_return_mean"], rel=0.05)
    assert runs.read(folder).changes == []
