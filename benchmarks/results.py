"""The time to a result: from a command's start to its exit, with an empty disk cache unless a part says otherwise.

python benchmarks/results.py [go1 sac cores repeat] [--before PYTHON] [--seeds N ...] [--runs DIR]

Run it on an idle machine. PYTHON has another release of fenv, which is timed in turn with this one. `sac` needs the
environment that `make .venv-sbx/stamp` builds.

A ratio is of medians. The other release runs on the same MuJoCo.

- `go1` is scored on 256 episodes of 20 s, with the noise, delays, pushes and payloads of training. Its preset learns
  from the task's mirror.
- `sac` evaluates 4 episodes every 4,000 steps. fenv has its preset for a CPU. Seeds differ much.
- `cores` runs each set-up by hand once: one JAX device, one pinned core, and a run split over two devices. A split run
  takes longer to compile.
- `repeat` needs JAX 0.8.2 or newer for the disk cache to hold a simulator's or MuJoCo's programs.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SBX = Path(__file__).resolve().parents[1] / ".venv-sbx/bin/python"
GOAL, EVERY, EPISODES = 4000, 4000, 4

FENV_SAC = f"""
import json, sys
from fenv_agents import StopTraining, fit, preset

def stop_at_goal(row):
    if row.get("eval_return_mean", 0) >= {GOAL}:
        raise StopTraining

task = "envpool/HalfCheetah-v4"
scoring = dict(eval_every={EVERY}, eval_episodes={EPISODES}, callback=stop_at_goal)
run = fit(preset(task, agent="sac")[0], task, seed=int(sys.argv[1]), **scoring)
print(json.dumps([run.summary["env_steps"], run.summary["eval_return_mean"]]))
"""
PEER_SAC = f"""
import importlib, json, sys, time
deadline = time.monotonic() + float(sys.argv[2])
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

model = importlib.import_module(sys.argv[1]).SAC("MlpPolicy", "HalfCheetah-v4", learning_starts=1000, seed=0)
env, score = make_vec_env("HalfCheetah-v4", {EPISODES}), 0
while score < {GOAL} and time.monotonic() < deadline:
    score = evaluate_policy(model.learn({EVERY}, reset_num_timesteps=False), env, {EPISODES})[0]
print(json.dumps([model.num_timesteps, float(score)]))
"""


def timed(*command, cache=None):
    """Its seconds, and the JSON that it printed."""
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {"XDG_CACHE_HOME": cache or folder}
        started = time.perf_counter()
        result = subprocess.run(list(map(str, command)), cwd=folder, env=variables, capture_output=True, text=True)
        if result.returncode:
            raise SystemExit(f"{command} failed:\n{result.stderr[-4000:]}")
        return time.perf_counter() - started, json.loads(result.stdout)


def train(*flags, python=sys.executable, prefix=(), cache=None):
    return timed(*prefix, python, "-m", "fenv_agents", "train", *flags, cache=cache)[0]


def go1(arguments):
    """The other release trains one seed, since a seed does not change the time."""
    runs = {f"seed{seed}": (sys.executable, seed) for seed in arguments.seeds}
    runs |= {"before": (arguments.before, arguments.seeds[0])} if arguments.before else {}
    for name, (python, seed) in runs.items():
        folder = arguments.runs.resolve() / f"Go1Walk-{name}"
        seconds = train("mujoco/Go1Walk", "--seed", seed, "--out", folder, python=python)
        print(f"Go1, {name}: {seconds:.0f} s, {walking_of(folder)}", flush=True)


def walking_of(folder, episodes=256):
    """Over episodes of 20 s, with the noise, delays, pushes and physics of training."""
    import jax

    import fenv
    from fenv_agents import load_policy

    play = jax.jit(fenv.rollout, static_argnums=(3, 4), static_argnames="keep")
    env, key = fenv.make("mujoco/Go1Walk"), jax.random.key(2**20)
    steps = jax.device_get(play(env, load_policy(folder), key, episodes, 1000, keep=("done", "info")))
    is_first = np.cumsum(steps.done, axis=0) == steps.done
    error, falls = steps.info["log"]["speed_error"][is_first].mean(), (steps.terminated & is_first).sum()
    return f"speed error {error:.3f} m/s, {falls} of {episodes} episodes fell"


def sac(arguments):
    """A peer has its defaults, and is stopped at the first evaluation after twice fenv's median time."""

    def report(who, *command):
        seconds, (steps, score) = timed(*command)
        print(f"SAC, {who}: {seconds:.0f} s, {steps:,} steps, return {score:,.0f}", flush=True)
        return seconds

    ours = []
    for seed in arguments.seeds:
        ours.append(report(f"seed {seed}", sys.executable, "-c", FENV_SAC, seed))
        if arguments.before:
            report(f"before, seed {seed}", arguments.before, "-c", FENV_SAC, seed)
    for python, package in [(sys.executable, "stable_baselines3"), (SBX, "sbx")]:
        report(package, python, "-c", PEER_SAC, package, 2 * statistics.median(ours))


def cores(_):
    """The command's own choice of threads and devices, beside those that a user could make."""
    usable = sorted(os.sched_getaffinity(0))
    set_ups = {
        "no flags": ([], []),
        "one device": ([], ["--cpu-devices", 1]),
        "pinned": (["taskset", "-c", usable[0]], []),
        "split": ([], ["--cpu-devices", min(4, 2 ** (len(usable).bit_length() - 1)), "--data-parallel"]),
    }
    for num_envs, steps in {4: 1e6, 16: 2e6, 64: 4e6, 1024: 4e6}.items():
        seconds, rates = {}, {}
        for name, (prefix, flags) in set_ups.items():
            with tempfile.TemporaryDirectory() as folder:
                sizes = "--num-envs", num_envs, "--total-steps", steps
                seconds[name] = train("Acrobot-v1", *sizes, *flags, "--out", folder, prefix=prefix)
                log = np.genfromtxt(Path(folder, "metrics.csv"), delimiter=",", names=True)[[1, -1]]
            rates[name] = (np.diff(log["env_steps"]) / np.diff(log["seconds"])).item()
        print(f"{num_envs} envs:", *(f"{name} {seconds[name]:.1f} s, {rates[name]:,.0f} steps/s;" for name in set_ups))
        whole, training = seconds.pop("no flags"), rates.pop("no flags")
        ratios = min(seconds.values()) / whole, training / max(rates.values())
        print("  Over the best by hand: {:.2f} from start to exit, {:.2f} in training".format(*ratios), flush=True)


def repeat(_):
    for env_id in ("CartPole-v1", "envpool/Hopper-v4", "mujoco/ArmReach"):
        with tempfile.TemporaryDirectory() as cache:
            first, second = (train(env_id, "--total-steps", 4096, cache=cache) for _ in range(2))
        print(f"4,096 steps of {env_id}: {first:.1f} s, and again {second:.1f} s, or {second / first:.2f}", flush=True)


def main():
    parts = {"go1": go1, "sac": sac, "cores": cores, "repeat": repeat}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="PART")
    parser.add_argument("--before", metavar="PYTHON")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--runs", type=Path, default=Path("runs/results"))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no part {sorted(unknown)}; choose from {list(parts)}")
    for name in arguments.parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
