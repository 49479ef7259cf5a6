"""Other trainers learn through the adapters: the scripts in examples/, in full.

    python benchmarks/trainers.py [sb3] [torchrl] [skrl] [--seed 0]

Each trains for about 100,000 steps, and plays 100 episodes with its likeliest actions. The time covers both, and
compilation, but not imports. Exits with 1 if a mean return is below its target.
"""

import argparse
import runpy
import sys
import time
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"
# A random policy gets about -1,200 on Pendulum, and 22 on CartPole.
TRAINERS = {"sb3": ("sb3_pendulum", -250), "torchrl": ("torchrl_cartpole", 475), "skrl": ("skrl_cartpole", 475)}


def reaches_target(trainer, seed):
    script, target = TRAINERS[trainer]
    train = runpy.run_path(str(EXAMPLES / f"{script}.py"))["train"]
    start = time.perf_counter()
    result = train(seed=seed)
    returns = result if isinstance(result, dict) else {"fenv": result}
    scores = ", ".join(f"{value:.1f} on {env}" for env, value in returns.items())
    print(f"{script}, seed {seed}: {scores} (target {target}), {time.perf_counter() - start:.0f} s")
    return min(returns.values()) >= target


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainers", nargs="*", default=list(TRAINERS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.trainers) - set(TRAINERS)):
        parser.error(f"Unknown trainers {unknown}. Choose from {list(TRAINERS)}.")
    results = [reaches_target(trainer, arguments.seed) for trainer in arguments.trainers]
    sys.exit(not all(results))
