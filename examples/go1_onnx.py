"""Walk Go1 with an exported policy, as a robot's own software would: MuJoCo and onnxruntime, and no JAX or fenv.

    fenv train mujoco/Go1Walk --out runs/go1 && fenv export runs/go1
    python examples/go1_onnx.py runs/go1/policy.onnx --command 0.8 0 0

The order of the readings and of the joints, the control rate and the actions' scale all come from the file.
"""

import argparse
import json

import mujoco
import numpy as np
import onnxruntime
from envpool_assets_mujoco_large import asset_path

SCENE = "mujoco/playground/assets/mujoco_playground/_src/locomotion/go1/xmls/scene_mjx_feetonly_flat_terrain.xml"


def walk(path, command, seconds):
    """Returns the mean forward, leftward and turning velocity, and whether the robot fell."""
    session = onnxruntime.InferenceSession(path)
    about = json.loads(session.get_modelmeta().custom_metadata_map["fenv"])
    offset, scale = np.array(about["action"]["offset"]), np.array(about["action"]["scale"])

    model = mujoco.MjModel.from_xml_path(str(asset_path() / SCENE))
    model.opt.ls_iterations = 10  # as in training
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, model.key("home").id)
    joints = [data.joint(name) for name in about["joints"] if name]  # the trunk's free joint has no name
    actuators = [model.actuator(name).id for name in about["actuators"]]
    substeps = round(1 / (about["control_hz"] * model.opt.timestep))

    action, velocities = np.zeros(len(actuators)), []
    for step in range(round(seconds * about["control_hz"])):
        mujoco.mj_forward(model, data)
        phase = 2 * np.pi * about["gait_hz"] * step / about["control_hz"]
        readings = {
            "linear_velocity": data.sensor("local_linvel").data,
            "angular_velocity": data.sensor("gyro").data,
            "gravity_direction": -data.site("imu").xmat[6:],
            "joint_position_from_offset": [joint.qpos[0] for joint in joints] - offset,
            "joint_velocity": [joint.qvel[0] for joint in joints],
            "command": command,
            "gait_sin_cos": [np.sin(phase), np.cos(phase)],
            "last_action": action,
        }
        if readings["gravity_direction"][2] > -0.5 or data.qpos[2] < 0.15:
            return np.mean(velocities, axis=0), True
        velocities.append([*readings["linear_velocity"][:2], readings["angular_velocity"][2]])

        obs = np.concatenate([readings[name] for name, _ in about["observation"]["policy"]], dtype=np.float32)
        action = session.run(["action"], {"policy": obs[None]})[0][0]
        data.ctrl[actuators] = offset + scale * action
        mujoco.mj_step(model, data, substeps)
    return np.mean(velocities, axis=0), False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("policy", help="An .onnx file from `fenv export`.")
    parser.add_argument("--command", nargs=3, type=float, default=[0.8, 0, 0], metavar=("FORWARD", "LEFT", "TURN"))
    parser.add_argument("--seconds", type=float, default=20)
    arguments = parser.parse_args()
    velocity, has_fallen = walk(arguments.policy, arguments.command, arguments.seconds)
    print(json.dumps({"command": arguments.command, "mean_velocity": velocity.round(3).tolist(), "fell": has_fallen}))
    raise SystemExit(has_fallen)
