"""Distil a teacher that sees the whole state into a student that does not.

python benchmarks/distillation.py cartpole
python benchmarks/distillation.py pushcube RUN   # of `fenv train maniskill/PushCube-v1`

`cartpole` counts the env steps until an evaluation first reaches 475 with the velocities hidden: for a student with a
memory, and for PPO's preset alone. `pushcube` trains a student on a 32 x 32 camera and the robot's own joints.
"""

import argparse
import statistics
import tempfile

from fenv_agents import Distillation, StopTraining, fit, load_policy, preset


def trained(agent, env_id, **options):
    with tempfile.TemporaryDirectory() as folder:
        return fit(agent, env_id, folder, **options)


def steps_to_balance(agent, seed, **env_options):
    reached = []

    def stop_at_475(row):
        if row.get("eval_return_mean", 0) >= 475:
            reached.append(row["env_steps"])
            raise StopTraining

    options = {"seed": seed, "eval_every": 4096, "callback": stop_at_475, "progress": False}
    trained(agent, "CartPoleNoVel-v1", env_options=env_options, **options)
    return reached[0] if reached else float("inf")


def cartpole():
    alone, teacher = preset("CartPoleNoVel-v1")[0], trained(preset("CartPole-v1")[0], "CartPole-v1", progress=False)
    student = Distillation(teacher=teacher.policy, memory_size=alone.memory_size, hidden_sizes=alone.hidden_sizes)
    for name, agent, options in [("The student", student, {"privileged": True}), ("PPO alone", alone, {})]:
        steps = [steps_to_balance(agent, seed, **options) for seed in range(3)]
        print(f"{name}: median {statistics.median(steps):,} steps, of {steps}", flush=True)


def pushcube(run):
    state = ("agent/qpos", "agent/qvel", "extra/tcp_pose", "extra/goal_pos", "extra/obj_pose")
    student = Distillation(30_000, 8, 50, teacher=load_policy(run), teacher_keys=state, num_epochs=8)
    options = {"obs_mode": "state_dict+rgb", "sensor_configs": {"width": 32, "height": 32}, "ignore_terminations": True}
    student = student.replace(actor_keys=("agent", "sensor_data"))
    print(trained(student, "maniskill/PushCube-v1", env_options=options, eval_episodes=48).summary)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tasks = parser.add_subparsers(dest="task", required=True)
    tasks.add_parser("cartpole")
    tasks.add_parser("pushcube").add_argument("run", help="The teacher's run folder.")
    arguments = parser.parse_args()
    if arguments.task == "cartpole":
        cartpole()
    else:
        pushcube(arguments.run)
