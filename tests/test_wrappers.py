import contextlib
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import (
    IDLE,
    KEY,
    NEVER,
    Counter,
    RandomStart,
    bridged_counter,
    count_compilations,
    first_env,
    keys,
    looping,
    rollout,
)

import fenv
from fenv import TimeStep, wrappers
from fenv.spaces import Box, Dict, Discrete


@pytest.fixture(params=["native", "bridged"])
def counter(request):
    """Builds a self-resetting counter of either kind."""

    def build(limit=NEVER, repeats=1, ends_at=NEVER, **names):
        if request.param == "native":
            return wrappers.ActionRepeat(looping(Counter(ends_at), limit), repeats, **names)
        options = {"max_episode_steps": limit, "frame_skip": repeats, **names}
        env, _ = stack.enter_context(bridged_counter(1, ends_at=ends_at, **options))
        return wrappers.TransformObservation(env, lambda obs: obs[:1])

    with contextlib.ExitStack() as stack:
        yield build


evaluate = jax.jit(fenv.evaluate, static_argnums=3)


@jax.jit
def first_step(env, action):
    return env.step(env.reset(KEY)[0], action)[1]


def test_every_episode_has_its_own_start_and_the_key_repeats_them():
    def starts(key):
        return first_env(rollout(looping(RandomStart(), 1), IDLE, key, 1, 100).obs)

    assert len(set(starts(KEY))) == 100
    assert starts(KEY) == starts(KEY)
    assert not set(starts(KEY)) & set(starts(jax.random.key(1)))


def test_the_final_observation_survives_the_reset(counter):
    steps = rollout(counter(limit=3), IDLE, KEY, 1, 4)
    assert first_env(steps.final_obs) == [1, 2, 3, 1]
    assert first_env(steps.obs) == [0, 1, 2, 0]
    assert first_env(steps.truncated) == [False, False, True, False]


def test_termination_wins_over_the_time_limit(counter):
    steps = rollout(counter(limit=3, ends_at=3), IDLE, KEY, 1, 4)
    assert (first_env(steps.terminated), steps.truncated.any()) == ([False, False, True, False], False)


@given(st.integers(1, 7), st.integers(1, 7), st.sampled_from([1, 3]))
def test_episodes_last_as_long_as_the_first_limit_allows(limit, ends_at, repeats):
    steps = jax.device_get(rollout(wrappers.ActionRepeat(looping(Counter(ends_at), limit), repeats), IDLE, KEY, 1, 16))
    length = min(limit, ends_at)
    period = -(-length // repeats)
    assert np.flatnonzero(steps.done).tolist() == list(range(period - 1, 16, period))
    assert steps.reward[:period].sum() == steps.final_obs[period - 1, 0, 0] == length
    assert steps.terminated.any() == (ends_at <= limit) != steps.truncated.any()


class RunningSum(wrappers.Wrapper):
    def reset(self, key):
        inner, timestep = self.env.reset(key)
        return (inner, jnp.float32(0)), timestep

    def step(self, state, action):
        inner, timestep = self.env.step(state[0], action)
        return (inner, state[1] + timestep.reward), timestep


def test_bookkeeping_after_an_auto_reset_is_that_of_a_manual_one():
    env = looping(wrappers.FrameStack(RunningSum(Counter()), 3), 4)
    state, first = fresh = jax.jit(env.reset)(KEY)
    step = jax.jit(env.step)
    for _ in range(4):
        assert state.inner.inner.inner[1] == state.inner.elapsed
        state, timestep = step(state, 0)
    chex.assert_trees_all_equal((state.inner, timestep.obs), (fresh[0].inner, first.obs))


def test_a_frame_stack_restarts_over_a_self_resetting_env(counter):
    steps = rollout(wrappers.FrameStack(counter(limit=4), 3), IDLE, KEY, 1, 6)
    assert first_env(steps.obs) == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 0], [0, 0, 1]]
    assert first_env(steps.final_obs)[3] == [2, 3, 4]


def test_action_repeat_counts_every_substep(counter):
    steps = rollout(counter(repeats=4), IDLE, KEY, 1, 2)
    assert first_env(steps.info["metric"]) == [0, 0]
    assert first_env(steps.info["success"]) == [True, False]
    assert first_env(steps.reward) == [4, 4]
    assert first_env(rollout(counter(repeats=4, sum_info="metric"), IDLE, KEY, 1, 2).info["metric"]) == [1, 0]


def test_under_frame_skip_a_number_keeps_its_last_value_and_a_sum_is_asked_for_by_name():
    class Logging(Counter):
        def step(self, state, action):
            state, timestep = super().step(state, action)
            log = {"height": 1.5, "reward/speed": 2.0, "reward/slip": 3.0}
            return state, timestep.replace(info=TimeStep.of({"log": log, "hit": timestep.obs[0] == 2}).obs)

    def info(**names):
        env = wrappers.ActionRepeat(Logging(), 4, **names)
        return jax.tree.map(float, first_step(env, 0).info)

    assert info() == {"hit": 1, "log": {"height": 1.5, "reward/speed": 2, "reward/slip": 3}}
    assert info(sum_info="log/reward")["log"] == {"height": 1.5, "reward/speed": 8, "reward/slip": 12}
    assert info(sum_info="log", last_info=["hit", "log/height"]) == info(sum_info="log/reward") | {"hit": 0}
    with pytest.raises(ValueError, match=r"sum_info names \['height'\].*log/height"):
        info(sum_info="height")


@pytest.mark.parametrize(("marked", "at_end"), [(9, False), (10, True)])
def test_success_at_end_under_frame_skip_is_that_of_the_last_substep(marked, at_end):
    with bridged_counter(1, marked=marked, max_episode_steps=10, frame_skip=4) as (bridged, _):
        for env in (wrappers.ActionRepeat(looping(Counter(marked=marked), 10), 4), bridged):
            result = evaluate(env, IDLE, KEY, 1)
            assert (result.success_once[0], result.success_at_end[0]) == (True, at_end)


def test_a_range_around_a_negative_value_may_have_its_larger_bound_first():
    env = wrappers.RandomizePhysics(Counter(), {"pay": (0.8 * -10, 1.2 * -10)})
    drawn = np.asarray(jax.jit(jax.vmap(env.reset))(keys(64))[1].info["physics"]["pay"])
    assert -12 <= drawn.min() < -11 and -9 < drawn.max() <= -8


def test_physics_is_reported_whole_and_not_added_up():
    env = wrappers.RandomizePhysics(Counter(), {"pay": (3, 3)})
    env = wrappers.ActionRepeat(wrappers.RandomizePhysics(env, {"marked": (2, 2)}), 4)
    assert first_step(env, 0).info["physics"] == {"pay": 3, "marked": 2}
    with pytest.raises(ValueError, match="pay is redrawn every episode"):
        env.replace(pay=1.0)


def test_action_repeat_stops_at_a_termination(counter):
    steps = rollout(counter(repeats=4, ends_at=2), IDLE, KEY, 1, 2)
    assert first_env(steps.reward) == first_env(steps.final_obs) == [2, 2]
    assert first_env(steps.obs) == [0, 0]


def test_transforms_map_both_observations_and_the_reward(counter):
    env = wrappers.TransformObservation(counter(limit=2), lambda obs: {"a": {"b": obs + 10}, "c": -obs})
    env = wrappers.TransformReward(wrappers.SelectObservation(env, "a/b"), lambda reward: -3 * reward)
    steps = rollout(env, IDLE, KEY, 1, 3)
    assert (first_env(steps.obs), first_env(steps.final_obs)) == ([10, 11, 10], [11, 12, 11])
    assert first_env(steps.reward) == [-3, -3, -3]


def test_select_then_flatten(counter):
    space = Dict(x=Box(0, 9, (1,)), odd=Discrete(2), unused=Discrete(2))
    split = lambda obs: {"x": obs, "odd": obs[0].astype(int) % 2, "unused": 0}  # noqa: E731
    env = wrappers.SelectObservation(wrappers.TransformObservation(counter(limit=3), split, space), ["x", "odd"])
    assert env.observation_space == Dict(x=Box(0, 9, (1,)), odd=Discrete(2))
    steps = rollout(wrappers.FlattenObservation(env), IDLE, KEY, 1, 3)
    assert first_env(steps.final_obs) == [[0, 1, 1], [1, 0, 2], [0, 1, 3]]


@pytest.mark.parametrize("env_id", ["MountainCarContinuous-v0", "gymnasium/MountainCarContinuous-v0"])
def test_actions_are_rescaled_and_clipped(env_id):
    def throttle(env, action):
        # The env charges for the square of the action as it was given.
        return np.sqrt(-10 * float(first_step(env, np.float32([action])).reward))

    with fenv.make(env_id) as env:
        assert throttle(env, 3.0) == pytest.approx(3)
        assert throttle(wrappers.ClipAction(env), 3.0) == pytest.approx(1)
        assert throttle(wrappers.RescaleAction(env, 0, 10), 7.5) == pytest.approx(0.5)
        assert wrappers.RescaleAction(env, 0, 10).action_space == Box(0, 10, (1,))


@pytest.mark.parametrize("physics", [{"pay": (1.0, 2.0)}, lambda key: {"pay": 1 + jax.random.uniform(key)}])
def test_physics_is_redrawn_every_episode_in_one_compilation(physics):
    env = wrappers.RandomizePhysics(looping(Counter(), 3), physics)
    other_key = jax.random.key(1)
    with count_compilations() as compiled:
        steps, _ = rollout(env, IDLE, KEY, 1, 150), rollout(env, IDLE, other_key, 1, 150)
    assert len(compiled) == 1
    by_episode = np.asarray(steps.reward).reshape(50, 3)
    assert len(set(by_episode[:, 0])) == 50
    assert (by_episode == by_episode[:, :1]).all()
    np.testing.assert_array_equal(steps.info["physics"]["pay"], steps.reward)


class Noisy(RandomStart):
    def reset(self, key):
        position, timestep = super().reset(key)
        return (position, key), timestep

    def step(self, state, action):
        return state, TimeStep.of(state[0] + 1, jax.random.uniform(state[1]))


@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(0)], ids=["typed", "raw"])
def test_a_start_pool_reuses_starts_but_not_noise(key):
    steps = rollout(wrappers.StartPool(looping(Noisy(), 1), key, size=5), IDLE, key, 1, 100)
    assert len(set(first_env(steps.obs))) == 5
    assert len(set(first_env(steps.reward))) == 100


WRAPPED = {
    "ActionDelay": lambda env: wrappers.ActionDelay(env, 0, 2),
    "ActionRatePenalty": lambda env: wrappers.ActionRatePenalty(env, 1),
    "ActionRepeat": lambda env: wrappers.ActionRepeat(env, 2),
    "ClipAction": wrappers.ClipAction,
    "FlattenObservation": wrappers.FlattenObservation,
    "FrameStack": lambda env: wrappers.FrameStack(env, 2),
    "LastAction": wrappers.LastAction,
    "ObservationNoise": lambda env: wrappers.ObservationNoise(env, 0.1),
    "RandomizePhysics": lambda env: wrappers.RandomizePhysics(env, {"mass": (0.5, 2), "max_torque": (1, 2)}),
    "RescaleAction": wrappers.RescaleAction,
    "SelectObservation": lambda env: wrappers.SelectObservation(
        wrappers.TransformObservation(env, lambda obs: {"a": obs[:1], "b": obs[1:]}), "b"
    ),
    "StartPool": lambda env: wrappers.StartPool(env, KEY, 8),
    "TimeLimit": lambda env: wrappers.TimeLimit(env, 5),
    "TransformReward": lambda env: wrappers.TransformReward(env, jnp.sign),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "order",
    [
        # These keep the observation's bounds, which the others would hide.
        "StartPool RandomizePhysics TimeLimit ActionRepeat ClipAction RescaleAction TransformReward FrameStack",
        "TimeLimit ObservationNoise ActionDelay ActionRatePenalty LastAction SelectObservation FlattenObservation",
    ],
    ids=["bounded", "unbounded"],
)
def test_stacks_of_them_keep_the_contract(order):
    env = functools.reduce(lambda env, name: WRAPPED[name](env), order.split(), fenv.make("Pendulum-v1"))
    fenv.check_env(env, num_steps=20)


@pytest.mark.parametrize("name", [*WRAPPED, *(i for i in fenv.registered() if "/" not in i), "gymnasium/Pendulum-v1"])
def test_a_step_keeps_the_types_that_reset_gives_so_it_is_traced_once(name, x64):
    def types(tree):
        return jax.tree.structure(tree), [(leaf.shape, leaf.dtype, leaf.weak_type) for leaf in jax.tree.leaves(tree)]

    with WRAPPED[name](fenv.make("Pendulum-v1")) if name in WRAPPED else fenv.make(name) as env:
        state, first = jax.eval_shape(env.reset, KEY)
        later = jax.eval_shape(env.step, state, jax.eval_shape(env.action_space.sample, KEY))
    assert types(later) == types((state, first))
    assert (first.obs.shape, first.obs.dtype.kind) == (env.observation_space.shape, env.observation_space.dtype.kind)
    assert first.obs.dtype in (np.uint8, np.float32)


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (wrappers.AutoReset, "already resets itself"),
        (wrappers.ClipAction, "needs a Box"),
        (lambda env: wrappers.FrameStack(env, 0), "size is 0"),
        (lambda env: wrappers.FrameStack("CartPole-v1", 2), "wraps a fenv.Env"),
        (lambda env: wrappers.SelectObservation(env, "angle"), "only Dict observations"),
        (lambda env: wrappers.TimeLimit(wrappers.FrameStack(env, 2), 5), "Apply TimeLimit first"),
        (lambda env: wrappers.RandomizePhysics(env, {"mass": (0, 1)}), "no setting 'mass'"),
        (lambda env: wrappers.RandomizePhysics(env, {"gravity": 3}), r"pair \(low, high\)"),
        (lambda env: wrappers.StartPool(env, KEY, 10**10), "size is 10000000000"),
    ],
)
def test_bad_wrapping(wrap, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wrap(fenv.make("CartPole-v1"))


@pytest.mark.parametrize("wrapper", [wrappers.TimeLimit, wrappers.ActionRepeat])
def test_a_simulator_takes_limits_and_repeats_as_options(wrapper):
    with bridged_counter() as (env, _), pytest.raises(ValueError, match="max_episode_steps= or frame_skip="):
        wrapper(env, 3)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: wrappers.FrameStack(env, 2),
        lambda env: wrappers.TimeLimit(env, 1000),
        lambda env: wrappers.StartPool(env, KEY, 4),
    ],
    ids=["outer wrapper", "two limits", "start pool"],
)
def test_a_staggered_env_spreads_first_episodes_only(wrap):
    env = wrap(looping(Counter(NEVER), 4))

    def ends(start, stepper, key):
        def step(state, _):
            state, timestep = stepper.step(state, jnp.zeros_like(env.action_space.sample(key)))
            return state, timestep.truncated

        return jax.lax.scan(step, start.reset(key)[0], length=12)[1]

    play = jax.jit(jax.vmap(ends, (None, None, 0)))
    done = np.asarray(play(env.staggered(), env.staggered(), keys(400)))
    np.testing.assert_allclose(done[:, :4].mean(0), 0.25, atol=0.07)
    np.testing.assert_array_equal(done[:, :4].sum(1), 1)
    np.testing.assert_array_equal(done[:, 4:], done[:, :-4])
    np.testing.assert_array_equal(play(env.staggered(), env, keys(400)), done)


def test_an_env_without_a_time_limit_is_not_staggered():
    env = wrappers.FrameStack(fenv.make("Catch-v0"), 2)
    assert env.staggered() is env
    assert (env.device, env.has_curriculum) == (None, False)


def test_settings_are_read_through_wrappers():
    env = wrappers.FrameStack(fenv.make("Pendulum-v1", gravity=3.7), 2)
    assert (env.gravity, env.max_episode_steps, env.replace(gravity=1.6).gravity) == (3.7, 200, 1.6)
    with pytest.raises(AttributeError, match="Did you mean 'gravity'"):
        _ = env.gravty
    with pytest.raises(AttributeError, match="redrawn every episode"):
        _ = wrappers.RandomizePhysics(fenv.make("Pendulum-v1"), {"gravity": (1, 2)}).gravity


def test_the_gradient_with_respect_to_an_env():
    def spin_and_first_sine(env):
        state, first = env.reset(KEY)
        return env.step(state, jnp.zeros(1))[1].obs[2], first.obs[1]

    env = fenv.make("Pendulum-v1")
    gradient, sine = jax.jit(jax.grad(spin_and_first_sine, has_aux=True, allow_int=True))(env)
    assert gradient.gravity == pytest.approx(1.5 * float(sine) * env.dt, rel=1e-4)


def test_rescaled_actions_stay_within_the_bounds():
    class Echo(Counter):
        action_space = Box(0.7, 0.7000001, ())

        def step(self, count, action):
            return count, fenv.TimeStep.of(action)

    env = wrappers.RescaleAction(Echo())
    actions = jax.vmap(lambda action: env.step(0, action)[1].obs)(np.linspace(-1, 1, 1001))
    assert (actions.min(), actions.max()) == (Echo.action_space.low, Echo.action_space.high)
