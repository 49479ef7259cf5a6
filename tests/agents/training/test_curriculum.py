"""`fit(curriculum=)`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import QUIET, Drift
from toys import Counter, CounterSimulator, count_compilations, looping

import fenv
from fenv_agents import StopTraining, fit
from fenv_agents.storage import runs
from fenv_agents.storage.metrics import read_rows

pytestmark = pytest.mark.slow

AGENT = Drift(num_envs=4, num_steps=4, total_steps=8 * 16)
ENV = looping(Counter(), 4)


def stop_at(env_steps):
    def callback(row):
        if row["env_steps"] >= env_steps:
            raise StopTraining

    return callback


def column(run, name):
    return [row[name] for row in read_rows(run.folder)]


def doubling(env, row):
    assert (row["episodes"], row["episode_return"]) == (8, 4 * env.pay)
    return env.replace(pay=jnp.float32(2 * env.pay))  # an array, where the env had a Python float


def test_the_task_changes_without_compiling_and_a_resumed_run_goes_on_at_its_level(tmp_path):
    options = {"curriculum": doubling, "curriculum_every": 32, **QUIET}
    jax.clear_caches()
    with count_compilations() as compiled:
        whole = fit(AGENT, ENV, tmp_path / "whole", **options)
    assert compiled.count("jit(advance)") == 1
    assert column(whole, "episode_return") == [4, 4, 8, 8, 16, 16, 32, 32]
    assert (column(whole, "curriculum/pay")[1:6:2], whole.summary["eval_return_mean"]) == ([2, 4, 8], 32)

    fit(AGENT, ENV, tmp_path / "broken", callback=stop_at(80), **options)  # between two of its calls
    with pytest.raises(ValueError, match="trained with a curriculum"):
        fit(AGENT, ENV, tmp_path / "broken", resume=True, **QUIET)
    resumed = fit(AGENT, ENV, tmp_path / "broken", resume=True, **options)
    assert column(resumed, "episode_return") == column(whole, "episode_return")
    assert jax.tree.all(jax.tree.map(np.array_equal, resumed.policy, whole.policy))


@pytest.mark.filterwarnings("ignore:A simulator cannot be stored")
def test_a_new_simulator_is_brought_back_to_its_level(tmp_path):
    def shortening(env, row):
        env.set_attr("ends_at", env.get_attr("ends_at")[0] // 2)

    def train(**options):
        with fenv.bridge.from_simulator(lambda n: CounterSimulator(n, ends_at=4), 4) as env:
            agent = AGENT.replace(total_steps=6 * 16)
            return fit(agent, env, tmp_path / "run", curriculum=shortening, curriculum_every=32, **QUIET, **options)

    assert train(callback=stop_at(48)).summary["env_steps"] < 96
    assert column(train(resume=True), "episode_length") == [4, 4, 2, 2, 1, 1]

    with fenv.bridge.from_simulator(lambda n: CounterSimulator(n, ends_at=64), 4) as env:  # as in a notebook
        for callback in (stop_at(48), None):
            options = {"curriculum": shortening, "curriculum_every": 32, "callback": callback, **QUIET}
            fit(AGENT, env, tmp_path / "same", resume=True, **options)
        assert env.get_attr("ends_at") == (64 // 2**3,)


def test_a_level_resumes_exactly_reaches_the_export_and_may_stop_the_run(tmp_path):
    class Described(Counter):
        def describe(self):
            return {"pay": self.pay}

    def rising(env, row):
        if env.pay > 1.25:
            raise StopTraining
        return env.replace(pay=env.pay + 0.1)

    for callback in (stop_at(32), None):
        options = {"curriculum": rising, "curriculum_every": 16, "callback": callback, **QUIET}
        run = fit(AGENT, looping(Described(), 4), tmp_path / "run", resume=True, **options)
    assert (run.summary["env_steps"], runs.read(run.folder).description()) == (64, {"pay": 1 + 0.1 + 0.1 + 0.1})


def test_an_env_with_another_describe_still_trains(tmp_path, monkeypatch):
    monkeypatch.setattr(Counter, "describe", lambda self, state: "a text", raising=False)
    with pytest.warns(UserWarning, match="will not describe this env"):
        assert fit(AGENT, ENV, tmp_path / "run", **QUIET).summary["eval_return_mean"] == 4


@pytest.mark.parametrize(
    ("curriculum", "message"),
    [
        (lambda env, row: None, "must return an env"),
        (lambda env, row: env.replace(default_batch=2), "would compile training again"),
        (lambda env, row: env.replace(pay=np.nan), "pay to nan"),
        (lambda env, row: env.replace(marked=1.5), "must stay int64"),
        (3, "must be a function"),
    ],
)
def test_mistakes_are_named(curriculum, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(AGENT, ENV, tmp_path / "run", curriculum=curriculum, **QUIET)
