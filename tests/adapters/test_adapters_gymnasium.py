"""The Gymnasium adapters, and through them the core of all four. Nothing here needs torch."""

import contextlib
import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from adapter_toys import KINDS, LIMIT, Stopwatch, StopwatchSimulator, echo, stopwatch
from toys import Everything, count_compilations, looping

import fenv
from fenv.adapters import batch, to_gymnasium
from fenv.spaces import Box, Discrete, Tuple

pytestmark = pytest.mark.simulator("gymnasium")
GO, STOP_FIRST = np.array([0, 0]), np.array([1, 0])
FIRST, SECOND = np.array([True, False]), np.array([False, True])


@pytest.fixture
def gymnasium(monkeypatch):
    import gymnasium

    before = set(gymnasium.registry)
    monkeypatch.setattr(fenv.registry, "_ENTRIES", dict(fenv.registry._ENTRIES))
    yield gymnasium
    for name in set(gymnasium.registry) - before:
        del gymnasium.registry[name]


def vector(kind, mode=None, **options):
    return contextlib.closing(to_gymnasium(stopwatch(kind), autoreset_mode=mode, **options))


@pytest.mark.parametrize("kind", ["native", "bridged"])
def test_an_env_ends_on_its_final_observation_and_then_starts_afresh(kind):
    with to_gymnasium(stopwatch(kind, 1)) as env:
        with pytest.raises(RuntimeError, match="Call reset"):
            env.step(0)
        starts = [env.reset(seed=5)[0]]
        steps = [env.step(0) for _ in range(LIMIT)]
        assert [(obs[0], *rest[:3]) for obs, *rest in steps] == [(1, 1, 0, 0), (2, 1, 0, 0), (3, 1, False, True)]
        with pytest.raises(RuntimeError, match="Reset them"):
            env.step(0)
        starts.append(env.reset()[0])
        obs, _, terminated, truncated, info = env.step(1)
        assert (obs[0], obs[1], terminated, truncated) == (1, starts[1][1], True, False)
        assert info == {"success": True, "is_success": True}
        starts += [env.reset()[0], env.reset()[0]]
        env.step(0)
        starts.append(env.reset()[0])
        assert [start[0] for start in starts] == [0] * 5 and len({start[1] for start in starts}) == 5
        env.step(1)
        np.testing.assert_array_equal(env.reset(seed=5)[0], starts[0])


def test_seeds_are_keys_and_rows_do_not_depend_on_each_other():
    native = stopwatch("native", 1)
    one, two = to_gymnasium(native), to_gymnasium(native, 2)
    assert one.reset()[0][1] != to_gymnasium(native).reset()[0][1]
    expected = native.reset(jax.random.key(8))[1].obs
    np.testing.assert_array_equal(one.reset(seed=8)[0], expected)
    np.testing.assert_array_equal(two.reset(seed=7)[0][1], expected)
    two.reset(options={"reset_mask": FIRST})
    np.testing.assert_array_equal(two.reset()[0][1], one.reset()[0])
    np.testing.assert_array_equal(two.reset(seed=[8, None])[0][0], expected)


def test_reset_after_an_end_leaves_the_simulator_alone_and_keeps_to_the_main_thread():
    simulator = StopwatchSimulator(1, needs_main_thread=True)
    with to_gymnasium(fenv.bridge.from_simulator(lambda _: simulator), render_mode="rgb_array") as env:
        for _ in range(3):
            env.reset()
            env.render()
            env.step(1)
        # From another thread the step fails, and the reset that follows must be a real one.
        env.reset()
        with ThreadPoolExecutor(1) as pool:
            assert "main thread" in str(pool.submit(env.step, 0).exception())
        assert simulator.num_resets == 1
        with pytest.raises(RuntimeError, match="last step failed"):
            env.step(0)
        env.reset()
        assert env.step(0)[0][0] == 1
    assert simulator.num_resets == 2 and simulator.threads == {threading.main_thread()}


def reference(gymnasium, mode):
    """Gymnasium's own vector env, over a Python copy of the counter."""

    class PythonStopwatch(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Box(0, 9, (2,)), gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.count = 0
            return np.zeros(2, np.float32), {}

        def step(self, action):
            self.count, stops = self.count + 1, bool(action)
            obs = np.array([self.count, 0], np.float32)
            return obs, 1.0, stops, self.count == LIMIT and not stops, {"success": stops, "is_success": stops}

    return gymnasium.vector.SyncVectorEnv([PythonStopwatch] * 2, autoreset_mode=gymnasium.vector.AutoresetMode(mode))


def comparable(info):
    """Without the random starts, and the keys that no row has."""
    kept = {key: value for key, value in info.items() if key[0] != "_" and info[f"_{key}"].any()}
    plain = {f"_{key}": info[f"_{key}"].tolist() for key in kept}
    for key, value in kept.items():
        if key == "final_obs":
            plain[key] = [None if obs is None else obs[0] for obs in value]
        else:
            plain[key] = comparable(value) if isinstance(value, dict) else value.tolist()
    return plain


@pytest.mark.parametrize("mode", ["SameStep", "NextStep", "Disabled"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_vector_env_does_what_gymnasiums_does(gymnasium, kind, mode):
    if (kind, mode) == ("bridged", "NextStep"):
        with stopwatch(kind) as env, pytest.raises(ValueError, match="'SameStep' or 'Disabled'"):
            to_gymnasium(env, autoreset_mode=mode)
        return
    theirs, rng = reference(gymnasium, mode), np.random.default_rng(0)
    with vector(kind, mode) as ours:
        assert ours.metadata["autoreset_mode"].value == mode and ours.action_space == theirs.action_space
        theirs.reset()
        obs = ours.reset(seed=0)[0]
        starts, seen = obs[:, 1], set(obs[:, 1])

        def check(obs, expected):
            assert obs[:, 0].tolist() == expected[:, 0].tolist()
            assert (obs[:, 1] == starts)[obs[:, 0] > 0].all()
            fresh = set(obs[obs[:, 1] != starts, 1])
            assert not fresh & seen
            seen.update(fresh)
            return obs[:, 1]

        for _ in range(60):
            actions = (rng.random(2) < 0.25).astype(int)
            (obs, *results, info), (expected, *wanted, wanted_info) = ours.step(actions), theirs.step(actions)
            starts = check(obs, expected)
            for result, value in zip(results, wanted, strict=True):
                np.testing.assert_array_equal(result, value, strict=True)
            assert comparable(info) == comparable(wanted_info)
            ended, mask = results[1] | results[2], rng.random(2) < 0.3
            mask = mask | ended if mode == "Disabled" else mask
            mask = mask & ended if kind == "bridged" and not mask.all() else mask
            if mask.any():
                starts = check(*(env.reset(options={"reset_mask": mask})[0] for env in (ours, theirs)))
        assert len(seen) > 30


def test_a_simulator_refuses_what_it_cannot_do_and_goes_on():
    with vector("bridged", "Disabled") as env:
        env.reset()
        env.step(STOP_FIRST)
        with pytest.raises(RuntimeError, match=r"envs \[0\] have ended"):
            env.step(GO)
        with pytest.raises(ValueError, match=r"reset envs \[1\] alone.*rewind=True"):
            env.reset(options={"reset_mask": SECOND})
        with pytest.raises(ValueError, match=r"reset envs \[0\] alone"):
            env.reset(seed=3, options={"reset_mask": FIRST})
        env.reset(options={"reset_mask": FIRST})
        assert env.step(GO)[0][:, 0].tolist() == [1, 2]


def test_a_refused_action_does_not_use_up_a_next_step_reset():
    with vector("native", "NextStep") as env:
        env.reset()
        env.step(STOP_FIRST)
        with pytest.raises(ValueError, match="must lie in"):
            env.step([0, 2])
        obs, rewards, *_ = env.step(GO)
        assert (obs[:, 0].tolist(), rewards.tolist()) == ([0, 2], [0, 1])


def test_a_simulator_of_one_env_has_next_step_mode():
    with contextlib.closing(to_gymnasium(stopwatch("bridged", 1), 1, autoreset_mode="NextStep")) as env:
        env.reset()
        steps = [env.step(np.array([0])) for _ in range(5)]
    assert [(obs[0, 0], reward[0]) for obs, reward, *_ in steps] == [(1, 1), (2, 1), (3, 1), (0, 0), (1, 1)]


@pytest.mark.parametrize(("kind", "last"), [("native", 3), ("bridged", 2)])
def test_the_picture_after_an_end_is_never_silently_the_next_episodes(kind, last):
    with to_gymnasium(fenv.wrappers.FrameStack(stopwatch(kind, 1), 2), render_mode="rgb_array") as env:
        env.reset()
        shades = [env.step(0) and env.render()[0, 0, 0] for _ in range(LIMIT)]
        env.reset()
        assert shades == [1, 2, last] and env.render()[0, 0, 0] == 0
        env.reset()
        env.step(1)
        with pytest.warns(UserWarning, match="next episode") if kind == "bridged" else contextlib.nullcontext():
            assert env.render()[0, 0, 0] == (kind == "native")


def test_nothing_compiles_after_the_first_episode_or_for_a_second_adapter():
    def play():
        with vector("native", "NextStep") as env:
            env.reset(seed=0)
            for action in [GO, STOP_FIRST, GO, GO, GO]:
                env.step(action)
            env.reset()

    for program in (batch._step, batch._reset):
        program.clear_cache()
    with count_compilations() as first:
        play()
    with count_compilations() as second:
        play()
    assert [sum(name in program for program in first) for name in ("_step", "_reset")] == [1, 1] and not second


def test_neither_side_can_change_the_others_arrays():
    env = to_gymnasium(echo(Box(0, 9, (1024,))), 2, autoreset_mode="Disabled")
    env.reset()
    # JAX shares the memory of an aligned array.
    spare = np.ones(2 * 1024 + 16, np.float32)
    action = spare[-spare.ctypes.data % 64 // 4 :][: 2 * 1024].reshape(2, 1024)
    obs = env.step(action)[0]
    action[:], obs["now"][:] = 2, 3
    assert (env.reset(options={"reset_mask": FIRST})[0]["now"][1] == 1).all()
    assert (env.step(action)[0]["before"][1] == 1).all()


def test_an_adapter_can_be_copied_and_dropping_it_leaves_the_env_open():
    env = to_gymnasium(stopwatch("native", 1))
    env.reset()
    twin = copy.deepcopy(env)
    assert [each.step(0)[0][0] for each in (env, env, twin)] == [1, 2, 1]
    with stopwatch("bridged") as bridged:
        to_gymnasium(bridged).reset()
        gc.collect(1)
        again = to_gymnasium(bridged)
        assert again.reset()[0].shape == (2, 2)
        again.close()
        with pytest.raises(Exception, match="closed"):
            again.reset()


@pytest.mark.filterwarnings("error", "ignore:.*(A Box .* space m|For Box action spaces|not having a spec)")
@pytest.mark.parametrize(
    "make",
    [
        lambda: looping(Everything()),
        lambda: stopwatch("bridged", 1),
        lambda: echo(Tuple([Discrete(3, start=-1), Box(-1, 1, ())])),
    ],
    ids=["nested", "bridged", "tuple"],
)
def test_check_env_passes(gymnasium, make):
    from gymnasium.utils.env_checker import check_env

    with to_gymnasium(make()) as env:
        check_env(env)
        assert env.reset()[0] in env.observation_space


def test_gymnasium_makes_our_envs(gymnasium):
    from gymnasium.utils.env_checker import check_env

    assert {"fenv/CartPole-v1", "fenv/Catch-v0"} <= set(fenv.adapters.register_gymnasium())
    env = gymnasium.make("fenv/Pendulum-v1", render_mode="rgb_array", gravity=3.7)
    assert env.spec.max_episode_steps == 200 and env.action_space == gymnasium.make("Pendulum-v1").action_space
    check_env(env.unwrapped)
    assert env.unwrapped.render().std() > 0


@pytest.mark.parametrize(("options", "length"), [({}, 3), ({"max_episode_steps": 5}, 5), ({"frame_skip": 2}, 3)])
def test_the_time_limit_of_a_made_env_is_gymnasiums(gymnasium, options, length):
    fenv.register("Stopwatch-v0", Stopwatch, max_episode_steps=LIMIT)
    fenv.adapters.register_gymnasium()
    one = gymnasium.make("fenv/Stopwatch-v0", render_mode="rgb_array_list", **options)
    many = gymnasium.make_vec("fenv/Stopwatch-v0", 2, **options)
    assert many.metadata["autoreset_mode"].value == "NextStep"
    one.reset()
    many.reset()
    expected = [False] * (length - 1) + [True]
    assert [one.step(0)[3] for _ in expected] == [many.step(GO)[3][0] for _ in expected] == expected
    assert [frame[0, 0, 0] // options.get("frame_skip", 1) for frame in one.render()] == list(range(length + 1))


def test_bad_input_is_refused():
    native = stopwatch("native")
    env = to_gymnasium(native)
    with pytest.raises(RuntimeError, match="for all of its envs"):
        env.reset(options={"reset_mask": FIRST})
    env.reset()
    with stopwatch("bridged") as bridged:
        for call, message in [
            (lambda: to_gymnasium(bridged, 3), "has 2 envs"),
            (lambda: to_gymnasium(native, 0), "num_envs is 0"),
            (lambda: to_gymnasium(Stopwatch()), "does not restart"),
            (lambda: to_gymnasium(native, autoreset_mode="next"), "NextStep"),
            (lambda: to_gymnasium(stopwatch("native", 1), autoreset_mode="NextStep"), "Pass num_envs"),
            (lambda: to_gymnasium(native, render_mode="human"), "HumanRendering"),
            (lambda: env.reset(seed=-1), "seed is -1"),
            (lambda: env.reset(seed=[1]), "1 seeds"),
            (lambda: env.reset(options={"low": 0}), "take none"),
            (lambda: env.reset(options={"reset_mask": [1, 0]}), "2 bools"),
            (lambda: env.step([0, 0, 0]), r"shape \(3,\)"),
            (lambda: env.step([0, 2]), r"is 2, but must lie in Discrete\(2\)"),
        ]:
            with pytest.raises(ValueError, match=message):
                call()
    assert env.step(GO)[0][:, 0].tolist() == [1, 1]
