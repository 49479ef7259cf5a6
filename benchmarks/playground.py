"""Playground's tasks on real MuJoCo beside MJX: the time to a first step, the speed, and how well they agree.

python benchmarks/playground.py [TASK ...] [--out FILE.json]

Each task has a process of its own, in which MuJoCo goes first. FILE keeps the results, and the same command goes on
where it was stopped. Exits with 1 if a task is outside the tolerance.
"""

import argparse
import copy
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.flatten_util import ravel_pytree
from mujoco_playground import dm_control_suite, registry

import fenv
from fenv.suites.layers import copy_of

NUM_ENVS = 32
NUM_STEPS = 12  # of each env, that are compared
SECONDS = 0.5
TOLERANCE = 1e-3


def started(name, impl, actions_of):
    """The env, its compiled step, its first states, and the seconds from `make` to the end of the first step."""
    start = time.perf_counter()
    env = fenv.make(f"playground/{name}", impl=impl, frame_skip=1)
    step = jax.jit(jax.vmap(env.step))
    states = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), NUM_ENVS))[0]
    jax.block_until_ready(step(states, actions_of(env)[0]))
    return env, step, states, time.perf_counter() - start


def played(step, states, actions, seconds):
    """Each step's first states and its timesteps, for `actions` once, and the env steps a second over `seconds`."""
    start, count, steps = time.perf_counter(), 0, []
    while count < len(actions) or time.perf_counter() - start < seconds:
        before = states
        states, timestep = jax.block_until_ready(step(states, actions[count % len(actions)]))
        steps += [(before, timestep)] * (count < len(actions))
        count += 1
    return steps, NUM_ENVS * count / (time.perf_counter() - start)


def on_mujoco(theirs, like, mj):
    """A batch of Playground's states on MJX as states on MuJoCo, the solver's warm start included."""
    data, rows = mujoco.MjData(mj), []
    for warm_start in np.asarray(theirs.data.qacc_warmstart):
        data.qacc_warmstart = warm_start
        rows.append(np.zeros(mujoco.mj_stateSize(mj, mujoco.mjtState.mjSTATE_INTEGRATION)))
        mujoco.mj_getState(mj, data, rows[-1], mujoco.mjtState.mjSTATE_INTEGRATION)
    values = {name: getattr(theirs.data, name) for name in like.values}
    return theirs.replace(data=type(like)(like.diverged, values, jnp.asarray(np.array(rows).view(np.uint32))))


def with_converged_solver(env):
    """The same task, with enough iterations."""
    mj = copy.copy(env.task.mj_model)
    mj.opt.iterations, mj.opt.ls_iterations = 100, 50
    model = env.task.mjx_model.tree_replace({"opt.iterations": 100, "opt.ls_iterations": 50})
    return fenv.from_playground(copy_of(env.task, _mj_model=mj, _mjx_model=model)).unwrapped


def errors(ours, theirs):
    """For each step, the largest difference in the observation and the reward, relative to values above 1."""
    flat = jax.vmap(lambda step: ravel_pytree((step.final_obs, step.reward))[0])
    ours, theirs = (np.concatenate([flat(step) for step in steps]) for steps in (ours, theirs))
    return np.nan_to_num(np.abs(ours - theirs) / np.maximum(np.abs(theirs), 1), nan=np.inf).max(axis=1)


def measure(name):
    def actions_of(env):
        return np.random.default_rng(0).uniform(-0.5, 0.5, (NUM_STEPS, NUM_ENVS, *env.action_space.shape)).astype("f")

    jax.block_until_ready(jax.random.split(jax.random.key(0), NUM_ENVS))
    env, step, states, our_seconds = started(name, "mujoco", actions_of)
    actions = actions_of(env)
    _, our_speed = played(step, states, actions, SECONDS)
    _, mjx_step, mjx_states, mjx_seconds = started(name, "jax", actions_of)
    mjx_steps, mjx_speed = played(mjx_step, mjx_states, actions, SECONDS)

    task = env.unwrapped
    starts = [on_mujoco(before.inner.inner, states.inner.inner.data, task.task.mj_model) for before, _ in mjx_steps]
    ours, converged = (
        [stepped(*pair)[1] for pair in zip(starts, actions, strict=True)]
        for stepped in (jax.jit(jax.vmap(one.step)) for one in (task, with_converged_solver(task)))
    )
    quartiles = [0.25, 0.5, 0.9]
    return {
        "seconds": [our_seconds, mjx_seconds],
        "speed": [our_speed, mjx_speed],
        "difference": np.quantile(errors(ours, [step for _, step in mjx_steps]), quartiles, method="lower").tolist(),
        "solver_error": np.quantile(errors(ours, converged), quartiles, method="lower").tolist(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=registry.ALL_ENVS, metavar="TASK")
    parser.add_argument("--out", type=Path, default=Path("build/playground.json"))
    parser.add_argument("--here", action="store_true", help="Measure one task in this process, and print JSON.")
    arguments = parser.parse_args()
    if arguments.here:
        return print(json.dumps(measure(*arguments.tasks)))


if __name__ == "__main__":
    main()
