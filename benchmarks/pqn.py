"""Score the defaults of examples/pqn.py over 5 seeds. Exits with 1 if a median falls short."""

import runpy
import sys
from pathlib import Path

import jax
import numpy as np

import fenv

BARS = {"CartPole-v1": 475, "Acrobot-v1": -100}

if __name__ == "__main__":
    agent = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "pqn.py"), run_name="pqn")["PQN"]()

    @jax.jit
    def score(env, key):
        return fenv.evaluate(env, agent.policy(agent.train(env, key)[0]), jax.random.fold_in(key, 1)).returns.mean()

    is_short = False
    for env_id, bar in BARS.items():
        scores = [float(score(fenv.make(env_id), jax.random.key(seed))) for seed in range(5)]
        print(f"{env_id}: median {np.median(scores):.0f}, from {min(scores):.0f} to {max(scores):.0f}", flush=True)
        is_short |= np.median(scores) < bar
    sys.exit(int(is_short))
