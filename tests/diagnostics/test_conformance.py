"""`check_env` must catch each of these deliberately broken envs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Counter, CounterSimulator, RandomStart, looping

import fenv
from fenv import TimeStep
from fenv.spaces import Box
from fenv.wrappers import Wrapper


def altered(env, change):
    """`env`, with `change(old state, new state, timestep)` applied to each step's result."""

    class Altered(Wrapper):
        def step(self, state, action):
            return change(state, *self.env.step(state, action))

    return Altered(env)


def reporting(**changes):
    return altered(RandomStart(), lambda _, state, timestep: (state, timestep.replace(**changes)))


class ReplaysItsStart(RandomStart):
    auto_resets = True

    def step(self, position, action):
        done = position[0] >= 2
        obs = jnp.where(done, position % 1, position + 1)
        return obs, TimeStep.of(position + 1, 1.0, done).replace(obs=obs)

    def reset(self, key):
        position = jax.random.randint(key, (1,), 0, 1024).astype(jnp.float32) / 1024  # exact in float32
        return position, TimeStep.of(position)


class PythonRandomness(RandomStart):
    draws = itertools.count()

    def step(self, position, action):
        return super().step(position + next(self.draws), action)


class TypedKeysOnly(RandomStart):
    def reset(self, key):
        return super().reset(key.reshape(()))


class Branches(RandomStart):
    speed: float = 1.0

    def step(self, position, action):
        return super().step(position if self.speed > 0 else -position, action)


class NamedMode(RandomStart):
    mode: str = "easy"


class WrongShape(RandomStart):
    observation_space = Box(0, np.inf, (2,))


class Escapes(RandomStart):
    observation_space = Box(0, 5, (1,))


class StartsDone(RandomStart):
    def reset(self, key):
        position, timestep = super().reset(key)
        return position, timestep.replace(truncated=jnp.array(True))


class IntegerReward(Counter):
    def _report(self, count, reward):
        count, timestep = super()._report(count, reward)
        return count, timestep.replace(reward=count)


class Drawn(RandomStart):
    shape: tuple = fenv.static(default=(4, 6, 3))
    dtype: str = fenv.static(default="uint8")

    def render(self, position):
        return jnp.zeros(self.shape, self.dtype)


class RaisesAtReset(RandomStart):
    def reset(self, key):
        raise KeyError("no level")


BROKEN = {
    "reset fails.*KeyError: 'no level'": RaisesAtReset(),
    "render gives float32 frames": Drawn(dtype="float32"),
    r"a frame of shape \(3, 8, 8\)": Drawn(shape=(3, 8, 8)),
    "final_obs equals obs": altered(looping(Counter(), 3), lambda _, s, t: (s, t.replace(final_obs=t.obs))),
    "from before the action": altered(
        looping(Counter(), 3), lambda _, s, t: (s, t.replace(final_obs=t.final_obs - t.done))
    ),
    "after the first lasts one step": altered(
        looping(Counter(), 3), lambda old, s, t: (s.replace(inner=s.inner.replace(elapsed=old.inner.elapsed + 1)), t)
    ),
    "replays its env's first start": ReplaysItsStart(),
    "though no new episode began": reporting(final_obs=jnp.zeros(1)),
    "NaN or infinite": reporting(reward=jnp.float32(np.nan)),
    r"info\['extra'\] is missing after reset": reporting(info={"extra": jnp.zeros(())}),
    "but weakly typed float32": reporting(reward=1.0),
    r"terminated is bool\[\] after reset, but int32": reporting(terminated=jnp.int32(0)),
    r"state is float32\[1\] after reset, but int32": altered(RandomStart(), lambda _, s, t: (s.astype(int), t)),
    r"must return \(state, fenv.TimeStep\)": altered(RandomStart(), lambda _, s, t: (t, s)),
    "same key gave different results": PythonRandomness(),
    "reset fails under jit.*uint32": TypedKeysOnly(),
    "step fails under jit.*fenv.static": Branches(),
    r"env.mode is 'easy'.*fenv.static": NamedMode(),
    r"float32\[2\] in observation_space": WrongShape(),
    "On step 5, obs lies outside": Escapes(),
    "neither flag may be set": StartsDone(),
    "must be one float": IntegerReward(),
    "is not a fenv.Env": object(),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_env_is_caught(message):
    with pytest.raises(fenv.EnvCheckError, match=message):
        fenv.check_env(BROKEN[message], num_steps=12)


def test_a_simulator_that_resets_before_reporting_is_caught():
    class HidesTheEnd(CounterSimulator):
        def reset_rows(self, mask, seeds):
            return super().reset_rows(mask, 0 * seeds)

        def step(self, action):
            obs, reward, terminated, truncated, info = super().step(action)
            obs[terminated] = 0
            return obs, reward, terminated, truncated, info

    env = fenv.bridge.from_simulator(lambda n: HidesTheEnd(n, ends_at=3), 2)
    with env, pytest.raises(fenv.EnvCheckError, match="final_obs equals obs"):
        fenv.check_env(env)


@pytest.mark.filterwarnings("ignore:An earlier program failed")
@pytest.mark.parametrize(
    ("method", "replacement", "message"),
    [
        ("reset_rows", lambda *_: 1 / 0, "(?s)reset raised.*division by zero"),
        ("step", lambda *_: 1 / 0, "(?s)step raised.*division by zero"),
        ("render", lambda _: np.zeros((2, 4, 6, 3)), "render gives float64 frames"),
    ],
)
def test_a_simulators_own_faults_are_reported(method, replacement, message):
    env = fenv.bridge.from_simulator(type("Broken", (CounterSimulator,), {method: replacement}), 2)
    with env, pytest.raises(fenv.EnvCheckError, match=message):
        fenv.check_env(env)


PERIODIC = looping(fenv.wrappers.TransformObservation(Counter(), lambda obs: obs % 3), 3)


@pytest.mark.parametrize("env", [PERIODIC, Counter(3), looping(Counter(), 1), looping(RandomStart(), 3), Drawn((4, 6))])
def test_valid_envs_pass(env):
    assert fenv.check_env(env, num_steps=12) is None


def test_it_says_when_it_saw_no_boundary():
    with pytest.warns(UserWarning, match="No episode ended in 5 steps"):
        fenv.check_env(looping(Counter()), num_steps=5)
