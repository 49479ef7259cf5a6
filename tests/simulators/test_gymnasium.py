"""What is particular to Python envs. test_contract.py holds the rest."""

import contextlib
import functools
import sys
import warnings

import chex
import gymnasium
import jax
import numpy as np
import pytest
from gym_toys import Faulty, GymCounter, Messy
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from paths import SUPPORT
from toys import IDLE, KEY, first_env, random_policy, rollout

import fenv
from fenv.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

pytestmark = [pytest.mark.simulator("gymnasium"), pytest.mark.filterwarnings("ignore:An earlier program failed")]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_text_is_dropped_with_one_notice(num_workers):
    with warnings.catch_warnings(record=True, action="always") as notices:
        env = fenv.from_gymnasium(Messy, num_envs=4, num_workers=num_workers)
    with env:
        actions = Dict(gear=Discrete(3, start=-1), arm=Tuple([Box(-1, 1, (2,)), MultiDiscrete([2, 2])]))
        assert env.action_space == actions
        assert env.observation_space == Dict(
            last=actions, pair=Tuple([Discrete(100, 5)]), ticks=Box(0, np.inf, (1,), np.int32), noise=Box(0, 1, ())
        )
    assert len(notices) == 1
    assert "obs['note']" in str(notices[0].message)
    assert "obs['pair'][0]" in str(notices[0].message)


@pytest.mark.simulator("minigrid")
def test_results_follow_the_key_and_not_the_workers():
    results = []
    for num_workers in (0, 2):
        with pytest.warns(UserWarning, match="mission"):
            env = fenv.make("gymnasium/MiniGrid-DoorKey-5x5-v0", num_envs=5, num_workers=num_workers)
        with env:
            policy = random_policy(env)
            other = rollout(env, policy, jax.random.key(1), num_steps=260)
            results.append(jax.device_get(rollout(env, policy, KEY, num_steps=260)))
    chex.assert_trees_all_equal(*results)
    assert results[0].truncated[249].any()  # MiniGrid's own limit, which its spec does not declare
    assert (other.obs["image"][0] != results[0].obs["image"][0]).any()


def counters(mode):
    return SyncVectorEnv([lambda: GymCounter(2, marked=2, reuse=False)] * 2, autoreset_mode=mode)


@pytest.mark.parametrize(
    "source", [lambda: lambda: GymCounter(2, marked=2), *(lambda m=m: counters(m) for m in AutoresetMode)]
)
def test_chosen_info_describes_the_step_just_made(source):
    with fenv.from_gymnasium(source(), 2, info_keys=["success"]) as env:
        info = rollout(env, IDLE, KEY, num_steps=4).info
    assert list(info) == ["success"]
    assert first_env(info["success"]) == [False, True, False, True]


def test_info_that_only_some_steps_have():
    class Goal(GymCounter):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"is_success": 1.0, "where": [1, 2]} if result[2] else {}

    with pytest.raises(ValueError, match=r"info_keys=\{'is_success': 0.0\}"):
        fenv.from_gymnasium(lambda: Goal(2), info_keys="is_success")
    with fenv.from_gymnasium(lambda: Goal(2), info_keys={"is_success": 0.0, "where": [-1, -1]}) as env:
        assert first_env(rollout(env, IDLE, KEY, num_steps=3).info["where"]) == [[-1, -1], [1, 2], [-1, -1]]
        assert fenv.evaluate(env, IDLE, KEY, 2).success_at_end.all()


def test_a_longer_limit_replaces_gymnasiums_and_keywords_reach_the_env():
    with fenv.make("gymnasium/Pendulum-v1", max_episode_steps=210, g=0.0) as env:
        steps = rollout(env, fenv.as_policy(lambda key, obs: np.zeros(1)), KEY, num_steps=210)
    assert np.flatnonzero(steps.truncated).tolist() == [209]
    assert np.ptp(np.asarray(steps.final_obs[:, 0, 2])) == 0  # without gravity the spin is constant


def test_workers_can_build_an_id_registered_only_here():
    gymnasium.register("LocalCounter-v0", lambda: GymCounter(), max_episode_steps=2)
    with fenv.make("gymnasium/LocalCounter-v0", num_envs=2, num_workers=1) as env:
        assert first_env(rollout(env, IDLE, KEY, num_steps=2).truncated) == [False, True]


@pytest.mark.simulator("minigrid")
@pytest.mark.filterwarnings("ignore:Dropped")
def test_a_factory_on_a_worker_can_use_this_processs_registrations():
    import minigrid  # noqa: F401

    def factory():
        gymnasium.make("MiniGrid-Empty-5x5-v0").close()
        return gymnasium.make("mine/Counter-v3", max_episode_steps=2)

    gymnasium.registry.setdefault("mine/Counter-v3", gymnasium.envs.registration.EnvSpec("mine/Counter-v3", GymCounter))
    with fenv.from_gymnasium(factory, 1, 1) as env:
        assert first_env(rollout(env, IDLE, KEY, num_steps=2).truncated) == [False, True]


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_frame_skip_when_envs_end_apart(mode):
    factories = [functools.partial(GymCounter, ends_at, reuse=False) for ends_at in (1, 2, 7)]
    queue = iter(factories)
    source = SyncVectorEnv(factories, autoreset_mode=mode) if mode else lambda: next(queue)()
    with fenv.from_gymnasium(source, 3, frame_skip=4, info_keys={"metric": 0.0}, sum_info="metric") as env:
        steps = rollout(env, IDLE, KEY, num_steps=4)
    assert steps.reward.T.tolist() == [[1] * 4, [2] * 4, [4, 3, 4, 3]]
    assert steps.final_obs[..., 0].T.tolist() == [[1] * 4, [2] * 4, [4, 7, 4, 7]]
    assert steps.obs[..., 0].T.tolist() == [[0] * 4, [0] * 4, [0, 4, 0, 4]]
    assert steps.info["metric"].T.tolist() == [[1] * 4, [1] * 4, [1, 0, 1, 0]]


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_nested_info(mode):
    def factory():
        return gymnasium.wrappers.RecordEpisodeStatistics(GymCounter(2, reuse=False))

    source = SyncVectorEnv([factory], autoreset_mode=mode) if mode else factory
    with fenv.from_gymnasium(source, info_keys={"episode": {"r": 0.0, "l": -1}}) as env:
        assert first_env(rollout(env, IDLE, KEY, num_steps=4).info["episode"]["l"]) == [-1, 2, -1, 2]


def test_info_is_not_silently_squeezed_into_a_flag():
    env = fenv.from_gymnasium(returning(np.zeros(2), 0, False, False, {"x": 7.5}), info_keys={"x": False})
    with env, pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"7\.5, which does not fit bool"):
        jax.block_until_ready(rollout(env, IDLE, KEY, num_steps=1))


def test_dict_actions_keep_the_order_of_their_space():
    class Ordered(GymCounter):
        action_space = gymnasium.spaces.Dict([(name, gymnasium.spaces.Discrete(9)) for name in "za"])

        def step(self, action):
            return np.array(list(action.values())), 0, False, False, {}

    with fenv.from_gymnasium(Ordered) as env:
        assert env.step(env.reset(KEY)[0], {"a": 1, "z": 2})[1].obs.tolist() == [2, 1]


def test_an_error_in_this_process_names_the_env():
    with fenv.from_gymnasium(lambda: Faulty("raise"), 3) as env:
        state, _ = jax.vmap(env.reset)(jax.random.split(KEY, 3))
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"(?s)gearbox jammed.*env 1\."):
            jax.block_until_ready(jax.vmap(env.step)(state, np.array([0, 1, 0])))


def returning(*result, space=GymCounter.observation_space):
    class Odd(GymCounter):
        observation_space = space

        def reset(self, **_):
            return np.zeros(2), {}

        def step(self, action):
            return result

    return Odd


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (returning(np.zeros(2), 0, False, {}), "step returned 4 values"),
        (returning(0.0, 0, False, False, {}), r"observation has shape \(\), but should have \(2,\)"),
        (returning(np.zeros(2), None, False, False, {}), "reward is None"),
        (returning([0, 2**40], 0, 0, 0, {}, space=gymnasium.spaces.Box(0, 2**50, (2,), int)), "does not fit int32"),
    ],
)
def test_wrong_results(factory, message):
    with fenv.from_gymnasium(factory) as env, pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(rollout(env, IDLE, KEY, num_steps=1))


class Unmaskable(gymnasium.vector.VectorWrapper):
    def reset(self, *, seed=None, options=None):
        assert options is None
        return super().reset(seed=seed)


class Unstable(GymCounter):
    """From its second step on, it stays NaN until it is reset."""

    def step(self, action):
        self.buffer[1] += np.nan if self.buffer[0] else 0
        return super().step(action)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_an_env_that_turns_nan_restarts(mode):
    with fenv.from_gymnasium(SyncVectorEnv([Unstable] * 2, autoreset_mode=mode) if mode else Unstable, 2) as env:
        steps = rollout(env, IDLE, KEY, num_steps=4)
    assert first_env(steps.truncated) == [False, True] * 2
    assert np.isfinite(steps.obs).all()


def test_a_same_step_vector_env_that_cannot_restart_a_nan_says_so():
    with fenv.from_gymnasium(Unmaskable(SyncVectorEnv([Unstable] * 2, autoreset_mode="SameStep"))) as env:
        assert not rollout(env, IDLE, KEY, num_steps=1).done.any()
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"turned NaN.*reset_nonfinite=False"):
            jax.block_until_ready(rollout(env, IDLE, KEY, num_steps=4))


def test_a_same_step_vector_env_keeps_the_final_observation_of_a_reused_buffer():
    with fenv.from_gymnasium(SyncVectorEnv([lambda: GymCounter(2)] * 2, autoreset_mode="SameStep")) as env:
        assert first_env(rollout(env, IDLE, KEY, num_steps=4).final_obs[..., 0]) == [1, 2, 1, 2]


@pytest.mark.slow
def test_a_reused_buffer_in_another_process_is_refused():
    source = AsyncVectorEnv([GymCounter], autoreset_mode="SameStep", context="spawn")
    with contextlib.closing(source), pytest.raises(ValueError, match="overwrites the final observation"):
        fenv.from_gymnasium(source)


def test_a_vector_env_whose_final_observation_is_its_own_buffer_is_refused():
    class Aliasing(gymnasium.vector.VectorEnv):
        num_envs, metadata, obs = 1, {"autoreset_mode": "SameStep"}, np.zeros((1, 2))
        single_observation_space, single_action_space = GymCounter.observation_space, GymCounter.action_space
        action_space = gymnasium.spaces.MultiDiscrete([2])

        def reset(self, **_):
            return self.obs, {}

        def step(self, action):
            return self.obs, np.ones(1), np.ones(1, bool), np.zeros(1, bool), {"final_obs": self.obs}

    with pytest.raises(ValueError, match="writes the next start over"):
        fenv.from_gymnasium(Aliasing())


@pytest.mark.filterwarnings("ignore:Dropped")
def test_another_python_drops_the_same_parts(monkeypatch):
    monkeypatch.chdir(SUPPORT)
    options = {"num_envs": 2, "disable_env_checker": True}
    with (
        fenv.from_gymnasium(Messy, 2) as here,
        fenv.make("gymnasium/gym_toys:Messy-v0", python=sys.executable, **options) as there,
    ):
        assert there.observation_space == here.observation_space
        chex.assert_trees_all_equal(*(rollout(env, random_policy(here), KEY, num_steps=4) for env in (here, there)))


SHARED = GymCounter()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (GymCounter, {}, "takes a function that builds one env"),
        (lambda: lambda: SHARED, {"num_envs": 2}, "same env twice"),
        (lambda: lambda: None, {}, "must return a Gymnasium env"),
        (lambda: GymCounter, {"rewind": True}, "rewind=True is not available"),
        (lambda: GymCounter, {"gravity": 1}, "no option 'gravity'"),
        (lambda: GymCounter, {"last_info": ["x"]}, r"last_info names \['x'\]"),
        (lambda: returning(space=gymnasium.spaces.Text(5)), {}, "holds no arrays"),
        (lambda: counters("NextStep"), {"num_envs": 5}, "has 2 envs, but num_envs is 5"),
        (lambda: counters("NextStep"), {"num_workers": 1}, "lives in this process"),
        (lambda: Unmaskable(counters("NextStep")), {}, "cannot reset single"),
        (lambda: GymCounter, {"sum_info": ["x"]}, r"sum_info names \['x'\]"),
        (lambda: AsyncVectorEnv([GymCounter], shared_memory=False, context="spawn"), {}, "resets a second time"),
    ],
)
def test_bad_sources(source, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fenv.from_gymnasium(source(), **options)


def test_a_vector_env_that_ignores_the_reset_mask_is_refused():
    with pytest.raises(ValueError, match=r"ignores reset_mask.*vectorization_mode='sync'"):
        fenv.from_gymnasium(gymnasium.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point"))


def test_a_wrapped_vector_env_keeps_its_wrappers():
    wrapped = gymnasium.wrappers.vector.TransformReward(counters("NextStep"), lambda reward: 5 * reward)
    with fenv.from_gymnasium(wrapped) as env:
        assert first_env(rollout(env, IDLE, KEY, num_steps=3).reward) == [5, 5, 5]
