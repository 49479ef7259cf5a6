"""Noise, delay, the last action and the rate penalty, over a native env and over a simulator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import KEY, Counter, Everything, keys, looping

import fenv
from fenv.spaces import Box, Dict
from fenv.wrappers import (
    ActionDelay,
    ActionRatePenalty,
    AutoReset,
    LastAction,
    ObservationNoise,
    RescaleAction,
    SelectObservation,
    TimeLimit,
    TransformObservation,
    TransformReward,
)

BATCH, LIMIT = 64, 4


class Echo(fenv.Env):
    """Observes its step count and the action that reached it."""

    observation_space = Box([0, -99], 99, (2,))
    action_space = Box(-99, 99, (1,))

    def reset(self, key):
        return jnp.float32(0), fenv.TimeStep.of(jnp.zeros(2))

    def step(self, count, action):
        return count + 1, fenv.TimeStep.of(jnp.array([count + 1, action[0]]), 1.0)

    def describe(self):
        action = {"meaning": "metres", "offset": [1.0], "scale": [2.0]}
        return {
            "observation": {"obs": [("count", 1), ("echo", 1)]},
            "action": action,
            "control_hz": 10,
            "joints": ["x"],
        }


class EchoSimulator(fenv.bridge.Simulator):
    observation_space, action_space, max_episode_steps = Echo.observation_space, Echo.action_space, LIMIT

    def __init__(self, num_envs):
        self.num_envs, self.obs, self.never = num_envs, np.zeros((num_envs, 2)), np.zeros(num_envs, bool)

    def reset_rows(self, mask, seeds):
        self.obs[mask] = 0
        return self.obs

    def step(self, action):
        self.obs = np.stack([self.obs[:, 0] + 1, action[:, 0]], axis=1)
        return self.obs, np.ones(self.num_envs), self.never, self.never, {}


@pytest.fixture(scope="module", params=["beneath_auto_reset", "simulator"])
def wrapped(request):
    """A wrapper either restarts its own state, over an env that resets itself, or is restarted from outside."""
    if request.param == "simulator":
        with fenv.bridge.from_simulator(EchoSimulator, BATCH) as env:
            yield lambda wrapper, *args: wrapper(env, *args)
    else:
        yield lambda wrapper, *args: AutoReset(TimeLimit(wrapper(Echo(), *args), LIMIT))


@jax.jit
def _play(env, actions):
    state, first = jax.vmap(env.reset)(keys(BATCH))
    return first, jax.lax.scan(jax.vmap(env.step, (0, None)), state, actions[:, None])[1]


def play(env, actions=range(1, 9)):
    """Every env takes the same actions, through two episodes."""
    return jax.device_get(_play(env, np.float32(actions)))


def test_noise_is_fresh_everywhere_but_between_obs_and_final_obs(wrapped):
    first, steps = play(wrapped(ObservationNoise, [0, 0.5]))
    assert steps.obs[:, 0, 0].tolist() == [1, 2, 3, 0] * 2 and steps.final_obs[:, 0, 0].tolist() == [1, 2, 3, 4] * 2
    np.testing.assert_array_equal(steps.obs[:3], steps.final_obs[:3])
    noise = np.concatenate([first.obs[None, :, 1], steps.obs[3::4, :, 1], steps.final_obs[..., 1] - np.c_[1:9]])
    assert abs(noise.mean()) < 0.06 and abs(noise.std() - 0.5) < 0.05
    assert np.abs(np.corrcoef(noise) - np.eye(len(noise))).max() < 0.45


def test_a_delay_is_drawn_for_each_episode_and_no_action_crosses_into_the_next(wrapped):
    applied = np.asarray(play(wrapped(ActionDelay, 0, 2, 0.0))[1].final_obs[..., 1]).reshape(2, LIMIT, BATCH)
    delays = (applied == 0).sum(axis=1)
    assert {tuple(pair) for pair in delays.T.tolist()} == {(a, b) for a in range(3) for b in range(3)}
    since = np.arange(LIMIT)[None, :, None] - delays[:, None]
    np.testing.assert_array_equal(applied, np.where(since < 0, 0, since + np.array([1, 5])[:, None, None]))


def test_a_delay_holds_the_first_action_until_others_arrive(wrapped):
    applied = np.asarray(play(wrapped(ActionDelay, 0, 2))[1].final_obs[..., 1]).reshape(2, LIMIT, BATCH)
    assert {tuple(episode) for episode in applied[0].T.tolist()} == {(1, 2, 3, 4), (1, 1, 2, 3), (1, 1, 1, 2)}
    assert {tuple(episode) for episode in applied[1].T.tolist()} == {(5, 6, 7, 8), (5, 5, 6, 7), (5, 5, 5, 6)}


def test_the_last_action_is_in_the_final_observation_and_not_in_the_next_episode(wrapped):
    first, steps = play(wrapped(LastAction))
    assert first.obs[0].tolist() == [0, 0, 0]
    assert steps.final_obs[:, 0, 2].tolist() == [1, 2, 3, 4, 5, 6, 7, 8]
    assert steps.obs[:, 0, 2].tolist() == [1, 2, 3, 0, 5, 6, 7, 0]


@pytest.mark.parametrize("initial", [None, 2.0])
@given(st.lists(st.integers(-9, 9), min_size=8, max_size=8))
def test_the_penalty_is_logged_and_never_reaches_into_the_episode_before(wrapped, initial, actions):
    episodes = np.reshape(actions, (2, LIMIT))
    terms = -0.5 * np.diff(episodes, prepend=initial or episodes[:, :1]).ravel() ** 2
    steps = play(wrapped(ActionRatePenalty, 0.5, initial), actions)[1]
    assert steps.reward[:, 0].tolist() == (1 + terms).tolist()
    assert steps.info["log"]["reward/action_rate"][:, 0].tolist() == terms.tolist()


def test_logged_terms_add_up_to_the_reward_through_several_wrappers():
    env = TransformReward(ActionRatePenalty(ActionRatePenalty(looping(Echo(), LIMIT), 1), 2), lambda reward: reward / 4)
    steps = play(env)[1]
    np.testing.assert_array_equal(1 + sum(steps.info["log"].values()), steps.reward)
    assert steps.reward[:2, 0].tolist() == [0.25, -0.5]


@pytest.mark.slow
def test_they_pass_check_env_over_a_simulator():
    with fenv.make("gymnasium/Pendulum-v1", num_envs=4, max_episode_steps=5) as env:
        fenv.check_env(LastAction(ActionRatePenalty(ActionDelay(ObservationNoise(env, 0.1), 0, 2), 1)), num_steps=16)


@pytest.mark.slow
def test_nested_spaces():
    base = looping(Everything(), 5)
    env = LastAction(ActionDelay(ObservationNoise(base, {"sensors": 0.1}), 1, initial_action=0))
    start = jax.jit(lambda env: env.reset(KEY))
    (state, ts), exact = start(env), start(base)[1].obs
    noisy, action = dict(ts.obs), {"gear": 1, "grip": jnp.array([1, 0]), "move": jnp.array([3.0, 4.0])}
    after = jax.jit(env.step)(state, action)[1]
    assert jax.jit(env.observation_space.contains)(after.obs) and after.reward <= 0  # the move has not arrived
    assert after.final_obs["last_action"].tolist() == [0, 0, 1, 0, 1, 1, 0, 3, 4]
    assert noisy.pop("last_action").tolist() == [0] * 9
    assert jax.tree.leaves(jax.tree.map(np.array_equal, noisy, exact)) == [True, True, True, True, False]


def test_the_last_action_goes_where_the_actor_and_the_critic_look():
    groups = TransformObservation(Counter(), lambda obs: {"policy": obs, "critic": obs + 1, "other": obs})
    obs = jax.jit(LastAction(groups).step)(0, 1)[1].obs
    assert {name: x.tolist() for name, x in obs.items()} == {"policy": [1, 0, 1], "critic": [2, 0, 1], "other": [1]}
    assert isinstance(LastAction(fenv.make("Catch-v0")).observation_space["observation"], Box)
    assert isinstance(LastAction(groups).observation_space, Dict)


def test_a_description_follows_the_wrappers_or_leaves_out_what_they_may_have_changed():
    env = fenv.wrappers.ActionRepeat(looping(Echo()), 2)
    description = RescaleAction(LastAction(ObservationNoise(env, 1)), 0, 1).describe()
    assert description["observation"] == {"obs": [("count", 1), ("echo", 1), ("rescaled_last_action", 1)]}
    assert (description["action"]["offset"], description["action"]["scale"]) == ([1 - 2 * 99], [2 * 198])
    assert description["control_hz"] == 5
    assert [wrapper["name"] for wrapper in description["observation_wrappers"]] == ["LastAction"]
    kept = sorted(TransformObservation(env, jnp.flip).describe())
    assert kept == ["action", "control_hz", "joints", "observation_wrappers"]
    assert "observation" not in SelectObservation(TransformObservation(env, lambda x: {"a": x}), "a").describe()
    assert fenv.wrappers.Wrapper(env).describe() == {"joints": ["x"]}


def test_check_env_refuses_a_layout_of_the_wrong_size():
    class Mislabelled(Echo):
        def describe(self):
            return {"observation": {"obs": [("count", 3)]}}

    with pytest.raises(fenv.EnvCheckError, match=r"3 numbers in obs, whose shape is \(2,\)"):
        fenv.check_env(Mislabelled())


@pytest.mark.parametrize(("low", "high", "entries"), [([0], [0], "0"), ([-1, 0], [1, 0], "1"), ([2], [2], "0")])
def test_check_env_refuses_actions_that_cannot_move(low, high, entries):
    class Stuck(Echo):
        action_space = Box(low, high)

    with pytest.raises(fenv.EnvCheckError, match=rf"low equal to high in entries \[{entries}\].*ctrlrange"):
        fenv.check_env(Stuck())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ObservationNoise(Echo(), -1), "std is -1"),
        (lambda: ObservationNoise(Echo(), [1, 1, 1]), r"shape \(3,\), but obs has shape \(2,\)"),
        (lambda: ObservationNoise(Everything(), {"sensor": 1}), "Did you mean 'sensors'"),
        (lambda: ObservationNoise(fenv.make("Catch-v0"), 1), "needs float observations"),
        (lambda: ActionDelay(Echo(), 2, 1), "max_steps is 1, but must be a whole number from 2"),
        (lambda: ActionDelay(Echo(), 1, initial_action=[1, 2]), r"initial_action has shape \(2,\)"),
        (lambda: ActionRatePenalty(Counter(), 1), "needs continuous actions"),
        (lambda: ActionRatePenalty(Echo(), {"x": 1}), "must be a finite number"),
        (lambda: LastAction(LastAction(Everything())), "already has"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
