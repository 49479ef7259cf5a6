"""The memory that one PPO update on camera images adds to its process. Linux only.

    python benchmarks/pixels.py

The budget is 1.5x the rollout's uint8 observations, plus one minibatch's activations. Those are measured too, as what
the same update takes with a rollout of just one minibatch. Exits with 1 above the budget.
"""

import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp

import fenv
from fenv_agents import PPO

NUM_ENVS, MINIBATCH, SHAPE = 32, 128, (128, 128, 3)


class Camera(fenv.Env):
    observation_space = fenv.spaces.Box(0, 255, SHAPE, jnp.uint8)
    action_space = fenv.spaces.Discrete(2)

    def reset(self, key):
        return self.step(jax.random.bits(key, (), jnp.uint8), 0)

    def step(self, shade, action):
        return shade + 1, fenv.TimeStep.of(jnp.full(SHAPE, shade), action)


def mebibytes(field):
    return (
        next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if field in line)
        / 1024
    )


def measure(num_steps):
    env = fenv.wrappers.AutoReset(fenv.wrappers.TimeLimit(Camera(), 50))
    ppo = PPO(num_envs=NUM_ENVS, num_steps=num_steps, num_epochs=1, num_minibatches=NUM_ENVS * num_steps // MINIBATCH)
    state = jax.block_until_ready(jax.jit(PPO.init)(ppo, env, jax.random.key(0)))
    update = jax.jit(PPO.update).lower(ppo, env, state).compile()
    Path("/proc/self/clear_refs").write_text("5")  # forget the compiler's peak
    before = mebibytes("VmRSS")
    jax.block_until_ready(update(ppo, env, state))
    estimate = sum(ppo.memory_needed(env, jax.random.key(0)).values()) / 2**20
    print(json.dumps([mebibytes("VmHWM") - before, NUM_ENVS * num_steps * jnp.zeros(SHAPE).size / 2**20, estimate]))


if __name__ == "__main__" and sys.argv[1:]:
    measure(int(sys.argv[1]))
elif __name__ == "__main__":
    short, long = (
        json.loads(subprocess.check_output([sys.executable, __file__, str(n)])) for n in (MINIBATCH // NUM_ENVS, 256)
    )
    activations, (peak, observations, estimate) = short[0] - short[1], long
    print(
        f"Observations {observations:.0f} MiB, activations {activations:.0f}, peak {peak:.0f}, estimate {estimate:.0f}"
    )
    print(
        f"Less the activations, the peak is {(peak - activations) / observations:.2f}x the observations (budget: 1.5x)"
    )
    sys.exit(peak > 1.5 * observations + activations)
