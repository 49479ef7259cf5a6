"""PPO on Isaac Lab's own cartpole, with a robot file that needs no download. Run `make isaac` first.

    .venv-isaac/bin/python benchmarks/isaac_cartpole.py [direct] [manager] [falling] [--seed N]

It fails unless the trained policy's mean episode lasts 90% of the limit, with the pole upright 80% of the
time. Length alone says little: only the cart's position ends an episode, so an idle policy lasts too.
`falling` is the manager-based task with episodes that also end when the pole passes the horizontal.
"""

import argparse
import contextlib
import math
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp

import fenv
from fenv_agents import PPO, preset

ROBOT_FILE = str(Path(fenv.bridge.__file__).with_name("cartpole.usda"))
NUM_ENVS, LIMIT = 512, 300


def offline(robot):
    return {"scene.ground": None, f"scene.{robot}.spawn.usd_path": ROBOT_FILE}


def ends_on_falling(cfg):
    cfg.scene.ground, cfg.scene.robot.spawn.usd_path = None, ROBOT_FILE
    cfg.terminations.pole_fell = term = cfg.terminations.cart_out_of_bounds.copy()
    term.params["asset_cfg"].joint_names, term.params["bounds"] = ["cart_to_pole"], (-math.pi / 2, math.pi / 2)


TASKS = {
    "direct": ("Isaac-Cartpole-Direct", offline("cartpole")),
    "manager": ("Isaac-Cartpole", offline("robot")),
    "falling": ("Isaac-Cartpole", ends_on_falling),
}


def score(name, env, policy, key):
    result = fenv.run(jax.jit(fenv.evaluate, static_argnums=3), env, policy, key, NUM_ENVS)
    play = jax.jit(fenv.rollout, static_argnames=("num_steps", "keep"))
    angles = fenv.run(play, env, policy, key, num_steps=LIMIT, keep="obs").obs["policy"][..., 1]
    length, upright = result.lengths.mean(), jnp.mean(jnp.cos(angles) > jnp.cos(0.2))
    print(
        f"  {name:8} episode length {length:5.1f} of {LIMIT} ({length / LIMIT:.1%}), "
        f"return {result.returns.mean():6.2f}, pole within 0.2 rad {upright:.1%} of the time"
    )
    return length >= 0.9 * LIMIT and upright >= 0.8


def learns(name, seed):
    task, edits = TASKS[name]
    with contextlib.redirect_stdout(sys.stderr):
        ppo, _ = preset(f"isaaclab/{task}", num_envs=NUM_ENVS)  # converted from the task's own rsl_rl config
        env = fenv.make(f"isaaclab/{task}", num_envs=NUM_ENVS, cfg=edits)
    with env:
        train_key, score_key = jax.random.split(jax.random.key(seed))
        started = time.perf_counter()
        state, _ = fenv.run(jax.jit(PPO.train), ppo, env, train_key)
        print(f"{name}, seed {seed}: {ppo.total_steps:,} steps in {time.perf_counter() - started:.0f} s")
        score("idle", env, fenv.as_policy(lambda key, obs: jnp.zeros(1)), score_key)
        return score("trained", env, ppo.policy(state), score_key)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    results = [learns(task, arguments.seed) for task in arguments.tasks]
    sys.exit(0 if all(results) else "The trained policy fell short.")
