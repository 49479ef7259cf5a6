"""MuJoCo as a pure function: its speed beside a bare loop and MJX, its memory, and what its two tasks learn.

python benchmarks/robots.py [speed memory arm go1] [--runs DIR] [--seed N]

Run it on an idle machine. Runs are kept in DIR, and a finished one is only scored again.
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
from fenv_agents import fit, preset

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


def trained(arguments, name, **options):
    folder = arguments.runs / "-".join([name, *options.values(), f"seed{arguments.seed}"])
    agent = preset(f"mujoco/{name}")[0]
    return fit(agent, f"mujoco/{name}", folder, env_options=options, seed=arguments.seed, resume=True, progress=False)


def arm(arguments):
    for engine in ("mujoco", "mjx"):
        fenv.check_env(fenv.make("mujoco/ArmReach", engine=engine), num_steps=128)
        summary = trained(arguments, "ArmReach", engine=engine).summary
        print(f"Arm on {engine}: success_at_end {summary['success_at_end']:.2f} after {summary['seconds']:.0f} s")


def score_go1(arguments):
    """Each env's first episode of 20 s, with the noise, delays, pushes and physics of training."""
    run, env = trained(arguments, "Go1Walk"), fenv.make("mujoco/Go1Walk")
    play = jax.jit(fenv.rollout, static_argnames=("num_envs", "num_steps", "keep"))
    steps = play(env, run.policy, jax.random.key(2**20), num_envs=ENVS, num_steps=1000, keep=("done", "info", "obs"))
    is_first = np.cumsum(steps.done, axis=0) - np.asarray(steps.done) == 0
    errors, is_fast = np.asarray(steps.info["log"]["speed_error"]), np.abs(steps.obs["policy"][..., 33]) > 0.8
    print(
        f"Go1 after {run.summary['env_steps']:,} steps and {run.summary['seconds'] / 60:.1f} minutes: speed error "
        f"{errors[is_first].mean():.3f} m/s, or {errors[is_first & is_fast].mean():.3f} at commands above 0.8 m/s; "
        f"{int((steps.terminated & is_first).sum())} of {ENVS} episodes fell"
    )


def main():
    parts = {"speed": speed, "memory": memory, "arm": arm, "go1": score_go1}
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
