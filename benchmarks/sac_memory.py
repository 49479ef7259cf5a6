"""What a replay buffer of 1 GiB adds to a run's peak memory, through checkpoints and a resume. Linux only.

python benchmarks/sac_memory.py
"""

import resource
import subprocess
import sys
import tempfile

ROWS, FLOATS = 2**17, 2**11


def train(rows, steps, folder):
    import jax.numpy as jnp

    import fenv
    from fenv_agents import SAC, fit

    env = fenv.wrappers.TransformObservation(fenv.make("Pendulum-v1"), lambda obs: jnp.resize(obs, FLOATS))
    sac = SAC(int(steps), buffer_size=int(rows), learning_starts=0, batch_size=32, hidden_sizes=(16,))
    fit(sac, env, folder, resume=True, eval_episodes=2, progress=False)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)


def peak_gib(rows, steps, folder):
    return float(subprocess.check_output([sys.executable, __file__, str(rows), str(steps), folder]))


if __name__ == "__main__" and sys.argv[1:]:
    train(*sys.argv[1:])
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        baseline = peak_gib(128, 256, small)
        added = [peak_gib(ROWS, steps, large) - baseline for steps in (256, 512)]
    print(f"Baseline {baseline:.2f} GiB. The buffer adds {added[0]:.2f} GiB to a run, {added[1]:.2f} to a resumed one.")
    sys.exit(max(added) > 1.3)
