"""One episode contract on every back end: a scan of the env equals a plain loop over the original simulator."""

import dataclasses
import functools
import json
import subprocess
import sys
import warnings
import weakref
from collections.abc import Callable

import gymnasium
import jax
import numpy as np
import pytest
from gym_toys import GymCounter, Messy
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from isaac_toys import CARTPOLES, cartpole, open_isaac_env
from toys import KEY, gym_python, keys

import fenv

NUM_ENVS, NUM_STEPS = 3, 15  # three envs split unevenly over two workers
pytestmark = pytest.mark.filterwarnings("ignore:An earlier program failed")


def gym_loop(make_env, read=lambda obs: obs):
    """The original simulator, as `(reset, step)` for one env with its own time limit."""

    def build(seed, limit):
        env, seeds = make_env(limit), iter([seed])

        def step(action):
            action = jax.tree.map(lambda leaf: leaf[()] if leaf.dtype.kind == "i" else leaf, action)
            obs, *rest, _ = env.step(action)
            return read(obs), *rest

        return lambda: read(env.reset(seed=next(seeds, None))[0]), step

    return build


def limited(make_env):
    return lambda limit: gymnasium.wrappers.TimeLimit(make_env(), limit)


def envpool_loop(name):
    def build(seed, limit):
        import envpool

        pool = envpool.make(name, env_type="gymnasium", seed=[seed], max_episode_steps=limit)
        last_action = []

        def reset():
            # After an episode's end, EnvPool's own way on is a step whose action it ignores.
            obs = pool.step(last_action.pop())[0] if last_action else pool.reset()[0]
            return jax.tree.map(lambda leaf: leaf[0], obs)

        def step(action):
            last_action[:] = [action[None]]
            return jax.tree.map(lambda leaf: leaf[0], pool.step(action[None])[:4])

        return reset, step

    return build


def maniskill_loop(seed, limit):
    env = gymnasium.make("PushCube-v1", obs_mode="state", render_backend="cpu", max_episode_steps=limit)
    seeds = [seed]

    def reset():
        seeds.append((1103515245 * seeds[-1] + 12345) % 2**31)  # as docs/maniskill.md promises
        return env.reset(seed=seeds[-2])[0][0].numpy()

    return reset, lambda action: tuple(value[0].numpy() for value in env.step(action.copy())[:4])


# Old Gym's own loop, under its own Python. A line in is an action, or null to reset.
OLD_GYM_LOOP = """
import gym, json, numpy, sys
name, seed, limit = json.loads(sys.argv[1])
env = gym.wrappers.TimeLimit(gym.make(name).unwrapped, limit)
env.seed(seed)
for action in map(json.loads, sys.stdin):
    result = env.reset() if action is None else env.step(numpy.float32(action) if type(action) is list else action)
    print(json.dumps(result, default=lambda value: value.tolist()), flush=True)
"""


def old_gym(version, name):
    def build(seed, limit):
        command = [gym_python(version), "-W", "ignore", "-c", OLD_GYM_LOOP, json.dumps([name, seed, limit])]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

        def ask(action=None):
            print(json.dumps(action), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        def step(action):
            obs, reward, done, info = ask(action.tolist())
            timed_out = info.get("TimeLimit.truncated", False)
            return np.array(obs), reward, done and not timed_out, timed_out

        def reset():
            return np.array(ask())

        weakref.finalize(step, process.communicate)
        return reset, step

    return Backend(f"gym-{version}", by_id(f"gym/{name}", python=gym_python(version)), build)


def isaac_loop(seed, limit):
    """One row of the open simulation, driven directly, with Isaac Lab's own final observations."""
    import torch

    seeds = [int(fenv.bridge.seed_from_key(key)) for key in keys(NUM_ENVS)]
    env, row, latest = open_isaac_env(), seeds.index(seed), []

    def of_row(obs):
        return {"policy": obs["policy"][row].numpy().copy()}

    def step(action):
        env.cfg.compute_final_obs = True
        obs, reward, terminated, truncated, extras = env.step(torch.tensor(action).repeat(NUM_ENVS, 1))
        env.cfg.compute_final_obs, latest[:] = False, [obs]
        last = extras["final_obs"] if terminated[row] or truncated[row] else obs
        return of_row(last), reward[row].item(), terminated[row].item(), truncated[row].item()

    return lambda: of_row(latest[0] if latest else env.reset(seed=seeds[0])[0]), step


def without_text(obs):
    return {
        "last": {"gear": obs["last"]["gear"], "arm": tuple(map(np.asarray, obs["last"]["arm"]))},
        "pair": (obs["pair"][1],),
        "ticks": np.array(obs["ticks"]),
        "noise": obs["noise"],
    }


class Widened(gymnasium.ActionWrapper):
    def action(self, action):
        return {"gear": action["gear"], "arm": (action["arm"][0].astype(np.float64), action["arm"][1])}


def vector_env(kind, mode):
    def build(num_envs, **options):
        context = {"context": "spawn"} if kind is AsyncVectorEnv else {}
        envs = kind([functools.partial(GymCounter, 4, reuse=False)] * num_envs, autoreset_mode=mode, **context)
        return fenv.from_gymnasium(envs, **options)

    return Backend("gymnasium", build, gym_loop(limited(lambda: GymCounter(4))))


@dataclasses.dataclass
class Backend:
    package: str
    make: Callable
    plain_loop: Callable


def by_id(env_id, **options):
    return functools.partial(fenv.make, env_id, **options)


def gym_id(name, package="gymnasium", read=lambda obs: obs):
    plain = gym_loop(lambda limit: gymnasium.make(name, max_episode_steps=limit), read)
    return Backend(package, by_id(f"gymnasium/{name}"), plain)


def envpool_id(name):
    return Backend("envpool", by_id(f"envpool/{name}"), envpool_loop(name))


BACKENDS = {
    "gym-counter": Backend(
        "gymnasium",
        functools.partial(fenv.from_gymnasium, lambda: GymCounter(4)),
        gym_loop(limited(lambda: GymCounter(4))),
    ),
    "gym-messy": Backend(
        "gymnasium",
        functools.partial(fenv.from_gymnasium, Messy),
        gym_loop(limited(lambda: Widened(Messy())), without_text),
    ),
    "gym-pendulum": gym_id("Pendulum-v1"),
    "gym-blackjack": gym_id("Blackjack-v1"),
    "minigrid": gym_id("MiniGrid-DoorKey-5x5-v0", "minigrid", lambda obs: {k: obs[k] for k in ("direction", "image")}),
    **{f"sync-{mode.value}": vector_env(SyncVectorEnv, mode) for mode in AutoresetMode},
    **{f"async-{mode.value}": vector_env(AsyncVectorEnv, mode) for mode in AutoresetMode},
    "envpool-classic": envpool_id("Pendulum-v1"),
    "envpool-mujoco": envpool_id("HalfCheetah-v4"),
    "envpool-atari": envpool_id("Pong-v5"),
    "envpool-minigrid": envpool_id("MiniGrid-DoorKey-5x5-v0"),
    "maniskill": Backend("mani_skill", by_id("maniskill/PushCube-v1", sim_backend="physx_cpu"), maniskill_loop),
    "gym-0.19": old_gym("0.19", "Pendulum-v0"),
    "gym-0.23": old_gym("0.23", "CartPole-v1"),
    "gymnasium-as-guest": dataclasses.replace(
        gym_id("Blackjack-v1"), make=by_id("gymnasium/Blackjack-v1", python=sys.executable)
    ),
    **{
        f"isaaclab-{workflow}": Backend("isaaclab", functools.partial(cartpole, workflow), isaac_loop)
        for workflow in CARTPOLES
    },
}

PLAIN = {"max_episode_steps": 3}
SKIPPING = {"max_episode_steps": 7, "frame_skip": 3, "transport": "host"}
# Workers know no back end, and each takes a second to start. These have nested spaces, threads, and another Python.
ON_WORKERS = ("gym-messy", "envpool-classic", "gym-0.23")
# These differ from others in what they observe or where their envs live, which frame skip does not see.
ONLY_PLAIN = ("gym-pendulum", "gym-blackjack", "async-NextStep", "async-Disabled", "gym-0.19", "gymnasium-as-guest")


def cases():
    for name, backend in BACKENDS.items():
        needs = pytest.mark.simulator(backend.package)
        yield pytest.param(backend, PLAIN, id=name, marks=needs)
        if name not in ONLY_PLAIN:
            workers = {"num_workers": 2} if name in ON_WORKERS else {}
            yield pytest.param(backend, SKIPPING | workers, id=f"{name}-skipping", marks=needs)


@jax.jit
def scan(env):
    actions = jax.vmap(jax.vmap(env.action_space.sample))(jax.random.split(KEY, (NUM_STEPS, NUM_ENVS)))
    state, first = jax.vmap(env.reset)(keys(NUM_ENVS))
    return actions, first, jax.lax.scan(jax.vmap(env.step), state, actions)[1]


def assert_same(ours, theirs):
    jax.tree.map(lambda leaf, other: np.testing.assert_array_equal(leaf, np.asarray(other, leaf.dtype)), ours, theirs)


@pytest.mark.parametrize(("backend", "options"), list(cases()))
def test_a_scan_equals_a_plain_loop_over_the_original(backend, options):
    with warnings.catch_warnings(action="ignore"):
        env = backend.make(num_envs=NUM_ENVS, **options)
    with env:
        actions, first, scanned = jax.device_get(scan(env))
        assert scanned.done.sum() >= NUM_ENVS * NUM_STEPS // 3
        for row, key in enumerate(keys(NUM_ENVS)):
            reset, step = backend.plain_loop(int(fenv.bridge.seed_from_key(key)), options["max_episode_steps"])
            assert_same(jax.tree.map(lambda leaf: leaf[row], first.obs), reset())  # noqa: B023
            for t in range(NUM_STEPS):
                action, ours = jax.tree.map(lambda leaf: np.asarray(leaf[t, row]), (actions, scanned))  # noqa: B023
                assert_one_step(ours, action, reset, step, options.get("frame_skip", 1))
        if options is PLAIN and backend.package != "mani_skill":  # test_maniskill.py checks that, with its renderer
            fenv.check_env(env, num_steps=NUM_STEPS)


def assert_one_step(ours, action, reset, step, frame_skip):
    total = 0.0
    for _ in range(frame_skip):
        obs, reward, terminated, truncated = step(action)
        total += np.asarray(reward).item()
        if terminated or truncated:
            break
    assert_same(ours.final_obs, obs)
    assert_same(ours.obs, reset() if terminated or truncated else obs)
    assert ours.reward == pytest.approx(total, rel=1e-5, abs=1e-6)
    assert (ours.terminated, ours.truncated) == (bool(terminated), bool(truncated and not terminated))
