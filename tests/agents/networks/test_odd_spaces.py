"""Bounds, layouts, masks and values that ordinary envs have, and that a policy must not misread."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import SMALL, roles_of, train
from hypothesis import given
from hypothesis import strategies as st
from toys import KEY, keys, looping

import fenv
from fenv import TimeStep
from fenv.spaces import Box, Dict, Discrete, Tuple
from fenv_agents import PPO, Actor
from fenv_agents.networks.actions import ActionHead, RawAction
from fenv_agents.networks.normalization import Normalizer

MOST, VECTOR = float(np.finfo(np.float32).max), Box(0, 1, (3,))


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (-MOST, MOST, [-1, 0, 1]),
        (-1e10, 1e10, [-1, 0, 1]),
        (10, np.inf, [10, 11, 12]),
        (10, MOST, [10, 11, 12]),
        (-np.inf, -50, [-52, -51, -50]),
        (-30, np.inf, [-1, 0, 1]),
        (0, 1000, [0, 500, 1000]),
    ],
)
def test_where_exploration_starts(low, high, expected):
    head = ActionHead.for_space(Box(low, high, (3,)))
    assert head.to_env(RawAction(jnp.array([-1.0, 0, 1]), jnp.zeros(0, int))).tolist() == expected


@pytest.mark.parametrize(
    ("shape", "settings", "encoded"),
    [
        ((32, 16, 16), {}, (16, 16, 32)),
        ((12, 8, 8), {"image_keys": "obs"}, (8, 8, 12)),
        ((17, 19, 19), {}, (19, 19, 17)),
        ((16, 16, 32), {}, (16, 16, 32)),
        ((4, 84, 84, 3), {}, (84, 84, 12)),
        ((16, 16, 32), {"image_layout": "CHW"}, (16, 32, 16)),
    ],
)
def test_an_images_rows_columns_and_channels(shape, settings, encoded):
    (part,) = roles_of(PPO(**settings), Box(0, 1, shape), Discrete(2)).parts
    assert jax.eval_shape(part.encode, part.example()).shape == encoded


@pytest.mark.parametrize(
    ("observed", "cure"),
    [(Box(0, 1, (16, 16, 16)), {"image_layout": "CHW"}), (Dict(action_mask=VECTOR, x=VECTOR), {"mask_keys": ()})],
)
def test_a_layout_or_a_mask_in_doubt_is_refused_with_its_cure(observed, cure):
    with pytest.raises(ValueError, match=f"[Ss]et {next(iter(cure))}"):
        roles_of(PPO(), observed, Discrete(2))
    roles_of(PPO(**cure), observed, Discrete(2))


class Masked(fenv.Env):
    observation_space = VECTOR
    action_space = Discrete(2)

    def reset(self, key):
        return key, TimeStep.of(jnp.zeros(3)).replace(info={"action_mask": jnp.array([True, False])})

    def step(self, key, action):
        return self.reset(key)


@pytest.mark.parametrize("use", [SMALL.resolve, lambda env: jax.eval_shape(SMALL.train, env, KEY)])
def test_what_cannot_be_acted_on_rightly_is_refused(use):
    with pytest.raises(ValueError, match="would take forbidden actions"):
        use(looping(Masked()))
    with pytest.raises(ValueError, match=r"entries \[1\] no room"):
        use(looping(type("Stuck", (Masked,), {"action_space": Box([-1, 0], [1, 0])})()))


def test_a_mask_in_info_may_be_ignored_on_purpose():
    jax.eval_shape(SMALL.replace(mask_keys=()).resolve(env := looping(Masked())).train, env, KEY)


def test_a_policy_names_the_observation_that_it_cannot_read():
    env = fenv.wrappers.TransformObservation(looping(Masked()), lambda obs: {"state": obs, "rgb": jnp.zeros((4, 4))})
    actor = jax.eval_shape(lambda: Actor.create(KEY, VECTOR, Discrete(2)))
    with pytest.raises(ValueError, match=r"one array of shape \(3,\).*'rgb': \(4, 4\).*SelectObservation"):
        jax.eval_shape(lambda actor: fenv.rollout(env, actor, KEY, 1, 1), actor)


def test_a_mask_deep_in_the_observation_is_obeyed():
    actor = Actor.create(KEY, Tuple([Dict(inner=Dict(action_mask=VECTOR)), VECTOR]), Discrete(3), hidden_sizes=(2,))
    obs = {"inner": {"action_mask": jnp.array([1.0, 0, 1])}}, jnp.zeros(3)
    actions = jax.jit(jax.vmap(lambda key: actor.replace(deterministic=False)((), key, obs)[1]))(keys(128))
    assert set(actions.tolist()) == {0, 2}


def test_calibration_is_no_input_and_a_constant_is_not_amplified():
    assert roles_of(PPO(), Dict(qpos=VECTOR, sensor_param=Dict(camera=VECTOR)), Discrete(2)).actor == ("qpos",)
    data = jnp.stack([jnp.full(100, 0.7), jnp.linspace(0, 1, 100)], axis=1)
    normalizer = Normalizer.create((2,), True).replace(mean=data[0]).updated(data, jnp.ones(100, bool))
    np.testing.assert_allclose(
        normalizer.standardize(normalizer.mean + 0.001), [0.001, 0.001 / data[:, 1].std()], rtol=1e-3
    )


@given(st.floats(1e6, 1e14), st.integers(0, 99), st.booleans())
def test_one_wild_value_is_counted_and_ruins_nothing(wild, seed, is_first_batch):
    data, everywhere = jnp.float32(np.random.default_rng(seed).normal(size=(2, 512, 1))), jnp.ones(512, bool)
    normalizer = Normalizer.create((1,), True)
    normalizer = normalizer if is_first_batch else normalizer.updated(data[0], everywhere)
    limited, outliers = normalizer.limit_outliers(data[1].at[7].set(wild), everywhere, normalizer.mean)
    assert outliers == 1
    assert 0.8 < normalizer.updated(limited, everywhere).variance < 3


class Ranging(fenv.Env):
    """One step. It pays for saying whether the sensor reads `far`, and adds `bonus` in 1 of 2,000."""

    far: float = np.inf
    bonus: float = 0.0
    pay: float = 1.0

    observation_space = Box(0, np.inf, (1,))
    action_space = Discrete(2)

    def reset(self, key):
        draw = jax.random.uniform(key)
        return draw, TimeStep.of(jnp.where(draw > 0.5, self.far, draw)[None])

    def step(self, draw, action):
        reward = self.pay * (action == (draw > 0.5)) + jnp.where(draw > 0.9995, self.bonus, 0)
        return draw, TimeStep.of(jnp.zeros(1), reward, True)


def trained_score(task):
    state, metrics = train(SMALL.replace(learning_rate=1e-3), looping(task), KEY)
    return fenv.evaluate(looping(task.replace(bonus=0, pay=1)), state.actor, KEY).returns.mean(), metrics


def test_an_infinite_reading_that_the_space_allows_is_learnt_from():
    score, metrics = trained_score(Ranging())
    assert (score, metrics["nonfinite_steps"].sum()) == (1, 0)


def test_a_huge_reward_is_reported_and_learning_goes_on_but_a_first_reward_is_no_outlier():
    score, metrics = trained_score(Ranging(far=10, bonus=1e9))
    assert score == 1 and 5 < metrics["outliers"].sum() < 30
    assert trained_score(Ranging(far=10, bonus=1e6, pay=0))[1]["outliers"].sum() == 0


def test_debug_nans_stays_quiet_on_healthy_training():
    with jax.debug_nans():
        _, metrics = jax.jit(PPO.train)(SMALL.replace(total_steps=256), fenv.make("Pendulum-v1"), KEY)
    assert metrics["episodes"].tolist() == [0]
