"""Playground's tasks on real MuJoCo beside MJX: the time to a first step, the speed, and how well they agree.

python benchmarks/playground.py [TASK ...] [--randomize] [--policies DIR] [--out FILE.json]

Each task has a process of its own, in which MuJoCo goes first. Pinned to one core, it counts CPU time. FILE keeps the
results, and the same command goes on where it was stopped. Exits with 1 if a task is outside the tolerance.

DIR holds go1_policy.onnx and g1_policy.onnx, from experimental/sim2sim/onnx in Playground's repository. Each is then
played on its task, on both engines.

A policy plays 500 steps with the task's pushes. Speed is measured with random actions in 64 envs, or 4 for an arm. All
54 tasks take about two hours. The time to a first step goes to compiling the task's own code, most of all its random
draws. Cartpole, Acrobot, Pendulum, Reacher and PointMass have no contacts.

For agreement, both engines take the same actions from each of MJX's states. On 44 tasks, the median step's largest
difference in an observation or the reward must be below 0.001, relative above 1. PandaRobotiqPushCube runs without its
observations' delay. Single steps differ more, since MJX has float32 and these models cut their solver short.

On the other ten, the engines find other contacts: on a height field, between a hand's boxes and the cube, and under the
box feet of G1, Berkeley Humanoid and Apollo, where MJX drops each corner that is 1 mm above the lowest. Some value then
differs in most steps. Each value's median difference must be below 0.25 of its deviation.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import onnxruntime
import psutil
from jax.flatten_util import ravel_pytree
from mujoco import mjx
from mujoco_playground import dm_control_suite, registry

import fenv
from fenv.suites.playground_mujoco import TaskData

NUM_ENVS = 64
ARMS, NUM_ARMS = ("Panda", "Aloha"), 4  # MJX takes seconds for one step of one arm
NUM_STEPS = 10  # of each env, that are compared
SECONDS, MOST_SECONDS = 0.5, 10
TOLERANCE = 1e-3  # of the median step's largest difference
# The engines find other contacts on terrain, between two boxes, and under a box foot that is tilted.
OTHER_CONTACTS = re.compile(r"\w+RoughTerrain|\w+Cube(Reorient|RotateZAxis)|(G1|Berkeley|Apollo)\w+")
LOOSE_TOLERANCE = 0.25  # for those: of each value's median difference, over its deviation. A wrong value gives about 1.
# This task shows an observation 6 to 12 steps late, so its first ones would all be zeros.
OPTIONS = {"PandaRobotiqPushCube": {"noise_config.obs_min_delay": 0, "noise_config.obs_max_delay": 1}}
POLICIES = {"Go1JoystickFlatTerrain": "go1_policy.onnx", "G1JoystickFlatTerrain": "g1_policy.onnx"}
POLICY_STEPS = 500
IS_PINNED = hasattr(psutil.Process, "cpu_affinity") and len(psutil.Process().cpu_affinity()) == 1
clock = time.process_time if IS_PINNED else time.perf_counter


class Timed:
    """A batch of one task on one engine, with random actions. Its one program takes any number of steps."""

    def __init__(self, name, impl, randomize):
        self.num_envs = NUM_ARMS if name.startswith(ARMS) else NUM_ENVS
        keys = jax.block_until_ready(jax.random.split(jax.random.key(0), self.num_envs))
        options, start = OPTIONS.get(name, {}), clock()
        self.env = env = fenv.make(f"playground/{name}", impl=impl, frame_skip=1, randomize=randomize, **options)
        shape = NUM_STEPS, self.num_envs, *env.action_space.shape
        self._actions = np.random.default_rng(0).uniform(-0.5, 0.5, shape).astype(np.float32)

        def steps(first, last, carry, actions):
            return jax.lax.fori_loop(
                first, last, lambda index, carry: jax.vmap(env.step)(carry[0], actions[index % NUM_STEPS]), carry
            )

        self._steps = jax.jit(steps)
        self.first = jax.jit(jax.vmap(env.reset))(keys)
        self.history = [self.first, self.steps(0, 1, self.first)]
        self.seconds = clock() - start

    def steps(self, first, last, carry):
        return jax.block_until_ready(self._steps(first, last, carry, self._actions))

    def speed(self):
        """Env steps a second, from the start of an episode. A slow engine's are the steps that it is compared on."""
        start = clock()
        while (index := len(self.history) - 1) < NUM_STEPS and clock() - start < MOST_SECONDS:
            self.history.append(self.steps(index, index + 1, self.history[-1]))
        count, seconds = index - 1, clock() - start
        for _ in range(2 * (seconds < 2 * SECONDS)):  # the first of them may still set up what a reset needs
            count, start = max(count, round(count * SECONDS / seconds)), clock()
            self.steps(0, count, self.first)
            seconds = clock() - start
        return self.num_envs * count / seconds

    def score(self, path):
        """The policy's mean return and reward for speed in each env's first episode, and how many envs fall."""
        policy = onnxruntime.InferenceSession(path)
        carry, is_up, totals = self.first, np.ones(NUM_ENVS, bool), np.zeros(2)
        for _ in range(POLICY_STEPS):
            actions = np.concatenate(
                [policy.run(None, {"obs": obs[None]})[0] for obs in np.array(carry[1].obs["state"])]
            )
            carry = self._steps(0, 1, carry, np.broadcast_to(actions, self._actions.shape))
            totals += np.array([carry[1].reward, carry[1].info["log"]["reward/tracking_lin_vel"]])[:, is_up].sum(axis=1)
            is_up &= ~np.array(carry[1].done)
        return {"return": totals[0] / NUM_ENVS, "speed": totals[1] / NUM_ENVS / POLICY_STEPS, "falls": int(sum(~is_up))}


def on_mujoco(theirs, like, mj):
    """MJX's states in the form of `like`, the solver's warm start included."""
    data, whole = mujoco.MjData(mj), mujoco.mjtState.mjSTATE_INTEGRATION

    def convert(own, node):
        if not isinstance(own, TaskData):
            return node
        rows = np.zeros((len(node.qpos), mujoco.mj_stateSize(mj, whole)))
        for row, warm_start in zip(rows, np.asarray(node.qacc_warmstart), strict=True):
            data.qacc_warmstart = warm_start
            mujoco.mj_getState(mj, data, row, whole)
        values = {name: getattr(node, name).astype(x.dtype) for name, x in own.values.items()}
        return TaskData(own.diverged, values, jnp.asarray(rows.view(np.uint32)))

    return jax.tree.map(convert, like, theirs, is_leaf=lambda node: isinstance(node, TaskData | mjx.Data))


def values_of(timestep):
    """A row for each env, with its observation and reward."""
    return np.asarray(jax.vmap(lambda x: ravel_pytree((x.final_obs, x.reward))[0])(timestep))


def agreement(ours, theirs):
    """Of two tables, with a row for each step of an env. A step's largest difference is relative above 1."""
    apart = np.nan_to_num(np.abs(ours - theirs), nan=np.inf)
    largest = (apart / np.maximum(np.abs(theirs), 1)).max(axis=1)
    return {
        "median": float(np.median(largest)),
        "within": float(np.mean(largest < TOLERANCE)),
        "loose": float(np.max(np.median(apart, axis=0) / (theirs.std(axis=0) + TOLERANCE))),
    }


def agrees(name, result):
    return result["loose"] < LOOSE_TOLERANCE if OTHER_CONTACTS.fullmatch(name) else result["median"] < TOLERANCE


def measure(name, randomize, policies):
    ours = Timed(name, "mujoco", randomize)
    our_speed = ours.speed()
    theirs = Timed(name, "jax", randomize)
    speeds = [our_speed, theirs.speed()]
    stepped = []
    for index, before in enumerate(theirs.history[:-1]):
        stepped.append(ours.steps(index, index + 1, on_mujoco(before, ours.first, ours.env.unwrapped.task.mj_model)))
    tables = (np.concatenate([values_of(timestep) for _, timestep in steps]) for steps in (stepped, theirs.history[1:]))
    return {
        "seconds": [ours.seconds, theirs.seconds],
        "speed": speeds,
        "policy": [one.score(policies / POLICIES[name]) for one in (ours, theirs) if policies and name in POLICIES],
        **agreement(*tables),
    }


def report(results):
    print("| Task | Seconds to the first step | MJX's | Steps/s | MJX's | Median step | Within 0.001 | Worst value |")
    print("|---" * 8 + "|")
    for name, one in results.items():
        cells = [*(f"{x:.1f}" for x in one["seconds"]), *(f"{x:,.0f}" for x in one["speed"])]
        print(f"| {name} | {' | '.join(cells)} | {one['median']:.1e} | {one['within']:.0%} | {one['loose']:.1e} |")
    for name, one in results.items():
        for engine, score in zip(("MuJoCo", "MJX"), one.get("policy", ()), strict=False):
            print(f"{POLICIES[name]} on {engine}:", ", ".join(f"{key} {x:.3g}" for key, x in score.items()))
    robots = {name: one for name, one in results.items() if name not in dm_control_suite.ALL_ENVS}
    for label, key, group in (("Time to the first step, robots", "seconds", robots), ("Speed", "speed", results)):
        if ratios := [one[key][0] / one[key][1] for one in group.values()]:
            print(
                f"{label}, over MJX's: median {statistics.median(ratios):.3g}, {min(ratios):.3g} to {max(ratios):.3g}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=registry.ALL_ENVS, metavar="TASK")
    parser.add_argument("--randomize", action="store_true")
    parser.add_argument("--policies", type=Path, metavar="DIR")
    parser.add_argument("--out", type=Path, default=Path("build/playground.json"))
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        print(json.dumps(measure(*arguments.tasks, arguments.randomize, arguments.policies)))
        return

    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    kept = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
    keys = {name: name + " randomised" * arguments.randomize for name in arguments.tasks}
    for name in (name for name in keys if keys[name] not in kept):
        command = [sys.executable, __file__, name, "--here", *["--randomize"] * arguments.randomize]
        command += ["--policies", arguments.policies] if arguments.policies else []
        kept[keys[name]] = json.loads(subprocess.check_output(command).splitlines()[-1])
        arguments.out.write_text(json.dumps(kept, indent=1))
    results = {name: kept[key] for name, key in keys.items()}
    report(results)
    outside = [name for name, one in results.items() if not agrees(name, one)]
    sys.exit(f"Outside the tolerance: {outside}" if outside else 0)


if __name__ == "__main__":
    main()
