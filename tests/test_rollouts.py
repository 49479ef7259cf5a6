import typing

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import (
    IDLE,
    KEY,
    Counter,
    RandomStart,
    bridged_counter,
    count_compilations,
    first_env,
    looping,
    random_policy,
    rollout,
)

import fenv
from fenv import TimeStep

evaluate = jax.jit(fenv.evaluate, static_argnames=("num_episodes", "num_envs"))


class Clock(fenv.Policy):
    """Acts 1 on the second step of each episode, by memory alone."""

    def init(self):
        return 0

    def __call__(self, carry, key, obs):
        return carry + 1, (carry == 1).astype(jnp.int32)


def test_each_action_is_stored_with_the_observation_it_was_chosen_on():
    steps = rollout(looping(Counter(), 3), fenv.as_policy(lambda key, obs: obs[0].astype(int) % 2), KEY, 5, 7)
    assert steps.reward.shape == (7, 5)
    np.testing.assert_array_equal(steps.action, steps.obs[..., 0] % 2)


@pytest.mark.parametrize("env", [looping(Counter(), 3), looping(Counter(ends_at=3))], ids=["cut", "ended"])
def test_the_carry_restarts_with_each_episode(env):
    assert first_env(rollout(env, Clock(), KEY, 1, 7).action) == [0, 1, 0, 0, 1, 0, 0]


def test_a_rollout_continues_where_it_stopped_without_recompiling():
    env = looping(Counter(), 5)
    state = fenv.start_rollout(env, Clock(), KEY, 2)
    go_on = jax.jit(fenv.continue_rollout, static_argnames="num_steps")
    with count_compilations() as compiled:
        state, first = go_on(env, Clock(), KEY, state, 4)
        state, second = go_on(env, Clock(), KEY, state, 4)
    assert len(compiled) == 1
    joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), first, second)
    chex.assert_trees_all_equal(joined, rollout(env, Clock(), KEY, 2, 8))


def test_keeping_chosen_fields():
    env = looping(Counter(), 2)
    steps = rollout(env, IDLE, KEY, 1, 2, keep=("reward", "done"))
    assert (steps.obs, steps.final_obs, first_env(steps.done)) == (None, None, [False, True])
    assert first_env(rollout(env, IDLE, KEY, 1, 2, keep=lambda step: 10 * step.final_obs[0])) == [10, 20]


def test_new_weights_in_a_partial_need_no_compilation():
    def constant(action, key, obs):
        return action

    env = looping(Counter())
    policies = [fenv.as_policy(jax.tree_util.Partial(constant, np.int32(action))) for action in (0, 1)]
    with count_compilations() as compiled:
        actions = [rollout(env, policy, KEY, 1, 1).action for policy in policies]
    assert (len(compiled), np.ravel(actions).tolist()) == (1, [0, 1])


class ShortOrLong(RandomStart):
    """Half of the episodes last 1 step, and half 19."""

    def step(self, position, action):
        return position + 1, TimeStep.of(position + 1, 1.0, (position[0] < 0.5) | (position[0] >= 18))


@pytest.mark.parametrize("num_envs", [None, 7])
def test_evaluation_does_not_favour_short_episodes(num_envs):
    result = jax.device_get(evaluate(looping(ShortOrLong()), IDLE, KEY, 1000, num_envs=num_envs))
    assert result.returns.shape == (1000,)
    assert set(result.lengths.tolist()) == {1, 19}
    assert result.returns.mean() == pytest.approx(10, abs=0.9)  # 3 standard errors
    assert result.success_once is result.success_at_end is None


@pytest.mark.parametrize(("marked", "once", "at_end"), [(3, 1, 0), (10, 1, 1), (11, 0, 0)])
def test_success_once_and_at_end(marked, once, at_end):
    with bridged_counter(2, marked=marked, max_episode_steps=10) as (bridged, _):
        for env in (looping(Counter(marked=marked), 10), bridged):
            result = jax.device_get(evaluate(env, IDLE, KEY, 5))
            assert (result.success_once.mean(), result.success_at_end.mean()) == (once, at_end)
            assert result.lengths.tolist() == [10] * 5


def test_evaluation_under_jit_and_nested_vmaps():
    def lengths(ends_at, limit):
        return fenv.evaluate(looping(Counter(ends_at), limit), IDLE, KEY, 2).lengths

    table = jax.jit(jax.vmap(jax.vmap(lengths, (0, None)), (None, 0)))(jnp.array([2, 9]), jnp.array([1, 5, 20]))
    assert table[..., 0].tolist() == [[1, 1], [2, 5], [2, 9]]


def test_an_endless_episode_is_cut_and_marked():
    result = evaluate(looping(Counter()), IDLE, KEY, 5, max_steps=7)
    assert (result.lengths.tolist(), result.finished.tolist()) == ([7] * 5, [False] * 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda env: fenv.rollout(Counter(), IDLE, KEY), "does not restart"),
        (lambda env: fenv.evaluate(env, lambda key, obs: 0, KEY), "fenv.as_policy"),
        (lambda env: fenv.rollout(env, IDLE, KEY, num_envs=0), "num_envs is 0"),
        (lambda env: fenv.rollout(env, IDLE, KEY, keep=["rewards"]), "keep names"),
        (lambda env: fenv.evaluate(env, IDLE, KEY, 10**9), "from 1 to 16,777,216"),
        (lambda env: jax.jit(fenv.rollout)(env, IDLE, KEY, 4, 4), "static_argnames"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(looping(Counter()))


def test_an_eager_start_can_be_donated():
    env, go_on = looping(RandomStart()), jax.jit(fenv.continue_rollout, static_argnums=4, donate_argnames="state")
    state = fenv.start_rollout(env, IDLE, KEY, 2)
    start = np.array(state.obs)
    np.testing.assert_allclose(go_on(env, IDLE, KEY, state, 3)[0].obs, start + 3, rtol=1e-6)


def test_a_policys_extras_are_kept_beside_its_action():
    class Telling(fenv.Policy):
        def __call__(self, carry, key, obs):
            return carry, jnp.int32(0), {"twice": 2 * obs[0]}

    assert first_env(rollout(looping(Counter(), 3), Telling(), KEY, 1, 4).extras["twice"]) == [0, 2, 4, 0]


def test_an_interruptible_evaluation_gives_the_same_episodes():
    env = fenv.make("CartPole-v1")
    policy = random_policy(env)  # whose key must pass from one chunk to the next
    plain = evaluate(env, policy, KEY, 6, num_envs=4)
    chunked = fenv.evaluate(env, policy, KEY, 6, num_envs=4, interruptible=True)
    assert len(set(plain.returns.tolist())) > 3
    np.testing.assert_array_equal(plain.returns, chunked.returns)


def test_a_struct_can_be_generic():
    Item = typing.TypeVar("Item")

    class Holder(fenv.Struct, typing.Generic[Item]):
        item: Item

    assert jax.jit(lambda holder: holder.replace(item=holder.item + 1))(Holder[int](1)).item == 2
