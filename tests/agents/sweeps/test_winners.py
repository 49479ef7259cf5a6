"""The figure reported for a winner comes from seeds that did not choose it."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import QUIET, Drift, Drifting, Stop, contents, stop_at
from toys import CounterSimulator, bridged_counter, count_compilations, looping

import fenv
from fenv_agents import load_policy, load_sweep, sweep
from fenv_agents.sweeps import running
from fenv_agents.training import programs
from fenv_agents.training.scoring import score


class Pays(fenv.Env):
    """One step, which pays the action, and luck."""

    luck: float = 0.0
    bonus: float = 0.0

    observation_space = fenv.spaces.Box(-np.inf, np.inf, (1,))
    action_space = fenv.spaces.Box(-np.inf, np.inf, ())

    def reset(self, key):
        return jax.random.normal(key), fenv.TimeStep.of(jnp.zeros(1))

    def step(self, noise, action):
        return noise, fenv.TimeStep.of(jnp.zeros(1), action + self.luck * noise + self.bonus, True)


class Constant(fenv.Policy):
    action: jax.Array

    def __call__(self, carry, key, obs):
        return carry, self.action


class Lottery(Drift):
    """No rate is better than another: each seed and rate draws its own standard normal score."""

    def init(self, env, key):
        luck = jax.random.normal(jax.random.fold_in(key, jnp.asarray(self.rate).astype(jnp.int32)))
        return Drifting(**self.start(env, Constant(luck), key), weights=luck)

    def update(self, env, state):
        state, _, metrics = self.collect(env, state, self.policy(state))
        return state, metrics

    def policy(self, state, deterministic=True):
        return Constant(state.weights)


def luck_of(seed, rate):
    return float(jax.random.normal(jax.random.fold_in(jax.random.key(seed), rate)))


RATES = {"rate": list(range(8))}
ENV = looping(Pays())


@pytest.fixture(scope="module")
def won(tmp_path_factory):
    before = programs.advance._cache_size()
    result = sweep(Lottery(), ENV, RATES, out=tmp_path_factory.mktemp("sweep"), **QUIET)
    assert programs.advance._cache_size() == before + 1
    return result


def test_by_default_the_winner_is_reported_by_fresh_seeds(won):
    fresh = np.sort([luck_of(seed, won.best["rate"]) for seed in range(3, 11)])
    assert won.scores.shape == (8, 3)
    assert won.best_score == won.ranking[0]["fresh_iqm"] == pytest.approx(fresh[2:6].mean())
    assert won.best_score < won.ranking[0]["iqm"]
    assert won.fresh_rows[0]["low"] < 0 < won.fresh_rows[0]["high"]
    assert f"{won.best_score:.6g}" in repr(won).splitlines()[-1]
    assert repr(load_sweep(won.folder)) == repr(won)


def test_confirming_compiles_nothing(won):
    sweep(Lottery(), ENV, RATES, confirm_seeds=0, max_members=12, **QUIET)
    with count_compilations() as compiled:
        assert sweep(Lottery(), ENV, {"rate": list(range(8, 16))}, **QUIET).confirmation
    assert not compiled


def test_without_fresh_seeds_there_is_no_figure_unless_nothing_was_chosen(won):
    unconfirmed = sweep(Lottery(), ENV, RATES, confirm_seeds=0, max_members=12, **QUIET)
    assert np.isnan(unconfirmed.best_score) and "no score to report" in repr(unconfirmed)
    alone = sweep(Lottery(), ENV, {"rate": [5]}, 12, **QUIET)
    assert alone.confirmation is None and alone.best_score == alone.ranking[0]["iqm"]


def test_a_kill_while_confirming_resumes_and_more_seeds_can_be_asked_for_later(won, tmp_path, monkeypatch):
    def run(**options):
        return sweep(Lottery(), ENV, RATES, out=tmp_path, resume=True, **QUIET | options)

    def report_or_stop(loop, log):
        report(loop, log)
        if loop.wave.members[0].seed == 3:
            raise Stop

    report = running.WaveLoop.report
    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr(running.WaveLoop, "report", report_or_stop)
        run()
    assert np.isnan(load_sweep(tmp_path).best_score)
    searched = contents(tmp_path / "waves")
    assert repr(run()) == repr(won)
    assert run(confirm_seeds=2).confirmation.scores.shape == run().confirmation.scores.shape == (2, 2)
    assert load_sweep(tmp_path / "confirmation-1").scores.shape == (1, 8)
    assert contents(tmp_path / "waves") == searched


def test_each_condition_has_its_own_figure_from_the_same_program():
    before = programs.advance._cache_size()
    result = sweep(Lottery(), ENV, {"rate": [0, 1], "env.bonus": [0, 100]}, 2, **QUIET)
    fresh = np.sort([luck_of(seed, result.best["rate"]) for seed in range(2, 6)])[1:3].mean()
    assert [row["iqm"] for row in result.fresh_rows] == pytest.approx([fresh, fresh + 100], abs=1e-4)
    assert programs.advance._cache_size() == before + 1


@pytest.mark.parametrize("options", [{}, {"pbt_every": 32}])
def test_the_best_policy_is_reported_by_episodes_that_did_not_choose_it(options, tmp_path, won):
    env = looping(Pays(luck=100))
    result = sweep(Lottery(), env, {"rate": [1, 2, 3, 4]}, out=tmp_path, **QUIET | options)
    summary = json.loads((tmp_path / "best" / "summary.json").read_text())
    again = score(env, load_policy(tmp_path / "best", agent=Lottery), summary["eval_seed"], 2)["eval_return_mean"]
    assert summary["eval_seed"] == 3
    assert summary["eval_return_mean"] == pytest.approx(again)
    assert again != pytest.approx(result.members[result.best_member]["score"])
    if options:
        assert result.best_score == load_sweep(tmp_path).best_score == pytest.approx(again)


def test_fresh_seeds_use_the_same_simulator_with_the_same_share_of_it():
    before = programs.advance._cache_size()
    with bridged_counter(8, ends_at=2) as (env, _):
        result = sweep(Drift(num_envs=None), env, {"rate": [0, 1]}, 2, confirm_seeds=1, **QUIET)
    assert result.confirmation.run_of(0).settings["num_envs"] == result.run_of(0).settings["num_envs"] == 2
    assert result.best_score == 2
    assert programs.advance._cache_size() == before + 1


def test_no_member_inherits_a_simulators_curriculum():
    kind = type("Levelled", (CounterSimulator,), {"has_curriculum": True})
    with bridged_counter(4, kind=kind, ends_at=2) as (env, _):
        with pytest.raises(ValueError, match="curriculum, which each of 3 waves would inherit"):
            sweep(Drift(), env, {"rate": [0, 1]}, **QUIET)
        with pytest.raises(ValueError, match="fresh seeds would inherit"):
            sweep(Drift(), env, {"rate": [0, 1]}, 1, confirm_seeds=2, **QUIET)
        assert sweep(Drift(), env, {"rate": [0, 1]}, 1, **QUIET).confirmation is None


class Lasts(Pays):
    """An episode pays 1 a step, for as many steps as the action says."""

    def reset(self, key):
        return jnp.int32(0), fenv.TimeStep.of(jnp.zeros(1))

    def step(self, count, action):
        return count + 1, fenv.TimeStep.of(jnp.zeros(1), 1.0, jnp.float32(count + 1) >= action)


class ActsItsRate(Lottery):
    def policy(self, state, deterministic=True):
        return Constant(jnp.float32(self.rate))


def test_pbt_waits_for_the_members_whose_episodes_are_long():
    agent = ActsItsRate(total_steps=112)
    result = sweep(agent, looping(Lasts()), {"rate": [2, 3, 4, 40]}, 1, pbt_every=32, **QUIET)
    assert [(row["env_steps"], row["member"], row["parent"]) for row in result.lineage] == [(96, 0, 3)]
    assert result.run_of(0).changes == [{"env_steps": 96, "former": {"rate": 40}}]
    with pytest.raises(ValueError, match="rate has one value"):
        sweep(agent, looping(Lasts()), {"rate": [1]}, pbt_every=32, **QUIET)


def test_a_population_of_format_2_goes_on_selecting_as_it_did(tmp_path):
    def evolve(**options):
        space = {"rate": [2, 3, 4, 40]}
        return sweep(ActsItsRate(total_steps=112), looping(Lasts()), space, 1, pbt_every=32, **QUIET | options)

    with pytest.raises(Stop):
        evolve(out=tmp_path, callback=stop_at(16))
    plan = json.loads((tmp_path / "sweep.json").read_text())
    del plan["pbt_waits"]
    (tmp_path / "sweep.json").write_text(json.dumps(plan | {"sweep_format_version": 2}))
    first = evolve(out=tmp_path, resume=True).lineage[0]
    assert (first["env_steps"], first["member"], first["parent"]) == (32, 0, 2)
