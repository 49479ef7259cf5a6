"""Score the presets of `fenv train` against their bars. Exits with 1 if a median falls short.

python benchmarks/learning.py [ENV ...] [--runs DIR] [--plot FILE.png]

Runs are kept in DIR, and the same command goes on where it was stopped.

A result is the median over the seeds of the final evaluation: the mean of 100 episodes of the deterministic policy.
`--plot` draws the tasks that the command names. A dot stands where its task's curves end, and is the evaluation after
the whole budget.

The Zoo's returns are of one run, tuned for each task, with a deterministic policy, and with an LSTM on CartPoleNoVel.
It takes 100k steps, but 1M for Acrobot, MountainCar and MuJoCo, which is v3 there, and 20k for the continuous car.
CleanRL's are training returns over 3 seeds, of a policy that still explores, with no tuning for the task. It trains the
classic tasks for 500k steps, and MuJoCo for 1M.
"""

import argparse
import csv
import json
import statistics
import subprocess
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from fenv_agents.presets import preset_for


class Task(NamedTuple):
    bar: float
    seeds: int = 5
    clean_rl: float | None = None
    zoo: float | None = None
    key: str = "eval_return_mean"


# The published returns are from CleanRL's docs/benchmark and rl-baselines3-zoo's benchmark.md.
TASKS = {
    "CartPole-v1": Task(495, clean_rl=490, zoo=500),
    "Acrobot-v1": Task(-85, clean_rl=-86, zoo=-74),
    "Pendulum-v1": Task(-170, zoo=-172),
    "MountainCar-v0": Task(-120, clean_rl=-200, zoo=-110),
    "MountainCarContinuous-v0": Task(88, zoo=88),
    "CartPoleNoVel-v1": Task(475, zoo=500),
    "Catch-v0": Task(0.95),
    "gymnasium/MiniGrid-DoorKey-5x5-v0": Task(0.95, 3, zoo=0.964),
    "envpool/HalfCheetah-v4": Task(2500, 3, clean_rl=1443, zoo=5819),
    "envpool/Hopper-v4": Task(2200, 3, clean_rl=2383, zoo=2410),
    "maniskill/PushCube-v1": Task(0.9, 3, key="success_once"),
    "playground/CartpoleBalance": Task(900, 3),
    # 90% of SAC's return after 1M steps, in SimbaV2's results.
    "playground/CartpoleSwingup": Task(780, 3),
    "playground/WalkerWalk": Task(860, 3),
    "playground/CheetahRun": Task(720, 3),
    "brax/inverted_pendulum": Task(900, 3),
    "gymnax/Breakout-MinAtar": Task(25, 3),
}


def trained(runs, env_id, seed):
    preset = zlib.crc32(repr(preset_for(env_id)).encode())  # so that a changed preset is trained anew
    folder = runs / f"{env_id.replace('/', '-')}-{preset:08x}-seed{seed}"
    if not (folder / "summary.json").exists():
        flags = ["--seed", str(seed), "--out", folder, "--resume"]
        result = subprocess.run([sys.executable, "-m", "fenv_agents", "train", env_id, *flags], capture_output=True)
        if result.returncode:
            sys.exit(result.stderr.decode())
    return folder


def draw(axes, env_id, folders, scores):
    task = TASKS[env_id]
    column = "episode_return" if task.key == "eval_return_mean" else task.key
    for folder in folders:
        with (folder / "metrics.csv").open() as file:
            rows = [(int(row["env_steps"]), float(row[column])) for row in csv.DictReader(file) if row[column]]
        curve = np.array([stretch.mean(axis=0) for stretch in np.array_split(np.array(rows), min(40, len(rows)))])
        axes.plot(*curve.T, color="C0", alpha=0.6, linewidth=1, label="training, each seed")
    axes.plot([rows[-1][0]] * len(scores), scores, "k.", clip_on=False, label="final evaluation")
    lines = {"CleanRL": (task.clean_rl, "C1", "--"), "Zoo": (task.zoo, "C2", ":")}
    for label, (value, colour, style) in lines.items():
        if value is not None:
            axes.axhline(value, color=colour, linestyle=style, linewidth=1, label=label)
    axes.set(title=env_id.rpartition("/")[2], xlabel="env steps", ylabel=column.replace("_", " "), xlim=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(TASKS), metavar="ENV")
    parser.add_argument("--runs", type=Path, default=Path("runs/learning"))
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    if unknown := set(arguments.envs) - set(TASKS):
        parser.error(f"no bar for {sorted(unknown)}; choose from {list(TASKS)}")

    rows, short = -(-len(arguments.envs) // 3), []
    figure = Figure(figsize=(11, 2.6 * rows + 0.4), dpi=90, layout="constrained")
    print("| Task | Env steps | Median | Seeds' range | Bar | CleanRL | Zoo |\n|---|---|---|---|---|---|---|")
    for index, env_id in enumerate(arguments.envs):
        task = TASKS[env_id]
        folders = [trained(arguments.runs, env_id, seed) for seed in range(task.seeds)]
        summaries = [json.loads((folder / "summary.json").read_text()) for folder in folders]
        scores = [summary[task.key] for summary in summaries]
        cells = [env_id, f"{summaries[0]['env_steps']:,}", f"{statistics.median(scores):.4g}"]
        cells += [f"{min(scores):.4g} to {max(scores):.4g}", task.bar, task.clean_rl or "", task.zoo or ""]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        short += [env_id] * (statistics.median(scores) < task.bar)
        draw(figure.add_subplot(rows, 3, index + 1), env_id, folders, scores)
    if arguments.plot:
        legend = {line.get_label(): line for axes in figure.axes for line in axes.lines}
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=5, frameon=False)
        figure.savefig(arguments.plot)
    sys.exit(f"Below the bar: {short}" if short else 0)


if __name__ == "__main__":
    main()
