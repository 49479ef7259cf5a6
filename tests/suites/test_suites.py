"""gymnax and Jumanji, against their own steps. What all four suites share is tested here, where it is cheapest."""

import functools
import importlib
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import roles_of

import fenv
from fenv.spaces import Discrete, MultiDiscrete
from fenv.wrappers import RandomizePhysics
from fenv_agents import PPO
from fenv_agents.cli import main

KEY = jax.random.key(0)
needs_gymnax, needs_jumanji = pytest.mark.simulator("gymnax"), pytest.mark.simulator("jumanji")
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)


@jax.jit
def _play(env, actions):
    return jax.lax.scan(env.step, env.reset(KEY)[0], actions)[1]


def play(env, actions):
    return jax.device_get(_play(env, actions))


def ends(flags):
    return (np.flatnonzero(flags) + 1).tolist()


@pytest.mark.parametrize(
    "env_id",
    [
        pytest.param("gymnax/Catch-bsuite", marks=needs_gymnax),
        pytest.param("gymnax/Pendulum-v1", marks=needs_gymnax),
        pytest.param("jumanji/Knapsack-v1", marks=needs_jumanji),
        pytest.param("jumanji/Minesweeper-v0", marks=needs_jumanji),
    ],
)
def test_conformance(env_id):
    fenv.check_env(fenv.make(env_id, max_episode_steps=10), num_steps=24)


@needs_gymnax
def test_gymnax_steps_as_it_does_itself_up_to_the_final_observation():
    theirs, params = importlib.import_module("gymnax").make("CartPole-v1")
    params = params.replace(gravity=3.0, masspole=0.5, total_mass=1.5, polemass_length=0.25)
    env = fenv.make("gymnax/CartPole-v1", gravity=3, masspole=0.5)
    steps, state = play(env, jnp.ones(30, int)), jax.jit(env.reset)(KEY)[0].inner.inner.inner
    last = ends(steps.done)[0]
    for t in range(last):
        _, state, reward, terminated, _, info = theirs.step(KEY, state, 1, params)
        assert_close(steps.final_obs[t], info["final_observation"])
        assert (steps.reward[t], steps.terminated[t]) == (reward, terminated)
    starts = np.asarray(steps.obs[steps.done])
    assert np.abs(starts).max() < 0.05
    assert len(np.unique(starts, axis=0)) == len(starts) > 1

    on_time, early = (play(env.replace(max_episode_steps=n), jnp.ones(30, int)) for n in (last, last - 1))
    assert (on_time.terminated[last - 1], on_time.truncated[last - 1]) == (True, False)
    assert (early.terminated[last - 2], early.truncated[last - 2]) == (False, True)


@needs_gymnax
@pytest.mark.parametrize(
    ("options", "expected"), [({}, [200]), ({"max_episode_steps": 230}, [230]), ({"frame_skip": 2}, [100, 200])]
)
def test_gymnax_time_limits(options, expected):
    steps = play(fenv.make("gymnax/MountainCar-v0", **options), jnp.ones(240, int))
    assert (ends(steps.truncated), ends(steps.terminated)) == (expected, [])


@needs_gymnax
def test_a_users_gymnax_env_keeps_its_own_truncations(monkeypatch):
    gymnax = importlib.import_module("gymnax")

    class Impatient(gymnax.environments.MountainCar):
        def is_truncated(self, state, params):
            return super().is_truncated(state, params) | (state.time == 3)

    monkeypatch.setitem(gymnax.registration._registry, "Impatient-v0", Impatient)
    monkeypatch.setattr(gymnax, "registered_envs", ["Impatient-v0"])
    env = fenv.make("gymnax/Impatient-v0", max_episode_steps=2)
    assert ends(play(env, jnp.ones(7, int)).truncated) == [2, 4, 6]
    steps = play(env.replace(max_episode_steps=5), jnp.ones(7, int))
    assert (ends(steps.truncated), ends(steps.terminated)) == ([3, 6], [])


@needs_gymnax
def test_gymnax_parameters_are_leaves():
    env = fenv.make("gymnax/CartPole-v1", num_envs=4)
    traces = []

    @jax.jit
    def first_step(env):
        traces.append(env)
        return env.step(env.reset(KEY)[0], 1)[1].obs

    made = [first_step(fenv.make("gymnax/CartPole-v1", num_envs=4, force_mag=force)) for force in (5, 10.0)]
    assert_close(first_step(env), made[1])
    assert (len(traces), env.num_envs) == (1, 4)
    assert_close(jax.vmap(lambda force: first_step(env.replace(force_mag=force)))(jnp.array([5.0, 10.0])), made)
    assert made[0][1] < made[1][1]

    steps = play(RandomizePhysics(env.replace(max_episode_steps=2), {"gravity": (1, 20)}), jnp.ones(6, int))
    assert np.unique(steps.info["physics"]["gravity"], return_counts=True)[1].tolist() == [2, 2, 2]


@needs_jumanji
def test_jumanji_steps_as_it_does_itself_but_a_time_out_is_a_truncation():
    jumanji = importlib.import_module("jumanji")
    generator = jumanji.environments.routing.maze.generator.ToyGenerator()
    theirs, env = jumanji.make("Maze-v0", generator=generator), fenv.make("jumanji/Maze-v0", generator=generator)
    actions = jnp.arange(40, dtype=jnp.int32) % 2 * 2  # up and down, which never finds the target
    with jax.numpy_rank_promotion("allow"):
        expected = jax.jit(lambda: jax.lax.scan(theirs.step, theirs.reset(KEY)[0], actions[:25])[1])()
    assert (ends(expected.last()), expected.discount[-1]) == ([25], 0)

    steps = play(env, actions)
    assert (ends(steps.truncated), ends(steps.terminated)) == ([25], [])
    assert_close(steps.final_obs["agent_position"]["row"][:25], expected.observation.agent_position.row)
    assert_close(steps.final_obs["action_mask"][:25], expected.observation.action_mask)
    assert steps.obs["step_count"][23:26].tolist() == [24, 0, 1]
    assert ends(play(env.replace(max_episode_steps=30), actions).done) == [30]

    picture = jax.jit(lambda: env.render(env.reset(KEY)[0]))()
    assert (picture.shape, picture.dtype) == ((384, 384, 3), np.uint8)
    assert np.all(np.asarray(picture) == [0, 255, 0], axis=-1).mean() > 0.01  # the agent's cell


@needs_jumanji
def test_a_jumanji_end_on_the_last_step_is_a_termination():
    env = fenv.make("jumanji/Snake-v1", num_rows=3, num_cols=3, max_episode_steps=8)
    up = jnp.zeros(3, int)
    crash = ends(play(env, up).terminated)[0]
    steps = play(env.replace(max_episode_steps=crash), up)
    assert (steps.terminated[crash - 1], steps.truncated[crash - 1]) == (True, False)


@needs_jumanji
def test_ppo_keeps_to_a_mask_over_pairs_of_choices():
    env = fenv.make("jumanji/Minesweeper-v0", max_episode_steps=10)
    assert env.action_space == Discrete(100)
    ppo = PPO(num_envs=4, num_steps=2, num_minibatches=1, hidden_sizes=())

    @jax.jit
    def untrained_steps():
        return fenv.rollout(env, ppo.policy(ppo.init(env, KEY), deterministic=False), KEY, num_envs=64, num_steps=10)

    steps = jax.device_get(untrained_steps())
    assert (~steps.obs["action_mask"]).sum() > 5 * 100  # so that five picks would have been illegal by chance
    assert np.take_along_axis(steps.obs["action_mask"], steps.action[..., None], -1).all()
    opened = steps.final_obs["board"] != steps.obs["board"]
    assert (opened.reshape(10, 64, 100).argmax(-1) == steps.action).all()


@needs_jumanji
def test_several_agents_share_one_reward_and_keep_their_own_masks():
    env = fenv.make("jumanji/LevelBasedForaging-v0")
    _, first = jax.eval_shape(env.reset, KEY)
    assert env.action_space == MultiDiscrete([6, 6])
    assert (first.reward.shape, first.info["agent_rewards"].shape) == ((), (2,))
    assert list(first.info["log"]) == ["percent_eaten"]
    assert roles_of(PPO(), env.observation_space, env.action_space).mask == ("action_mask",)


@needs_gymnax
def test_gymnax_is_recorded(tmp_path):
    env = fenv.make("gymnax/Catch-bsuite", max_episode_steps=10)
    state = env.reset(KEY)[0]
    assert (env.render(state) != env.render(env.step(state, 0)[0])).any()
    policy = fenv.as_policy(lambda key, obs: 1)
    assert fenv.record(env, policy, KEY, tmp_path / "catch.gif", 2, max_steps=2).num_frames == 3
    undrawn = fenv.make("gymnax/SimpleBandit-bsuite")
    with pytest.raises(NotImplementedError, match="no renderer for gymnax/SimpleBandit"):
        undrawn.render(jax.eval_shape(undrawn.reset, KEY)[0])


@needs_gymnax
@needs_jumanji
@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        ("gymnax/Breakout", {}, "Did you mean 'Breakout-MinAtar'.*fenv list gymnax/"),
        ("gymnax/CartPole-v1", {"gravty": 1}, "no setting 'gravty'. Did you mean 'gravity'"),
        ("gymnax/CartPole-v1", {"gravity": "low"}, "gravity is 'low', but must be a number"),
        ("gymnax/CartPole-v1", {"max_steps_in_episode": 9}, "Write max_episode_steps=9"),
        ("gymnax/CartPole-v1", {"max_episode_steps": 0}, "max_episode_steps is 0"),
        ("gymnax/CartPole-v1", {"num_workers": 2}, "has no workers"),
        ("gymnax/MemoryChain-bsuite", {"memory_length": 2.5}, "must be a whole number"),
        ("jumanji/Snake-v1", {"rows": 5}, "Did you mean 'num_rows'"),
        ("jumanji/Snake-v1", {"time_limit": 5}, "Write max_episode_steps=5"),
    ],
)
def test_bad_ids_and_options(env_id, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fenv.make(env_id, **options)


@needs_gymnax
def test_listed_ids_load_or_say_why_not(capsys, pytestconfig):
    assert main(["list", "gymnax/"]) == 0
    listed = capsys.readouterr().out.split()
    assert len(listed) == len(importlib.import_module("gymnax").registered_envs)
    outcome_of = runpy.run_path(str(pytestconfig.rootpath / "scripts/try-suites.py"))["outcome_of"]
    awkward = ["gymnax/FourRooms-misc", "gymnax/FrozenLake-misc", "gymnax/MNISTBandit-bsuite"]
    assert set(awkward) < set(listed)
    assert {outcome_of(env_id)[0] for env_id in awkward} <= {"loads", "needs a download"}
    assert outcome_of("gymnax/Nothing")[0] == "fails"
