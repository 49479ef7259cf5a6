"""A resumed sweep is the sweep that was asked for, and Python and the command line ask alike."""

import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import pytest
from agent_toys import QUIET, Drift, contents
from paths import TESTS
from toys import Counter, CounterSimulator, bridged_counter

import fenv
from fenv_agents import Distillation, Range, fit, load_env, load_sweep, preset, sweep
from fenv_agents.cli import main
from fenv_agents.storage import identity, runs
from fenv_agents.sweeps.stages import Stage

pytestmark = pytest.mark.slow

RATES = {"rate": [0, 1]}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def bandit(sign=1, default=2.0):
    """The class as a notebook's cell defines it, and its id."""

    class Bandit(fenv.Env):
        pay: float = default
        observation_space, action_space = fenv.spaces.Box(0, 1, (1,)), fenv.spaces.Discrete(2)

        def reset(self, key):
            return (), fenv.TimeStep.of(jnp.ones(1))

        def step(self, state, action):
            return (), fenv.TimeStep.of(jnp.ones(1), sign * self.pay * action, True)

    fenv.register("SweptBandit-v0", Bandit, replace=True)
    return "SweptBandit-v0"


def search(env, agent=None, space=RATES, **options):
    return sweep(agent or Drift(), env, space, 1, **QUIET | {"out": "sweep", "resume": True} | options)


def refused(message, *arguments, **options):
    before = contents(Path("sweep"))
    with pytest.raises(ValueError, match=f"Cannot resume sweep: .*{message}"):
        search(*arguments, **options)
    assert contents(Path("sweep")) == before


def test_an_edited_reward_default_or_loss_never_shows_the_old_result():
    def drifting(sign):
        class Mine(Drift):
            def update(self, env, state):
                after, metrics = super().update(env, state)
                return after.replace(weights=sign * after.weights), metrics

        return Mine()

    assert search(bandit(), drifting(1)).best_score == 2
    refused("the env's reward changed", bandit(sign=-1), drifting(1))
    refused("env.Bandit.pay was 2.0, and is now 6.0", bandit(default=6.0), drifting(1))
    refused("the agent's update changed", bandit(), drifting(-1))
    refused("points was", bandit(), drifting(1), {"rate": [0, 2]})
    assert search(fenv.make(bandit()), drifting(1)).best_score == 2


def test_without_a_folder_an_edited_env_gets_its_own():
    first, edited, again = (search(fenv.make(bandit(sign)), space={}, out=True) for sign in (1, -1, 1))
    assert (first.best_score, edited.best_score) == (2, -2)
    assert first.folder == again.folder != edited.folder


def test_after_an_upgrade_it_resumes_unless_its_scores_show_an_edit(monkeypatch):
    search(bandit(), eval_episodes=8, confirm_seeds=0)
    monkeypatch.setattr(identity, "_own_source", lambda: "a newer fenv")
    refused("the score of its policy was 2.0, and is now -2.0", bandit(sign=-1), eval_episodes=8)
    assert search(bandit(), eval_episodes=8).best_score == 2


def test_a_simulators_reward_is_checked_where_only_a_trained_policy_goes():
    def paying(prize):
        Path("prize").write_text(str(prize))  # a file, which no digest of the code holds

        class Late(CounterSimulator):
            def step(self, action):
                obs, reward, terminated, *rest = super().step(action)
                return obs, reward + int(Path("prize").read_text()) * terminated, terminated, *rest

        return Late

    with bridged_counter(4, kind=paying(100), ends_at=40) as (env, _):
        assert search(env, eval_episodes=8).best_score == search(env, eval_episodes=8).best_score == 140
    with bridged_counter(4, kind=paying(-100), ends_at=40) as (env, _):
        refused("the score of its policy was 140.0, and is now -60.0", env, eval_episodes=8)


def test_every_condition_of_a_wave_is_checked_and_not_only_the_best(monkeypatch):
    def paying(least):
        class Floored(type(fenv.make(bandit()).unwrapped)):
            def step(self, state, action):
                return (), fenv.TimeStep.of(jnp.ones(1), jnp.maximum(self.pay, least) * action, True)

        return fenv.wrappers.AutoReset(Floored())

    words = {"space": {"env.pay": [5.0, 1.0]}, "eval_episodes": 8}
    search(paying(0), **words)
    monkeypatch.setattr(identity, "_own_source", lambda: "a newer fenv")
    refused("the score of its policy was 1.0, and is now 3.0", paying(3), **words)


def test_a_member_of_a_sweep_without_a_folder_is_saved_with_its_env_options():
    def saved(name, **options):
        return runs.read(search(bandit(), space={}, out=None, resume=False, env_options=options).save_run(0, name))

    assert saved("plain", frame_skip=2).env_options == {"frame_skip": 2}
    assert saved("no JSON", pay=jnp.float32(3)).env_id == ""


def test_each_members_run_has_its_own_envs_values_and_trains_further():
    result = search(bandit(), space={"env.pay": [3, 5]})
    folder = result.save_run(1, "member")
    assert runs.read(folder).env_identity.values["Bandit.pay"] == load_env(folder).pay == 5
    with pytest.warns(UserWarning, match="holds no envs"):
        assert fit(Drift(total_steps=96), out=folder, resume=True, **QUIET).summary["eval_return_mean"] == 5
    with pytest.raises(ValueError, match="the env's reward changed"):
        fit(Drift(total_steps=128), bandit(sign=-1), folder, resume=True, **QUIET)
    for either in (result, load_sweep("sweep")):
        with pytest.raises(TypeError, match="Unexpected keyword 'determinstic'"):
            either.policy_of(0, determinstic=False)


def test_another_teacher_is_refused_and_one_that_has_moved_is_not_needed():
    for name, stored in {"teacher": "format-3", "other": "format-2"}.items():
        shutil.copytree(TESTS / "stored_runs" / stored, name)
    tiny = {"total_steps": 16, "num_envs": 2, "num_steps": 8, "hidden_sizes": (2,), "num_minibatches": 1}
    first = search("CartPole-v1", Distillation, {}, settings=tiny | {"teacher": "teacher"})
    refused(
        "teacher was .*teacher', and is now .*other", "CartPole-v1", Distillation, {}, settings={"teacher": "other"}
    )
    shutil.rmtree("teacher")
    assert search("CartPole-v1", Distillation, {}).scores == first.scores


class Planned(Exception):
    pass


def planned(monkeypatch, call):
    """The sweep.json that `call` writes. It stops before training."""

    def stop(stage, folder, *_):
        raise Planned(folder)

    monkeypatch.setattr(Stage, "train", stop)
    with pytest.raises(Planned) as stopped:
        call()
    return json.loads((stopped.value.args[0] / "sweep.json").read_text())


def test_python_and_the_command_plan_the_same_sweep_and_compared_agents_train_as_long(monkeypatch):
    flags = "Pendulum-v1 --vary agent=ppo,sac --hidden-sizes 4 --tau 0.1 --env-option gravity=5 --out command"
    command = planned(monkeypatch, lambda: main(["sweep", *flags.split()]))
    words = {"settings": {"hidden_sizes": [4], "tau": 0.1}, "env_options": {"gravity": 5}, "out": "python"}
    assert planned(monkeypatch, lambda: sweep(preset, "Pendulum-v1", {"agent": ["ppo", "sac"]}, **words)) == command
    steps = [preset("Pendulum-v1", agent=name)[0].total_steps for name in ("ppo", "sac")]
    assert [run["settings"]["total_steps"] for run in command["runs"]] == [steps[0]] * 2 != steps
    with pytest.raises(TypeError, match="no setting 'taux'"):
        sweep(None, "Pendulum-v1", {"agent": ["ppo", "sac"]}, settings={"taux": 0.1})


def test_draws_for_a_count_are_rounded(monkeypatch):
    space = {"num_steps": Range(1, 2), "rate": Range(1, 2)}
    points = planned(monkeypatch, lambda: search(bandit(), space=space, samples=4))["points"]
    assert {point["num_steps"] for point in points} == {1, 2}
    assert len({point["rate"] for point in points}) == 4


@pytest.mark.parametrize("name", ["agent", "device", "env", "preset", "seed"])
def test_an_env_option_may_have_any_name(name, monkeypatch):
    made = []
    fenv.register("Named-v0", lambda **options: made.append(options) or Counter(ends_at=2), replace=True)
    flags = f"Named-v0 --agent agent_toys:Drift --env-option {name}=panda --vary rate=0,1"
    assert planned(monkeypatch, lambda: main(["sweep", *flags.split()]))["runs"][0]["env_options"] == {name: "panda"}
    assert made == [{name: "panda"}]
