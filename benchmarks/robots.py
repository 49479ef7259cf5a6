"""MuJoCo as a pure function: its speed beside a bare loop and MJX, its memory, and what the arm learns.

python benchmarks/robots.py [speed memory arm] [--runs DIR] [--seed N]

Run it on an idle machine. Runs are kept in DIR, and a finished one is only scored again.

A ratio is the median of the rounds' ratios. A pure step copies each simulation's whole state in and out, which the bare
loop does not.
"""

import argparse
import statistics
import time
from pathlib import Path

import jax
import mujoco
import mujoco.batch
import numpy as np
import psutil

import fenv
from fenv.physics.tasks import go1
from fenv_agents import fit

ENVS, STEPS, ROUNDS = 256, 25, 21


def rollout_of(env):
    """A function that plays on for STEPS steps of small random actions, and the seconds until its first step."""
    started = time.perf_counter()
    policy = fenv.as_policy(lambda key, obs: 0.3 * env.action_space.sample(key))
    play = jax.jit(lambda key, state: fenv.continue_rollout(env, policy, key, state, STEPS, keep=("obs", "reward")))
    held = [jax.random.key(0), jax.jit(fenv.start_rollout, static_argnums=3)(env, policy, jax.random.key(1), ENVS)]
    play = play.lower(*held).compile()

    def advance():
        held[0], key = jax.random.split(held[0])
        held[1] = jax.block_until_ready(play(key, held[1]))[0]

    return advance, time.perf_counter() - started


def bare_loop(stage):
    """The same actions on the same model, with no task around it."""
    batch, rng = mujoco.batch.Batch(go1.load_go1(), ENVS), np.random.default_rng(0)
    batch.reset(keyframe=0)
    ctrl, _ = batch.bind("ctrl"), batch.bind("sensordata")

    def advance():
        for _ in range(STEPS):
            ctrl[:] = go1.HOME + 0.15 * rng.uniform(-1, 1, ctrl.shape)
            batch.step(nstep=5, stage=stage)

    return advance


class NoTask(fenv.Env):
    """The bare loop's work as an env: it observes the sensors, and has no reward."""

    physics: fenv.physics.MuJoCo
    observation_space = property(lambda self: fenv.spaces.Box(-np.inf, np.inf, (self.physics.nsensordata,)))
    action_space = fenv.spaces.Box(-1, 1, (12,))

    def reset(self, key):
        data = self.physics.make_data(keyframe="home")
        return data, fenv.TimeStep.of(data.sensordata)

    def step(self, data, action):
        data = self.physics.step(data, go1.HOME + 0.5 * action, 5)
        return data, fenv.TimeStep.of(data.sensordata)


def speed(_):
    loops = {"bare loop, current sensors": bare_loop(mujoco.mjtStage.mjSTAGE_VEL)}
    loops["bare loop, sensors a substep old"] = bare_loop(mujoco.mjtStage.mjSTAGE_NONE)
    plain = fenv.wrappers.AutoReset(fenv.wrappers.TimeLimit(NoTask(go1.Go1Walk().physics), 1000))
    envs = {"scanned rollout": plain, "the same on MJX": plain.replace(engine="mjx")}
    envs["mujoco/Go1Walk, with its rewards, wrappers and randomising"] = fenv.make("mujoco/Go1Walk")
    for name, env in envs.items():
        loops[name], waited = rollout_of(env)
        print(f"{name}: {waited:.1f} s to the first step", flush=True)
    seconds = {name: [] for name in loops}
    for _ in range(ROUNDS + 1):
        for name, advance in loops.items():
            started = time.perf_counter()
            advance()
            seconds[name].append(time.perf_counter() - started)
    for name, own in seconds.items():
        ratio = statistics.median(np.divide(seconds["bare loop, current sensors"], own)[1:])
        print(f"{name}: {ENVS * STEPS / statistics.median(own[1:]):,.0f} steps/s, {ratio:.2f} of the first")


def memory(_):
    advance, rounds = rollout_of(fenv.make("mujoco/Go1Walk"))[0], -(-1_000_000 // (ENVS * STEPS))
    sizes = [advance() or psutil.Process().memory_info().rss / 2**20 for _ in range(rounds)]
    print(f"A million steps, MiB at 10%, 50% and the end: {[round(sizes[i]) for i in (rounds // 10, rounds // 2, -1)]}")


def arm(arguments):
    for engine in ("mujoco", "mjx"):
        fenv.check_env(fenv.make("mujoco/ArmReach", engine=engine), num_steps=128)
        folder, options = arguments.runs / f"ArmReach-{engine}-seed{arguments.seed}", {"engine": engine}
        summary = fit("ppo", "mujoco/ArmReach", folder, env_options=options, seed=arguments.seed, resume=True).summary
        print(f"Arm on {engine}: success_at_end {summary['success_at_end']:.2f} after {summary['seconds']:.0f} s")


def main():
    parts = {"speed": speed, "memory": memory, "arm": arm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="PART")
    parser.add_argument("--runs", type=Path, default=Path("runs/robots"))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no part {sorted(unknown)}; choose from {list(parts)}")
    for name in arguments.parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
