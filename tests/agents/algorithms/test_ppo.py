"""PPO on tiny tasks with known answers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import RAW, SMALL, Matching, init, train, update
from toys import KEY, Counter, bridged_counter, count_compilations, keys, looping

import fenv
from fenv import TimeStep
from fenv_agents import PPO


class Blind(Counter):
    def _report(self, count, reward):
        return count, TimeStep.of(jnp.ones(1), reward, count >= self.ends_at)


class Delayed(Counter):
    """Action 1 on the first step costs 1, and pays 3 on the third."""

    def reset(self, key):
        return jnp.zeros(2), TimeStep.of(jnp.zeros(1))

    def step(self, state, action):
        count, invested = state[0] + 1, jnp.where(state[0] == 0, action, state[1])
        reward = invested * jnp.select([count == 1, count == 3], [-1, 3], 0)
        return jnp.stack([count, invested]), TimeStep.of(count[None], reward, count == 3)


@pytest.mark.parametrize(
    ("ends_at", "limit", "bootstrap_terminations", "low", "high"),
    [(99, 5, False, 9.5, 10.5), (5, 99, False, 2, 4), (5, 99, True, 9.5, 10.5)],
)
def test_a_time_out_is_not_a_death(ends_at, limit, bootstrap_terminations, low, high):
    ppo = RAW.replace(bootstrap_terminations=bootstrap_terminations)
    state, _ = train(ppo, looping(Blind(ends_at), limit), KEY)
    assert low < ppo.value(state, jnp.ones(1)) < high


def test_the_critic_bootstraps_from_the_final_observation():
    # Only a time-out's final observation is 1, and it is never acted on. Its value stays the untrained one.
    ppo = RAW.replace(learning_rate=0.0, num_minibatches=1, num_epochs=1)
    env = looping(Counter(), 1)
    state = init(ppo, env, KEY)
    start, final = ppo.value(state, jnp.zeros(1)), ppo.value(state, jnp.ones(1))
    assert abs(final - start) > 0.05
    assert update(ppo, env, state)[1]["value_loss"] == pytest.approx(float(1 + 0.9 * final - start) ** 2 / 2, rel=1e-4)


@pytest.mark.parametrize("offset", [0, 1000])
def test_it_learns_discrete_and_continuous_actions_from_raw_observations(offset):
    env = Matching(offset)
    policy = SMALL.policy(train(SMALL, looping(env), KEY)[0])
    for sign in (-1, 1):
        _, action = policy(policy.init(), KEY, env.observe(sign))
        assert action["gear"] == sign
        assert action["throttle"][0] == pytest.approx(3 + sign, abs=0.15)


@pytest.mark.parametrize(("gamma", "best_return"), [(0.9, 2), (0.3, 0)])
def test_the_discount_decides_whether_to_invest(gamma, best_return):
    env, ppo = looping(Delayed()), SMALL.replace(gamma=gamma)
    assert fenv.evaluate(env, ppo.policy(train(ppo, env, KEY)[0]), KEY, 1).returns == best_return


def test_the_update_sees_what_the_rollout_saw():
    # A trained policy, on observations that have just shifted: the statistics have far to move.
    state, _ = train(SMALL, looping(Matching(1000)), KEY)
    _, metrics = update(SMALL.replace(learning_rate=0.0), looping(Matching(1010)), state)
    chex.assert_tree_all_finite(metrics)
    assert metrics["approx_kl"] < 1e-6
    assert metrics["clip_fraction"] == 0


def test_a_return_is_missing_until_an_episode_ends_and_is_raw():
    _, metrics = train(SMALL, looping(Counter(pay=-1.0, marked=3), 200), KEY)
    assert np.isnan(metrics["episode_return"][:12]).all()
    ended = {
        name: float(metrics[name][12]) for name in ("episode_return", "episodes", "success_once", "success_at_end")
    }
    assert ended == {"episode_return": -200, "episodes": 16, "success_once": 1, "success_at_end": 0}
    assert np.nanmin(metrics["episode_length"]) == np.nanmax(metrics["episode_length"]) == 200


def test_reward_normalisation_removes_the_scale():
    losses = [train(SMALL, looping(Counter(pay=pay), 10), KEY)[1]["value_loss"][:3] for pay in (1.0, 1024.0)]
    np.testing.assert_allclose(*losses, rtol=1e-3)


def test_annealing():
    env = looping(Matching())
    rates = train(SMALL, env, KEY)[1]["learning_rate"]
    np.testing.assert_allclose(rates, np.linspace(1e-2, 0, 117, endpoint=False), atol=1e-8)
    assert (train(SMALL.replace(anneal_learning_rate=False), env, KEY)[1]["learning_rate"] == 1e-2).all()


@pytest.mark.parametrize(("target_kl", "gradient_steps"), [(None, 16), (1e-7, 1)])
def test_target_kl_ends_the_update(target_kl, gradient_steps):
    ppo, env = SMALL.replace(target_kl=target_kl), looping(Matching())
    state, _ = update(ppo, env, init(ppo, env, KEY))
    assert state.optimizer[1].count == gradient_steps


def test_gradients_are_clipped_by_their_global_norm():
    def first_gradient(max_grad_norm):
        ppo, env = RAW.replace(num_epochs=1, num_minibatches=1, max_grad_norm=max_grad_norm), looping(Matching())
        return np.asarray(update(ppo, env, init(ppo, env, KEY))[0].optimizer[1].mu) / 0.1  # Adam's first moment

    whole = first_gradient(1e9)
    assert np.linalg.norm(whole) > 1
    np.testing.assert_allclose(first_gradient(0.01), 0.01 * whole / np.linalg.norm(whole), rtol=1e-3, atol=1e-9)


def test_an_entropy_bonus_keeps_the_policy_random():
    env = looping(Matching())
    plain, bonus = (train(SMALL.replace(entropy_coef=c), env, KEY)[1]["entropy"][-1] for c in (0, 1))
    assert bonus > plain + 1


def test_train_is_a_scan_of_update():
    ppo, env = SMALL.replace(total_steps=512), looping(Matching())
    state = init(ppo, env, KEY)
    for _ in range(2):
        state, _ = update(ppo, env, state)
    chex.assert_trees_all_close(state.actor, train(ppo, env, KEY)[0].actor, atol=1e-5)


def test_new_hyperparameters_and_further_updates_compile_nothing(x64):
    env, ppo = fenv.make("Pendulum-v1"), SMALL.replace(hidden_sizes=(3,))
    state, _ = update(ppo, env, init(ppo, env, KEY))
    other = ppo.replace(learning_rate=np.float64(1e-4), entropy_coef=1, target_kl=0.1, anneal_learning_rate=False)
    with count_compilations() as compiled:
        update(other, env.replace(gravity=3), state)
    assert not compiled


def test_vmap_sweeps_settings_over_one_simulator():
    ppo = SMALL.replace(num_envs=2, total_steps=64)
    with bridged_counter(4, ends_at=4) as (env, simulator):
        sweep = jax.jit(jax.vmap(lambda rate: ppo.replace(learning_rate=rate).train(env, KEY)))
        states, metrics = sweep(jnp.array([0.0, 0.01]))
        assert metrics["episode_return"].tolist() == [[4, 4], [4, 4]]
        assert simulator.calls.count("step") == 32
    assert states.critic["output"]["bias"].astype(bool).tolist() == [[False], [True]]


def test_a_sampling_policy_stays_within_bounds():
    env = looping(Matching())
    state = init(SMALL, env, KEY)
    for deterministic in (True, False):
        policy = SMALL.policy(state, deterministic)
        actions = jax.vmap(lambda key: policy((), key, Matching().observe(1))[1])(keys(50))  # noqa: B023
        assert jax.vmap(env.action_space.contains)(actions).all()
        assert (len(np.unique(actions["throttle"])) == 1) == deterministic


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_envs": 5, "num_steps": 13, "num_minibatches": 2}, r"65 samples does not split into 2.*\[1, 5, 13\]"),
        ({"num_envs": 2, "num_steps": 2, "num_minibatches": 4}, "minibatches of at least 2"),
        ({"num_envs": 10**6, "num_steps": 10**4}, "above the limit"),
        ({"gamma": 99}, "gamma is 99.0, but must be a number from 0 to 1"),
        ({"learning_rate": float("nan")}, "learning_rate is nan"),
        ({"total_steps": 0}, "total_steps is 0"),
        ({"normalize_rewards": "false"}, "must be True or False"),
        ({"hidden_sizes": 64}, "must be a tuple"),
        ({"activation": "gelu"}, "must be one of"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PPO(**settings).init(looping(Counter()), KEY)


@pytest.mark.parametrize("key", [jax.random.PRNGKey(0), jax.random.key(0, impl="rbg")], ids=["raw", "rbg"])
def test_the_env_and_the_state_get_the_callers_kind_of_key(key):
    class Watchful(fenv.envs.CartPole):
        def reset(self, given):
            assert (given.dtype, given.shape) == (key.dtype, key.shape)
            return super().reset(given)

    state, _ = jax.eval_shape(PPO(total_steps=4096).train, fenv.wrappers.AutoReset(Watchful()), key)
    assert (state.key.dtype, state.key.shape) == (key.dtype, key.shape)
