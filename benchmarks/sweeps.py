"""How a sweep's time and memory grow, and how it compares with the same runs one after another.

    python benchmarks/sweeps.py

Each measurement is a new process, and includes compilation. As in `fenv sweep`, a sweep has a device for each core.
Exits with 1 if a target is missed.
"""

import json
import os
import resource
import subprocess
import sys
import time

SETTINGS = {"total_steps": 50_000, "num_envs": 4, "num_steps": 128, "num_epochs": 4, "num_minibatches": 4}
EPISODES = 16


def measure(kind, members):
    import jax
    import numpy as np

    import fenv
    from fenv_agents import PPO, sweep

    jax.config.update("jax_num_cpu_devices", len(os.sched_getaffinity(0)) if kind == "sweep" else 1)
    ppo, env, rates = PPO(**SETTINGS), fenv.make("CartPole-v1"), np.geomspace(1e-4, 1e-2, members).tolist()

    def run(ppo, env):
        key = jax.random.key(0)
        return fenv.evaluate(env, ppo.policy(ppo.train(env, key)[0]), key, EPISODES).returns.mean()

    started = time.perf_counter()
    if kind == "sweep":
        scores = sweep(
            ppo, env, {"learning_rate": rates}, 1, confirm_seeds=0, eval_episodes=EPISODES, progress=False
        ).scores
    else:
        scores, program = [], jax.jit(run)
        for rate in rates:
            scores.append(float(program(ppo.replace(learning_rate=rate), env)))
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"seconds": seconds, "peak": peak, "score": float(np.mean(scores))}))


def in_a_new_process(kind, members):
    result = json.loads(subprocess.check_output([sys.executable, __file__, kind, str(members)]))
    figures = "{seconds:.0f} s, {peak:.0f} MiB, mean return {score:.0f}".format(**result)
    print(f"{members} members, {kind}: {figures}", flush=True)
    return result


if __name__ == "__main__" and sys.argv[1:]:
    measure(sys.argv[1], int(sys.argv[2]))
elif __name__ == "__main__":
    small, medium, large = (in_a_new_process("sweep", members) for members in (16, 64, 160))
    growth = {name: large[name] / small[name] for name in ("seconds", "peak")}
    print(f"10x the members: {growth['seconds']:.1f}x the time, {growth['peak']:.1f}x the memory (target: at most 10x)")
    ratio = in_a_new_process("a loop", 64)["seconds"] / medium["seconds"]
    print(f"The sweep is {ratio:.2f}x as fast as a loop over one compiled program (target: 1x)")
    sys.exit(max(growth.values()) > 10 or ratio < 1)
