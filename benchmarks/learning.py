"""Score the presets of `fenv train` against their bars. Exits with 1 if a median falls short.

python benchmarks/learning.py [ENV ...]
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

# id: the key of summary.json, its bar, the number of seeds, and further flags.
BARS = {
    "CartPole-v1": ("eval_return_mean", 495, 5, []),
    "Acrobot-v1": ("eval_return_mean", -85, 5, []),
    "Pendulum-v1": ("eval_return_mean", -170, 5, []),
    "MountainCar-v0": ("eval_return_mean", -120, 5, []),
    "MountainCarContinuous-v0": ("eval_return_mean", 88, 5, []),
    "maniskill/PushCube-v1": ("success_once", 0.9, 3, ["--num-workers", "2"]),
}


def train(env_id, seed, flags):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "fenv_agents", "train", env_id, "--seed", str(seed), "--out", folder, *flags]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            sys.exit(result.stderr)
        return json.loads(Path(folder, "summary.json").read_text())


def meets_bar(env_id):
    key, bar, seeds, flags = BARS[env_id]
    summaries = [train(env_id, seed, flags) for seed in range(seeds)]
    scores = [round(summary[key], 2) for summary in summaries]
    seconds = statistics.median(summary["seconds"] for summary in summaries)
    print(f"{env_id}: {key} {statistics.median(scores)} (bar {bar}) from {scores}, {seconds:.0f} s a run", flush=True)
    return statistics.median(scores) >= bar


if __name__ == "__main__":
    verdicts = [meets_bar(env_id) for env_id in sys.argv[1:] or BARS]
    sys.exit(not all(verdicts))
