"""Sweeps over agents and envs, and what they report."""

import csv
import json

import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import QUIET, Drift
from paths import TESTS
from toys import KEY, Counter

import fenv
from fenv_agents import fit, load_policy, load_sweep, setting, sweep
from fenv_agents.cli import main
from fenv_agents.reports.statistics import area_under_curve
from fenv_agents.sweeps.ranking import rank, rank_across


class PaysAction(Counter):
    def step(self, count, action):
        return self._report(count + 1, self.pay * (1 + action))


class Reversed(Drift):
    rate: float = setting(-1.0)


fenv.register("PaysAction-v0", PaysAction, max_episode_steps=4, replace=True)
SPACE = {"agent": [Reversed(), Drift()], "env.pay": [1.0, 100.0], "env.frame_skip": [1, 2]}


def read_csv(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def rows():
    return []


@pytest.fixture(scope="module")
def compared(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("sweep")
    return sweep(Drift(), "PaysAction-v0", SPACE, 2, confirm_seeds=3, callback=rows.append, out=folder, **QUIET)


def test_agents_and_env_options_are_varied_and_no_condition_wins(compared):
    assert compared.scores[..., 0].tolist() == [[[4, 4], [400, 400]], [[7, 6], [700, 600]]]
    assert compared.best == {"agent": "agent_toys:Drift"}
    assert [(row["rank"], row["iqm"]) for row in compared.ranking[:4]] == [(1, 7), (2, 4), (1, 6), (2, 4)]
    assert [row["iqm"] for row in compared.overall] == [1, 0]
    assert len(json.loads((compared.folder / "sweep.json").read_text())["waves"]) == 4  # the pay shares a program


def test_the_winner_and_the_default_train_again_on_the_same_fresh_seeds(compared):
    again = compared.confirmation
    assert [row["seed"] for row in again.members[:6]] == [2, 3, 4] * 2
    assert [(row["agent"].rpartition(":")[2], row["iqm"]) for row in again.ranking[:2]] == [
        ("Drift", 7),
        ("Reversed", 4),
    ]


def test_the_callback_and_the_tidy_curves(compared, rows):
    assert [(row["env_steps"], row["env.pay"], row["seed"]) for row in rows if row["member"] == 5] == [
        (16 * i, 100, 1) for i in range(1, 5)
    ]
    last = read_csv(compared.folder / "curves.csv")[-1]
    assert (last["member"], last["env.pay"], last["env_steps"], last["episode_return"]) == ("15", "100", "64", "600")


def test_a_stored_sweep_gives_its_table_its_policies_and_runs_that_go_on(compared, tmp_path):
    loaded = load_sweep(compared.folder)
    assert repr(loaded) == repr(compared)
    np.testing.assert_equal(loaded.curves, compared.curves)
    assert loaded.policy_of(0, agent=Reversed).weights.tolist() == compared.policy_of(0).weights.tolist() == [-4]
    options, folder = {"pay": 100.0, "frame_skip": 2}, loaded.save_run(15, tmp_path / "run")
    with pytest.warns(UserWarning, match="holds no envs"):
        further = fit(Drift(96), "PaysAction-v0", folder, seed=1, resume=True, env_options=options, **QUIET)
    assert (further.policy.weights.tolist(), further.summary["eval_return_mean"]) == ([6], 600)


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3"])
def test_a_sweep_of_any_format_loads(name, tmp_path):
    result = load_sweep(folder := TESTS / "stored_sweeps" / name)
    assert result.scores.ravel().tolist() == [float(row["score"]) for row in read_csv(folder / "members.csv")]
    obs = jnp.array([0, 0, 0.1, 1])
    assert load_policy(result.save_run(3, tmp_path / "run"))((), KEY, obs)[1] == result.policy_of(3)((), KEY, obs)[1]


def test_ranking_by_the_area_under_the_curve_and_by_sampled_actions():
    log = {"env_steps": np.arange(1, 101), "episodes": np.ones(100), "episode_return": np.minimum(np.arange(100.0), 50)}
    assert area_under_curve(log) == pytest.approx(log["episode_return"].mean(), abs=0.3)

    class Sampling(Drift):
        def policy(self, state, deterministic=True):
            return super().policy(state if deterministic else state.replace(weights=-state.weights))

    by_area = sweep(Sampling(), "PaysAction-v0", {}, 1, metric="auc", **QUIET)
    assert by_area.scores.item() == pytest.approx(area_under_curve(by_area.curves[0])) and 4 < by_area.scores.item() < 7
    assert sweep(Sampling(), "PaysAction-v0", {}, 1, stochastic=True, **QUIET).scores.item() == 4


def test_where_every_choice_met_another_gravity_the_trend_is_taken_out():
    gravity, skill = np.linspace(5, 15, 9), np.arange(9) == 6
    points = [{"gamma": index, "env.gravity": value} for index, value in enumerate(gravity.tolist())]
    scores = (-100 * gravity + 30 * skill)[:, None]
    assert rank_across(points, scores)[0]["gamma"] == 6
    assert {row["rank"] for row in rank(points, scores)} == {1}


@pytest.mark.draws
def test_compare_takes_a_sweeps_members(compared, tmp_path):
    assert main(["compare", str(compared.folder), "--out", str(tmp_path)]) == 0
    first = read_csv(tmp_path / "table.csv")[0]
    assert (first["task"], first["group"], first["iqm"]) == (
        "PaysAction-v0, pay=1, frame_skip=1",
        "agent_toys:Drift",
        "7",
    )


class Walk(Counter):
    size: int = 3
    goal: int = 2

    def step(self, count, action):
        count, timestep = self._report(count + 1, -1.0)
        return count, timestep.replace(terminated=count >= self.goal)


def test_a_factory_is_called_for_each_condition_and_its_envs_share_a_program(tmp_path):
    fenv.register("Walk-v0", lambda size=3: Walk(size=size, goal=size - 1), replace=True)
    result = sweep(Drift(), "Walk-v0", {"env.size": [3, 10]}, 1, out=tmp_path, **QUIET)
    assert result.scores.ravel().tolist() == [-2, -9]
    assert len(json.loads((tmp_path / "sweep.json").read_text())["waves"]) == 1
    made = fenv.wrappers.TimeLimit(fenv.make("Walk-v0"), 99)
    points = [{"env.size": 3, "env.max_episode_steps": 99}, {"env.size": 10, "env.max_episode_steps": 8}]
    assert sweep(Drift(), made, points, 1, **QUIET).scores.ravel().tolist() == [-2, -8]


def test_a_stored_sweep_keeps_its_winners_figure():
    result = load_sweep(TESTS / "stored_sweeps" / "format-3")
    assert (result.ranking[0]["iqm"], result.best_score, result.policy_scores["eval_return_mean"]) == (
        90.375,
        107.875,
        78,
    )
    assert "too high" in repr(result)
    assert "too high" not in repr(result.confirmation)
    assert np.isnan(load_sweep(TESTS / "stored_sweeps" / "format-2").best_score)
