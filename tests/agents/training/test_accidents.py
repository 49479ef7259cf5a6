"""Links, deleted files, wrong commands, signals and odd evaluations lose nothing, and give no wrong score."""

import os
import shutil
import signal
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import QUIET, Drift, contents, rows_in, stop_at
from toys import IDLE, Counter, CounterSimulator, RandomStart, bridged_counter, looping

import fenv
from fenv_agents import StopTraining, fit, load_policy, sweep
from fenv_agents.reports import plots
from fenv_agents.storage import checkpoints, runs
from fenv_agents.training import running, scoring

TINY = Drift()
fenv.register("Paying-v0", Counter, max_episode_steps=4, replace=True)


def run(out=None, agent=TINY, **options):
    return fit(agent, "Paying-v0", out, **QUIET | options)


@pytest.fixture
def folder(tmp_path):
    return run(tmp_path / "run", eval_every=32).folder


@pytest.mark.parametrize("name", [".config.json.draft", ".metrics.csv.draft", "metrics.csv", "learning_curve.png"])
def test_a_linked_file_is_replaced_and_its_target_left_alone(folder, tmp_path, name):
    (target := tmp_path / "mine").write_bytes(text := (folder / "metrics.csv").read_bytes())
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to(target)
    assert run(folder, TINY.replace(total_steps=96), resume=True).summary["env_steps"] == 96
    assert target.read_bytes() == text


@pytest.mark.parametrize("name", ["best", "checkpoints", "checkpoints/64"])
def test_a_linked_folder_is_refused(folder, tmp_path, name):
    (folder / name).rename(tmp_path / "mine")
    (folder / name).symlink_to(tmp_path / "mine")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="is a link"):
        run(folder, TINY.replace(total_steps=96), resume=True, eval_every=32)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("pattern", ["checkpoints", "checkpoints/*"])
def test_a_run_whose_checkpoints_were_deleted_is_refused(folder, pattern):
    for path in folder.glob(pattern):
        shutil.rmtree(path)
    (folder / "summary.json").unlink()
    before = contents(folder)
    with pytest.raises(FileNotFoundError, match="has results, but no checkpoint"):
        run(folder, resume=True)
    assert contents(folder) == before


def test_resuming_without_a_folder_takes_only_a_run_with_the_same_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = [run(agent=TINY.replace(rate=rate), resume=True).folder.name for rate in (0.9, 0.5, 0.9, 0.5)]
    assert folders == ["Paying-v0-seed0", "Paying-v0-seed0-2"] * 2
    assert run(agent=TINY.replace(rate=0.5), resume=True, env_options={"pay": 2}).folder.name == "Paying-v0-seed0-3"
    by_hand = [fit(TINY, fenv.make("Paying-v0", pay=pay), resume=True, **QUIET).folder.name for pay in (1, 2, 1)]
    assert by_hand == ["Counter-seed0", "Counter-seed0-2", "Counter-seed0"]


@pytest.mark.parametrize("eval_every", [32, None])
def test_the_best_is_scored_again_on_a_changed_task(folder, eval_every):
    run(folder, TINY.replace(total_steps=96), resume=True, eval_every=eval_every, env_options={"pay": 0.25})
    assert checkpoints.newest(folder / "best").arrays["score"] == 1


def test_the_last_periodic_evaluation_is_the_final_one(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(running, "score", lambda *inputs: calls.append(1) or scoring.score(*inputs))
    assert (run(tmp_path, eval_every=32).summary["eval_return_mean"], len(calls)) == (4, 2)


def test_the_env_to_score_on_can_be_named_and_must_have_the_same_spaces(tmp_path):
    summary = run(tmp_path / "a", env_options={"marked": 2}, eval_env_options={"pay": 3}).summary
    assert (summary["eval_return_mean"], summary["eval_env_options"]) == (12, {"marked": 2, "pay": 3})
    with pytest.raises(ValueError, match="The evaluation env's observation_space is Box"):
        run(tmp_path / "b", eval_env="CartPole-v1")
    assert not (tmp_path / "b").exists()


def test_evaluating_in_a_simulator_with_a_curriculum_is_refused(tmp_path):
    kind = type("Levelled", (CounterSimulator,), {"has_curriculum": True})
    with bridged_counter(2, kind=kind) as (env, simulator), pytest.raises(ValueError, match="has a curriculum"):
        fit(TINY, env, tmp_path, eval_every=32, **QUIET)
    assert simulator.calls == []


def test_a_callback_stops_a_run_that_is_saved_scored_and_can_go_on(tmp_path):
    summary = run(tmp_path, callback=stop_at(16, StopTraining)).summary
    assert (summary["env_steps"], summary["stopped_early"], summary["eval_return_mean"]) == (16, True, 4)
    assert not run(tmp_path, resume=True).summary["stopped_early"]
    assert [row["env_steps"] for row in rows_in(tmp_path)] == ["16", "32", "48", "64"]


class Glitching(RandomStart):
    """An episode that starts above 0.8 gets this reward and observation."""

    reward: float = 1.0
    reading: float = 1.0

    def step(self, position, action):
        obs, reward = (jnp.where(position > 0.8, value, 1.0) for value in (self.reading, self.reward))
        return position, fenv.TimeStep.of(obs, reward[0], True)


@pytest.mark.parametrize("glitch", [{"reward": 1e20}, {"reward": np.nan}, {"reading": np.nan}, {"reading": -1e20}])
def test_an_episode_that_training_would_leave_out_is_left_out_of_a_score(glitch):
    scores = scoring.score(looping(Glitching(**glitch)), IDLE, 0, 200)
    assert scores["eval_return_mean"] == 1
    assert 25 < scores["eval_nonfinite_episodes"] < 55


def test_endless_episodes_are_cut_short_after_one_batch(monkeypatch):
    monkeypatch.setattr(scoring, "_MAX_STEPS", 50)
    with bridged_counter(2) as (env, _), pytest.warns(UserWarning, match="2 episodes were cut short after 50 steps"):
        scores = scoring.score(env, IDLE, 0, 100)
    assert (scores["eval_episodes"], scores["eval_unfinished_episodes"], scores["eval_return_mean"]) == (2, 2, 50)
    with bridged_counter(2, max_episode_steps=70) as (env, _):
        assert scoring.score(env, IDLE, 0, 2)["eval_return_mean"] == 70


def test_a_signal_ends_an_endless_periodic_evaluation_and_the_run_is_saved(tmp_path, monkeypatch):
    def score_with_a_signal(*inputs):
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
        return scoring.score(*inputs)

    monkeypatch.setattr(running, "score", score_with_a_signal)
    with pytest.raises(SystemExit, match="143"):
        run(tmp_path, eval_every=32, eval_env=looping(Counter(ends_at=2**31 - 1), 2**31 - 1))
    assert checkpoints.newest(tmp_path / "checkpoints").env_steps == 32
    assert load_policy(tmp_path, agent=Drift).weights == 2


def test_a_wave_is_saved_before_it_is_evaluated(tmp_path, monkeypatch):
    def search():
        return sweep(TINY, "Paying-v0", {"rate": [0.5, 0.9]}, 1, out=tmp_path, resume=True, **QUIET)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("fenv_agents.sweeps.running.play", lambda *_: 1 / 0)
        search()
    assert [path.name for path in checkpoints.finished(tmp_path / "waves" / "0")] == ["64"]
    assert search().scores.tolist() == [[4], [4]]
    assert runs.read(tmp_path / "best").settings["rate"] == 0.5
    shutil.rmtree(tmp_path / "waves")
    with pytest.raises(FileNotFoundError, match="has results, but"):
        search()


def test_a_long_curve_is_drawn_from_few_points(tmp_path, monkeypatch):
    figures, steps = [], np.arange(1, 200_001)
    monkeypatch.setattr(plots, "save_figure", lambda figure, _: figures.append(figure))
    plots.plot_learning_curve({"env_steps": steps, "episodes": steps > 0, "episode_return": 2.0 * steps}, "", tmp_path)
    dots, line = figures[0].axes[0].lines
    assert 1000 < len(dots.get_xdata()) <= 2000
    np.testing.assert_allclose(line.get_ydata()[:-1], 2 * line.get_xdata()[:-1])
