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
from fenv_agents import PPO, fit, load_policy, sweep
from fenv_agents.settings import from_json
from fenv_agents.storage import checkpoints, resuming, runs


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


@pytest.mark.slow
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


@pytest.mark.parametrize("name", ["format-2", "format-3"])
def test_every_stored_array_is_restored(name):
    run = runs.read(folder := STORED / name)
    fresh = jax.eval_shape(PPO.init, PPO(**from_json(run.settings, {})), fenv.make(run.env_id), KEY)
    checkpoint = runs.newest_checkpoint(folder / "checkpoints", run.observation_space)
    restored = {
        array.tobytes()
        for array in checkpoints.to_arrays(resuming.restored(checkpoint, "state", fresh, True)[0]).values()
    }
    written = checkpoints.newest(folder / "checkpoints").arrays
    assert [name for name, array in written.items() if array.tobytes() not in restored] == []
    assert load_policy(folder, best=True).init().shape == (4,)


@pytest.mark.slow
def test_an_unfinished_sweep_of_format_1_goes_on_as_it_would_have(tmp_path):
    folder = shutil.copytree(TESTS / "stored_sweeps" / "format-1-unfinished", tmp_path / "sweep")
    ppo = PPO(total_steps=128, num_envs=2, num_steps=8, hidden_sizes=(2,))
    result = sweep(
        ppo, "CartPole-v1", {"learning_rate": [0, 1e-2]}, out=folder, resume=True, **QUIET | {"eval_episodes": 4}
    )
    expected = json.loads((folder / "value_losses.json").read_text())
    np.testing.assert_allclose([curve["value_loss"] for curve in result.curves], expected, rtol=1e-3)
