"""An agent from outside fenv, and `check_agent`."""

import json
import shutil
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import PQN, QUIET, SMALL, Drift, Linear, Stop, assert_same_run, stop_at
from hypothesis import given
from hypothesis import strategies as st
from paths import ROOT
from toys import KEY, bridged_counter

import fenv
from fenv_agents import PPO, check_agent, export_onnx, fit, load_policy, preset, sweep
from fenv_agents.cli import main
from fenv_agents.settings import settings_of

pytestmark = pytest.mark.slow


def test_a_changed_default_keeps_the_rest_of_its_declaration():
    declared = settings_of(Drift)["num_steps"]
    assert (declared.default, declared.static, declared.help) == (8, True, "Steps of each env per update.")
    with pytest.raises(ValueError, match="rate is -1"):
        Drift(rate=-1)


def test_train_counts_env_steps():
    state, metrics = jax.jit(Drift.train)(Drift(), fenv.make("CartPole-v1"), KEY)
    assert (metrics["env_steps"].tolist(), state.weights.tolist()) == ([16, 32, 48, 64], [4] * 4)


def test_a_policy_that_is_no_actor_loads_once_its_agent_is_named(tmp_path):
    fit(Drift(rate=0.5), "CartPole-v1", tmp_path, eval_every=32, **QUIET)
    with pytest.raises(ValueError, match="may not choose what is imported"):
        load_policy(tmp_path)
    fit(Drift(80, rate=0.5), "CartPole-v1", tmp_path, resume=True, **QUIET)
    assert load_policy(tmp_path, agent=Drift).weights.tolist() == [2.5] * 4
    with pytest.raises(ValueError, match=r"agent was 'agent_toys:Drift', and is now '.*Faster'"):
        fit(type("Faster", (Drift,), {})(), "CartPole-v1", tmp_path, resume=True, **QUIET)


@pytest.mark.simulator("onnxruntime")
def test_a_policy_that_is_no_actor_exports(tmp_path):
    import onnxruntime

    export_onnx(Linear(jnp.array([1.0, -1])), tmp_path / "it.onnx", fenv.spaces.Box(-9, 9, (2,)))
    session = onnxruntime.InferenceSession(tmp_path / "it.onnx")
    assert session.run(None, {"obs": np.float32([[2, 1], [1, 2]])})[0].tolist() == [1, 0]


def test_weights_that_turn_to_nan_end_a_run_and_lose_a_member_its_score(tmp_path):
    class Unguarded(Drift):
        def update(self, env, state):
            state, metrics = super().update(env, state)
            return state.replace(weights=state.weights + 0 * self.rate), metrics

    with pytest.raises(FloatingPointError, match="By step 16"):
        fit(Unguarded(rate=np.inf), "CartPole-v1", tmp_path, **QUIET)
    result = sweep(Unguarded(), "CartPole-v1", {"rate": [1, np.inf]}, 1, **QUIET)
    assert np.isnan(result.scores[:, 0]).tolist() == [False, True]


@pytest.mark.parametrize("agent", [Drift(), PQN(num_envs=4, hidden_sizes=(4,)), SMALL], ids=["least", "pqn", "ppo"])
def test_sound_agents_pass(agent):
    check_agent(agent, fenv.make("CartPole-v1") if agent is SMALL else None)


def updating(change):
    return {"update": lambda self, env, state: change(self, state, *Drift.update(self, env, state))}


class Noisy(Linear):
    def __call__(self, carry, key, obs):
        return carry, jax.random.bernoulli(key).astype(jnp.int32)


class Wild(Linear):
    def __call__(self, carry, key, obs):
        return carry, jnp.int32(2)


FAULTS: dict[str, dict[str, Any]] = {
    "static=True": updating(lambda self, old, new, metrics: (new if self.rate > 0 else old, metrics)),
    "shapes and types": updating(lambda _, old, new, metrics: (new.replace(weights=new.weights[:2]), metrics)),
    "go on from the state that it returns": updating(lambda _, old, new, metrics: (old, metrics)),
    "include those of collect": updating(lambda _, old, new, metrics: (new, {})),
    "must be scalars": updating(lambda _, old, new, metrics: (new, metrics | {"weights": new.weights})),
    "never change the policy": updating(lambda _, old, new, metrics: (new.replace(weights=old.weights), metrics)),
    "became NaN": updating(lambda _, old, new, metrics: (new.replace(weights=new.weights * np.nan), metrics)),
    "depend on the key": {"policy": lambda self, state, deterministic=True: Noisy(state.weights)},
    "acts outside": {"policy": lambda self, state, deterministic=True: Wild(state.weights)},
    "all randomness from the key": {
        "init": lambda self, env, key: Drift.init(self, env, key).replace(weights=jnp.float32(np.random.rand(4)))
    },
    "init fails. ZeroDivisionError": {"init": lambda self, env, key: 1 / 0},
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_fault_is_named(message):
    with pytest.raises(AssertionError, match=message):
        check_agent(type("Faulty", (Drift,), FAULTS[message])())


@given(st.integers(0, 999))
def test_pqns_targets_equal_their_definition(seed):
    rng = np.random.default_rng(seed)
    (reward, values), (terminated, truncated) = rng.normal(size=(2, 8)).astype(np.float32), rng.random((2, 8)) < 0.2
    steps = type(
        "Steps",
        (),
        {"reward": reward, "terminated": terminated, "done": terminated | truncated, "valid": np.ones(8, bool)},
    )

    def target(t):
        future = values[t] if steps.done[t] or t == 7 else 0.95 * target(t + 1) + 0.05 * values[t]
        return 0.1 * reward[t] + 0.99 * (not terminated[t]) * future

    np.testing.assert_allclose(PQN().targets(steps, jnp.asarray(values)), [*map(target, range(8))], atol=1e-5)


def test_pqn_is_short_and_uses_only_public_names():
    lines = (ROOT / "examples" / "pqn.py").read_text().splitlines()
    assert len(lines) < 150
    assert [line for line in lines if "fenv_agents." in line or "._" in line] == []


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples" / "pqn.py", tmp_path / "theirs.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield [
        "CartPole-v1",
        "--agent",
        "theirs:PQN",
        "--num-envs",
        "4",
        "--hidden-sizes",
        "4",
        "--total-steps",
        "512",
        "--eval-episodes",
        "2",
    ]
    sys.modules.pop("theirs", None)


def test_a_copy_of_pqn_trains_resumes_exactly_and_evaluates(theirs, tmp_path, capsys):
    assert main(["train", *theirs, "--final-epsilon", "0.5", "--out", "whole"]) == 0
    summary = json.loads(capsys.readouterr().out)
    agent = sys.modules["theirs"].PQN(512, 4, hidden_sizes=(4,), final_epsilon=0.5)
    with pytest.raises(Stop):
        fit(agent, "CartPole-v1", "half", callback=stop_at(128), **QUIET)
    assert main(["train", "--out", "half", "--resume"]) == 1
    assert "--agent MODULE:CLASS" in capsys.readouterr().err
    assert main(["train", "--out", "half", "--resume", "--agent", "theirs:PQN"]) == 0
    assert_same_run(tmp_path / "half", tmp_path / "whole")

    capsys.readouterr()
    del sys.modules["theirs"]
    assert main(["eval", "whole", "--episodes", "2"]) == 0
    assert json.loads(capsys.readouterr().out).items() <= summary.items()
    assert "theirs" not in sys.modules
    for command in ("eval whole --stochastic", "train CartPole-v1 --agent theirs:PQN --gamma 2"):
        assert main(command.split()) == 1
    assert [
        "--agent MODULE:CLASS" in line or "gamma is 2" in line for line in capsys.readouterr().err.splitlines()
    ] == [True] * 2


@pytest.mark.simulator("onnxruntime")
def test_a_copy_of_pqn_sweeps_evolves_and_exports(theirs, capsys):
    search = ["--vary", "q_lambda=0.5,0.9", "--seeds", "2", "--pbt-every", "256", "--out", "sweep"]
    assert main(["sweep", *theirs, *search]) == 0
    capsys.readouterr()
    assert main(["export", "sweep/best"]) == 0
    assert json.loads(capsys.readouterr().out)["outputs"] == [{"name": "action", "shape": ["batch"], "dtype": "int32"}]


def test_pqn_values_a_simulators_steps():
    agent = PQN(4096, num_steps=8, num_minibatches=2, hidden_sizes=(8,), learning_rate=3e-2, gamma=0.5, reward_scale=1)
    with bridged_counter(4, ends_at=2) as (env, _):
        state, _ = jax.jit(PQN.train)(agent, env, KEY)
    values = [state.q.outputs((), jnp.array([step, 0.5]))[1] for step in (0, 1)]
    np.testing.assert_allclose(values, [[1.5, 1.5], [1, 1]], atol=0.1)


def test_a_preset_is_an_agent_and_yields_to_a_subclasss_own_defaults():
    class Patient(PPO):
        gamma: float = 0.999

    ppo, options = preset("maniskill/PickCube-v1", device="cuda")
    assert (type(ppo), ppo.num_envs, ppo.gamma, options) == (PPO, 4096, 0.8, {})
    patient, _ = preset("maniskill/PickCube-v1", "cuda", agent=Patient)
    assert (patient.num_envs, patient.gamma) == (4096, 0.999)
