"""Hyperparameter search, on native envs and on simulators that the members share."""

import csv
import json
import runpy
import shutil
import signal

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import SMALL, Matching, init, update
from hypothesis import given
from hypothesis import strategies as st
from paths import ROOT, TESTS
from scipy import stats
from toys import KEY, Counter, CounterSimulator, Everything, bridged_counter, count_compilations, looping

import fenv
from fenv_agents import PPO, Range, load_policy, memory, sweep
from fenv_agents.cli import main
from fenv_agents.storage import checkpoints, runs
from fenv_agents.storage.files import csv_text
from fenv_agents.sweeps import running, waves
from fenv_agents.sweeps.pbt import choose_parents
from fenv_agents.sweeps.ranking import rank
from fenv_agents.sweeps.space import points_of
from fenv_agents.training import programs
from fenv_agents.training.scoring import score
from fenv_agents.training.trainer import Trainer

pytestmark = pytest.mark.slow

SHORT = SMALL.replace(total_steps=5120)
QUIET = {"eval_episodes": 16, "progress": False, "confirm_seeds": 0}
RATES = {"learning_rate": [0, 1e-2, 1e9]}


def read_csv(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    return sweep(SHORT, looping(Matching()), RATES, 2, out=tmp_path_factory.mktemp("sweep"), **QUIET)


def test_a_member_matches_its_solo_run_after_one_update():
    ppo, env = PPO(num_envs=4, num_steps=16, total_steps=64, hidden_sizes=(8,)), fenv.make("Pendulum-v1")
    space = {"learning_rate": [1e-3, 1e-2], "normalize_rewards": [True, False], "env.gravity": [3, 12]}
    result = sweep(ppo, env, space, [3, 7], **QUIET)
    assert result.scores.shape == (2, 2, 2, 2)
    for number, curve in enumerate(result.curves):
        point, seed = dict(result.points[number // 2]), [3, 7][number % 2]
        task = env.replace(gravity=point.pop("env.gravity"))
        solo = ppo.replace(**point)
        state, metrics = update(solo, task, init(solo, task, jax.random.key(seed)))
        for name, value in metrics.items():
            np.testing.assert_allclose(curve[name][0], value, rtol=1e-5, atol=1e-5, err_msg=name)
        assert result.scores.flat[number] == pytest.approx(score(task, state.actor, seed, 16)["eval_return_mean"], 1e-3)
        chex.assert_trees_all_close(result.policy_of(number), state.actor, rtol=1e-5, atol=1e-5)
    winner = result.members[result.best_member]
    assert winner.items() >= result.best.items() and "env.gravity" not in result.best
    assert winner["score"] == result.scores.reshape(-1, 2)[result.best_member // 2].max()


def test_plain_vmap_over_train_takes_every_leaf_with_one_compilation():
    ppo, env = PPO(num_envs=2, num_steps=4, total_steps=8, hidden_sizes=(2,)), fenv.make("Pendulum-v1")
    train, keys = jax.jit(jax.vmap(PPO.train)), jax.random.split(KEY, 2)
    first, second = (
        jax.tree.map(lambda leaf: np.array([leaf, leaf]), (one, env)) for one in (ppo, ppo.replace(gamma=0.5))
    )
    losses = train(*first, keys)[1]["value_loss"]
    with count_compilations() as compiled:
        other = train(*second, keys)[1]["value_loss"]
    assert not compiled
    assert len({*losses.ravel().tolist(), *other.ravel().tolist()}) == 4


def test_the_ranking_and_the_folder(searched):
    assert [row["learning_rate"] for row in searched.ranking] == [1e-2, 0, 1e9]
    assert [row["diverged"] for row in searched.ranking] == [0, 0, 2]
    assert searched.best == {"learning_rate": 1e-2}
    assert repr(searched).splitlines()[2].split()[:3] == ["1", "1", "0.01"]
    table, members = (read_csv(searched.folder / name) for name in ("results.csv", "members.csv"))
    assert [float(table[0][name]) for name in ("min", "max")] == pytest.approx(sorted(searched.scores[1]))
    assert table[0]["low"] == table[0]["high"] == ""
    assert [float(row["score"] or "nan") for row in members] == pytest.approx(searched.scores.ravel(), nan_ok=True)
    assert {"learning_curves.png", "scores.png"} <= {path.name for path in searched.folder.iterdir()}

    best = searched.folder / "best"
    assert (runs.read(best).settings["learning_rate"], runs.read(best).seed) == (1e-2, searched.scores[1].argmax())
    again = score(looping(Matching()), load_policy(best), runs.read(best).seed, 16)["eval_return_mean"]
    assert again == pytest.approx(searched.scores[1].max(), abs=1e-5)
    assert len(read_csv(best / "metrics.csv")) == 20


def test_a_member_that_diverges_harms_no_other_and_new_values_compile_nothing(searched):
    with count_compilations() as compiled:
        calm = sweep(SHORT, looping(Matching()), {"learning_rate": [0, 1e-2, 1e-3]}, 2, **QUIET)
    assert not compiled
    np.testing.assert_array_equal(calm.scores[:2], searched.scores[:2])


def test_a_population_too_large_for_memory_runs_in_waves_of_one_compilation(searched, monkeypatch, tmp_path):
    env = looping(Matching())
    monkeypatch.setattr(memory, "capacity", lambda: 2.5 * 3.5 * sum(SHORT.memory_needed(env, KEY).values()))
    before = programs.advance._cache_size()
    result = sweep(SHORT, env, {"learning_rate": [0, 1e-2, 1e9, 1e-3, 1e-4]}, [1], out=tmp_path, **QUIET)
    assert json.loads((tmp_path / "sweep.json").read_text())["wave_sizes"] == [3]
    assert programs.advance._cache_size() == before + 1
    np.testing.assert_allclose(result.scores[:3, 0], searched.scores[:, 1], atol=1e-3)


def test_settings_that_change_shapes_are_grouped():
    before = programs.advance._cache_size()
    space = {"gamma": [0.5, 0.9], "hidden_sizes": [(2,), (3,)]}
    result = sweep(SHORT.replace(total_steps=256), looping(Counter(), 3), space, 1, metric="success_once", **QUIET)
    assert programs.advance._cache_size() == before + 2
    assert result.scores.tolist() == [[[1], [1]], [[1], [1]]]
    assert result.points[1] == {"gamma": 0.5, "hidden_sizes": (3,)}
    assert len({float(curve["value_loss"][0]) for curve in result.curves}) == 4


def test_a_sweep_resumes_where_it_was_killed(searched, tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def save_and_die(*arguments, **options):
        save(*arguments, **options)
        raise Killed

    def run(**options):
        return sweep(SHORT, looping(Matching()), RATES, 2, out=tmp_path, resume=True, **QUIET | options)

    save = checkpoints.save
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(checkpoints, "save", save_and_die)
        run(checkpoint_seconds=0)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Trainer, "max_over_processes", lambda *_: [1, 0, 0, signal.SIGTERM])
        run()
    assert [path.name for path in checkpoints.finished(tmp_path / "waves" / "0")] == ["256", "512"]
    with pytest.raises(ValueError, match="eval_episodes was 16, and is now 3"):
        run(eval_episodes=3)
    np.testing.assert_equal(run().curves, searched.curves)

    monkeypatch.setattr(running, "play", None)
    monkeypatch.setattr(Trainer, "advance", None)  # a finished wave is only read
    np.testing.assert_array_equal(run().scores, searched.scores)


class PaysItsRow(CounterSimulator):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, np.arange(self.num_envs), *rest


def test_members_split_one_simulator():
    ppo = PPO(num_steps=8, total_steps=32, hidden_sizes=(2,))
    with bridged_counter(8, kind=PaysItsRow, ends_at=2) as (env, simulator):
        result = sweep(ppo, env, {"learning_rate": [0, 1e-3]}, 2, **QUIET)
        assert result.scores.tolist() == [[1, 5], [9, 13]]
        assert [curve["episode_return"].tolist() for curve in result.curves] == [[1, 1], [5, 5], [9, 9], [13, 13]]
        # The steps that identify the task, training, the evaluation, and that of the best again.
        assert simulator.calls.count("step") == 2 * 32 + 16 + 2 * 8 * 2
        with pytest.raises(
            ValueError, match=r"3 members cannot split a simulator of 8.*num_envs=6 or 9, or change the number"
        ):
            sweep(ppo, env, {"gamma": [0.1, 0.2, 0.3]}, 1)
        with pytest.raises(ValueError, match=r"Members of 3 envs cannot split a simulator of 8.*num_envs=6 or 9"):
            sweep(ppo.replace(num_envs=3), env, {"gamma": [0.1, 0.2]})


@pytest.mark.simulator("envpool")
def test_the_command_ranks_a_learning_rate_of_0_last_on_envpool(tmp_path, capsys):
    (tmp_path / "search.toml").write_text('seeds = 2\n[vary]\nlearning_rate = "0, 1e-3, 3e-3"')
    flags = f"--config {tmp_path}/search.toml --num-envs 8 --total-steps 1e4 --eval-episodes 8 --out {tmp_path}/s"
    assert main(["sweep", "envpool/CartPole-v1", *flags.split()]) == 0
    assert [row["learning_rate"] for row in read_csv(tmp_path / "s" / "results.csv")][-1] == "0"
    capsys.readouterr()
    assert main(["eval", str(tmp_path / "s" / "best"), "--episodes", "8"]) == 0
    assert json.loads(capsys.readouterr().out)["eval_return_mean"] > 100


@pytest.mark.draws
def test_population_based_training_rescues_the_worst_and_records_how(tmp_path):
    rates = {"learning_rate": [1e-6, 1e-2, 1e9]}
    result = sweep(SHORT, looping(Matching()), rates, 2, pbt_every=512, out=tmp_path, **QUIET)
    assert result.scores.shape == (6, 1)
    assert result.scores.min() > 0.5  # an untrained policy scores about -0.7
    assert {4, 5} <= {row["member"] for row in result.lineage if row["env_steps"] == 512}
    now = np.repeat(rates["learning_rate"], 2)
    for row in result.lineage:
        assert row["env_steps"] in range(512, 5120, 512)
        factor = row["learning_rate"] / now[row["parent"]]
        assert factor == pytest.approx(0.8, 1e-4) or factor == pytest.approx(1.25, 1e-4) or row["learning_rate"] == 1e-6
        now[row["member"]] = row["learning_rate"]
    np.testing.assert_allclose([point["learning_rate"] for point in result.points], now, rtol=1e-5)
    assert len(read_csv(tmp_path / "lineage.csv")) == len(result.lineage)


@given(st.lists(st.sampled_from([0.0, 1.0, 2.0, 3.0, np.nan, -np.inf]), min_size=8, max_size=8), st.integers(0, 99))
def test_a_parent_is_among_the_best_and_better_than_its_child(values, seed):
    fitness, parents = np.array(values), np.asarray(jax.jit(choose_parents)(jnp.array(values), jax.random.key(seed)))
    known = np.sort(fitness[~np.isnan(fitness)])
    for child in np.flatnonzero(parents != np.arange(8)):
        assert fitness[child] < fitness[parents[child]] >= known[-max(1, len(known) // 4)]
    if len(known) and known[0] < known[-max(1, len(known) // 4)]:
        assert (parents != np.arange(8)).any()


@pytest.mark.parametrize("sampler", ["sobol", "random"])
def test_draws_from_ranges(sampler):
    space = {"learning_rate": Range(1e-5, 1e-1, log=True), "gamma": [0.9, 0.99]}
    points, shape = points_of(space, 256, sampler, seed=0)
    assert shape == (2, 256)
    assert points == points_of(space, 256, sampler, 0)[0] != points_of(space, 256, sampler, 1)[0]
    shares = (np.log10([point["learning_rate"] for point in points[:256]]) + 5) / 4
    assert stats.kstest(shares, "uniform").statistic < {"sobol": 0.005, "random": 0.1}[sampler]


def test_a_diverged_seed_never_wins():
    rows = rank([{}] * 3, np.array([[np.nan, np.nan], [100, np.nan], [-5, -7]]))
    assert [row["point"] for row in rows] == [2, 1, 0]


def test_text_in_a_table_is_no_formula():
    assert csv_text(["a", "b"], [{"a": "=1+1", "b": -2.5}]) == "a,b\n'=1+1,-2.5\n"


@pytest.mark.simulator("optuna")
def test_the_optuna_example_tells_each_trial_its_own_score():
    search = runpy.run_path(str(ROOT / "examples" / "optuna_search.py"))["search"]
    env = looping(Matching())
    study = search(SHORT, env, batches=2, trials_per_batch=3)
    assert len({trial.value for trial in study.trials}) == 6
    alone = sweep(SHORT, env, [study.best_params] * 3, 2, **QUIET)
    assert alone.scores[0].mean() == pytest.approx(study.best_value)


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3"])
def test_a_stored_sweep_gives_its_results_again(name, tmp_path):
    stored = TESTS / "stored_sweeps" / name
    folder = shutil.copytree(stored, tmp_path / "sweep", ignore=shutil.ignore_patterns("*.csv"))
    flags = "--vary learning_rate=0,1e-2 --confirm-seeds 0 --eval-episodes 4 --resume"  # the rest is stored
    assert main(["sweep", *flags.split(), "--out", str(folder)]) == 0
    assert read_csv(folder / "members.csv") == read_csv(stored / "members.csv")
    assert [path.name for path in (folder / "waves" / "0").iterdir()] == ["2049"]


@pytest.mark.parametrize(
    ("members", "most", "size"), [(9, 3, 3), (17, 17, 16), (17, None, 32), (40, 39, 32), (5, 9, 5)]
)
def test_filling_the_devices_never_passes_max_members(members, most, size, monkeypatch):
    monkeypatch.setattr(jax, "local_device_count", lambda: 16)
    group = [waves.Member(0, {}, 0, SHORT, fenv.make("CartPole-v1"), None)] * members
    assert waves.wave_size(group, most, may_pad=True) == size


class StumblesOnce(PPO):
    def update(self, env, state):
        state, metrics = super().update(env, state)
        return state, metrics | {"nonfinite_gradients": (state.update_count == 2).astype(jnp.int32)}


def test_pbt_leaves_zero_waits_for_episodes_and_forgives_a_dropped_step():
    ppo = StumblesOnce(total_steps=256, num_envs=2, num_steps=8, num_epochs=1, num_minibatches=1, hidden_sizes=(2,))
    space = [{"entropy_coef": value, "gamma": 1 - value} for value in (0, 0, 0, 0, 0, 0.2)]
    result = sweep(ppo, fenv.make("Pendulum-v1", max_episode_steps=24), space, 1, pbt_every=32, **QUIET)
    assert np.isfinite(result.scores).all()
    first = next(row for row in result.lineage if row["parent"] != 5)
    assert first["entropy_coef"] in (0.008, 0.0125) and first["gamma"] in (0.992, 0.9875)


def test_a_point_that_reads_an_image_gets_a_cnn_although_the_base_reads_none(monkeypatch):
    def stop(stage, _):
        raise LookupError(stage.members[0].agent.image_keys)

    env = looping(Everything())
    monkeypatch.setattr("fenv_agents.sweeps.stages.Stage.loop", stop)
    with pytest.raises(LookupError, match="sensors/camera"):
        sweep(PPO(actor_keys="level"), env, {"actor_keys": [("sensors",)]})
