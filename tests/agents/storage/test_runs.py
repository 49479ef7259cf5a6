"""Run folders. CI runs this on the oldest and newest JAX too."""

import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from agent_toys import SMALL, Matching
from stored import STORED, edit_config
from toys import KEY, Everything, looping

import fenv
from fenv_agents import PPO, load_policy
from fenv_agents.storage import checkpoints, runs
from fenv_agents.storage.config import RunConfig


def test_a_new_process_acts_the_same_with_the_normaliser(tmp_path):
    task = Matching(offset=1000)
    env, ppo = looping(task), SMALL.replace(total_steps=5000)
    state, _ = jax.jit(PPO.train)(ppo, env, KEY)
    policy = ppo.policy(state)
    before = jax.device_get(policy.normalizers["sign"])
    fenv.evaluate(env, policy, KEY, 8)
    np.testing.assert_array_equal(policy.normalizers["sign"].count, before.count)

    runs.write_config(tmp_path, RunConfig.of(ppo, env, state, env_id="Matching"))
    checkpoints.save(tmp_path / "checkpoints", 5000, runs.checkpoint_arrays(ppo, state))
    program = """
import sys, jax, fenv_agents
policy = fenv_agents.load_policy(sys.argv[1])
print([policy((), jax.random.key(1), {"sign": x, "constant": 1800.0})[1]["throttle"].item() for x in (999.0, 1001.0)])
"""
    reloaded = subprocess.run([sys.executable, "-c", program, tmp_path], check=True, capture_output=True, text=True)
    actions = [policy((), KEY, task.observe(sign))[1]["throttle"].item() for sign in (-1, 1)]
    assert json.loads(reloaded.stdout) == actions
    assert actions[1] - actions[0] > 1


@pytest.mark.parametrize("folder", sorted(STORED.iterdir()), ids=lambda folder: folder.name)
def test_a_run_stored_in_any_released_format_still_scores_what_it_did(folder):
    run, summary = runs.read(folder), json.loads((folder / "summary.json").read_text())
    result = fenv.evaluate(fenv.make(run.env_id, **run.env_options), load_policy(folder), KEY, 100)
    assert result.returns.mean() == pytest.approx(summary["eval_return_mean"], rel=0.05)


def test_format_1_acts_as_it_did_on_images_and_on_parts_whose_names_now_have_roles():
    folder, task = STORED.with_name("stored_policies") / "format-1-everything", Everything()
    policy, recorded = load_policy(folder), json.loads((folder / "actions.json").read_text())
    parts = zip(*np.load(folder / "observations.npz").values(), strict=True)
    for leaves, expected in zip(parts, recorded, strict=True):
        action = policy((), KEY, jax.tree.structure(task.observation_space.tree()).unflatten(leaves))[1]
        for name, value in expected.items():
            np.testing.assert_allclose(action[name], value, atol=1e-4)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED / "format-1", tmp_path / "run")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot read .*config.json"),
        (lambda folder: (folder / "config.json").write_text("{}"), "lacks 'format_version'"),
        (lambda folder: edit_config(folder, format_version=99), "format_version is 99.*Upgrade"),
        (lambda folder: edit_config(folder, ppo={"hidden_sizes": [5]}), r"has shape .* but config.json implies"),
        (lambda folder: shutil.rmtree(folder / "checkpoints"), "has no checkpoint"),
        (lambda folder: shutil.rmtree(folder / "checkpoints" / "49664" / "d"), "damaged or incomplete"),
    ],
)
def test_a_damaged_folder_is_explained(folder, damage, message):
    damage(folder)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_policy(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_still_opens(folder, encoding):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert runs.read(folder).env_id == runs.read(STORED / "format-1").env_id
