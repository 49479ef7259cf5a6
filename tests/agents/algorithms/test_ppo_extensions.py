"""The places where PPO opens: optimiser, schedules, loss, networks and distribution."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from agent_toys import QUIET, RAW, SMALL, Matching, SignOnly, init, train, update
from jax.flatten_util import ravel_pytree
from toys import KEY, Counter, looping

from fenv_agents import PPO, Normal, fit, load_policy

pytestmark = pytest.mark.slow

ENV, ONE_STEP = looping(Matching()), RAW.replace(num_epochs=1, num_minibatches=1)


def weights(state):
    return np.asarray(ravel_pytree(state.model.params)[0])


def test_another_optimiser_gets_the_scheduled_rate_and_clipped_gradients():
    schedules = {"learning_rate": lambda progress: 0.5 + progress, "clip_range": optax.linear_schedule(1, 0, 1)}
    ppo = ONE_STEP.replace(optimizer=optax.sgd, schedules=schedules, total_steps=1024, max_grad_norm=0.1)
    state = init(ppo, ENV, KEY)
    for rate, clip_range in [(0.005, 0.2), (0.0075, 0.15), (0.01, 0.1)]:
        before, (state, metrics) = state, update(ppo, ENV, state)
        assert np.linalg.norm(weights(state) - weights(before)) == pytest.approx(0.1 * rate, rel=1e-3)
        assert (float(metrics["learning_rate"]), float(metrics["clip_range"])) == pytest.approx((rate, clip_range))


class Predicting(PPO):
    def extra_params(self, env, key):
        return jnp.zeros(())

    def loss(self, model, batch):
        loss, terms = super().loss(model, batch)
        error = (model.extra - 7) ** 2
        return loss + error, terms | {"auxiliary": error}


def test_a_loss_term_is_trained_and_logged():
    ppo = Predicting(**vars(ONE_STEP.replace(learning_rate=0.3)))
    state, metrics = jax.jit(Predicting.train)(ppo, looping(Counter(), 5), KEY)
    assert (float(metrics["auxiliary"][0]), float(state.extra)) == pytest.approx((49, 7), abs=0.1)


def test_the_clipped_value_loss_is_the_larger_of_the_two():
    ppo = ONE_STEP.replace(clip_range_vf=0.25)
    state = init(ONE_STEP, ENV, KEY)
    steps = jax.jit(lambda: ppo.collect(ENV, state, state.model, keep=state.model.transition)[1])()
    batch = jax.tree.map(lambda leaf: leaf[0, :2], state.model.with_values(steps))
    now = batch.value
    # The critic has moved up by 1 since the rollout: towards the first return, and away from the second.
    batch = batch._replace(value=now - 1, advantage=jnp.zeros(2), returns=now + jnp.array([0.0, -2]))
    np.testing.assert_allclose(ppo.loss(state.model, batch)[1]["value_loss"], [0.5 * 0.75**2, 0.5 * 2**2], rtol=1e-5)


def test_a_shared_encoder_is_trained_by_the_critic_too():
    ppo = ONE_STEP.replace(actor_encoder=SignOnly(), share_encoder=True, critic_keys="sign", activation="swish")
    ppo = ppo.replace(optimizer=optax.sgd, max_grad_norm=1e9, critic_hidden_sizes=(5,))
    state = init(ppo, ENV, KEY)
    assert state.critic["hidden_0"]["kernel"].shape == (3, 5)
    kernels = [
        update(ppo.replace(value_coef=c), ENV, state)[0].actor.params["network"]["encoder"]["mine"]["kernel"]
        for c in (0, 1, 2)
    ]
    assert np.abs(kernels[1] - kernels[0]).max() > 1e-4
    np.testing.assert_allclose(kernels[2] - kernels[1], kernels[1] - kernels[0], atol=1e-6)


class Whole(nn.Module):
    @nn.compact
    def __call__(self, inputs, size):
        return nn.Dense(size)(inputs["sign"])


class Squashed(Normal):
    @staticmethod
    def to_action(sample):
        return jnp.tanh(sample)


def test_whole_networks_and_another_distribution_learn_and_must_be_given_again(tmp_path):
    code = {"actor_network": Whole(), "distribution": Squashed}
    result = fit(SMALL.replace(critic_network=Whole(), **code), ENV, tmp_path, **QUIET)
    with pytest.raises(ValueError, match="distribution is 'Squashed', and a run folder holds no code"):
        load_policy(tmp_path, actor_network=Whole())
    policy = load_policy(tmp_path, **code)
    for sign in (-1, 1):
        action, mean = policy((), KEY, obs := Matching().observe(sign))[1], result.policy.outputs((), obs)[1][0]
        assert action["gear"] == sign
        assert float(action["throttle"][0]) == pytest.approx(3 + 3 * np.tanh(mean), abs=1e-5)
        assert float(action["throttle"][0]) == pytest.approx(3 + sign, abs=0.2)


def test_staggered_first_episodes_end_apart_and_are_not_reported():
    _, metrics = train(SMALL.replace(stagger_episodes=True, total_steps=256 * 12), looping(Counter(), 64), KEY)
    assert metrics["episodes"][:4].tolist() == [0] * 4
    assert metrics["episodes"][4:].sum() == 32 and metrics["episodes"].max() < 12
    assert np.nanmin(metrics["episode_length"]) == 64
