import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import gymnasium
import jax
import numpy as np
import pytest
from PIL import Image
from puck import Puck
from stored import STORED, edit_config
from toys import KEY, count_compilations

import fenv
from fenv_agents import load_policy
from fenv_agents.cli import main
from fenv_agents.storage import runs

QUICK = ["--total-steps", "1e3", "--eval-episodes", "2", "--hidden-sizes", "4"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cartpole")
    assert main(["train", "CartPole-v1", "--out", str(folder)]) == 0
    return folder


def read_metrics(folder):
    with (folder / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def test_cartpole_is_solved_and_the_folder_is_whole(cartpole):
    summary, rows = json.loads((cartpole / "summary.json").read_text()), read_metrics(cartpole)
    assert summary["eval_return_mean"] >= 495
    assert summary["eval_episodes"] == 100
    assert "success_once" not in summary
    assert [int(row["env_steps"]) for row in rows] == list(range(512, summary["env_steps"] + 1, 512))
    assert all((row["episode_return"] == "") == (row["episodes"] == "0") for row in rows)
    assert (cartpole / "checkpoints" / str(summary["env_steps"])).is_dir()
    assert Image.open(cartpole / "learning_curve.png").size == (720, 480)


@pytest.mark.simulator("gymnasium")
def test_the_policy_also_balances_gymnasiums_cartpole(cartpole):
    policy, env, steps = load_policy(cartpole), gymnasium.make("CartPole-v1"), 0
    act = jax.jit(lambda obs: policy((), KEY, obs)[1])
    for seed in range(20):
        (obs, _), flags = env.reset(seed=seed), []
        while not any(flags):
            obs, _, *flags, _ = env.step(int(act(obs)))
            steps += 1
    assert steps / 20 >= 475


def test_eval_repeats_the_final_evaluation_and_takes_other_settings(cartpole, capsys):
    def evaluate(*flags):
        assert main(["eval", str(cartpole), *flags]) == 0
        return json.loads(capsys.readouterr().out)

    assert evaluate().items() <= json.loads((cartpole / "summary.json").read_text()).items()
    assert evaluate("--env-option", "max_episode_steps=7", "--episodes", "3")["eval_return_mean"] == 7
    assert evaluate("--env", "gymnasium/CartPole-v1", "--episodes", "2")["eval_return_mean"] >= 475


@pytest.mark.simulator("imageio_ffmpeg")
def test_record(cartpole):
    assert main(["record", str(cartpole), "--out", "clip.gif", "--max-steps", "3", "--tile-size", "32"]) == 0
    with Image.open("clip.gif") as gif:
        assert (gif.size, gif.n_frames) == ((66, 66), 4)


def test_list(capsys):
    assert main(["list"]) == 0
    assert {"CartPole-v1", "maniskill/<id>"} <= set(capsys.readouterr().out.split())


def test_an_earlier_run_is_never_overwritten(cartpole, tmp_path, capsys):
    before = {path: path.stat().st_mtime_ns for path in cartpole.rglob("*")}
    assert main(["train", "CartPole-v1", "--out", str(cartpole)]) == 1
    assert "already exists" in capsys.readouterr().err
    assert before == {path: path.stat().st_mtime_ns for path in cartpole.rglob("*")}

    assert main(["train", "Pendulum-v1", *QUICK]) == 0
    with count_compilations() as compiled:
        assert main(["train", "Pendulum-v1", *QUICK, "--learning-rate", "0.01"]) == 0
    assert not compiled
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["Pendulum-v1-seed0", "Pendulum-v1-seed0-2"]


@pytest.mark.draws
def test_a_users_own_env_with_success(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_envs.py").write_text(
        "import fenv, toys\nfenv.register('$Mine$', toys.Counter, max_episode_steps=10)"
    )
    assert (
        main(
            [
                "train",
                "$Mine$",
                "--import",
                "my_envs",
                "--env-option",
                "marked=3",
                "--out",
                "run",
                "--agent",
                "agent_toys:Drift",
            ]
        )
        == 0
    )
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert (summary["success_once"], summary["success_at_end"], summary["eval_length_mean"]) == (1, 0, 10)


def test_a_run_folder_cannot_choose_what_is_imported(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "planted.py").write_text("open('ran', 'w').close()")
    edit_config(shutil.copytree(STORED / "format-1", tmp_path / "run"), env_id="gymnasium/planted:X-v0")
    assert main(["eval", "run"]) == 1
    assert "repeat the id with --env" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("command", ["eval run", "record run", "train --out run --resume"])
def test_a_run_folder_cannot_choose_an_interpreter(tmp_path, capsys, command):
    (tmp_path / "planted").write_text("#!/bin/sh\ntouch ran")
    (tmp_path / "planted").chmod(0o755)
    folder = shutil.copytree(STORED / "format-1", tmp_path / "run")
    edit_config(folder, env_id="gymnasium/CartPole-v1", env_options={"python": str(tmp_path / "planted")})
    assert main(command.split()) == 1
    assert "repeat it with --env-option python=" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_a_run_folder_cannot_name_a_module_in_an_option_or_plant_a_package(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(STORED / "format-1", tmp_path / "run"))
    edit_config(folder, env_id="gymnasium/GymV26Environment-v0", env_options={"sim_kwargs": {"env_id": "planted:X-v0"}})
    assert main(["eval", "."]) == 1
    assert "repeat it with --env-option sim_kwargs=" in capsys.readouterr().err

    (folder / "gym.py").write_text("open('ran', 'w').close()")
    edit_config(folder, env_id="gym/CartPole-v1", env_options={})
    assert main(["eval", ".", "--episodes", "1"]) == 1
    assert "No module named 'gym'" in capsys.readouterr().err
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train Cartpole", "Did you mean 'CartPole-v1'"),
        ("train CartPole-v1 --num-minibatches 7", "does not split into 7"),
        ("train CartPole-v1 --num-envs 0", "num_envs is 0"),
        ("train CartPole-v1 --eval-episodes 0", "eval_episodes is 0"),
        ("train CartPole-v1 --env-option gravity", "takes KEY=VALUE"),
        ("train CartPole-v1 --env-option gravity=9,8", "gravity is '9,8', but must be a number"),
        ("train CartPole-v1 --env-option gravity=None", "gravity is None"),
        ("train CartPole-v1 --import nowhere", "--import nowhere"),
        ("train", "No env was given"),
        ("train CartPole-v1 --config nowhere.toml", "nowhere.toml"),
        ("train CartPole-v1 --actor-encoder Mine", "MODULE:CLASS"),
        ("train Catch-v0 --num-envs 1e6 --num-steps 64", "Training needs about"),
        ("train CartPole-v1 --coordinator nowhere", "must be HOST:PORT"),
        ("sweep CartPole-v1 --vary learning_rat=1,2", "Did you mean 'learning_rate'"),
        ("sweep CartPole-v1 --vary gamma=0.9..0.99", "Say how many to draw"),
        ("sweep CartPole-v1 --vary gamma=0.9,99", "gamma is 99.0"),
        ("sweep CartPole-v1 --vary learning_rate=log:0..1 --samples 2", "0 < low < high"),
        ("sweep CartPole-v1 --vary env.gravty=1,2", "no setting 'gravty'"),
        ("sweep CartPole-v1 --vary num_minibatches=2,7", "does not split into 7"),
        ("sweep CartPole-v1 --vary gamma=0.9..1 --samples 60000", "the limit is 65,536"),
        ("sweep CartPole-v1 --vary agent=0..1", "a list of names"),
        ("sweep CartPole-v1 --metric success_once", "reports no success"),
        ("sweep CartPole-v1 --vary gamma=0.9 --vary gamma=0.99", "names gamma twice"),
        ("train CartPole-v1 --agent dqn", "There is no agent"),
        ("train CartPole-v1 --agent json:loads", "must be a subclass"),
        ("eval nowhere", "has no config.json"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(arguments, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_a_policy_is_refused_for_an_env_with_other_spaces(cartpole, capsys):
    assert main(["eval", str(cartpole), "--env", "Acrobot-v1"]) == 1
    assert "the policy was trained on Box" in capsys.readouterr().err


def test_another_back_end_keeps_the_control_rate_and_names_what_it_drops(tmp_path, capsys):
    edit_config(
        shutil.copytree(STORED / "format-1", tmp_path / "run"),
        env_options={"frame_skip": 2, "max_episode_steps": 6, "dt": 0.02},
    )
    assert main(["eval", "run", "--env", "gymnasium/CartPole-v1", "--episodes", "1"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["eval_length_mean"] == 3
    assert "['dt'] are not passed" in output.err


def test_a_run_that_turns_to_nan_fails_and_stores_no_nan_weights(tmp_path, capsys):
    assert main(["train", "Pendulum-v1", *QUICK, "--env-option", "gravity=NaN", "--out", "run"]) == 1
    assert "met only NaN" in capsys.readouterr().err
    assert {path.name for path in (tmp_path / "run").iterdir()} == {"config.json", "provenance.json"}


@pytest.mark.simulator("mujoco")
def test_ctrl_c_within_a_step_of_mujoco_is_no_error(monkeypatch, capsys):
    monkeypatch.setattr("fenv.physics.on_mujoco._write", Mock(side_effect=KeyboardInterrupt))
    fenv.register("Puck-v0", Puck)
    assert main(["train", "Puck-v0", *QUICK]) == 130
    assert capsys.readouterr().err.endswith("Interrupted.\n")


@pytest.mark.simulator("gymnasium")
def test_ctrl_c_keeps_what_was_trained(tmp_path):
    arguments = "train gymnasium/CartPole-v1 --num-workers 2 --total-steps 1e9 --out run"
    with subprocess.Popen([sys.executable, "-m", "fenv_agents", *arguments.split()], env=os.environ) as process:
        try:
            while process.poll() is None and not (tmp_path / "run" / "metrics.csv").exists():
                time.sleep(0.1)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert (tmp_path / "run" / "checkpoints" / read_metrics(tmp_path / "run")[-1]["env_steps"]).is_dir()
    assert load_policy("run")((), KEY, np.zeros(4))[1] in (0, 1)


CONFIG = """env = "Pendulum-v1"  # é
total-steps = 1e3
eval_episodes = 2
seed = 500_000
hidden_sizes = [4]
gamma = 0.5
learning_rate = "1e-4"
entropy_coef = 1

[env_options]
gravity = 3
max_episode_steps = 1e1
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_lies_between_the_preset_and_the_flags(tmp_path, encoding, newline):
    (tmp_path / "my.toml").write_text(CONFIG, encoding=encoding, newline=newline)
    assert main(["train", "--config", "my.toml", "--gamma", "0.7", "--env-option", "mass=2", "--out", "run"]) == 0
    run = runs.read(tmp_path / "run")
    assert (run.env_id, run.seed) == ("Pendulum-v1", 500_000)
    assert run.env_options == {"gravity": 3, "max_episode_steps": 10, "mass": 2}
    settings = {"total_steps": 1000, "gamma": 0.7, "learning_rate": 1e-4, "entropy_coef": 1, "num_epochs": 8}
    assert settings.items() <= run.settings.items()
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["eval_episodes"] == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rte = 0.1", "unknown key 'learning_rte'. Did you mean 'learning_rate'"),
        ("[env_options]\ngravty = 1", "Did you mean 'gravity'"),
        ("num_envs = 1.5", "num_envs is 1.5, but must be a whole number"),
        ("gamma = '0,9'", "gamma is '0,9', but must be a number"),
        ("resume = True", "line 1"),
        ("num-envs = 2\nnum_envs = 4", "gives num_envs twice"),
        ("[env_options]\nday = 2020-01-01", "holds a date"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, capsys, text, message):
    (tmp_path / "my.toml").write_text(text)
    assert main(["train", "CartPole-v1", "--config=my.toml"]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["my.toml"]


@pytest.mark.parametrize(
    "text", ["a = " + "[" * 5000 + "]" * 5000, "a" + ".a" * 5000 + " = 1", "# padding\n" * 10**5], ids=len
)
def test_a_huge_or_deep_config_file_is_refused(tmp_path, capsys, text):
    (tmp_path / "my.toml").write_text(text)
    assert main(["train", "CartPole-v1", "--config", "my.toml"]) == 1
    assert "for a config file" in capsys.readouterr().err


BUGGY = """
import fenv, toys
class Buggy(toys.Counter):
    def step(self, count, action):
        return self._report(count, fenv.spaces.Box(1, 0))
fenv.register("Buggy-v0", Buggy, replace=True)
"""


def test_a_bug_in_the_users_env_or_in_fenv_shows_where_it_arose(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "buggy.py").write_text(BUGGY)
    with pytest.raises(ValueError) as caught:
        main(["train", "Buggy-v0", "--import", "buggy"])
    assert "buggy.py" in [entry.path.name for entry in caught.traceback]
    monkeypatch.setattr(runs, "write_config", None)
    with pytest.raises(TypeError, match="NoneType"):
        main(["train", "CartPole-v1"])


def test_eval_names_the_module_that_the_run_needed(tmp_path, capsys):
    folder = shutil.copytree(STORED / "format-3", tmp_path / "run")
    edit_config(folder, env_id="Theirs-v0", metadata={"imports": ["their_envs"]})
    assert main(["eval", "run"]) == 1
    assert "--import their_envs" in capsys.readouterr().err


def test_a_run_says_where_its_settings_came_from_and_can_borrow_anothers(tmp_path, capsys):
    assert main(["train", "Pendulum-v1", *QUICK, "--preset", "Pendulum-v1", "--out", "own"]) == 0
    assert "JAX on cpu\nSettings: fenv's own settings for Pendulum-v1" in capsys.readouterr().err
    flags = "--preset maniskill/PushCube-v1 --num-envs 2 --eval-env-option gravity=0 --out borrowed"
    assert main(["train", "Pendulum-v1", *QUICK, *flags.split()]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert runs.read(tmp_path / "borrowed").settings["gamma"] == 0.8
    assert main(["eval", "borrowed", "--episodes", "2"]) == 0
    assert json.loads(capsys.readouterr().out).items() <= summary.items()
    assert summary["eval_env_options"] == {"gravity": 0}
