"""Pixels, memory, masks, a privileged critic and NaN: each on a tiny task, and all at once."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import COMBINED, RAW, SMALL, Matching, SignOnly, init, roles_of, train, update
from hypothesis import given
from hypothesis import strategies as st
from toys import IDLE, KEY, Counter, CounterSimulator, Everything, bridged_counter, keys, looping, rollout

import fenv
from fenv import TimeStep
from fenv.spaces import Box, Dict, Discrete, MultiDiscrete
from fenv_agents import PPO, memory
from fenv_agents.algorithms.actor_critic import Transition
from fenv_agents.networks import speedups
from fenv_agents.networks.actions import ActionHead

pytestmark = pytest.mark.slow


@jax.jit
def gather(ppo, env, state):
    return ppo.collect(env, state, state.model, keep=state.model.transition)[1]


@pytest.fixture(scope="module")
def combined():
    env = looping(Everything(), 6)
    state = init(COMBINED, env, KEY)
    for _ in range(10):
        state, _ = update(COMBINED, env, state)
    return env, state


def test_with_every_feature_the_update_sees_what_the_rollout_saw(combined):
    _, metrics = update(COMBINED.replace(learning_rate=0.0), *combined)
    chex.assert_tree_all_finite(metrics)
    assert metrics["approx_kl"] < 1e-6
    assert metrics["clip_fraction"] == 0
    assert metrics["episode_return"] > 0  # a masked gear costs a million


def test_the_loss_replays_the_critics_memory_and_the_mask(combined):
    env, state = combined
    steps = gather(COMBINED, env, state)
    assert steps.terminated.any() and steps.truncated.any()
    assert steps.obs["sensors/camera"].dtype == np.uint8
    replayed = jax.jit(jax.vmap(state.model.evaluate_actions, 1, 1))(steps)
    chex.assert_trees_all_close((replayed.log_prob, replayed.value), (steps.log_prob, steps.value), atol=1e-5)


def test_the_actor_needs_no_privileged_part_and_obeys_the_mask(combined):
    env, state = combined
    obs = jax.vmap(Everything().observe)(keys(200))
    public = {name: value for name, value in obs.items() if name != "critic"}
    for deterministic in (True, False):
        policy = COMBINED.policy(state, deterministic)
        _, actions = jax.jit(jax.vmap(policy, (None, 0, 0)))(policy.init(), keys(200), public)
        assert (actions["gear"] + 2 != obs["level"]).all()
        assert jax.vmap(env.action_space.contains)(actions).all()
    values = jax.jit(jax.vmap(lambda obs: COMBINED.value(state, obs)))({"critic": obs["critic"]})
    assert values.std() > 0


def test_each_part_has_its_own_statistics(combined):
    normalizers = combined[1].actor.normalizers
    np.testing.assert_allclose(normalizers["sensors/joints"].mean, [1000, 1000], atol=0.2)
    np.testing.assert_allclose(normalizers["sensors/camera"].mean, [0.5, 0.5], atol=0.01)
    raw = jax.jit(lambda: SMALL.replace(raw_keys="sign").init(looping(Matching()), KEY).actor.normalizers)()
    assert (raw["sign"].enabled, raw["constant"].enabled) == (False, True)


@given(st.lists(st.booleans(), min_size=5, max_size=5))
def test_a_masked_distribution_is_the_one_over_the_allowed_values(flags):
    logits, allowed = np.array([0.3, -1, 2, 0.5, 0], np.float32), np.array(flags)
    head = ActionHead.for_space(MultiDiscrete([3, 2]))
    distribution = head.distribution(head.masked(jnp.asarray(logits), [jnp.asarray(allowed)]), jnp.zeros(0))
    entropy = 0
    for row, span in enumerate([slice(0, 3), slice(3, 5)]):
        odds = np.exp(logits[span]) * (allowed[span] | ~allowed[span].any())
        odds /= odds.sum()
        np.testing.assert_allclose(np.exp(distribution.log_probs[row]), np.append(odds, [0] * row), atol=1e-6)
        assert distribution.mode().choices[row] == odds.argmax()
        entropy -= sum(p * np.log(p) for p in odds if p)
    assert distribution.entropy() == pytest.approx(entropy, abs=1e-5)


class Recall(fenv.Env):
    """Shows a sign, then nothing, and on the third step pays for naming it."""

    observation_space = Box(-9, 9, (1,))
    action_space = Discrete(2)

    def reset(self, key):
        sign = jax.random.rademacher(key, (), jnp.float32)
        return (sign, jnp.int32(0)), TimeStep.of(sign[None])

    def step(self, state, action):
        sign, count = state[0], state[1] + 1
        reward = (count == 3) & (action == (sign > 0))
        return (sign, count), TimeStep.of(jnp.zeros(1), reward, count == 3)


RECURRENT = SMALL.replace(memory_size=8, sequence_length=8, total_steps=15_000)


def test_a_memory_solves_what_reacting_cannot():
    env = looping(Recall(), 3)
    policy = RECURRENT.policy(train(RECURRENT, env, KEY)[0])
    assert fenv.evaluate(env, policy, KEY, 64).returns.mean() == 1


class FirstEpisodeDiffers(fenv.Env):
    """Episodes of 3 steps that show the step's index, plus `offset` throughout the first."""

    offset: float
    terminates: bool

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-np.inf, np.inf, (1,))
    auto_resets = True

    def reset(self, key):
        return jnp.int32(0), TimeStep.of(jnp.full(1, self.offset, jnp.float32))

    def step(self, count, action):
        def shown(index, episode):
            return jnp.full(1, index + self.offset * (episode == 0), jnp.float32)

        done = count % 3 == 2
        timestep = TimeStep.of(shown(count % 3 + 1, count // 3), 0.0, done & self.terminates, done & ~self.terminates)
        return count + 1, timestep.replace(obs=shown((count + 1) % 3, (count + 1) // 3))


@pytest.mark.parametrize("terminates", [True, False])
def test_memory_is_cleared_at_both_kinds_of_end_but_values_the_final_observation(terminates):
    ppo = RECURRENT.replace(num_envs=4, num_steps=6, sequence_length=6, normalize_observations=False)
    envs = [FirstEpisodeDiffers(offset, jnp.asarray(terminates)) for offset in (0, 2)]
    states = [init(ppo, env, KEY) for env in envs]
    plain, shifted = (gather(ppo, env, s) for env, s in zip(envs, states, strict=True))
    acted = [rollout(env, ppo.policy(states[0]), KEY, 1, 6).action for env in envs]
    for one, other in [acted, (plain.value, shifted.value), (plain.final_value, shifted.final_value)]:
        assert (one[:3] != other[:3]).all()
        np.testing.assert_array_equal(one[3:], other[3:])

    carry = jnp.zeros(8)
    for index in range(4):
        carry, value = states[0].model.value(carry, {"obs": jnp.full(1, index, jnp.float32)})
    assert plain.final_value[2, 0] == pytest.approx(float(value), abs=1e-6)
    assert abs(value - ppo.value(states[0], jnp.full(1, 3.0))) > 1e-3  # what a cleared memory would say


def test_minibatches_hold_every_step_once_an_epoch_in_sequences():
    steps = Transition(*[None] * 5, valid=np.ones((16, 6), bool))
    rows = np.asarray(PPO(memory_size=1, sequence_length=8).in_minibatches(KEY, steps)[1])
    assert rows.shape == (16, 3, 8)
    assert (np.diff(rows) == 6).all()
    assert (np.sort(rows.reshape(4, -1)) == np.arange(96)).all()


@pytest.mark.parametrize(("size", "stride"), [(8, 4), (4, 2), (3, 1)])
def test_the_convolutions_gradient_is_that_of_xlas_own(size, stride):
    rng = np.random.default_rng(0)
    image, kernel = (rng.normal(size=shape).astype(np.float32) for shape in [(15, 18, 2), (size, size, 2, 3)])

    def gradients(function):
        return jax.jit(jax.grad(lambda *inputs: jnp.sin(function(*inputs, stride)).sum(), (0, 1)))(image, kernel)

    chex.assert_trees_all_close(gradients(speedups.convolve), gradients(speedups._native), atol=1e-3)


def test_catch_can_always_be_won_from_its_pictures():
    def follow_the_ball(key, picture):
        ball, paddle = (jnp.argmax((picture[::3, ::3, 0] == red).any(axis=0)) for red in (232, 52))
        return 1 + jnp.sign(ball - paddle)

    play = jax.jit(fenv.evaluate)
    assert play(fenv.make("Catch-v0"), fenv.as_policy(follow_the_ball), KEY).returns.min() == 1
    assert play(fenv.make("Catch-v0"), IDLE, KEY).returns.mean() < -0.5


def test_images_are_stored_once_and_as_bytes():
    env = fenv.make("Catch-v0")
    programs = [PPO(num_envs=64, num_steps=steps, num_minibatches=steps, hidden_sizes=(4,)) for steps in (64, 320)]
    state = jax.eval_shape(PPO.init, programs[0], env, KEY)
    small, large = (update.lower(ppo, env, state).compile().memory_analysis().temp_size_in_bytes for ppo in programs)
    assert 0.9 < (large - small) / (64 * 256 * 24 * 24 * 3) < 1.2


def test_what_cannot_fit_is_refused_with_the_estimate(monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda: 16 * 2**30)
    ppo, env = PPO(num_envs=2**16, num_steps=2**8, num_minibatches=2**12), fenv.make("Catch-v0")
    with pytest.raises(MemoryError, match=r"needs about 2\d\.\d GiB \(28\.\d for the rollout.*the device has 16\.0"):
        ppo.init(env, KEY)
    jax.eval_shape(PPO.init, ppo.replace(num_steps=2**6), env, KEY)


def test_the_users_own_encoder_is_trained():
    ppo, task = SMALL.replace(actor_encoder=SignOnly(), critic_keys=["sign"]), Matching(1000)
    state, _ = train(ppo, looping(task), KEY)
    assert state.actor.params["network"]["encoder"]["mine"]["bias"].any()
    assert [ppo.policy(state)((), KEY, task.observe(sign))[1]["gear"] for sign in (-1, 1)] == [-1, 1]


VECTOR, PICTURE = Box(0, 1, (3,)), Box(0, 255, (64, 64, 3), np.uint8)


@pytest.mark.parametrize(
    ("space", "settings", "actor", "critic", "images"),
    [
        (Dict(policy=VECTOR, critic=VECTOR, teacher=VECTOR), {}, "policy", "critic", ""),
        (Dict(policy=VECTOR), {}, "policy", "policy", ""),
        (Dict(state=VECTOR, privileged_state=VECTOR), {}, "state", "privileged_state", ""),
        (Dict(a=Dict(rgb=PICTURE), ab=VECTOR), {"actor_keys": "a"}, "a/rgb", "a/rgb ab", "a/rgb"),
        (Box(0, 255, (4, 84, 84), np.uint8), {}, "obs", "obs", "obs"),
        (Box(0, 255, (7, 7, 3), np.uint8), {}, "obs", "obs", ""),
        (Box(0, 1, (10, 10, 4)), {"image_keys": "obs"}, "obs", "obs", "obs"),
    ],
)
def test_roles(space, settings, actor, critic, images):
    roles = roles_of(PPO(**settings), space, Discrete(2))
    found = roles.actor, roles.critic, [part.name for part in roles.parts if part.is_image]
    assert list(map(" ".join, found)) == [actor, critic, images]


def test_masks_keep_the_order_given():
    space = Dict(attack=VECTOR, move=VECTOR)
    assert roles_of(PPO(mask_keys=["move", "attack"]), space, MultiDiscrete([3, 3])).mask == ("move", "attack")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"actor_keys": ["sensor"]}, "actor_keys names 'sensor'.*Did you mean 'sensors'"),
        ({"actor_keys": []}, "the actor must see some"),
        ({"image_keys": "critic"}, "an image is a Box of 2"),
        ({"mask_keys": "critic"}, "2 flags, but a mask needs one for each of the action's 7"),
        ({"memory_size": 4, "sequence_length": 5}, "must divide num_steps"),
        ({"memory_size": 4, "num_envs": 6}, r"6 sequences does not split into 4.*\[2, 3, 6\]"),
        ({"actor_encoder": SignOnly}, "must be an instance"),
        ({"adaptive_kl": 0.01, "num_epochs": 1, "num_minibatches": 1}, "needs at least 2 gradient steps"),
        ({"total_steps": 2**50}, "the limit is"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(PPO(**settings).train, looping(Everything()), KEY)


def test_the_learning_rate_follows_the_kl_within_bounds():
    ppo = PPO(learning_rate=1e-3, adaptive_kl=0.01)
    scales = [
        ppo._adapted(jnp.float32(scale), kl) for scale, kl in [(1, 0.03), (1, 0.01), (1, 0.004), (9, 0), (0.011, 1)]
    ]
    np.testing.assert_allclose(scales, [1 / 1.5, 1, 1.5, 10, 0.01], rtol=1e-6)

    env = looping(Matching())
    for rate in (1e-5, 1e-2):
        _, metrics = train(SMALL.replace(learning_rate=rate, adaptive_kl=0.002), env, KEY)
        assert 0.0005 < np.median(metrics["approx_kl"][5:]) < 0.006


class Exploding(fenv.wrappers.Wrapper):
    """Env 0 of the batch emits `poison` from its third step on, until it is reset from outside."""

    poison: float = np.nan

    def reset(self, key):
        inner, timestep = self.env.reset(key)
        return (inner, jnp.int32(0), jnp.asarray(False)), timestep

    def step(self, state, action):
        (inner, timestep), age, doomed = self.env.step(state[0], action), state[1] + 1, state[2]
        bad = doomed & (age >= 3)
        obs, reward = (jnp.where(bad, self.poison, value) for value in (timestep.obs, timestep.reward))
        return (inner, age, doomed), timestep.replace(obs=obs, final_obs=obs, reward=reward)


@pytest.mark.parametrize("memory_size", [0, 4])
def test_an_env_that_emits_nan_is_contained_counted_and_reset(memory_size):
    ppo, task = SMALL.replace(num_envs=64, memory_size=memory_size), looping(Counter(), 40)
    state = init(ppo, Exploding(task), KEY)
    for poison in (np.nan, np.inf, -1e30):
        inner, age, _ = state.rollout.env_state
        state = state.replace(rollout=state.rollout.replace(env_state=(inner, age, jnp.arange(64) == 0)))
        before = state
        state, metrics = update(ppo, Exploding(task, poison), state)
        chex.assert_tree_all_finite(state.replace(key=None, rollout=state.rollout.replace(env_state=None)))
        assert (metrics["nonfinite_steps"], metrics["nonfinite_gradients"]) == (14, 0)
        assert state.actor.normalizers["obs"].count - before.actor.normalizers["obs"].count == 64 * 16 - 14
        assert state.rollout.obs[0] == 0 and state.rollout.obs[1] > 0
        assert (state.critic["output"]["bias"] != before.critic["output"]["bias"]).all()
    assert (metrics["episodes"], metrics["episode_return"]) == (63, 40)


class ExplodingSimulator(CounterSimulator):
    def step(self, action):
        if len(self.calls) == 3:
            self.obs[0, 1] = np.nan
        return super().step(action)


@pytest.mark.parametrize(("reset_nonfinite", "invalid_steps"), [(False, 4), (True, 1)])
def test_a_simulators_nan_is_left_out_until_its_episode_ends(reset_nonfinite, invalid_steps):
    with bridged_counter(4, kind=ExplodingSimulator, ends_at=6, reset_nonfinite=reset_nonfinite) as (env, _):
        state, metrics = train(SMALL.replace(num_envs=4, total_steps=128), env, KEY)
    assert metrics["nonfinite_steps"].tolist() == [invalid_steps, 0]
    assert metrics["episode_length"].tolist() == [6, 6]
    chex.assert_tree_all_finite((state.actor, state.critic))


def test_a_gradient_that_is_not_finite_is_dropped_and_counted():
    state, metrics = train(RAW.replace(learning_rate=1e9), looping(Matching()), KEY)
    assert metrics["nonfinite_gradients"].sum() > 0
    chex.assert_tree_all_finite((state.actor.params, state.critic))


class Logging(Counter):
    def _report(self, count, reward):
        count, timestep = super()._report(count, reward)
        return count, timestep.replace(info={"log": {"Reward/alive": jnp.where(count == 20, 7.0, jnp.nan)}})


def test_an_envs_log_reaches_the_metrics():
    _, metrics = train(SMALL.replace(total_steps=512), looping(Logging()), KEY)
    np.testing.assert_array_equal(metrics["log/Reward/alive"], [np.nan, 7])


@pytest.mark.parametrize("shape", [(5, 3), (3, 5), (5, 1)])
def test_a_dense_layers_gradient_is_that_of_a_plain_product(shape):
    rng = np.random.default_rng(0)
    x, kernels = (rng.normal(size=size).astype(np.float32) for size in [(7, shape[0]), (2, *shape)])

    def gradients(function):
        gradient = jax.grad(lambda *inputs: jnp.sin(function(*inputs)).sum(), (0, 1))
        return jax.jit(jax.vmap(gradient, (None, 0)))(x, kernels)

    chex.assert_trees_all_close(gradients(speedups.product), gradients(jnp.matmul), atol=1e-5)
