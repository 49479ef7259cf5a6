"""A resumed or evaluated run is the run that was asked for, or is refused."""

import functools
import json
import shutil
import types
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import QUIET, Drift, contents
from toys import Counter, CounterSimulator, looping

import fenv
from fenv_agents import Distillation, fit, load_env, load_policy, preset, setting, sweep
from fenv_agents.cli import main
from fenv_agents.presets import preset_for
from fenv_agents.storage import checkpoints, envs, identity, runs
from fenv_agents.storage.metrics import read_rows
from fenv_agents.training import merging
from fenv_agents.training.scoring import score, within_bounds

pytestmark = pytest.mark.slow

AGENT = Drift()
TINY = {"total_steps": 32, "num_envs": 2, "num_steps": 8, "num_epochs": 1, "num_minibatches": 1, "hidden_sizes": (2,)}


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

    fenv.register("Bandit-v0", Bandit, replace=True)
    return "Bandit-v0"


def train(env, agent=AGENT, out="run", **options):
    return fit(agent, env, out, resume=True, **QUIET | options)


def refused(message, *arguments, **options):
    before = contents(Path("run"))
    with pytest.raises(ValueError, match=f"Cannot resume run: .*{message}.*new folder"):
        train(*arguments, **options)
    assert contents(Path("run")) == before


def evaluated(capsys, *flags):
    assert main(["eval", "run", "--agent", "agent_toys:Drift", "--episodes", "2", *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("made", [lambda name: name, fenv.make], ids=["id", "by hand"])
def test_an_edited_reward_or_default_is_refused_and_the_same_code_goes_on(made):
    train(made(bandit()))
    longer = AGENT.replace(total_steps=96)
    refused("the env's reward changed", made(bandit(sign=-1)))
    refused("the env's reward changed", made(bandit(sign=-1)), longer)
    refused("env.Bandit.pay was 2.0, and is now 6.0", made(bandit(default=6.0)), longer)
    assert train(made(bandit()), longer).summary["env_steps"] == 96


def test_an_edit_is_noticed_beside_a_change_that_is_allowed():
    train(bandit())
    longer, options = AGENT.replace(total_steps=96), {"env_options": {"pay": 3, "frame_skip": 2}}
    refused("the env's reward changed", bandit(sign=-1), longer, **options)
    assert train(bandit(default=6.0), longer, **options).summary["eval_return_mean"] == 3


def test_an_edited_update_is_refused():
    def drifting(sign):
        class Mine(Drift):
            def update(self, env, state):
                after, metrics = super().update(env, state)
                return after.replace(weights=sign * after.weights * self.progress(env, state)), metrics

        return Mine

    train(env := bandit(), drifting(1)())
    refused("the agent's update changed", env, drifting(-1)(total_steps=96))
    assert train(env, drifting(1)(total_steps=96)).summary["env_steps"] == 96


def test_an_edited_global_is_trained_on_though_jax_has_compiled_the_class():
    class Global(Counter):
        factor = 1

        def step(self, count, action):
            count, timestep = super().step(count, action)
            return count, timestep.replace(reward=self.factor * timestep.reward)

    assert train(looping(Global(), 4), out=None).summary["eval_return_mean"] == 4
    Global.factor = -1
    assert train(looping(Global(), 4), out=None).summary["eval_return_mean"] == -4


def test_after_an_upgrade_a_run_resumes_unless_its_score_shows_an_edit(monkeypatch):
    train(bandit(), eval_episodes=8)
    monkeypatch.setattr(identity, "_own_source", lambda: "a newer fenv")
    refused("the score of its policy was 2.0, and is now -2.0", bandit(sign=-1), eval_episodes=8)
    assert train(bandit(), AGENT.replace(total_steps=96), eval_episodes=8).summary["env_steps"] == 96


def test_a_default_of_fenvs_own_that_an_upgrade_changes_keeps_the_runs_value(monkeypatch):
    before = train("CartPole-v1", env_options={"max_episode_steps": 5}).folder
    config = json.loads((before / "config.json").read_text())
    (before / "config.json").write_text(json.dumps(config | {"env_options": {}}))  # as if 5 had been the default
    monkeypatch.setattr(identity, "_own_source", lambda: "a newer fenv")
    assert train("CartPole-v1", AGENT.replace(total_steps=96)).summary["eval_length_mean"] == 5


@pytest.mark.filterwarnings("default:Since run was trained")
def test_a_run_is_evaluated_with_its_own_values_and_changed_code_is_named(capsys):
    train(bandit())
    bandit(default=6.0)
    assert evaluated(capsys)["eval_return_mean"] == load_env("run").pay == 2
    assert evaluated(capsys, "--env-option", "max_episode_steps=3")["eval_return_mean"] == 2
    assert evaluated(capsys, "--env-option", "pay=6")["eval_return_mean"] == 6
    bandit(sign=-1)
    with pytest.warns(UserWarning, match="these have changed: the env's reward"):
        load_env("run")
    assert evaluated(capsys)["changed"] == ["the env's reward"]


def test_a_finished_run_refuses_what_it_would_not_train_with():
    train(env := bandit())
    refused("no more, but rate was 1.0, and is now 2.0", env, AGENT.replace(rate=2.0))
    refused("no more, but total_steps was 64, and is now 32", env, AGENT.replace(total_steps=32))
    refused("no more, but env_options", env, env_options={"pay": 1})
    refused("no more, but curriculum", env, curriculum=lambda env, row: env)
    assert train(env, eval_episodes=3).summary["eval_episodes"] == 3


def test_the_users_metadata_is_only_kept():
    mine = {"init_from": "nowhere", "curriculum": True, "diverged": True, "preset": 3}
    train(env := bandit(), metadata=mine)
    run = runs.read(train(env, AGENT.replace(total_steps=96)).folder)
    assert (run.metadata, run.diverged, run.curriculum, run.init_from) == (mine, False, None, None)


def simulator(pay=1.0, **options):
    class Paying(CounterSimulator):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, pay * reward, *rest

    return fenv.bridge.from_simulator(lambda num_envs: Paying(num_envs, **options), 2)


@pytest.mark.filterwarnings("ignore:A simulator cannot be stored")
def test_a_second_simulator_with_the_same_spaces_gets_its_own_folder():
    def run(pay):
        with simulator(pay, ends_at=4) as env:
            result = train(env, out=None)
        return result.folder.name, result.summary["eval_return_mean"]

    assert [run(1), run(-1), run(1)] == [("BridgedEnv-seed0", 4), ("BridgedEnv-seed0-2", -4), ("BridgedEnv-seed0", 4)]


def test_an_edit_of_a_simulators_code_is_refused_beside_an_upgrade(monkeypatch):
    fenv.register("Edited-v0", lambda num_envs: simulator(1.0, ends_at=5), replace=True)
    train("Edited-v0")
    fenv.register("Edited-v0", lambda num_envs: simulator(-1.0, ends_at=5), replace=True)
    monkeypatch.setattr(identity, "_own_source", lambda: "another release")
    refused("the simulator's code changed", "Edited-v0")


@pytest.mark.filterwarnings("ignore:A simulator cannot be stored")
def test_an_edit_of_a_simulator_beyond_its_first_steps_shows_in_the_score():
    def simulator(ends_at):
        Path("length").write_text(str(ends_at))
        return fenv.bridge.from_simulator(Reading, 2)

    class Reading(CounterSimulator):
        def __init__(self, num_envs):
            super().__init__(num_envs)
            self.set_length()

        def set_length(self):
            self.ends_at = int(Path("length").read_text())

    with simulator(ends_at=50) as env:
        train(env, eval_episodes=8)
    with simulator(ends_at=60) as env:
        refused("the score of its policy was 50.0, and is now 60.0", env, eval_episodes=8)
    with simulator(ends_at=50) as env:
        assert train(env, AGENT.replace(total_steps=96), eval_episodes=8).summary["env_steps"] == 96


@pytest.mark.parametrize("is_named", [True, False])
def test_evaluating_leaves_a_simulators_training_episodes_whole(is_named):
    fenv.register("Long-v0", lambda num_envs: simulator(ends_at=30), replace=True)
    with simulator(ends_at=30) as env:
        rows = read_rows(train("Long-v0" if is_named else env, eval_every=16).folder)
    assert [row["episodes"] for row in rows] == [0, 0, 0, 2]
    assert [row["eval_length_mean"] for row in rows] == [rows[-1]["episode_length"]] * 4 == [30] * 4


def test_the_second_simulator_follows_a_curriculum():
    def longer(env, row):
        env.set_attr("ends_at", env.get_attr("ends_at")[0] + 1)

    fenv.register("Short-v0", lambda num_envs: simulator(ends_at=1), replace=True)
    run = train("Short-v0", eval_every=16, curriculum=longer, curriculum_every=16)
    assert [row["eval_length_mean"] for row in read_rows(run.folder)] == [1, 2, 3, 4]
    with pytest.raises(ValueError, match=r"last level.*--env Short-v0"):
        load_env("run")
    with load_env("run", "Short-v0") as env:
        assert env.get_attr("ends_at")[0] == 1


@pytest.mark.simulator("gymnasium")
def test_two_gymnasium_tasks_that_differ_only_in_their_time_limit_are_two_runs():
    import gymnasium

    def run(limit):
        with fenv.from_gymnasium(lambda: gymnasium.make("CartPole-v1", max_episode_steps=limit), 2) as env:
            return runs.read(train(env, out=None).folder)

    assert "env.simulator.time_limits" in run(500).task_differences(run(200))


def test_a_policy_that_is_loaded_with_edited_code_says_so():
    class Flipped(Drift):
        def policy(self, state, deterministic=True):
            return fenv.as_policy(lambda key, obs: (obs @ state.weights < 0).astype(jnp.int32))

    train(bandit())
    load_policy("run", agent=Drift)
    with pytest.warns(UserWarning, match="the policy changed"):
        load_policy("run", agent=Flipped)


def test_the_best_policy_and_fenv_eval_are_at_the_curriculums_level():
    class Rising(Counter):
        """It pays the action that matches its level. Drift's policy moves from 0 to 1 with its second update."""

        level: float = 0.0
        action_space = fenv.spaces.Discrete(2)

        def step(self, count, action):
            return count, fenv.TimeStep.of(jnp.ones(1), (2 - self.level) * (action == self.level), True)

        def reset(self, key):
            return jnp.int32(0), fenv.TimeStep.of(jnp.ones(1))

    class Late(Drift):
        def policy(self, state, deterministic=True):
            return super().policy(state.replace(weights=state.weights - 1.5))

    fenv.register("Rising-v0", Rising, replace=True)
    options = {"curriculum": lambda env, row: env.replace(level=1.0), "curriculum_every": 16, "eval_every": 16}
    assert train("Rising-v0", Late(), **options).summary["eval_return_mean"] == 1
    assert load_env("run").level == 1
    assert load_policy("run", best=True, agent=Late)((), None, jnp.ones(1))[1] == 1
    assert checkpoints.newest(Path("run/best")).arrays["score"] == 1


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teachers")
    return [fit("ppo", "CartPole-v1", folder / str(seed), settings=TINY, seed=seed, **QUIET).folder for seed in (0, 1)]


def test_another_teacher_is_refused_and_a_moved_one_is_not_needed(teachers, capsys):
    def distil(teacher, steps):
        flags = ["--teacher", str(teacher)] if teacher else []
        return main(["train", "--out", "run", "--resume", "--total-steps", str(steps), *flags])

    fit("distill", "CartPole-v1", "run", settings=TINY | {"teacher": shutil.copytree(teachers[0], "first")}, **QUIET)
    assert distil(teachers[1], 48) == 1
    assert "teacher was" in capsys.readouterr().err
    refused("teacher was", "CartPole-v1", Distillation(**TINY | {"total_steps": 48}, teacher=load_policy(teachers[1])))
    shutil.move("first", "moved")
    assert (distil("first", 48), distil(None, 48), distil("moved", 64)) == (0, 0, 0)
    assert (runs.read(Path("run")).teachers["teacher"]["run"][-5:], len(read_rows(Path("run")))) == ("moved", 4)


def test_another_run_to_start_from_is_refused(teachers):
    train("CartPole-v1", "ppo", settings=TINY, init_from=shutil.copytree(teachers[0], "first"))
    refused("init_from was", "CartPole-v1", "ppo", init_from=teachers[1])
    shutil.move("first", "moved")
    assert train("CartPole-v1", "ppo", settings={"total_steps": 48}, init_from="first").summary["env_steps"] == 48


def test_python_and_the_command_line_give_the_same_run_for_the_same_words(teachers):
    flags = "--total-steps 32 --num-envs 2 --num-steps 8 --num-epochs 1 --num-minibatches 1 --hidden-sizes 2"
    flags += " --env-option gravity=5 --seed 3 --eval-every 16 --eval-episodes 2 --checkpoint-seconds 9"
    words = {"env_options": {"gravity": 5}, "seed": 3, "eval_every": 16, "checkpoint_seconds": 9}
    assert main(["train", "CartPole-v1", "--out", "typed", *flags.split()]) == 0
    fit("ppo", "CartPole-v1", "called", settings=TINY, **words, **QUIET)
    assert main(["train", "--out", "typed", "--resume", "--total-steps", "64"]) == 0
    fit(out="called", resume=True, settings={"total_steps": 64}, progress=False)
    typed, called = (Path(name) for name in ("typed", "called"))
    assert runs.read(typed).config() == runs.read(called).config()
    assert (runs.read(called).settings["gamma"], runs.read(called).env_options) == (0.98, {"gravity": 5})
    np.testing.assert_equal(*(checkpoints.newest(folder / "checkpoints").arrays for folder in (typed, called)))


@pytest.mark.parametrize("keyword", ["checkpoint", "bset", "gamma", "actor_encoder"])
def test_an_unknown_keyword_is_an_error(teachers, keyword):
    with pytest.raises(TypeError, match=f"Unexpected keyword '{keyword}'"):
        load_policy(teachers[0], **{keyword: True})
    with pytest.raises(TypeError, match="Did you mean 'gamma'"):
        fit("ppo", "CartPole-v1", settings={"gama": 0.9})
    with pytest.raises(TypeError, match="no setting 'agnet'"):
        preset("CartPole-v1", agnet="sac")


def costing(cost):
    class Costing(Counter):
        def _report(self, count, reward):
            count, timestep = super()._report(count, reward)
            return count, timestep.replace(info={"log": {"cost": cost * timestep.reward}})

    return looping(Costing(), 4)


class Thrifty(Drift):
    def update(self, env, state):
        state, costs, metrics = self.collect(env, state, self.policy(state), lambda step: step.info["log"]["cost"])
        return state.replace(weights=state.weights + costs.mean() * env.unwrapped.pay * env.max_episode_steps), metrics


def test_an_agent_may_read_its_envs_log_and_fields():
    train(costing(2), Thrifty())
    refused("the agent's update changed", costing(3), Thrifty(total_steps=96))
    assert train(costing(2), Thrifty(total_steps=96)).state.weights == 6 * 2 * 4


def test_an_edited_curriculum_is_refused_and_its_own_state_is_no_edit():
    def paying(env, row, to, calls):
        calls.append(row["env_steps"])
        return env.replace(pay=to)

    env, kept = bandit(), functools.partial(paying, to=3.0, calls=[])
    assert [train(env, curriculum=kept).summary["eval_return_mean"] for _ in range(2)] == [3, 3]
    refused("curriculum was", env, curriculum=functools.partial(paying, to=7.0, calls=[]))
    refused("curriculum was", env, curriculum=kept, curriculum_every=32)
    lambdas = (lambda env, row: env.replace(pay=3.0), lambda env, row: env.replace(pay=7.0))
    assert [train(env, out=None, curriculum=one).summary["eval_return_mean"] for one in lambdas] == [3, 7]


def test_a_level_that_fits_no_field_is_refused():
    train(env := bandit(), curriculum=lambda env, row: env.replace(pay=3.0))
    with pytest.raises(ValueError, match=r"holds the level curriculum.env.pay, but the env has no such field"):
        envs.at_level(looping(fenv.make(env).unwrapped), checkpoints.newest(Path("run/checkpoints")))


@pytest.mark.filterwarnings("ignore:A simulator cannot be stored")
def test_a_simulator_that_a_curriculum_has_changed_serves_only_that_run():
    def longer(env, row):
        env.set_attr("ends_at", env.get_attr("ends_at")[0] + 1)

    options = {"curriculum": longer, "curriculum_every": 16}
    with simulator(ends_at=1) as env:
        assert [train(env, **options).summary["eval_length_mean"] for _ in range(2)] == [4, 4]
        for start in (lambda: train(env, out="other", **options), lambda: sweep(AGENT, env, {"rate": [1]}, 1)):
            with pytest.raises(ValueError, match="Make a new simulator"):
                start()
    assert not Path("other").exists()


def test_an_edited_default_of_an_agent_is_refused_unless_the_run_had_another_value():
    def mine(default):
        class Mine(Drift):
            rate: float = setting(default)

        return Mine

    train(env := bandit(), mine(1.0))
    refused("rate was 1.0, and is now 2.0", env, mine(2.0))
    train(env, mine(1.0), "given", settings={"rate": 3.0})
    assert runs.read(train(env, mine(2.0), "given").folder).settings["rate"] == 3


@pytest.mark.parametrize("other", ["Pendulum-v1", "Nonsense-v9"])
def test_another_preset_is_refused(teachers, other):
    shutil.copytree(teachers[0], "run")
    with pytest.raises(ValueError, match=f"the preset was .*CartPole-v1.* and is now .*{other}"):
        train("CartPole-v1", "ppo", preset=other)
    assert train("CartPole-v1", "ppo", preset="CartPole-v1").summary["env_steps"] == 32


def test_a_guess_that_has_changed_since_is_the_same_preset():
    stored = types.SimpleNamespace(preset="a guess: the defaults of SAC")
    merging._check_preset(stored, "Pendulum-v1", preset_for("Pendulum-v1", "cpu", agent="sac"))
    with pytest.raises(ValueError, match="the preset was"):
        merging._check_preset(stored, "PushCube-v1", preset_for("maniskill/PushCube-v1", "cpu", agent="sac"))


def test_a_run_that_was_scored_in_a_hand_built_env_needs_one_again():
    other = fenv.make(env := bandit(), pay=5.0)
    train(env, eval_env=other)
    with pytest.raises(ValueError, match=r"built in Python.*as eval_env"):
        train(env)
    assert train(env, eval_env=other).summary["eval_return_mean"] == 5


def test_a_policy_keeps_within_the_bounds_of_the_env_that_it_is_scored_in():
    class Pushing(Counter):
        bound: float = fenv.static(default=4.0)
        action_space = property(lambda self: fenv.spaces.Box(-self.bound, self.bound, ()))

        def step(self, count, action):
            return self._report(count + 1, action)

    policy, trained_on = fenv.as_policy(lambda key, obs: jnp.float32(3)), Pushing()
    scores = [score(within_bounds(looping(Pushing(bound=bound), 1), trained_on), policy, 0, 2) for bound in (1.0, 9.0)]
    assert [one["eval_return_mean"] for one in scores] == [1, 3]
