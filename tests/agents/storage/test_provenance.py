"""A run says where it came from, and gives away no credential."""

import json
import os
import subprocess
import sys

import jax
import pytest
from agent_toys import QUIET, Drift, contents
from hypothesis import given
from hypothesis import strategies as st
from paths import TESTS
from toys import Counter

import fenv
from fenv_agents import fit, load_env, sweep
from fenv_agents.storage import provenance
from fenv_agents.storage.credentials import safe_command, without_credentials

SCRIPT = """
from agent_toys import QUIET, Drift
from fenv_agents import fit
fit(Drift(total_steps=16), "CartPole-v1", "runs/a", **QUIET)
"""


def launches(folder):
    return json.loads((folder / "provenance.json").read_text())["launches"]


def git(folder, *words):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *identity, *words], cwd=folder, text=True).strip()


@pytest.fixture
def project(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    for words in (["init", "-q"], ["add", "train.py"], ["commit", "-qm", "first"]):
        git(tmp_path, *words)
    return tmp_path


@pytest.mark.slow
def test_a_script_is_recorded_with_its_commit_and_what_it_imported(project):
    git(project, "remote", "add", "origin", "https://me:hunter1@example.com/x.git")
    variables = os.environ | {"PYTHONPATH": str(TESTS / "support"), "MY_TOKEN": "hunter2-long", "OTHER": "hunter3"}
    words = ["train.py", "--lr", "1e-3", "--api-key", "hunter4", "hunter2-long"]
    subprocess.run([sys.executable, *words], cwd=project, env=variables, check=True)
    (launch,) = launches(project / "runs/a")
    assert launch["command"] == "python train.py --lr 1e-3 --api-key '<hidden>' '<hidden>'"
    assert {"repository": project.name, "commit": git(project, "rev-parse", "HEAD"), "dirty": False} in launch["git"]
    assert launch["versions"]["jax"] == jax.__version__
    assert "orbax-checkpoint" in launch["versions"] and not {"pytest", "torch", "mujoco"} & launch["versions"].keys()
    assert [path for path, data in contents(project / "runs").items() if b"hunter" in data] == []


def test_an_edit_or_an_imported_new_file_is_a_change(project):
    (project / "new.py").touch()
    assert not provenance._state_of(project, [project / "train.py"])["dirty"]
    assert provenance._state_of(project, [project / "new.py"])["dirty"]
    (project / "train.py").write_text("")
    assert provenance._state_of(project, [])["dirty"]


def test_each_launch_that_trains_is_added(tmp_path):
    for steps in (16, 48, 48):
        fit(Drift(total_steps=steps), "CartPole-v1", tmp_path / "run", resume=True, **QUIET)
    assert [launch["env_steps"] for launch in launches(tmp_path / "run")] == [0, 16]
    (tmp_path / "run/provenance.json").write_text("")
    with pytest.warns(UserWarning, match="begins anew"):
        fit(Drift(), "CartPole-v1", tmp_path / "run", resume=True, **QUIET)
    sweep(Drift(total_steps=16), "CartPole-v1", {}, 1, out=tmp_path / "sweep", **QUIET)
    assert launches(tmp_path / "sweep") == launches(tmp_path / "sweep/best")


@pytest.mark.slow
@pytest.mark.simulator("gymnasium")
def test_a_workers_packages_are_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(provenance.packages, "imported_versions", dict)
    fit(Drift(total_steps=16), "gymnasium/CartPole-v1", tmp_path, env_options={"num_workers": 1}, **QUIET)
    assert "gymnasium" in launches(tmp_path)[0]["worker_versions"]


def test_a_credential_among_the_envs_options_must_be_given_again(tmp_path):
    class Remote(Counter):
        api_key: str = fenv.static(default="")

    fenv.register("Remote-v0", Remote, max_episode_steps=3)
    options = {
        "env_options": {"api_key": "hunter2"},
        "resume": True,
        "curriculum": lambda env, _: env.replace(pay=4.0),
        **QUIET,
    }
    fit(Drift(total_steps=32), "Remote-v0", tmp_path, **options)
    assert fit(Drift(total_steps=48), "Remote-v0", tmp_path, **options).summary["env_steps"] == 48
    assert [path for path, data in contents(tmp_path).items() if b"hunter" in data] == []
    with pytest.raises(ValueError, match="api_key looked like a credential"):
        load_env(tmp_path)
    env = load_env(tmp_path, api_key="other")
    assert (env.api_key, env.pay) == ("other", 4)  # at its curriculum's level
    with pytest.raises(ValueError, match="looks like a credential"):
        sweep(Drift(), "Remote-v0", {"env.api_key": ["a", "b"]}, 1, **QUIET)


@given(
    st.sampled_from(
        [
            "--token X",
            "--hf-token=X",
            "--password X",
            "--env-option api_key=X",
            "--env-option=secret=X",
            "--wandb-key X",
            '--env-option remote={"api_key":"X"}',
            "--db postgres://me:X@host/db",
            "https://host/f?a=1&access_token=X",
        ]
    ),
    st.text("qzQZ19_", min_size=6, max_size=30),
)
def test_a_command_loses_its_secret_and_keeps_the_rest(pattern, secret):
    safe = safe_command(["train", *pattern.replace("X", secret).split(), "--actor-keys", "policy", "runs/a@2000000"])
    assert secret not in " ".join(safe)
    assert safe[-3:] == ["--actor-keys", "policy", "runs/a@2000000"]


def test_ordinary_options_are_no_credentials():
    options = {"obs_key": "rgb", "max_tokens": 5, "pad_token": "<pad>", "token": 3, "url": "https://host/a?key_size=1"}
    assert without_credentials(options) == options
    hidden = without_credentials(dict.fromkeys(["github_token", "license_key", "credentials", "Authorization"], "x"))
    assert set(hidden.values()) == {"<hidden>"}
