"""`AutoReset` pays for a costly reset about once an episode, and gives what it would give for a cheap one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import KEY, count_compilations, keys, looping, rollout

import fenv
from fenv.spaces import Box

PUSH = fenv.as_policy(lambda key, obs: jnp.ones(1))
COMPUTED = []


class Settling(fenv.Env):
    """It settles towards `level` before each episode, which ends by chance."""

    level: float = 1.0
    hazard: float = 0.1
    turns: int = fenv.static(default=2000)
    is_counted: bool = fenv.static(default=False)

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-1, 1, (1,))

    def reset(self, key):
        x = jax.random.normal(key, (1,))
        if self.is_counted:
            jax.debug.callback(COMPUTED.append, x)
        x = jax.lax.fori_loop(0, self.turns, lambda _, x: x + (self.level - x) / self.turns, x)
        return {"x": x, "key": key}, fenv.TimeStep.of(x)

    def step(self, state, action):
        key, draw = jax.random.split(state["key"])
        x = state["x"] + action
        return {"x": x, "key": key}, fenv.TimeStep.of(x, x[0], jax.random.uniform(draw) < self.hazard)


def without_cache(env, num_envs, num_steps):
    state = fenv.start_rollout(env, PUSH, KEY, num_envs)
    assert state.env_state.next_start is not None
    return fenv.continue_rollout(
        env, PUSH, KEY, state.replace(env_state=state.env_state.replace(next_start=None)), num_steps
    )[1]


def with_cache(env, num_envs, num_steps):
    return fenv.continue_rollout(env, PUSH, KEY, fenv.start_rollout(env, PUSH, KEY, num_envs), num_steps)[1]


def test_a_costly_reset_is_computed_about_once_an_episode_in_a_whole_sweep():
    env = looping(Settling(hazard=0.02, is_counted=True), 50).staggered()
    COMPUTED.clear()
    done = jax.jit(jax.vmap(lambda key: fenv.rollout(env, PUSH, key, 16, 200).done))(keys(4))
    episodes = int(done.sum()) + 64
    jax.effects_barrier()
    assert 300 < episodes <= len(COMPUTED) < 1.5 * episodes  # on every step, it would be 12,800


def test_the_episodes_are_those_that_a_reset_on_every_step_gives_in_each_member_of_a_sweep():
    def both(level):
        env = looping(Settling(level, hazard=0.3), 5)
        return with_cache(env, 20, 12), without_cache(env, 20, 12)

    cached, plain = jax.jit(jax.vmap(both))(jnp.array([0.0, 7.0]))
    assert cached.terminated.any() and cached.truncated.any()
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), cached, plain)


def test_gradients_pass_through_a_restart():
    gradient = jax.jit(jax.grad(lambda level: with_cache(looping(Settling(level), 3), 2, 7).reward[3:].mean()))
    np.testing.assert_allclose(gradient(1.0), 1 - np.exp(-1), rtol=1e-3)


def test_a_start_that_was_computed_ahead_is_not_used_by_a_changed_env():
    env = looping(Settling(hazard=0), 2)
    step = jax.jit(jax.vmap(lambda env, state: env.step(state, jnp.ones(1)), (None, 0)))
    state = jax.jit(jax.vmap(env.reset))(keys(2))[0]
    state = state.replace(inner=state.inner.replace(elapsed=np.int32([1, 0])))
    state, _ = step(env, state)  # the first env ends, so both get a start
    usual, raised, hasty = (
        jax.device_get(step(one, state)[1]) for one in (env, env.replace(level=100.0), env.replace(turns=1))
    )
    assert usual.done.tolist() == [False, True]
    # 2,000 turns cover 1 - 1/e of the way to the level, and one turn all of it.
    np.testing.assert_allclose(raised.obs[1] - usual.obs[1], 99 * (1 - np.exp(-1)), rtol=1e-3)
    np.testing.assert_allclose(hasty.obs[1], 1, rtol=1e-5)


def test_a_loop_in_python_compiles_a_costly_reset_once():
    env = looping(Settling(hazard=0), 1)
    state, first = jax.jit(env.reset)(KEY)
    state, second = env.step(state, jnp.ones(1))
    with count_compilations() as compiled:
        third = env.step(state, jnp.ones(1))[1]
    assert not compiled and len({float(timestep.obs[0]) for timestep in (first, second, third)}) == 3


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0"])
def test_a_cheap_reset_adds_no_branch(env_id):
    assert jax.eval_shape(fenv.make(env_id).reset, KEY)[0].next_start is None


def test_a_costly_env_may_have_a_complex_field_and_be_debugged_without_jit():
    class Spinning(Settling):
        phase: complex = 1j

    class Branching(Settling):
        def reset(self, key):
            return (key, fenv.TimeStep.of(0.0)) if jax.random.key_data(key).tolist() else None

    assert rollout.eval_shape(looping(Spinning()), PUSH, KEY, 2, 2).reward.shape == (2, 2)
    with jax.disable_jit():
        assert looping(Branching()).reset(KEY)[0].next_start is None


def test_a_native_env_multiplies_at_full_precision_and_its_policy_need_not():
    class Turning(Settling):
        def step(self, state, action):
            return super().step(state, jnp.ones((1, 3)) @ jnp.tile(action, 3))

    policy = fenv.as_policy(lambda key, obs: jnp.ones((1, 2)) @ jnp.tile(obs, 2))
    text = rollout.trace(looping(Turning(turns=1)), policy, KEY, 2, 2).lower(lowering_platforms=("cuda",)).as_text()
    assert ["HIGHEST" in line for line in text.splitlines() if "dot_general" in line] == [False, True]
