"""A task's mirror: through wrappers, in PPO, and under `check_mirror`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import train
from toys import KEY, looping

import fenv
from fenv import wrappers
from fenv.envs import CartPole
from fenv.spaces import Box, Dict
from fenv_agents import PPO, Normal, check_mirror


class Slider(fenv.Env):
    """It slides towards a goal, which is on `side`, or on either if that is 0. An action of 3 holds still."""

    side: float = 0.0
    signs: tuple = (-1.0, -1.0, -1.0)  # that its mirror gives the place, the goal and the push
    cliff: float = 9.0  # the place beyond which it terminates
    groups: tuple = fenv.static(default=())

    action_space = Box(1, 5, (1,))

    @property
    def observation_space(self):
        return Dict({name: Box(-9, 9, (2,)) for name in self.groups}) if self.groups else Box(-9, 9, (2,))

    def shown(self, state):
        return dict.fromkeys(self.groups, state) if self.groups else state

    def reset(self, key):
        goal = jax.random.uniform(key, minval=-1)
        state = jnp.array([0, jnp.where(self.side == 0, goal, self.side * jnp.abs(goal))])
        return state, fenv.TimeStep.of(self.shown(state))

    def step(self, state, action):
        state = state.at[0].add(0.2 * (action[0] - 3) - 0.2 * state[0])
        return state, fenv.TimeStep.of(self.shown(state), -jnp.abs(state[0] - state[1]), state[0] > self.cliff)

    def mirror(self, obs, action):
        return jax.tree.map(lambda x: x * jnp.array(self.signs[:2]), obs), 3 + self.signs[2] * (action - 3)


class MirroredCartPole(CartPole):
    def mirror(self, obs, action):
        return -obs, 1 - action


STACKS = {
    "vector": ((), lambda env: wrappers.FrameStack(wrappers.LastAction(wrappers.ActionDelay(env, 1)), 3)),
    "stacked": ((), lambda env: wrappers.LastAction(wrappers.FrameStack(env, 2))),
    "groups": (("policy", "critic", "other"), lambda env: wrappers.RescaleAction(wrappers.LastAction(env), 0, 1)),
    "parts": (("a", "b"), lambda env: wrappers.LastAction(wrappers.ClipAction(wrappers.ActionRatePenalty(env, 1)))),
}


@pytest.mark.parametrize("stack", STACKS)
def test_mirrored_actions_on_the_other_side_give_the_mirrored_observations_through_wrappers(stack):
    groups, wrap = STACKS[stack]
    left, right = (wrap(looping(Slider(side, groups=groups), 4)) for side in (-1.0, 1.0))

    def play(env, actions):
        return jax.lax.scan(env.step, env.reset(KEY)[0], actions)[1]

    @jax.jit
    def both():
        actions = jax.vmap(left.action_space.sample)(jax.random.split(KEY, 10))
        steps = play(left, actions)
        obs, mirrored_actions = jax.vmap(left.mirror)(steps.obs, actions)
        other = play(right, mirrored_actions)
        return (obs, steps.reward), (other.obs, other.reward)

    chex.assert_trees_all_close(*both(), atol=1e-5)


class Squashed(Normal):
    to_action = staticmethod(jnp.tanh)


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        (CartPole(), {}, "CartPole declares no mirror.*--mirror False"),
        (wrappers.TransformObservation(Slider(), jnp.exp), {}, "TransformObservation declares no mirror"),
        (wrappers.Wrapper(Slider()), {}, "Wrapper declares no mirror"),
        (wrappers.LastAction(MirroredCartPole()), {}, "LastAction mirrors a Box"),
        (Slider(), {"memory_size": 4}, "memory_size"),
        (Slider(), {"distribution": Squashed}, "to_action"),
    ],
)
def test_what_cannot_be_mirrored_is_refused(env, settings, words):
    with pytest.raises((NotImplementedError, ValueError), match=words):
        jax.eval_shape(PPO.train, PPO(mirror=True, **settings), looping(env, 4), KEY)


def test_the_estimate_of_memory_counts_the_images():
    plain, both = (PPO(mirror=mirror).memory_needed(looping(Slider(), 4), KEY) for mirror in (False, True))
    assert both["the rollout"] - plain["the rollout"] == 64 * 32 * 3 * 4
    assert both["a minibatch's activations"] == 2 * plain["a minibatch's activations"]


@pytest.mark.slow
def test_ppo_learns_the_side_that_it_never_played():
    agent = PPO(total_steps=30_000, num_envs=32, num_steps=16, learning_rate=3e-3, gamma=0.8, hidden_sizes=(16,))
    agent = agent.replace(mirror=True, normalize_observations=False, activation="relu")
    policy = agent.policy(train(agent, looping(Slider(side=1.0), 8), KEY)[0])
    # With the goal at 0.8, holding it takes a push of 0.8, and so an action of 3.8.
    right, left = (policy(policy.init(), KEY, jnp.full(2, side * 0.8))[1][0] for side in (1, -1))
    np.testing.assert_allclose([right, left], [3.8, 2.2], atol=0.25)


def test_a_step_is_mirrored_before_it_is_clipped_and_a_choice_as_a_choice():
    @jax.jit
    def steps_in(env):
        agent = PPO(num_envs=8, num_steps=4, hidden_sizes=(2,), initial_log_std=1.0)
        state = agent.init(env, KEY)
        return agent.collect(env, state, state.model, keep=lambda step: state.model.mirrored_transition(env, step))[1]

    steps = steps_in(looping(Slider(), 4))
    assert np.abs(steps.action.continuous).max() > 2
    np.testing.assert_allclose(steps.mirrored["action"].continuous, -steps.action.continuous, atol=1e-5)
    np.testing.assert_array_equal(steps.mirrored["obs"]["obs"], -steps.obs["obs"])
    np.testing.assert_array_equal(steps.mirrored["final_obs"]["obs"], -steps.final_obs["obs"])
    steps = steps_in(looping(MirroredCartPole(), 4))
    np.testing.assert_array_equal(steps.mirrored["action"].choices, 1 - steps.action.choices)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, None),
        ({"cliff": 0.05}, "of terminated"),
        ({"signs": (-1.0, 1.0, -1.0)}, "of the reward do not follow"),
        ({"signs": (-1.0, -1.0, 1.0)}, r"of obs\[0\]"),
        ({"signs": (-1.0, -2.0, -1.0)}, r"twice.*changes obs\[1\]\."),
    ],
)
def test_check_mirror_finds_a_wrong_sign(changes, words):
    env = looping(Slider(**changes), 8)
    if words is None:
        check_mirror(env, total_steps=4096)
        return
    with pytest.raises(AssertionError, match=words):
        check_mirror(env, total_steps=4096)
