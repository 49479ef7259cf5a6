"""What Python envs do not declare, on every way of hosting them: masks, success, global generators, reset options."""

import json
import random

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gym_toys import GymCounter
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from paths import ROOT
from toys import IDLE, KEY, first_env, gym_python, rollout
from undeclared import Undeclared

import fenv
from fenv.simulators.gym.success import writes_success

pytestmark = pytest.mark.simulator("gymnasium")
VECTOR_MODES = ["NextStep", "SameStep", "Disabled"]
OLD_GYM = pytest.param("old gym", marks=pytest.mark.simulator("gym-0.23"))
HOSTS = ["id", OLD_GYM, *VECTOR_MODES]
FIRST_ALLOWED = fenv.as_policy(lambda key, obs: jnp.argmax(obs["action_mask"]).astype(jnp.int32))


@pytest.fixture(autouse=True)
def importable_under_another_python(monkeypatch):
    monkeypatch.chdir(ROOT / "tests" / "support")


def make(host, settings, **options):
    if host in VECTOR_MODES:
        return fenv.from_gymnasium(SyncVectorEnv([lambda: Undeclared(**settings)] * 4, autoreset_mode=host), **options)
    if host == "old gym":
        options |= {"python": gym_python("0.23")}
        return fenv.make("gym/undeclared:Undeclared-v0", num_envs=4, **settings, **options)
    return fenv.make("gymnasium/Undeclared-v0", num_envs=4, num_workers=2 * (host == "workers"), **settings, **options)


@pytest.mark.filterwarnings("ignore:The env gives an action mask after a step")
@pytest.mark.parametrize("place", ["info", "method"])
@pytest.mark.parametrize("host", HOSTS)
def test_the_mask_is_that_of_the_observation_it_comes_with(host, place):
    with make(host, {"mask": place}) as env:
        steps = rollout(env, FIRST_ALLOWED, KEY, num_steps=6)
    expected = [[0, 1, 1], [1, 0, 1], [1, 1, 0]]
    if (host, place) == ("old gym", "info"):  # its reset has no info
        expected[0] = [1, 1, 1]
    else:
        assert (steps.reward == 10).all()
    assert first_env(steps.obs["action_mask"]) == expected * 2
    assert first_env(steps.final_obs["action_mask"])[:2] == expected[1:]
    assert first_env(steps.obs["observation"][..., 0]) == [0, 1, 2] * 2


def test_a_mask_of_the_wrong_size_is_refused_unless_it_is_switched_off():
    class Short(Undeclared):
        def action_masks(self):
            return [1, 1]

    with pytest.raises(ValueError, match=r"has 2 flags, but needs 3.*action_mask=False"):
        fenv.from_gymnasium(Short)
    fenv.from_gymnasium(Short, action_mask=False).close()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("place", "option"), [("info", False), (None, "auto"), (None, None)])
def test_without_a_mask_the_observation_stays(place, option):
    with make("id", {"mask": place}, action_mask=option) as env:
        assert env.observation_space.shape == (3,)
        assert rollout(env, IDLE, KEY, num_steps=6).info == {}


def test_a_nested_mask_under_another_name_joins_a_dict():
    class Nested(GymCounter):
        observation_space = spaces.Dict(x=spaces.Discrete(2))
        action_space = spaces.Dict([("z", spaces.MultiDiscrete([2, 3])), ("a", spaces.Discrete(2))])

        def reset(self, **_):
            return {"x": 1}, {"legal": {"z": ([1, 0], [0, 0, 1]), "a": [0, 1]}}

    with fenv.from_gymnasium(Nested, action_mask="legal") as env:
        obs = env.reset(KEY)[1].obs
    assert jax.tree.map(lambda leaf: leaf.tolist(), obs) == {"x": 1, "action_mask": [0, 1, 1, 0, 0, 0, 1]}


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"action_mask": True}, "no info key or method named action_masks or"),
        ({"mask": "info", "bound": 1}, {"action_mask": True}, "has 3 flags, but needs 0"),
        ({}, {"action_mask": 2}, "must be True, False, 'auto'"),
        ({}, {"reset_options": "low"}, "must be a dict"),
        ({}, {"trial_steps": 0, "info_keys": ["x"]}, "info_keys must be a dict"),
    ],
)
def test_bad_options(settings, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make("id", settings, **options)


@pytest.mark.parametrize(
    ("host", "key"), [("id", "success"), ("id", "is_success"), *((m, "is_success") for m in VECTOR_MODES)]
)
def test_success_that_only_last_steps_report_is_kept(host, key):
    with make(host, {"success": key}) as env:
        info = rollout(env, IDLE, KEY, num_steps=6).info
    assert {name: first_env(flags) for name, flags in info.items()} == {"success": [False, False, True] * 2}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("host", ["id", OLD_GYM, "SameStep"])
def test_success_that_the_trial_missed_is_kept(host):
    with make(host, {"success": "is_success"}, trial_steps=2) as env:
        assert first_env(rollout(env, IDLE, KEY, num_steps=6).info["success"]) == [False, False, True] * 2


@pytest.mark.parametrize(
    ("line", "is_reported"),
    [
        ("info['success'] = True", True),
        ("info[KEY] = 1", True),
        ("info = {'is_success': 0 < self.x < 1 and self.y}", True),
        ("info = {'x': 1, 'success': self.x}", True),
        ("info = dict(x=1, success=True)", True),
        ("info.update(is_success=True)", True),
        ("return 0, 0, True, False, {'success': True}", True),
        ("info = helper()", True),
        ("info = self.judge.verdict()", True),
        ("reward = self.status == 'success'", False),
        ("info['outcome'] = 'success'", False),
        ("info = {'outcome': 'success'}", False),
        ("info['episode'] = {'success': 1}", False),
        ("self.totals['success'] = 1", False),
        ("reward = self.pay(success=True)", False),
        ("print('success', self.x); info = {'x': 1}", False),
    ],
)
def test_only_a_key_of_info_counts_as_a_report_of_success(line, is_reported):
    source = f"""
KEY = "is_success"
def helper(): return {{KEY: True}}
class Judge:
    def verdict(self): return helper()
class Task:
    judge = Judge()
    def step(self, action):
        if action: {line}
        return 0, 0, False, False, info
class Variant(Task):
    def step(self, action): return super().step(action)
"""
    exec(source, namespace := {})
    assert writes_success(namespace["Variant"]()) == is_reported


def test_success_that_only_shows_in_play_is_named():
    class Remote(gymnasium.Env):
        observation_space = action_space = spaces.Discrete(2)

        def reset(self, **_):
            return 0, {}

        def step(self, action):
            return 0, 0, False, False, json.loads('{"is_success": true}')

    with fenv.from_gymnasium(Remote, trial_steps=0) as env, pytest.warns(UserWarning, match="'is_success': False"):
        jax.block_until_ready(rollout(env, IDLE, KEY, num_steps=1))


def test_a_factory_that_gives_only_the_batch_keeps_its_order():
    queue = iter([GymCounter(ends_at) for ends_at in (1, 2, 3)])
    with fenv.from_gymnasium(lambda: next(queue), 3) as env:
        result = fenv.evaluate(env, IDLE, KEY, 3)
    assert (result.lengths.tolist(), result.success_at_end.tolist()) == ([1, 2, 3], [True, False, False])


@pytest.mark.parametrize("host", HOSTS)
def test_reset_options_reach_every_reset(host):
    with make(host, {"success": "is_success"}, reset_options={"start": 4}) as env:
        steps = rollout(env, IDLE, KEY, num_steps=6)
    np.testing.assert_array_equal(steps.obs[..., 1], np.full((6, 4), 4))
    assert first_env(steps.info["success"]) == [False, False, True] * 2


@pytest.mark.parametrize(("host", "rng"), [("id", "numpy"), ("id", "random"), ("SameStep", "numpy")])
def test_global_generators_follow_the_key_and_leave_the_users_alone(host, rng):
    source = SyncVectorEnv([lambda: Undeclared(rng=rng)] * 4, autoreset_mode=host) if host != "id" else None
    np.random.seed(1)
    random.seed(1)
    with fenv.from_gymnasium(source or (lambda: Undeclared(rng=rng)), 4) as env:
        first, other, again = (jax.device_get(rollout(env, IDLE, jax.random.key(n), num_steps=6)) for n in (0, 1, 0))
    chex.assert_trees_all_equal(first, again)
    assert len(np.unique([first.obs[::3, :, 1], other.obs[::3, :, 1]])) == 16
    assert (np.random.random(), random.random()) == (np.random.RandomState(1).random(), random.Random(1).random())


@pytest.mark.parametrize("host", [pytest.param("workers", marks=pytest.mark.slow), OLD_GYM])
def test_global_generators_do_not_depend_on_the_workers(host):
    with make("id", {"rng": "numpy"}) as here, make(host, {"rng": "numpy"}) as there:
        chex.assert_trees_all_equal(*(rollout(env, IDLE, KEY, num_steps=6).obs for env in (here, there)))


@pytest.mark.slow
def test_an_async_vector_env_gives_its_masks_and_warns_of_global_generators():
    source = AsyncVectorEnv([lambda: Undeclared("method", rng="numpy")] * 2, context="spawn")
    with pytest.warns(UserWarning, match="starts differently from the same seeds"):
        env = fenv.from_gymnasium(source, action_mask=True)
    with env:
        assert (rollout(env, FIRST_ALLOWED, KEY, num_steps=6).reward == 10).all()


@pytest.mark.filterwarnings("ignore:.*overflow")
@pytest.mark.parametrize(
    ("host", "bound", "dtype"),
    [
        *(("id", bound, "float64") for bound in (0.4, 0.7, 1e-50, 1e300)),
        ("id", 0.4, "float16"),
        ("NextStep", 0.4, "float64"),
        pytest.param("old gym", 0.4, "float64", marks=pytest.mark.simulator("gym-0.23")),
    ],
)
def test_the_envs_own_space_holds_actions_at_the_bounds(host, bound, dtype):
    with make(host, {"bound": bound, "dtype": dtype}) as env:
        extremes = np.array([env.action_space.low[0], env.action_space.high[1]])
        assert (rollout(env, fenv.as_policy(lambda key, obs: extremes), KEY, num_steps=1).reward == 10).all()


def test_an_action_beyond_the_bounds_is_not_clipped():
    with make("id", {"bound": 0.4}) as env:
        assert (rollout(env, fenv.as_policy(lambda key, obs: np.array([0, 0.41])), KEY, num_steps=1).reward == 0).all()


def test_integer_keys_reach_the_env_and_come_back():
    class Numbered(gymnasium.Env):
        observation_space = action_space = spaces.Dict({10: spaces.Discrete(5), 2: spaces.Discrete(5)})

        def reset(self, **_):
            return {10: 0, 2: 0}, {"action_mask": np.ones(10)}

        def step(self, action):
            return action, 0, False, False, {}

    with fenv.from_gymnasium(Numbered, action_mask=True) as env:
        obs = env.step(env.reset(KEY)[0], {10: 3, 2: 4})[1].obs
    assert jax.tree.map(int, obs["observation"]) == {2: 4, 10: 3}
