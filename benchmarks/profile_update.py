"""Where an agent's training time goes on a CPU, by XLA kernel. Pin it to one core, so that the shares add up.

taskset -c 0 python benchmarks/profile_update.py CartPole-v1 ppo num_envs=4 num_steps=128 total_steps=20000

What limits each kind of work in `make bench`:

- PPO: in `wide`, matrix products, which every library needs alike. XLA multiplies matrices of 64 columns at a far lower
  rate than large ones. In `small`, most of the time goes to hundreds of tiny kernels.
- SAC: matrix products. fenv's critics have layer norms and 101 outputs, where the peers' have one output.
- Compiling, and a first command: XLA compiles each kernel separately. Normalisers and the guard against NaN are always
  in the program, so that a sweep can vary any float or flag.
- CartPole: drawing a fresh start on every step, and copying the outputs.
- Acrobot: each sine and cosine of the Runge-Kutta step and of the observation is a kernel.
- The bridge to a simulator: XLA's call, and in Python the check that no state is stepped twice, the episode contract
  and the checked copies.
- EnvPool and Gymnasium: the bridge, and the rollout around it. The bare loop draws no actions and stores nothing.
- ManiSkill on the CPU: ManiSkill itself, and converting each scene's tensors separately.
- Workers: a step waits for its slowest worker, and has a fixed cost. Very cheap envs are faster without workers.
"""

import collections
import json
import re
import sys
import tempfile
import time
from pathlib import Path

import jax

import fenv
from fenv_agents.registry import built_in

KERNELS_SHOWN = 40


def kernel_times(run):
    """Each kernel's total seconds, and how often it ran."""
    seconds, calls = collections.Counter(), collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    for event in (event for plane in profile.planes for line in plane.lines for event in line.events):
        seconds[event.name] += event.duration_ns / 1e9
        calls[event.name] += 1
    return seconds, calls


def main(env_id, name, *pairs):
    agent = built_in(name)(**{key: json.loads(value) for key, value in (pair.split("=") for pair in pairs)})
    arguments, started = (agent, fenv.make(env_id), jax.random.key(0)), time.perf_counter()
    lowered = jax.jit(type(agent).train).lower(*arguments)
    traced, program = time.perf_counter(), lowered.compile()
    print(f"Tracing {traced - started:.1f} s, compiling {time.perf_counter() - traced:.1f} s")

    def run():
        started = time.perf_counter()
        jax.block_until_ready(program(*arguments))
        return time.perf_counter() - started

    print(f"{agent.total_steps / min(run() for _ in range(3)):,.0f} env steps/s")
    # A kernel's name, result and source. Loops and branches only hold other kernels.
    lines = re.findall(r"%(?!while|cond|call)(\S+) = (\S+) (.*)", program.as_text())
    kernels = {name: (shape, [*re.findall(r'op_name="([^"]*)', rest), ""][0]) for name, shape, rest in lines}
    seconds, calls = kernel_times(run)
    seconds = collections.Counter({name: seconds[name] for name in seconds.keys() & kernels.keys()})
    products = sum(value for name, value in seconds.items() if "dot" in name + kernels[name][1])
    print(f"{len(seconds)} kernels. Matrix products take {products / seconds.total():.0%} of their time.")
    for name, value in seconds.most_common(KERNELS_SHOWN):
        share, each = value / seconds.total(), 1e6 * value / calls[name]
        print(f"{share:5.1%} {each:8.1f} us {name[:36]:36} {kernels[name][0][:22]:22} {kernels[name][1][-50:]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
