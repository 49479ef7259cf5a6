"""Halving gives the whole sweep's results for fewer members, and a search needs no space."""

import csv
import os
import subprocess
import sys
import tomllib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import QUIET, Drift, Drifting, Stop
from hypothesis import given
from hypothesis import strategies as st
from paths import TESTS
from toys import bridged_counter, count_compilations, looping

import fenv
from fenv_agents import PPO, SAC, Range, load_sweep, setting, sweep
from fenv_agents.cli import main
from fenv_agents.storage import runs
from fenv_agents.sweeps import around, halving, ranking, verdict
from fenv_agents.sweeps.plan import Plan


class Aim(fenv.Env):
    """One step, which pays more the nearer the action is to `target`, with a little noise."""

    target: float = 3.0
    observation_space, action_space = fenv.spaces.Box(0, 1, (1,)), fenv.spaces.Box(-100, 100, (1,))

    def reset(self, key):
        return jax.random.uniform(key), fenv.TimeStep.of(jnp.ones(1))

    def step(self, noise, action):
        return noise, fenv.TimeStep.of(jnp.ones(1), 0.1 * noise - jnp.abs(action[0] - self.target), True)


class Constant(fenv.Policy):
    weights: jax.Array

    def __call__(self, carry, key, obs):
        return carry, self.weights


class Aiming(Drift):
    """After its first update, it always plays `rate`."""

    rate: float = setting(1.0, low=0, search=8)

    def init(self, env, key):
        return Drifting(**self.start(env, Constant(jnp.zeros(1)), key), weights=jnp.zeros(1))

    def update(self, env, state):
        state, _, metrics = self.collect(env, state, self.policy(state))
        return state.replace(weights=jnp.zeros(1) + self.rate), metrics

    def policy(self, state, deterministic=True):
        return Constant(state.weights)


ENV, RATES = looping(Aim()), {"rate": [0.0, 1.0, 2.2, 3.1, 3.6, 5.0, 6.0, 7.0]}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def seeds_by_point(result):
    return np.isfinite(result.scores).reshape(len(result.points), -1).sum(axis=1).tolist()


@pytest.mark.draws
def test_leaders_get_the_seeds_and_only_those_that_finished_are_ranked(tmp_path):
    compiled_by_member = {}
    with count_compilations() as compiled:
        options = {"callback": lambda row: compiled_by_member.setdefault(row["member"], compiled.count("jit(advance)"))}
        result = sweep(Aiming(total_steps=65), ENV, RATES, halving=True, out="s", **options, **QUIET)
    assert set(compiled_by_member.values()) == {compiled.count("jit(advance)")} == {1}
    assert seeds_by_point(result) == [1, 1, 3, 5, 5, 1, 1, 1]
    assert result.best == {"rate": 3.1} and result.best_score == result.confirmation.ranking[0]["iqm"]
    with open("s/results.csv") as file:
        rows = [(row["rank"], row["rate"], row["env_steps"], bool(row["iqm"])) for row in csv.DictReader(file)]
    assert rows[:4] == [
        ("1", "3.1", "320", True),
        ("2", "3.6", "320", True),
        ("", "2.2", "192", False),
        ("", "1", "64", False),
    ]
    assert sum(row["diverged"] for row in result.ranking) == 0
    assert repr(load_sweep("s")) == repr(result)
    with pytest.raises(ValueError, match="Halving stopped"):
        result.policy_of(1)
    assert main(["compare", "s", "--out", "figures"]) == 0
    assert (tmp_path / "figures/table.csv").read_text().count("\n") == 1 + 2


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["CartPole-v1", "gymnasium/CartPole-v1"])
def test_a_survivor_has_the_whole_sweeps_result(env_id):
    ppo = PPO(total_steps=64, num_envs=2, num_steps=8, num_minibatches=1, hidden_sizes=(4,))
    options = {"seeds": 3, "max_members": 2, "confirm_seeds": 0, **QUIET}
    whole, halved = (
        sweep(ppo, env_id, {"learning_rate": [0, 0.01, 0.1, 1]}, halving=x, **options) for x in (False, True)
    )
    assert sorted(seeds_by_point(halved)) == [1, 2, 3, 3]
    for member in np.flatnonzero(np.isfinite(halved.scores)):
        assert halved.scores.flat[member] == whole.scores.flat[member]
        np.testing.assert_allclose(halved.curves[member]["value_loss"], whole.curves[member]["value_loss"], 1e-5)


def test_each_condition_has_its_own_leaders_and_the_overall_winner_finished_in_all():
    space = {"env.target": [0.0, 3.0, 7.0]} | RATES
    whole, result = (sweep(Aiming(), ENV, space, 5, halving=x, confirm_seeds=0, **QUIET) for x in (False, True))
    assert [row["rate"] for row in result.ranking if row["rank"] == 1] == [0.0, 3.1, 7.0]
    assert result.best == whole.best and np.isfinite(result.scores[:, RATES["rate"].index(whole.best["rate"])]).all()


def test_training_decides_between_points_that_are_scored_alike():
    class AlwaysRight(Aiming):
        def policy(self, state, deterministic=True):
            return Constant(jnp.full(1, 3.0) if deterministic else state.weights)

        def update(self, env, state):
            state, _, metrics = self.collect(env, state, self.policy(state, False))
            return state.replace(weights=jnp.zeros(1) + self.rate), metrics

    rates = {"rate": RATES["rate"][::-1]}
    result = sweep(AlwaysRight(total_steps=160), ENV, rates, halving=True, confirm_seeds=0, **QUIET)
    assert result.ranking[0]["iqm"] == result.ranking[1]["iqm"]
    assert [row["rate"] for row in result.ranking[:3]] == [3.1, 3.6, 2.2] and result.best == {"rate": 3.1}


def test_close_finalists_do_not_set_the_scale_of_a_condition():
    # The second choice is a hair behind in two conditions, and far ahead in the third.
    scores = np.array([[10.001, 10, 0], [10.001, 10, 0], [5, 10, 0]]).reshape(9, 1) * np.ones((9, 2))
    scores[2::3, 1] = np.nan
    points = [{"env.a": a, "rate": rate} for a in range(3) for rate in range(3)]
    assert [row["rate"] for row in ranking.rank_across(points, scores, [2, 2, 1] * 3)] == [1, 0]


@pytest.mark.parametrize(("num_envs", "size"), [(2, 8), (4096, 8192)])
def test_a_named_simulator_is_made_for_the_last_round(num_envs, size):
    def make(name, num_envs):
        raise Stop(num_envs)

    fenv.register("sized/", make)
    with pytest.raises(Stop, match=f"^{size}$"):
        sweep(Aiming(num_envs=num_envs), "sized/a", halving=True, **QUIET)


def test_a_built_simulator_is_not_split_otherwise_than_in_the_whole_sweep():
    with bridged_counter(40) as (env, _), pytest.raises(ValueError, match="Give the agent's num_envs, or max_members"):
        sweep(Aiming(num_envs=None), env, RATES, halving=True, **QUIET)


def test_it_resumes_in_any_round_and_is_unfinished_until_the_last(tmp_path):
    unbroken = sweep(Aiming(), ENV, RATES, halving=True, **QUIET)

    def stop_at_seed(seed):
        def callback(row):
            if row["seed"] == seed:
                raise Stop

        return callback

    for seed in (0, 1, 4):
        with pytest.raises(Stop):
            sweep(Aiming(), ENV, RATES, halving=True, out="s", resume=True, callback=stop_at_seed(seed), **QUIET)
        with pytest.raises(FileNotFoundError, match="unfinished"):
            load_sweep("s")
    with pytest.raises(ValueError, match="halving was True"):
        sweep(Aiming(), ENV, RATES, out="s", resume=True, **QUIET)
    assert repr(sweep(Aiming(), ENV, RATES, halving=True, out="s", resume=True, **QUIET)) == repr(unbroken)


@pytest.mark.slow
def test_it_resumes_after_a_kill_between_two_rounds():
    script = """
import os
from test_halving import *
halving.next_round = lambda *_: os.kill(os.getpid(), 9)
sweep(Aiming(), ENV, RATES, halving=True, out="s", **QUIET)
"""
    paths = os.pathsep.join(str(TESTS / folder) for folder in ("support", "agents/sweeps"))
    assert subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": paths}).returncode == -9
    with pytest.raises(FileNotFoundError, match="unfinished"):
        load_sweep("s")
    seeds = set()
    result = sweep(
        Aiming(), ENV, RATES, halving=True, out="s", resume=True, callback=lambda row: seeds.add(row["seed"]), **QUIET
    )
    assert seeds == {1, 2, 3, 4} and seeds_by_point(result) == [1, 1, 3, 5, 5, 1, 1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pbt_every": 16}, "Leave out halving or pbt_every"),
        ({"seeds": 1}, "but seeds is 1"),
        ({"space": {"rate": [1, 2]}}, "at least 3 points"),
        ({"space": {"env.target": Range(0, 1)}, "samples": 8}, "lists rather than ranges"),
        ({"space": {"agent": ["ppo", "sac"]}, "samples": 8}, "around one preset"),
        ({"space": None, "settings": {"rate": 2}}, "no range to draw from"),
    ],
)
def test_what_cannot_be_halved_is_refused(options, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(Aiming(), ENV, **{"space": RATES, **options}, halving=True, out="s", **QUIET)
    assert not (tmp_path / "s").exists()


@given(st.integers(3, 40), st.integers(2, 9), st.integers(0, 99))
def test_rounds_end_with_the_best_point_whole_and_train_no_member_twice(points, seeds, seed):
    quality = np.random.default_rng(seed).permutation(points).astype(float)
    quality[quality == 0] = np.nan
    plan = Plan([{"rate": n} for n in range(points)], list(range(seeds)), 0, None, "auc", False, 1, [points])
    plan = plan._replace(waves=[halving.first_round(plan)])
    while not plan.has_every_round:
        plan = plan._replace(waves=[*plan.waves, halving.next_round(plan, np.repeat(quality[:, None], seeds, 1))])
    members, counts = np.concatenate(plan.waves), np.array(plan.seeds_trained())
    assert len(members) == len(set(members))
    assert counts[np.nanargmax(quality)] == seeds
    assert (np.diff(counts[np.argsort(np.nan_to_num(quality))]) >= 0).all()


def test_late_training_counts_beside_the_evaluation():
    log = {
        "env_steps": np.arange(1, 21),
        "episodes": np.ones(20),
        "episode_return": np.repeat([0, 3, 3, 0], [15, 2, 2, 1]),
    }
    assert halving.standing(6, log, "eval_return_mean") == 4
    assert halving.standing(6, log | {"episodes": np.arange(20) < 3}, "eval_return_mean") == 6


def test_without_a_space_the_winner_meets_the_preset_and_leaves_a_config(tmp_path, capsys):
    fenv.register("Aim-v0", Aim)
    words = ["Aim-v0", "--agent", "test_halving:Aiming", "--env-option", "target=4", "--eval-episodes", "2"]
    command = ["sweep", *words, "--samples", "8", "--halving", "--total-steps", "32", "--out", "s"]
    assert main(command) == 0
    said, result = capsys.readouterr().out, load_sweep("s")
    assert result.points[0] == {"rate": 1.0} and len(result.points) == 8
    assert "The winner beats the preset" in said and "fenv train --config s/best.toml" in said
    assert main([*command, "--resume"]) == 0 and capsys.readouterr().out == said
    assert tomllib.loads((tmp_path / "s/best.toml").read_text())["rate"] == result.best["rate"]
    assert main(["train", "--config", "s/best.toml", "--out", "run"]) == 0
    run, best = runs.read(tmp_path / "run"), runs.read(tmp_path / "s/best")
    assert run.preset == "those given, with no preset"
    assert (run.settings, run.env_options) == (best.settings, {"target": 4})


def test_a_preset_that_wins_is_kept():
    assert "The preset itself won" in repr(sweep(Aiming(rate=3), ENV, samples=4, halving=True, **QUIET))


@given(st.sampled_from([PPO, SAC]), st.sampled_from([0, 0.3, 0.9, 0.9999, 1]), st.sampled_from([0, 1e-6, 0.5]))
def test_drawn_settings_are_allowed_and_start_from_the_agents_own(kind, gamma, rate):
    agent = kind(gamma=gamma, learning_rate=rate)
    points, _ = around.points_around(agent, {"clip_range"}, {}, 16, "sobol", 0, 1)
    assert points[0] == {name: getattr(agent, name) for name in points[0]} and "clip_range" not in points[0]
    for point in points:
        assert agent.replace(**point).gamma >= 1 - 5.01 * (1 - gamma)
    assert ("gamma" in points[0], "learning_rate" in points[0]) == (gamma < 1, rate > 0)


@pytest.mark.parametrize(
    ("gains", "words"),
    [
        (np.arange(1, 9), "beats"),
        (-np.arange(1, 9), "loses to"),
        (np.zeros(8), "is not shown to beat"),
        (np.array([1, -2, 3, -4, 5, -6, 7, 8]), "is not shown to beat"),
        (np.array([1, 2, 3, 4, 5, 6, np.nan, np.nan]), "is not shown to beat"),
    ],
)
def test_the_verdict(gains, words):
    base = 100 * np.arange(8.0)
    (line,) = verdict.against_base([{"rate": 2}, {"rate": 1}], np.array([base + gains, base]), "the preset")
    assert line.startswith(f"The winner {words} the preset")
