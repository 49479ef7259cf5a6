"""`fenv compare` groups runs by what they really are."""

import csv
import errno
import itertools
import json
import shutil

import pytest
from agent_toys import QUIET, Drift
from stored import STORED, edit_config
from toys import Counter, looping

import fenv
from fenv_agents import comparison, fit, sweep
from fenv_agents.cli import main
from fenv_agents.storage import files, identity


def read_csv(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def copy_of_run(folder, score, seed, **changes):
    shutil.copytree(STORED / "format-3", folder, ignore=shutil.ignore_patterns("best", "checkpoints"))
    config = json.loads((folder / "config.json").read_text())
    edit_config(folder, seed=seed, **changes | {"settings": config["settings"] | changes.get("settings", {})})
    (folder / "summary.json").write_text(json.dumps({"eval_return_mean": score}))
    return folder


@pytest.mark.draws
def test_compare_groups_seeds_labels_by_what_differs_and_counts_the_diverged(tmp_path, capsys):
    for seed, score in enumerate([0, 10, 20, 1000]):
        copy_of_run(tmp_path / "runs" / f"a{seed}", score, seed, agent="=evil:$A$")
        copy_of_run(tmp_path / "runs" / f"b{seed}", 2 * score, seed, agent="=evil:$A$", settings={"gamma": 0.5})
    (copy_of_run(tmp_path / "c", 0, 9, agent="=evil:$A$", metadata={"diverged": True}) / "summary.json").unlink()
    assert main(["compare", str(tmp_path / "runs"), str(tmp_path / "c"), "--out", str(tmp_path / "out")]) == 0
    assert "A 95% interval needs 8 seeds" in capsys.readouterr().out
    table = [
        [row[name] for name in ("group", "iqm", "seeds", "diverged")]
        for row in read_csv(tmp_path / "out" / "table.csv")
    ]
    assert table == [["'=evil:$A$, gamma=0.5", "30", "4", "0"], ["'=evil:$A$, gamma=0.98", "15", "5", "1"]]
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "curves.csv",
        "curves.png",
        "table.csv",
        "table.png",
    }


@pytest.mark.parametrize(
    ("changes", "seeds"),
    [
        ({"env_options": {"gravity": 5.0}}, ["2"]),
        ({"settings": {"gamma": 0.98 + 1e-9}}, ["1", "1"]),
        ({"reporting": {"eval_env": "gymnax/CartPole-v1"}}, ["1", "1"]),
        ({"metadata": {"policies": {"teacher": "another"}}}, ["1", "1"]),
        ({"metadata": {"code_fingerprint": 7}}, ["1", "1"]),
    ],
)
def test_compare_pools_runs_only_if_nothing_but_the_seed_differs(changes, seeds, tmp_path):
    same = {"env_options": {"gravity": 5}, "metadata": {"code_fingerprint": 6}}
    first, second = copy_of_run(tmp_path / "a", 1, 0, **same), copy_of_run(tmp_path / "b", 1, 1, **same | changes)
    settings = json.loads((first / "config.json").read_text())["settings"]
    edit_config(first, settings={name: x for name, x in settings.items() if name != "reward_scale"})  # as before it
    assert main(["compare", str(first), str(second), "--out", str(tmp_path / "out")]) == 0
    assert [row["seeds"] for row in read_csv(tmp_path / "out" / "table.csv")] == seeds


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env_id": "Acrobot-v1"}, "different envs"),
        ({}, "same settings and seed"),
        (None, "has no checkpoint"),
        (0, "is no run"),
    ],
)
def test_folders_that_cannot_be_compared_are_refused(changes, message, tmp_path, capsys):
    first, second = copy_of_run(tmp_path / "a", 1, 0), copy_of_run(tmp_path / "b", 1, 0, **changes or {})
    if not isinstance(changes, dict):
        (second / ("summary.json" if changes is None else "config.json")).unlink()
    assert main(["compare", str(first), str(second), "--out", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_seed_that_lost_its_metrics_is_refused_and_one_that_never_trained_is_left_out(tmp_path):
    copy_of_run(tmp_path / "a", 1, 0)
    (copy_of_run(tmp_path / "b", 1, 1) / "metrics.csv").unlink()
    with pytest.raises(ValueError, match="has lost its metrics"):
        comparison.read_results(tmp_path)
    (tmp_path / "b/summary.json").unlink()
    with pytest.warns(UserWarning, match="has not trained yet"):
        assert len(comparison.read_results(tmp_path)) == 1


def groups_in(folder):
    groups = comparison._groups(comparison.read_results(folder))
    return {name: [entry.scores["eval_return_mean"] for entry in entries] for name, entries in groups.items()}


def test_hand_built_envs_are_told_apart_by_their_values_and_their_code(tmp_path):
    def paying(factor):
        class Mine(Counter):
            def step(self, count, action):
                return self._report(count + 1, factor * self.pay)

        return Mine()

    first, edited = paying(1), paying(-1)
    for seed, env in enumerate([looping(first, 5), looping(first, 2), looping(edited, 5), looping(first, 5)]):
        fit(Drift(), env, tmp_path / str(seed), seed=seed, **QUIET)
    assert groups_in(tmp_path) == {
        ("Mine, TimeLimit.max_episode_steps=5, the env's reward=version 1", "agent_toys:Drift"): [5, 5],
        ("Mine, TimeLimit.max_episode_steps=5, the env's reward=version 2", "agent_toys:Drift"): [-5],
        ("Mine, TimeLimit.max_episode_steps=2", "agent_toys:Drift"): [2],
    }


@pytest.mark.simulator("gymnasium")
def test_two_hand_built_gymnasium_tasks_are_two_groups(tmp_path):
    import gymnasium

    for seed, name in enumerate(["CartPole-v1", "CartPole-v0"]):
        with fenv.from_gymnasium(lambda name=name: gymnasium.make(gymnasium.spec(name)), 2) as env:
            fit(Drift(), env, tmp_path / name, seed=seed, **QUIET)
    assert len({task for task, _ in groups_in(tmp_path)}) == 2


def test_a_curriculum_a_loss_and_a_change_on_resuming_each_make_a_group(tmp_path):
    def drifting(sign):
        class Mine(Drift):
            def update(self, env, state):
                after, metrics = super().update(env, state)
                return after.replace(weights=sign * after.weights), metrics

        return Mine

    def harder(env, row):
        return env

    def train(agent, seed, **options):
        fit(agent, looping(Counter(), 4), tmp_path / str(seed), seed=seed, resume=True, **QUIET | options)

    mine = drifting(1)
    train(mine(), 0)
    train(mine(), 1)
    train(mine(), 2, curriculum=harder)
    train(drifting(-1)(), 3)
    train(mine(total_steps=32, rate=5), 4)
    train(mine(), 4)
    labels = {name.partition(", ")[2]: len(scores) for (_, name), scores in groups_in(tmp_path).items()}
    assert sum("at the last level of=harder" in task for task, _ in groups_in(tmp_path)) == 1
    assert labels == {
        "the agent's update=version 1": 2,
        "curriculum=harder": 1,
        "the agent's update=version 2": 1,
        "total_steps at first=32, rate until step 32=5": 1,
    }


def test_the_work_grows_with_the_points_and_not_with_their_pairs(tmp_path, monkeypatch):
    result = sweep(Drift(), looping(Counter(), 4), {"env.pay": [1, 2]}, 1, out=tmp_path, **QUIET)
    first, calls, key = comparison.read_results(tmp_path)[0], [], comparison._key
    monkeypatch.setattr(comparison, "_key", lambda *facts: calls.append(1) or key(*facts))
    monkeypatch.setattr(type(first.config), "task_differences", lambda *_: calls.append(1) or {})

    def work(count):
        env, runs = looping(Counter(), 4), [result.run_of(0)._replace(settings={"rate": n}) for n in range(count)]
        values = [identity.values_of(env.replace(pay=2 + n)) for n in range(count)]
        runs += [first.config._replace(env_identity=first.config.env_identity.with_values(one)) for one in values]
        calls.clear()
        assert len(comparison._groups([first._replace(config=run) for run in runs])) == 2 * count
        return len(calls)

    assert work(200) <= 4.1 * work(50)


def test_a_full_disk_is_one_line_and_the_command_runs_again(tmp_path, monkeypatch, capsys):
    def full_at_the_second_file(_):
        if next(calls):
            raise OSError(errno.ENOSPC, "No space left on device")

    calls, command = (
        itertools.count(),
        ["compare", str(copy_of_run(tmp_path / "a", 1, 0)), "--out", str(tmp_path / "out")],
    )
    with monkeypatch.context() as patch:
        patch.setattr(files.os, "fsync", full_at_the_second_file)
        assert main(command) == 1
    assert (
        capsys.readouterr().err == f"error: Cannot write {tmp_path}/out: No space left on device. Nothing was kept.\n"
    )
    assert main(command) == 0
