"""Does memory stay flat? Resident size of this process and its workers, and its open descriptors.

    python benchmarks/memory.py [steps] [cycles]

Exits with 1 if the second half of a run grows by more than 2%, or if a descriptor or process leaks.

`steps` makes a million bridged steps, and `cycles` makes and closes an env 50 times.
"""

import gc
import sys
import warnings

import jax
import psutil

import fenv

TOLERANCE = 0.02


def footprint():
    gc.collect()
    me = psutil.Process()
    family = [me, *me.children(recursive=True)]
    return sum(process.memory_info().rss for process in family) / 2**20, me.num_fds(), len(family)


def sample_action(env, key, obs):
    return env.action_space.sample(key)


def random_policy(env):
    return fenv.as_policy(jax.tree_util.Partial(sample_action, env))


def million_steps(**options):
    """A million calls of the bridge, each of which steps two envs."""
    go_on = jax.jit(fenv.continue_rollout, static_argnames="num_steps")
    with fenv.make("gymnasium/CartPole-v1", num_envs=2, **options) as env:
        policy = random_policy(env)
        state = fenv.start_rollout(env, policy, jax.random.key(0))
        for key in jax.random.split(jax.random.key(1), 100):
            state, _ = jax.block_until_ready(go_on(env, policy, key, state, 10_000))
            yield footprint()


def fifty_cycles(env_id, **options):
    rollout = jax.jit(fenv.rollout, static_argnames="num_steps")
    for _ in range(50):
        with fenv.make(env_id, **options) as env:
            jax.block_until_ready(rollout(env, random_policy(env), jax.random.key(0), num_steps=20))
        yield footprint()


RUNS = {
    "steps": {
        "dlpack": lambda: million_steps(transport="dlpack"),
        "host": lambda: million_steps(transport="host"),
        "2 workers": lambda: million_steps(num_workers=2),
    },
    "cycles": {
        "MiniGrid, 2 workers": lambda: fifty_cycles("gymnasium/MiniGrid-DoorKey-5x5-v0", num_envs=16, num_workers=2),
        "EnvPool HalfCheetah": lambda: fifty_cycles("envpool/HalfCheetah-v4", num_envs=16),
        "PushCube": lambda: fifty_cycles("maniskill/PushCube-v1", num_envs=2, sim_backend="physx_cpu"),
    },
}


def is_flat(name, footprints):
    early, middle, last = (footprints[index] for index in (len(footprints) // 10, len(footprints) // 2, -1))
    sizes = " -> ".join(f"{size:.1f}" for size, *_ in (early, middle, last))
    print(f"{name:32}{sizes} MiB at 10%, 50%, 100%; descriptors {early[1]} -> {last[1]}", flush=True)
    return last[0] <= middle[0] * (1 + TOLERANCE) and last[1:] == early[1:]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    runs = {f"{kind}: {name}": run for kind in sys.argv[1:] or RUNS for name, run in RUNS[kind].items()}
    verdicts = [is_flat(name, list(run())) for name, run in runs.items()]
    sys.exit(not all(verdicts))
