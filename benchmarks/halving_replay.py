"""Rules of halving, replayed on ARLBench's learning curves of PPO (Becktepe et al., 2024).

    python benchmarks/halving_replay.py FOLDER

FOLDER has a .npz file for each task, whose `returns` are [settings, 10 seeds, 10 checkpoints]. They are those under
results_combined/sobol in github.com/automl/arlbench. A draw takes 32 settings and 5 seeds, and scores the winner on the
other seeds. The figure is the share of the whole sweep's gain over an average setting.
The data has only evaluations, so the last three stand in for a live sweep's late training episodes and its evaluation.
The cost is the search's, without the fresh seeds that any winner gets.

The rule is the cheapest that keeps 99% on the first three tasks. Exits with 1 if that is not fenv's, or if fenv's
misses its target on any task.
"""

import itertools
import sys
from pathlib import Path

import numpy as np
from tabulate import tabulate

from fenv_agents.reports.statistics import interquartile_mean
from fenv_agents.sweeps import halving

POINTS, SEEDS, CHECKPOINTS, DRAWS = 32, 5, 10, 10_000
TUNED_ON, TUNING_BAR, TARGET = 3, 0.99, 0.95
# Each round has so many points, on so many seeds, up to that checkpoint.
WHOLE = ((32, 5, 10),)
OURS = tuple((*rung, CHECKPOINTS) for rung in halving.rungs(POINTS, SEEDS))
RULES = [
    ((32, 1, 3), (16, 1, 5), (8, 1, 10), (4, 5, 10)),
    ((32, 1, 5), (16, 1, 10), (4, 5, 10)),
    ((32, 1, 5), (16, 1, 10), (4, 3, 10), (2, 5, 10)),
    ((32, 1, 7), (16, 1, 10), (4, 3, 10), (2, 5, 10)),
    ((32, 1, 8), (8, 2, 10), (4, 3, 10), (2, 5, 10)),
    ((32, 1, 10), (2, 5, 10)),
    ((32, 1, 10), (4, 3, 10), (2, 5, 10)),
    ((32, 1, 10), (4, 5, 10)),
    ((32, 1, 10), (8, 2, 10), (4, 3, 10), (2, 5, 10)),
    ((32, 1, 10), (6, 3, 10), (4, 5, 10)),
    WHOLE,  # with halving's way of breaking ties
]


def cost(rule):
    """In whole runs."""
    before = [(0, 0, 0), *rule]
    return sum(n * (s * t - s0 * t0) for (n, s, t), (_, s0, t0) in zip(rule, before, strict=False)) / CHECKPOINTS


def winner(curves, rule, breaks_ties=True):
    """The last three checkpoints choose between rounds, and break a tie of the IQMs at the end."""
    alive = list(range(POINTS))
    for (_, seeds, reached), (survivors, _, _) in itertools.pairwise([*rule, rule[-1]] if breaks_ties else rule):
        alive = halving.leaders(curves[alive, :seeds, reached - 3 : reached].mean(axis=-1), alive)[:survivors]
    return alive[np.argmax(interquartile_mean(curves[alive, :SEEDS, -1]))]


def shares(returns):
    """Of each rule."""
    rng, gains = np.random.default_rng(0), np.zeros(1 + len(RULES))
    for _ in range(DRAWS):
        curves = returns[rng.choice(len(returns), POINTS, replace=False)][:, rng.permutation(returns.shape[1])]
        held_out = curves[:, SEEDS:, -1].mean(axis=1)
        gains += held_out[[winner(curves, WHOLE, False), *(winner(curves, rule) for rule in RULES)]] - held_out.mean()
    return gains[1:] / gains[0]


def main(folder):
    files = sorted(Path(folder).glob("*.npz"))
    if len(files) <= TUNED_ON:
        sys.exit(f"{folder} has {len(files)} .npz files, but needs more than the {TUNED_ON} to tune on.")
    table = np.transpose([shares(np.load(file)["returns"]) for file in files])
    rows = [[rule, cost(rule), *row] for rule, row in zip(RULES, table, strict=True)]
    print(tabulate(rows, ["(points, seeds, checkpoint)", "runs", *(file.stem for file in files)], floatfmt=".3g"))
    chosen = min(
        (rule for rule, row in zip(RULES, table, strict=True) if row[:TUNED_ON].min() >= TUNING_BAR),
        key=cost,
        default=None,
    )
    share = table[RULES.index(OURS)].min()
    print(f"Chosen on the first {TUNED_ON} tasks: {chosen}. fenv's rule: {OURS}")
    print(f"It takes {cost(OURS) / cost(WHOLE):.3f} of the steps (target: 1/3), and keeps {share:.3f} ({TARGET})")
    return bool(chosen != OURS or cost(OURS) > cost(WHOLE) / 3 or share < TARGET)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
