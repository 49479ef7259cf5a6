"""Other JAX libraries' env objects coming in, and fenv's envs going out to their trainers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from toys import IDLE, KEY, Counter, RandomStart, bridged_counter, first_env, keys, looping, random_policy, rollout

import fenv
from fenv.adapters import to_brax, to_gymnax
from fenv.spaces import Box


@struct.dataclass
class Params:
    dies_at: float = 99.0
    max_timesteps: int = 3


class OldStyle:
    """As Craftax: one flag for both kinds of end, another name for the limit, and no gymnax."""

    default_params = Params()

    def reset_env(self, key, params):
        return jnp.zeros(1), jnp.float32(0)

    def step_env(self, key, count, action, params):
        count += 1
        return count[None], count, 1.0, (count >= params.dies_at) | (count >= params.max_timesteps), {}

    def reset(self, key, params):
        return self.reset_env(key, params)

    def step(self, key, state, action, params):
        *reached, reward, done, info = self.step_env(key, state, action, params)
        return (
            *jax.tree.map(lambda *pair: jnp.where(done, *pair), [*self.reset_env(key, params)], reached),
            reward,
            done,
            info,
        )

    def action_space(self, params):
        return fenv.spaces.Discrete(2)

    def observation_space(self, params):
        return None


class Doubling:
    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)

    def step(self, *arguments):
        obs, state, reward, *rest = self._env.step(*arguments)
        return 2 * obs, state, 2 * reward, *rest


@pytest.mark.parametrize(("dies_at", "kind"), [(99, "truncated"), (3, "terminated")])
def test_an_old_style_env_keeps_its_wrapper_its_final_observation_and_its_kind_of_end(dies_at, kind):
    steps = rollout(fenv.from_gymnax(Doubling(OldStyle())).replace(dies_at=dies_at), IDLE, KEY, 1, 4)
    assert (first_env(steps.final_obs), first_env(steps.reward)) == ([2, 4, 6, 2], [2] * 4)
    assert first_env(getattr(steps, kind)) == first_env(steps.done) == [False, False, True, False]


class DoublingItsBase(Doubling):
    def __init__(self, env):
        self.base = env

    def __getattr__(self, name):
        return getattr(self.base, name) if name != "_env" else self.base


class Composed(OldStyle):
    def __init__(self, env):
        self.env = env

    def reset_env(self, key, params):
        return self.env.reset_env(key, params)

    def step_env(self, *arguments):
        obs, *rest = self.env.step_env(*arguments)
        return 2 * obs, *rest


@pytest.mark.parametrize("outer", [DoublingItsBase, Composed])
def test_final_observations_survive_any_way_of_holding_an_env_and_a_raised_limit(outer):
    steps = rollout(fenv.from_gymnax(outer(OldStyle())).replace(max_episode_steps=4), IDLE, KEY, 1, 5)
    assert (first_env(steps.final_obs), first_env(steps.truncated)) == ([2, 4, 6, 8, 2], [0, 0, 0, 1, 0])


def test_a_wrapper_that_hides_its_env_is_refused():
    hidden = OldStyle()
    with pytest.raises(ValueError, match="final observations would be lost"):
        fenv.from_gymnax(type("Hiding", (OldStyle,), {"step": lambda self, *arguments: hidden.step(*arguments)})())


@pytest.mark.parametrize("attributes", [{"agents": ["a", "b"]}, {"num_players": 2}])
def test_several_agents_are_refused(attributes):
    with pytest.raises(ValueError, match="neither multi-agent nor turn-based"):
        fenv.from_gymnax(type("Game", (OldStyle,), attributes)())


def assert_same_steps(env, reference, reward_factor):
    ours, theirs = (rollout(one, random_policy(reference), KEY, 2, 12) for one in (env, reference))
    np.testing.assert_allclose(ours.final_obs, theirs.final_obs, atol=1e-5)
    np.testing.assert_allclose(ours.reward, reward_factor * theirs.reward, atol=1e-5)
    np.testing.assert_array_equal([ours.terminated, ours.truncated], [theirs.terminated, theirs.truncated])
    assert ours.truncated.any()


@pytest.mark.simulator("gymnax")
def test_a_wrapped_gymnax_env():
    import gymnax
    from gymnax.wrappers import FlattenObservationWrapper

    env, params = gymnax.make("CartPole-v1")
    ours = fenv.from_gymnax(FlattenObservationWrapper(env), params.replace(gravity=3.0), max_episode_steps=5)
    assert_same_steps(ours, fenv.make("gymnax/CartPole-v1", gravity=3.0, max_episode_steps=5), 1)


@pytest.mark.simulator("brax")
def test_a_brax_env_keeps_the_users_wrapper_and_drops_braxs_own():
    from brax import envs

    class Doubled(envs.Wrapper):
        def step(self, state, action):
            return (state := self.env.step(state, action)).replace(reward=2 * state.reward)

    env = fenv.from_brax(Doubled(envs.create("fast", episode_length=5, batch_size=7)))
    assert_same_steps(env, fenv.make("brax/fast", max_episode_steps=5), 2)


@pytest.mark.simulator("mujoco_playground")
def test_a_wrapped_playground_env_takes_other_physics():
    from mujoco_playground import registry, wrapper

    from fenv.suites.playground_physics import changed_task

    task = wrapper.Wrapper(registry.load("PendulumSwingup", config_overrides={"impl": "jax"}))
    env = fenv.from_playground(wrapper.wrap_for_brax_training(task, episode_length=7))
    weightless = env.replace(**{"opt.gravity": np.zeros(3)}).unwrapped
    assert env.max_episode_steps == 7
    assert changed_task(weightless.task, weightless.params).unwrapped.mjx_model.opt.gravity.tolist() == [0, 0, 0]
    assert task.mjx_model.opt.gravity[2] < -9
    assert jax.eval_shape(env.reset, KEY)[1].obs.shape == (3,)


@pytest.mark.simulator("jumanji")
def test_a_jumanji_env_loses_its_auto_reset_and_times_out():
    import jumanji
    from jumanji.wrappers import AutoResetWrapper

    env = fenv.from_jumanji(AutoResetWrapper(jumanji.environments.Snake(time_limit=2)))
    steps = rollout(env, fenv.as_policy(lambda key, obs: obs["action_mask"].argmax()), KEY, 1, 3)
    assert (first_env(steps.truncated), first_env(steps.final_obs["step_count"])) == ([False, True, False], [1, 2, 1])


@pytest.mark.simulator("jumanji")
def test_a_jumanji_team_needs_one_reward():
    import jumanji
    from jumanji.wrappers import MultiToSingleWrapper

    with pytest.raises(ValueError, match="several agents"):
        fenv.from_jumanji(team := jumanji.environments.LevelBasedForaging())
    assert fenv.from_jumanji(MultiToSingleWrapper(team)).action_space.shape == (2,)


@pytest.mark.simulator("brax")
def test_braxs_evaluator_sees_the_true_length():
    from brax.envs.wrappers import training
    from brax.training.acting import Evaluator

    env, idle = training.wrap(to_brax(looping(Rising(), 3)), 5), lambda obs, key: (jnp.zeros((2, 1)), {})
    metrics = Evaluator(env, lambda _: idle, 2, 5, 1, jax.random.PRNGKey(0)).run_evaluation(None, {})
    assert (metrics["eval/avg_episode_length"], metrics["eval/episode_reward"]) == (3, 60)


@pytest.mark.simulator("gymnax")
def test_to_gymnax_restarts_by_itself_and_reports_the_final_observation():
    env, params = to_gymnax(fenv.wrappers.TransformReward(looping(Counter(), 2), lambda reward: 3 * reward))
    (obs, state), seen = env.reset(KEY, params), []
    for _ in range(3):
        obs, state, reward, terminated, truncated, info = env.step(KEY, state, 0, params)
        seen.append([obs.item(), reward.item(), terminated.item(), truncated.item(), info["final_observation"].item()])
    assert seen == [[1, 3, False, False, 1], [0, 3, False, True, 2], [1, 3, False, False, 1]]
    assert (params.max_steps_in_episode, env.action_space(params).n) == (2, 2)


class Rising(RandomStart):
    top: float = 99.0
    action_space = Box(10, 30, (1,))

    def step(self, position, action):
        return position + 1, fenv.TimeStep.of(position + 1, action[0], position[0] + 1 > self.top)


@pytest.mark.simulator("brax")
@pytest.mark.parametrize(("top", "ours", "theirs", "truncation"), [(99, 3, 9, 1), (99, 9, 3, 1), (3, 9, 9, 0)])
def test_under_braxs_wrappers_episodes_start_afresh_and_end_in_the_right_way(top, ours, theirs, truncation):
    from brax.envs.wrappers import training

    env = training.wrap(to_brax(looping(Rising(top), ours)), episode_length=theirs)

    def step(state, _):
        state = env.step(state, jnp.full((2, 1), 0.5))
        return state, (state.obs[:, 0], state.reward, state.done, state.info["truncation"])

    start = env.reset(jax.random.key_data(keys(2)))
    obs, reward, done, cut = jax.lax.scan(step, start, length=6)[1]
    assert (first_env(done), first_env(cut), first_env(reward)) == ([0, 0, 1] * 2, [0, 0, truncation] * 2, [25] * 6)
    starts = np.stack([start.obs[:, 0], obs[2], obs[5]])
    np.testing.assert_allclose(obs[::3], starts[:2] + 1, rtol=1e-6)
    assert len(np.unique(starts)) == 6 and starts.max() < 1


@pytest.mark.parametrize(
    ("adapt", "reason"), [(to_gymnax, "replays finished states"), (to_brax, "selecting an old state")]
)
def test_a_simulator_is_refused_with_the_reason(adapt, reason):
    with bridged_counter() as (env, _), pytest.raises(ValueError, match=reason):
        adapt(env)
