"""Score SAC's presets over 3 seeds, after a few budgets each. Exits with 1 if a median falls short of its bar.

python benchmarks/sac_learning.py [ENV ...] [--runs DIR] [--seeds N ...]

Runs are kept in DIR, and the same command goes on where it was stopped.

A score is the deterministic policy's, over 100 episodes, or 20 for HalfCheetah.
"""

import argparse
import csv
import statistics
import sys
from pathlib import Path

from fenv_agents import fit, preset

# The steps between evaluations, the column to score, and its bar, if any, after so many steps.
TASKS = {
    "Pendulum-v1": (20_000, "eval_return_mean", {20_000: -170}),
    "envpool/HalfCheetah-v4": (25_000, "eval_return_mean", {50_000: 4000, 100_000: 5500}),
    "maniskill/PushCube-v1": (25_000, "eval_success_once", {25_000: None, 50_000: 0.9}),
}


def scores(env_id, seed, runs):
    (every, column, bars), (sac, options) = TASKS[env_id], preset(env_id, "cpu", agent="sac")
    episodes = 20 if env_id.startswith("envpool/") else 100
    folder, sac = (
        runs / f"{env_id.replace('/', '-')}-seed{seed}",
        sac.replace(total_steps=max(bars) + 63, buffer_size=100_000),
    )
    fit(sac, env_id, folder, seed=seed, resume=True, env_options=options, eval_every=every, eval_episodes=episodes)
    with (folder / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row[column]]
    return {steps: next(float(row[column]) for row in rows if int(row["env_steps"]) >= steps) for steps in bars}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(TASKS), metavar="ENV")
    parser.add_argument("--runs", type=Path, default=Path("runs/sac"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments, is_short = parser.parse_args(), False
    for env_id in arguments.envs:
        seeds = [scores(env_id, seed, arguments.runs) for seed in arguments.seeds]
        for steps, bar in TASKS[env_id][2].items():
            values = [seed[steps] for seed in seeds]
            each = ", ".join(f"{value:.4g}" for value in values)
            print(f"| {env_id} | {steps:,} | {each} | {bar or ''} |", flush=True)
            is_short |= bar is not None and statistics.median(values) < bar
    sys.exit(int(is_short))
