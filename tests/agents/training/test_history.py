"""Earlier policies, videos, reward terms, and what a run says while it waits."""

import csv
import importlib
import json
import shutil
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import QUIET, Drift, Stop, assert_same_run, stop_at
from toys import IDLE, KEY, Counter, looping
from videos import read_frames

import fenv
from fenv_agents import StopTraining, export_onnx, fit, load_env, load_policy, waiting
from fenv_agents.cli import main
from fenv_agents.storage import checkpoints, runs
from fenv_agents.training.scoring import summarize

AGENT = Drift(total_steps=170)  # 10 updates of 16 steps, each of which adds 1 to the weights


class Logging(Counter):
    """It pays for the action. `last` has a value only on an episode's last step."""

    def step(self, count, action):
        count, timestep = self._report(count + 1, 1.0 * action)
        log = {"count": count, "last": jnp.where(count >= self.ends_at, count, jnp.nan), "vector": jnp.zeros(2)}
        return count, timestep.replace(info={"log": log})

    def render(self, count):
        return jnp.full((16, 16, 3), 40 * count, jnp.uint8)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fenv.register("Logging-v0", lambda: Logging(ends_at=4), max_episode_steps=9)


def updates_of(*name, **options):
    return int(load_policy(*name, agent=Drift, **options).weights[0])


def kept(folder):
    return [int(path.name) for path in checkpoints.finished(folder / "history")]


def test_a_step_names_the_update_that_reached_it(tmp_path):
    fit(AGENT, "Logging-v0", "a@1", keep_every=50, eval_every=32, **QUIET)
    assert kept(tmp_path / "a@1") == [64, 112, 160]
    names = {"": 10, "@50": 4, "@64": 4, "@1e2": 7, "@170": 10, "@best": 2}
    assert {name: updates_of(f"a@1{name}") for name in names} == names
    assert updates_of("a@1", step=100) == 7
    for step in ("90", "0", "-5", "last", "2M", "nan"):
        with pytest.raises(FileNotFoundError, match=f"no policy at step {step}. It has kept: .*64, 112, 160, best"):
            load_policy(f"a@1@{step}")
    with pytest.raises(FileNotFoundError, match="no policy at step 90"):
        load_env("a@1@90")
    with pytest.raises(ValueError, match="Give one step"):
        load_policy("a@1@50", best=True)


def test_a_new_run_starts_from_an_earlier_step_and_resumes_without_it(tmp_path):
    fit(AGENT, "Logging-v0", "old", keep_every=50, **QUIET)
    fit(Drift(total_steps=16), "Logging-v0", "new", init_from="old@50", **QUIET)
    assert updates_of("new") == 5
    assert runs.read(tmp_path / "new").init_from["env_steps"] == 64
    shutil.rmtree("old/history")
    fit(Drift(total_steps=32), "Logging-v0", "new", init_from="old@50", resume=True, **QUIET)
    assert updates_of("new") == 6


@pytest.mark.slow
def test_commands_and_teachers_take_a_step_and_no_buffer_is_kept(tmp_path, capsys):
    small = "--total-steps 48 --num-envs 2 --num-steps 8 --hidden-sizes 4 --eval-episodes 2".split()  # noqa: SIM905
    assert main(["train", "Pendulum-v1", "--agent", "sac", "--out", "sac", "--keep-every", "16", *small]) == 0
    assert list(tmp_path.glob("sac/checkpoints/*/*.npy")) and not list(tmp_path.glob("sac/history/*/*.npy"))
    assert main(["train", "Pendulum-v1", "--init-from", "sac@16", "--out", "more", *small]) == 0
    assert runs.read(tmp_path / "more").agent == "sac"
    assert main(["train", "Pendulum-v1", "--agent", "distill", "--teacher", "sac@16", "--out", "student", *small]) == 0
    assert runs.read(tmp_path / "student").teachers["teacher"]["run"].endswith("sac@16")
    assert main(["export", "sac@16"]) == main(["record", "sac@16", "--max-steps", "2"]) == 0
    assert {path.name for path in tmp_path.glob("sac/*-*")} == {"policy-16.onnx", "video-16.mp4"}
    export_onnx("sac@16", "early.onnx")
    export_onnx("sac", "late.onnx")
    load = importlib.import_module("onnx").load
    early, late, by_command = (
        load(name).graph.initializer for name in ("early.onnx", "late.onnx", "sac/policy-16.onnx")
    )
    assert early == by_command != late
    capsys.readouterr()
    assert main(["eval", "sac@999"]) == 1
    assert "It has kept: 16, 32, 48." in capsys.readouterr().err


@pytest.mark.simulator("imageio_ffmpeg")
@pytest.mark.parametrize("env_id", ["Logging-v0", pytest.param("gymnasium/CartPole-v1", marks=pytest.mark.slow)])
def test_videos_and_history_change_nothing_that_is_trained(env_id, tmp_path):
    plain = fit(AGENT, env_id, "plain", **QUIET)
    watched = fit(AGENT, env_id, "watched", keep_every=30, record_every=100, **QUIET)
    assert_same_run(plain.folder, watched.folder)
    assert sorted(path.name for path in tmp_path.glob("watched/videos/*")) == ["112.mp4", "160.mp4"]
    frames = read_frames(fenv.video.Video(tmp_path / "watched/videos/160.mp4", 0))
    assert np.abs(frames[2] - frames[0]).max() > 30


@pytest.mark.simulator("imageio_ffmpeg")
def test_an_env_that_cannot_be_drawn_is_refused_first_and_a_later_failure_is_survived(tmp_path, monkeypatch):
    with pytest.raises(NotImplementedError, match="cannot be drawn"):
        fit(AGENT, looping(Counter(), 4), "refused", record_every=16, **QUIET)
    assert not (tmp_path / "refused").exists()
    with pytest.warns(UserWarning, match="goes on without"):
        run = fit(
            AGENT, "Logging-v0", record_every=80, callback=lambda _: monkeypatch.delattr(fenv, "record", False), **QUIET
        )
    assert run.summary["env_steps"] == 160


@pytest.mark.simulator("imageio_ffmpeg")
@pytest.mark.filterwarnings("error:Training goes on")
@pytest.mark.parametrize(("every", "work"), [("record_every", "record_policy"), ("eval_every", "score")])
def test_a_signal_within_a_simulators_step_is_no_failure(every, work, monkeypatch):
    def step_with_a_signal(*_):
        try:
            signal.raise_signal(signal.SIGTERM)
        except SystemExit as error:
            raise RuntimeError("XLA passes on only the text") from error

    monkeypatch.setattr(f"fenv_agents.training.running.{work}", step_with_a_signal)
    with pytest.raises(SystemExit, match="143"):
        fit(AGENT, "Logging-v0", "run", **{every: 32}, **QUIET)
    assert updates_of("run") == 2


@pytest.mark.simulator("imageio_ffmpeg")
def test_a_video_stops_when_its_time_is_up():
    video = fenv.record(looping(Logging(), 500), IDLE, KEY, "v.mp4", tile_size=16, max_seconds=0)
    assert (video.num_frames, video.timed_out) == (2, True)


def test_what_was_kept_after_the_last_checkpoint_is_trained_again(tmp_path):
    with pytest.raises(Stop):
        fit(AGENT, "Logging-v0", "run", keep_every=16, callback=stop_at(96), **QUIET)
    shutil.rmtree("run/checkpoints/96")  # as if it had been killed
    fit(AGENT.replace(rate=2), "Logging-v0", "run", resume=True, keep_every=80, **QUIET)
    assert kept(tmp_path / "run") == [16, 80, 160]
    assert (tmp_path / "run/history/96.superseded").is_dir()
    with pytest.raises(ValueError, match="--init-from run@80"):
        fit(AGENT, "Logging-v0", "run@80", resume=True, **QUIET)
    assert updates_of("run@80") == 1 + 4 * 2


def test_a_callback_gets_the_policy_of_its_row():
    seen = []
    fit(AGENT, "Logging-v0", callback=lambda row, policy: seen.append((row["env_steps"], policy.weights[0])), **QUIET)
    assert seen == [(16 * update, update) for update in range(1, 11)]


def test_a_term_is_the_mean_over_the_steps_that_have_a_value():
    def play(ends_at):
        return fenv.evaluate(looping(Logging(ends_at=ends_at)), IDLE, KEY, 1)

    scores = summarize(jax.tree.map(np.ravel, jax.vmap(play)(jnp.array([1, 3]))))
    terms = {name: value for name, value in scores.items() if "log/" in name}
    assert terms == {"eval_log/count": (1 + 1 + 2 + 3) / 4, "eval_log/last": (1 + 3) / 2}


def test_eval_and_the_learning_curve_show_each_term(monkeypatch, capsys):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    fit(AGENT, "Logging-v0", "run", **QUIET)
    curves = {axes.get_title(): axes.lines[1].get_ydata()[-1] for axes in figures[-1].axes}
    assert curves == {"": 3, "log/count": 2.5, "log/last": 4}
    assert main(["eval", "run", "--agent", "agent_toys:Drift", "--episodes", "2"]) == 0
    assert json.loads(capsys.readouterr().out)["eval_log/count"] == 2.5


def compared(*arguments):
    assert main(["compare", *arguments, "--out", "out"]) == 0
    with open("out/table.csv") as file:
        return {row["group"]: row for row in csv.DictReader(file)}


def test_compare_scores_and_marks_a_run_that_was_stopped(tmp_path):
    settings = {"total_steps": 64, "num_envs": 2, "num_steps": 8, "num_minibatches": 1, "hidden_sizes": (4,)}
    options = {"settings": settings, "keep_every": 32, **QUIET}
    fit("ppo", "Logging-v0", "whole", **options)
    with pytest.raises(Stop):
        fit("ppo", "Logging-v0", "cut", seed=1, callback=stop_at(32), **options)
    own = fit("ppo", "Logging-v0", "own", seed=1, callback=stop_at(32, StopTraining), **options)
    rows = compared("whole", "whole@32", "cut", "own")
    assert {name: (row["seeds"], row["stopped_early"], row["env_steps"]) for name, row in rows.items()} == {
        "ppo (1 of 2 stopped early)": ("2", "1", "64"),
        "ppo (at step 32)": ("1", "0", "32"),
        "ppo (stopped at step 32)": ("1", "1", "32"),
    }
    assert float(rows["ppo (stopped at step 32)"]["iqm"]) == own.summary["eval_return_mean"]
    assert (tmp_path / "out/terms.png").exists()


def test_a_stopped_run_that_cannot_be_played_has_no_score_and_has_not_diverged(capsys):
    with pytest.raises(Stop):
        fit(AGENT, looping(Counter(), 4), "cut", callback=stop_at(16), **QUIET)
    (row,) = compared("cut").values()
    assert (row["iqm"], row["diverged"], row["stopped_early"]) == ("", "0", "1")
    assert "has a curve but no score" in capsys.readouterr().err


@pytest.mark.parametrize("progress", [True, False])
def test_slow_loading_and_compiling_say_so(progress, monkeypatch, capsys):
    class Slow(Logging):
        def step(self, count, action):
            time.sleep(0.1)
            return super().step(count, action)

    monkeypatch.setattr(waiting, "SOON", 0.001)
    fenv.register("Slow-v0", Slow, max_episode_steps=2)
    fit(AGENT, "Slow-v0", eval_episodes=2, progress=progress)
    said = capsys.readouterr().err
    assert [word in said for word in ("Loading Slow-v0...", "Compiling, and", "Evaluating...")] == [progress] * 3
