"""Wrappers and options that help training must not change the reported score."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import SyncVectorEnv
from toys import KEY, first_env, rollout
from undeclared import Undeclared

import fenv

pytestmark = pytest.mark.simulator("gymnasium")
FIRE = fenv.as_policy(lambda key, obs: jnp.int32(1))  # in Undeclared, it pays 10, 0, 10


class EpisodicLifeEnv(gymnasium.Wrapper):
    """Keeps the protocol of Stable-Baselines3's wrapper of this name. Every step costs a life."""

    was_real_done = True

    def step(self, action):
        self.obs, reward, self.was_real_done, truncated, info = self.env.step(action)
        return self.obs, reward, True, truncated, info

    def reset(self, **keywords):
        return self.env.reset(**keywords) if self.was_real_done else (self.obs, {})


def halved(env):
    return wrappers.TransformReward(env, lambda reward: reward / 2)


@pytest.mark.parametrize(
    ("wrap", "raw"),
    [
        (lambda env: wrappers.ClipReward(env, -1, 1), [10, 0, 10]),
        (lambda env: wrappers.RecordEpisodeStatistics(wrappers.NormalizeReward(env)), [10, 0, 10]),
        (lambda env: halved(wrappers.RecordEpisodeStatistics(env)), [10, 0, 10]),
        (lambda env: wrappers.ClipReward(halved(env), -1, 1), [5, 0, 5]),
    ],
    ids=["clipped", "normalised", "scaled outside the statistics", "scaled as part of the task"],
)
def test_the_raw_reward_is_read_beneath_the_aids(wrap, raw):
    with fenv.from_gymnasium(lambda: wrap(Undeclared())) as env:
        steps = rollout(env, FIRE, KEY, num_steps=6)
    assert first_env(steps.info["raw_reward"]) == raw * 2 != first_env(steps.reward)
    assert first_env(steps.info["game_over"]) == [False, False, True] * 2


def test_a_reward_wrapper_alone_is_part_of_the_task():
    with fenv.from_gymnasium(lambda: wrappers.RecordEpisodeStatistics(halved(Undeclared()))) as env:
        assert rollout(env, FIRE, KEY, num_steps=6).info == {}


def test_a_lost_life_goes_on_with_the_game_and_a_reset_does_not():
    with fenv.from_gymnasium(lambda: EpisodicLifeEnv(Undeclared())) as env:
        for _ in range(2):
            steps = rollout(env, FIRE, KEY, num_steps=4)
            assert first_env(steps.obs[..., 0]) == [0, 1, 2, 0]
            assert first_env(steps.terminated) == [True] * 4
            assert first_env(steps.info["game_over"]) == [False, False, True, False]


def test_fenvs_own_time_limit_ends_the_game():
    with fenv.from_gymnasium(lambda: wrappers.ClipReward(Undeclared(), -1, 1), max_episode_steps=2) as env:
        assert first_env(rollout(env, FIRE, KEY, num_steps=6).info["game_over"]) == [False, True] * 3


class Whiten(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean, self.count = 0.0, 0


def normalized():
    return wrappers.NormalizeObservation(Undeclared())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: lambda: halved(normalized()), "NormalizeObservation wrapper.*Remove it"),
        (lambda: lambda: Whiten(Undeclared()), "Whiten wrapper.*Remove it"),
        (lambda: SyncVectorEnv([normalized]), "NormalizeObservation wrapper"),
        (lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([Undeclared])), "NormalizeObservation wrapper"),
        (lambda: wrappers.vector.ClipReward(SyncVectorEnv([Undeclared]), -1, 1), "ClipReward wrapper, so scores"),
        (lambda: SyncVectorEnv([lambda: wrappers.NormalizeReward(Undeclared())]), "NormalizeReward wrapper, so scores"),
    ],
)
def test_a_wrapper_that_would_leave_a_score_wrong_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        fenv.from_gymnasium(source())


def test_fixed_statistics_are_part_of_the_task():
    def frozen():
        env = normalized()
        env.obs_rms.mean[:], env.update_running_mean = 2, False
        return env

    with fenv.from_gymnasium(frozen) as env:
        assert first_env(rollout(env, FIRE, KEY, num_steps=6).obs[..., 0]) == [-2, -1, 0] * 2


@pytest.mark.simulator("envpool")
@pytest.mark.parametrize("frame_skip", [1, 3])
def test_envpool_plays_every_life_and_a_reset_starts_a_new_game(frame_skip):
    options = {"episodic_life": True, "info_keys": "lives", "frame_skip": frame_skip}
    with fenv.make("envpool/Breakout-v5", num_envs=2, **options) as env:
        for _ in range(2):
            steps = rollout(env, FIRE, KEY, num_steps=170 // frame_skip, keep=("terminated", "info"))
            for ends, lives, over in zip(
                steps.terminated.T, steps.info["lives"].T, steps.info["game_over"].T, strict=True
            ):
                assert lives[ends][:6].tolist() == [4, 3, 2, 1, 0, 4]
                np.testing.assert_array_equal(over, ends & (lives == 0))


@pytest.mark.simulator("envpool")
@pytest.mark.parametrize("episodic_life", [False, True])
def test_envpool_reports_the_whole_games_raw_score(episodic_life):
    with fenv.make("envpool/SpaceInvaders-v5", reward_clip=True, episodic_life=episodic_life) as env:
        steps = rollout(env, FIRE, KEY, num_steps=800, keep=("reward", "info"))
    length = int(np.flatnonzero(steps.info["game_over"])[0]) + 1
    assert (steps.reward[:length].sum(), steps.info["raw_reward"][:length].sum()) == (17, 285)


@pytest.mark.simulator("envpool")
def test_envpools_time_limit_ends_the_game():
    with fenv.make("envpool/Breakout-v5", episodic_life=True, max_episode_steps=30, info_keys="lives") as env:
        steps = rollout(env, FIRE, KEY, num_steps=31, keep=("truncated", "info"))
    assert np.flatnonzero(steps.truncated).tolist() == np.flatnonzero(steps.info["game_over"]).tolist() == [29]
    assert first_env(steps.info["lives"])[29:] == [4, 5]
