import subprocess
import sys

import jax.numpy as jnp
import pytest
from toys import IDLE, KEY, Counter, CounterSimulator, first_env, rollout

import fenv


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    monkeypatch.setattr(fenv.registry, "_ENTRIES", dict(fenv.registry._ENTRIES))


def test_a_registered_env_gets_its_limit_and_auto_reset():
    fenv.register("Counter-v0", Counter, max_episode_steps=3)
    steps = rollout(fenv.make("Counter-v0", pay=2.0), IDLE, KEY, 1, 4)
    assert first_env(steps.final_obs) == [1, 2, 3, 1]
    assert first_env(steps.reward) == [2, 2, 2, 2]
    assert first_env(rollout(fenv.make("Counter-v0", max_episode_steps=4), IDLE, KEY, 1, 4).final_obs) == [1, 2, 3, 4]
    with pytest.raises(ValueError, match="already registered"):
        fenv.register("Counter-v0", Counter)


def test_an_option_reaches_the_factory_inside_another():
    fenv.register("Inner-v0", lambda ends_at=1: Counter(ends_at, pay=2.0 * ends_at))
    fenv.register("Outer-v0", lambda: fenv.wrappers.FrameStack(fenv.make("Inner-v0"), 2))
    assert fenv.with_options(fenv.make("Outer-v0"), {"ends_at": 3}).pay == 6


def test_a_registered_prefix_can_build_a_simulator():
    def factory(name, num_envs=1, **options):
        return fenv.bridge.from_simulator(lambda n: CounterSimulator(n, ends_at=int(name)), num_envs, **options)

    fenv.register("counter/", factory)
    with fenv.make("counter/2", num_envs=3) as env:
        assert rollout(env, IDLE, KEY, num_steps=2).terminated.tolist() == [[False] * 3, [True] * 3]


@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        ("cartpole-v0", {}, "Did you mean 'CartPole-v1'"),
        ("maniskil/PushCube-v1", {}, "Did you mean 'maniskill/'"),
        ("PushCube-v1", {}, "need its prefix: .*maniskill/"),
        ("gymnasium/", {}, "Unknown env id"),
        ("gymnasium/Taxy-v3", {}, "Did you mean 'Taxi-v"),
        ("CartPole-v1", {"gravty": 1}, "no setting 'gravty'.*'gravity'"),
        ("CartPole-v1", {"gravity": "low"}, "gravity is 'low', but must be a number"),
        ("CartPole-v1", {"num_workers": 2}, "has no workers"),
        ("CartPole-v1", {"max_episode_steps": 0}, "max_episode_steps is 0"),
        ("CartPole-v1", {"frame_skip": 1.5}, "frame_skip is 1.5"),
        ("gymnasium/CartPole-v1", {"num_envs": 10**9}, "from 1 to 131,072"),
        ("gymnasium/CartPole-v1", {"num_envs": 2, "num_workers": 3}, "num_workers is 3.*0 to 2"),
        ("gymnasium/CartPole-v1", {"transport": "ferry"}, "one of .*dlpack"),
    ],
)
def test_bad_ids_and_options(env_id, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fenv.make(env_id, **options)


@pytest.mark.parametrize(("module", "extra"), [("mani_skill", "maniskill"), ("envpool", "envpool")])
def test_a_missing_extra_names_the_install_command(monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf'pip install "\.\[{extra}\]"'):
        fenv.make(f"{extra}/Anything-v1")


@pytest.mark.parametrize("extra", ["brax", "gymnax", "jumanji", "playground"])
def test_a_missing_suite_names_the_install_command(monkeypatch, extra):
    monkeypatch.setitem(sys.modules, extra.replace("playground", "mujoco_playground"), None)
    monkeypatch.delitem(sys.modules, f"fenv.suites.{extra}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf'pip install "\.\[{extra}\]"'):
        fenv.make(f"{extra}/Anything-v1")


def test_only_a_suite_can_be_listed():
    with pytest.raises(ValueError, match=r"Cannot list 'braks'. Did you mean 'brax/'.*playground/"):
        fenv.registered("braks")


@pytest.mark.parametrize(
    ("env_id", "action", "message"),
    [
        ("Pendulum-v1", jnp.zeros(2), r"action has shape \(2,\).*takes shape \(1,\)"),
        ("CartPole-v1", jnp.zeros(8, int), "jax.vmap"),
        ("CartPole-v1", 0.7, "takes integers"),
    ],
)
def test_a_wrong_action(env_id, action, message):
    env = fenv.make(env_id)
    with pytest.raises((TypeError, ValueError), match=message):
        env.step(env.reset(KEY)[0], action)


def test_importing_fenv_is_inert():
    program = """
import sys, jax
from jax._src import xla_bridge
before = dict(jax.config.values)
import fenv
assert not xla_bridge.backends_are_initialized()
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"torch", "gymnasium", "flax", "fenv_agents"} & set(sys.modules)
assert not {"brax", "gymnax", "jumanji", "mujoco", "mujoco_playground"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
