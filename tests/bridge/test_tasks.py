"""`call`, `get_attr`, `set_attr` and `describe` reach a running simulator's task."""

import threading

import gymnasium
import jax
import numpy as np
import pytest
from gym_toys import GymCounter
from toys import IDLE, KEY, CounterSimulator, gym_python, keys, rollout

import fenv


class Goal(gymnasium.Env):
    """Pays its radius."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.radius, self.lock = 1.0, threading.Lock()
        self.target = np.zeros(3)

    def scale_radius(self, factor, plus=0):
        self.radius = self.radius * factor + plus
        return self.radius

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(self.radius), False, False, {}


def wrapped_goal():
    return gymnasium.wrappers.TimeLimit(Goal(), 5)


SOURCES = {
    "here": lambda: fenv.from_gymnasium(wrapped_goal, 3),
    "workers": lambda: fenv.from_gymnasium(wrapped_goal, 3, 2),
    "sync": lambda: fenv.from_gymnasium(gymnasium.vector.SyncVectorEnv([wrapped_goal] * 3)),
    "async": lambda: fenv.from_gymnasium(gymnasium.vector.AsyncVectorEnv([wrapped_goal] * 3, context="spawn")),
}


@pytest.mark.parametrize(
    "source", ["here", "sync", *(pytest.param(x, marks=pytest.mark.slow) for x in ("workers", "async"))]
)
def test_every_copy_is_reached_through_wrappers_and_the_next_program_sees_it(source):
    with fenv.wrappers.FrameStack(SOURCES[source](), 2) as env:
        env.set_attr("radius", jax.numpy.float32(0.5))
        assert env.get_attr("radius") == (0.5, 0.5, 0.5)
        env.set_attr("radius", [1, 2, 3])
        before = rollout(env, IDLE, KEY, num_steps=1)
        assert env.call("scale_radius", 2, plus=1) == (3, 5, 7)
        assert (before.reward[0].tolist(), rollout(env, IDLE, KEY, num_steps=1).reward[0].tolist()) == (
            [1, 2, 3],
            [3, 5, 7],
        )

        with pytest.raises(AttributeError, match="no attribute 'radios'"):
            env.set_attr("radios", 1)
        with pytest.raises(ValueError, match=r"3 copies and 2 values|number of environments"):
            env.set_attr("radius", [0, 0])
        with pytest.raises(ValueError, match="not under jit"):
            jax.jit(lambda: env.call("scale_radius", 0))()
        if source != "async":
            with pytest.raises(ValueError, match="is a vector"):
                env.set_attr("target", [0, 1, 2])
        if source == "workers":
            with pytest.raises(TypeError, match="lock cannot leave its worker"):
                env.get_attr("lock")
        assert env.get_attr("radius") == (3, 5, 7)


def test_a_batched_simulator_is_its_own_task_and_a_native_env_says_to_replace():
    with fenv.bridge.from_simulator(CounterSimulator, 4) as env:
        env.set_attr("ends_at", 2)
        assert rollout(env, IDLE, KEY, num_steps=3).terminated[:, 0].tolist() == [False, True, False]
    native = fenv.make("Pendulum-v1", gravity=3)
    assert (native.get_attr("gravity"), native.get_attr("max_episode_steps")) == ((3,), (200,))
    with pytest.raises(TypeError, match=r"env\.replace"):
        native.set_attr("gravity", 1)


@pytest.mark.simulator("gym-0.19")
def test_under_another_python_beneath_a_wrapper_that_forwards_only_reading():
    with fenv.make("gym/Pendulum-v0", num_envs=3, num_workers=2, python=gym_python("0.19"), frame_skip=2) as env:
        state, _ = jax.vmap(env.reset)(keys(3))
        env.set_attr("state", np.array([np.pi / 2, 0]))
        env.set_attr("g", [0, 1, 2])
        speeds = jax.vmap(env.step)(state, np.zeros((3, 1)))[1].obs[:, 2]
        np.testing.assert_allclose(speeds, [0, 0.15, 0.3], atol=1e-4)
        np.testing.assert_allclose(np.stack(env.get_attr("state"))[:, 1], speeds, atol=1e-6)
        assert env.describe() == {"control_hz": 10}
        assert {"layers", "code in Python 3.8"} <= env.identify().keys()


@pytest.mark.simulator("envpool")
def test_envpool_says_that_it_is_out_of_reach():
    with fenv.make("envpool/CartPole-v1") as env, pytest.raises(NotImplementedError, match="gymnasium/"):
        env.get_attr("gravity")


@pytest.mark.simulator("envpool")
def test_a_simulators_own_frame_stack_is_described():
    from gymnasium.wrappers import FrameStackObservation

    def stacked():
        return FrameStackObservation(GymCounter(), 3, padding_type="zero")

    with fenv.from_gymnasium(stacked) as python, fenv.make("envpool/Pong-v5") as pool:
        stacks = [env.describe()["observation_wrappers"][0] for env in (python, pool)]
    starts = [(3, "zeros, then the first observation"), (4, "the first observation, repeated")]
    assert [(stack["size"], stack["episode_start"]) for stack in stacks] == starts


@pytest.mark.simulator("mujoco")
def test_a_gymnasium_robot_is_described():
    with fenv.make("gymnasium/Hopper-v5") as env:
        description = env.describe()
    assert (description["control_hz"], description["action"]["scale"]) == (125, [200] * 3)
    assert description["observation"] == {"obs": [("qpos", 5), ("qvel", 6)]}
    assert description["joints"][3:] == ["thigh_joint", "leg_joint", "foot_joint"]


@pytest.mark.simulator("mani_skill")
def test_maniskill_is_reached_and_described():
    with fenv.make("maniskill/PushCube-v1", num_envs=2) as env:
        env.set_attr("goal_radius", [0.1, 0.3])
        state, ts = jax.vmap(env.reset)(keys(2))
        description, action = env.describe(), np.full((2, 8), 0.5, np.float32)
        sizes = dict(description["observation"]["obs"])
        parts = dict(zip(sizes, np.split(ts.obs, np.cumsum([*sizes.values()])[:-1], axis=1), strict=True))
        np.testing.assert_allclose(
            (parts["extra/goal_pos"] - parts["extra/obj_pose"][:, :3])[:, 0], [0.2, 0.4], atol=1e-5
        )
        assert (description["control_hz"], description["joints"][0]) == (20, "panda_joint1")

        jax.vmap(env.step)(state, action)
        arm, gripper = env.get_attr("agent.controller.controllers")[0].values()
        commanded = np.add(description["action"]["offset"], 0.5 * np.array(description["action"]["scale"]))
        np.testing.assert_allclose((arm._target_qpos - arm._start_qpos)[0], commanded[:7], atol=1e-5)
        np.testing.assert_allclose(gripper._target_qpos[0, 0], commanded[7], atol=1e-5)
