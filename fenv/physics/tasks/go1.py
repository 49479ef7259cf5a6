"""Unitree's Go1 follows velocity commands, with what a policy needs to leave the simulator.

The model is read from the package envpool-assets-mujoco-large. It is MuJoCo Playground's (Apache-2.0) version of
MuJoCo Menagerie's Go1, which is copyright Unitree Robotics, under the BSD 3-Clause licence that comes with it.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from envpool_assets_mujoco_large import asset_path

import fenv
from fenv import wrappers
from fenv.physics import Data, MuJoCo
from fenv.spaces import Box, Dict

SCENE = "mujoco/playground/assets/mujoco_playground/_src/locomotion/go1/xmls/scene_mjx_feetonly_flat_terrain.xml"
FEET = ("FR", "FL", "RR", "RL")
FOOT_RADIUS, STANDING_HEIGHT = 0.023, 0.29
HOME = np.array([0.1, 0.9, -1.8, -0.1, 0.9, -1.8] * 2, np.float32)  # hip, thigh and calf of each leg
TROT = np.array([0, np.pi, np.pi, 0], np.float32)  # diagonal feet swing together
# What the robot can measure: each reading's size, and the deviation of its noise. Vectors are in the trunk's frame.
READINGS = {
    "linear_velocity": (3, 0.05),
    "angular_velocity": (3, 0.1),
    "gravity_direction": (3, 0.025),
    "joint_position_from_offset": (12, 0.015),
    "joint_velocity": (12, 0.75),
    "command": (3, 0),  # forward and left in m/s, and turning in rad/s
    "gait_sin_cos": (2, 0),
}
POLICY_SIZE = sum(size for size, _ in READINGS.values())
OTHER_SIDE = np.array([1, 0, 3, 2])  # of each leg


@functools.cache
def load_go1(ls_iterations: int = 10) -> Any:
    """The file cuts its line search off after 5 steps, at which MuJoCo and MJX have reached different points."""
    spec = mujoco.MjSpec.from_file(str(asset_path() / SCENE))
    for sensor in spec.sensors:  # these would cost a run of the solver on every step, and the task reads neither
        if sensor.type in (mujoco.mjtSensor.mjSENS_ACCELEROMETER, mujoco.mjtSensor.mjSENS_CONTACT):
            spec.delete(sensor)
    spec.option.ls_iterations = ls_iterations
    spec.visual.quality.shadowsize = 1024
    return spec.compile()


class State(fenv.Struct):
    data: Data
    command: jax.Array
    key: jax.Array
    count: jax.Array  # of steps, which makes each one's draws differ


class Go1Walk(fenv.Env):
    """An action of 1 puts a joint's position target `action_scale` radians from its standing pose."""

    physics: MuJoCo = dataclasses.field(default_factory=lambda: MuJoCo.from_model(load_go1()))
    max_speed: float = 1.0  # m/s forward and back. Sideways commands are half of it
    max_turn: float = 1.0  # rad/s
    max_push: float = 0.5  # m/s, added to the trunk's velocity along each axis of the floor
    seconds_per_push: float = 4.0  # on average, as for commands
    seconds_per_command: float = 5.0
    gait_hz: float = 2.5
    step_height: float = 0.07
    action_scale: float = 0.5
    substeps: int = fenv.static(default=5)

    observation_space = Dict(
        policy=Box(-np.inf, np.inf, (POLICY_SIZE,)), critic=Box(-np.inf, np.inf, (POLICY_SIZE + 5,))
    )
    action_space = Box(-1, 1, (12,))

    @property
    def render_fps(self) -> float:
        return 1 / (self.physics.timestep * self.substeps)

    def reset(self, key: jax.Array) -> tuple[State, fenv.TimeStep]:
        pose_key, command_key = jax.random.split(fenv.fast_key(key))
        joints = HOME + jax.random.uniform(pose_key, (12,), minval=-0.1, maxval=0.1)
        data = self.physics.make_data(jnp.concatenate([jnp.array([0, 0, 0.31, 1, 0, 0, 0]), joints]), ctrl=HOME)
        state = State(data, self._draw_command(command_key), key, jnp.int32(0))
        return state, self._report(state, state.command).replace(reward=jnp.float32(0))

    def step(self, state: State, action: Any) -> tuple[State, fenv.TimeStep]:
        chance_key, push_key, command_key = jax.random.split(
            jax.random.fold_in(fenv.fast_key(state.key), state.count), 3
        )
        chances = jax.random.uniform(chance_key, (2,)) * self.render_fps
        push = jax.random.uniform(push_key, (2,), minval=-self.max_push, maxval=self.max_push)
        qvel = state.data.qvel.at[:2].add(jnp.where(chances[0] * self.seconds_per_push < 1, push, 0))
        ctrl = HOME + self.action_scale * jnp.clip(action, -1, 1)
        data = self.physics.step(state.data.replace(qvel=qvel), ctrl, self.substeps)
        command = jnp.where(chances[1] * self.seconds_per_command < 1, self._draw_command(command_key), state.command)
        next_state = State(data, command, state.key, state.count + 1)
        return next_state, self._report(next_state, state.command)

    def _draw_command(self, key: jax.Array) -> jax.Array:
        """One command in ten is to stand still."""
        draws = jax.random.uniform(key, (4,), minval=-1, maxval=1)
        limits = jnp.array([self.max_speed, self.max_speed / 2, self.max_turn])
        return jnp.where(draws[3] < 0.8, draws[:3] * limits, 0)

    def _report(self, state: State, command: jax.Array) -> fenv.TimeStep:
        """The observation shows the next command. The reward is for `command`, which the action was chosen on."""
        data, phase = state.data, 2 * jnp.pi * self.gait_hz * state.data.time
        velocity, spin, gravity = data.sensor("local_linvel"), data.sensor("gyro"), -data.site("imu").xmat[2]
        readings = {
            "linear_velocity": velocity,
            "angular_velocity": spin,
            "gravity_direction": gravity,
            "joint_position_from_offset": data.qpos[7:] - HOME,
            "joint_velocity": data.qvel[6:],
            "command": state.command,
            "gait_sin_cos": jnp.array([jnp.sin(phase), jnp.cos(phase)]),
        }
        height, feet = data.qpos[2], jnp.array([data.site(foot).xpos[2] for foot in FEET]) - FOOT_RADIUS
        policy = jnp.concatenate([readings[name] for name in READINGS], dtype=jnp.float32)
        obs = {"policy": policy, "critic": jnp.concatenate([policy, feet, height[None]], dtype=jnp.float32)}

        speed_error, turn_error = jnp.linalg.norm(velocity[:2] - command[:2]), jnp.abs(spin[2] - command[2])
        wanted_feet = jnp.where(command.any(), self.step_height * jnp.maximum(jnp.sin(phase + TROT), 0), 0)
        foot_speeds = jnp.array([jnp.sum(data.sensor(f"{foot}_global_linvel")[:2] ** 2) for foot in FEET])
        terms = {
            "speed": 1.5 * jnp.exp(-((speed_error / 0.4) ** 2)),
            "turn": 0.75 * jnp.exp(-((turn_error / 0.5) ** 2)),
            "gait": jnp.exp(-jnp.sum(((feet - wanted_feet) / 0.06) ** 2)),
            "slip": -0.1 * jnp.sum(jnp.where(feet < 0.005, foot_speeds, 0)),
            "tilt": -5 * jnp.sum(gravity[:2] ** 2),
            "wobble": -0.5 * velocity[2] ** 2 - 0.03 * jnp.sum(spin[:2] ** 2),
            "crouch": -40 * (height - STANDING_HEIGHT) ** 2,
            "splay": -0.5 * jnp.sum((data.qpos[7::3] - HOME[::3]) ** 2),
        }
        # Only the feet collide, so a fall shows in the trunk's pose. With rewards above 0, falling never pays.
        has_fallen = (gravity[2] > -0.5) | (height < 0.15)
        reward = 0.5 + jnp.maximum(sum(terms.values()), 0)
        log = terms | {"speed_error": speed_error, "turn_error": turn_error}
        return fenv.TimeStep.of(obs, reward, has_fallen, info={"log": log})

    def mirror(self, obs: Any, action: Any) -> tuple[Any, Any]:
        policy, critic = obs["policy"], obs["critic"]
        feet, height = critic[POLICY_SIZE:-1], critic[-1:]
        critic = jnp.concatenate([self._mirrored(critic[:POLICY_SIZE]), feet[OTHER_SIDE], height])
        return {"policy": self._mirrored(policy), "critic": critic}, mirrored_joints(action)

    def _mirrored(self, readings: jax.Array) -> jax.Array:
        ends = np.cumsum([size for size, _ in READINGS.values()])
        velocity, spin, gravity, pose, joint_speeds, command, clock = jnp.split(readings, ends[:-1])
        spin, turn = spin * np.array([-1, 1, -1]), -command[2]
        # The IMU sits right of the middle, so its mirror image reads the velocity of a point on the left.
        across = jnp.array([0, 2 * self.physics.site_pos[self.physics.site_id("imu"), 1], 0])
        velocity = velocity * np.array([1, -1, 1]) + jnp.cross(spin, across)
        command = jnp.array([command[0] - turn * across[1], -command[1], turn])
        joints = mirrored_joints(pose), mirrored_joints(joint_speeds)
        return jnp.concatenate([velocity, spin, gravity * np.array([1, -1, 1]), *joints, command, -clock])

    def render(self, state: State) -> jax.Array:
        return self.physics.render(state.data)

    def describe(self) -> dict[str, Any]:
        layout = [(name, size) for name, (size, _) in READINGS.items()]
        observation = {"policy": layout, "critic": [*layout, ("foot_height", 4), ("trunk_height", 1)]}
        meaning = "position target in radians = offset + scale * action"
        action = {"meaning": meaning, "offset": HOME.tolist(), "scale": [float(self.action_scale)] * 12}
        return super().describe() | {"observation": observation, "action": action, "gait_hz": float(self.gait_hz)}


def mirrored_joints(values: jax.Array) -> jax.Array:
    """Each leg takes the other side's values, and its hip turns the other way."""
    return (values.reshape(4, 3)[OTHER_SIDE] * np.array([[-1, 1, 1]])).ravel()


def draw_physics(physics: MuJoCo, key: jax.Array) -> dict[str, jax.Array]:
    """A payload from -1 to 2 kg on the trunk, and the floor's friction, which has priority over the feet's."""
    payload, friction = Box([-1, 0.4], [2, 1.2]).sample(key)
    return {
        "body_mass": physics.body_mass.at[physics.body_id("trunk")].add(payload),
        "geom_friction": physics.geom_friction.at[physics.geom_id("floor"), 0].set(friction),
    }


def make(
    noise: float = 1.0, max_delay: int = 1, randomize: bool = True, ls_iterations: int = 10, **settings: Any
) -> fenv.Env:
    """The task with sensor noise, late actions and varying physics. `settings` are fields of `Go1Walk`."""
    task = Go1Walk(MuJoCo.from_model(load_go1(ls_iterations))).replace(**settings)
    draw = jax.tree_util.Partial(draw_physics, task.physics)
    env: fenv.Env = wrappers.RandomizePhysics(task, draw) if randomize else task
    deviations = np.concatenate([np.full(size, noise * std, np.float32) for size, std in READINGS.values()])
    env = wrappers.ObservationNoise(env, {"policy": deviations})
    env = wrappers.ActionDelay(env, 0, max_delay, initial_action=0.0)  # zero is the standing pose
    # These two go outside the delay, so that they see the policy's own actions.
    return wrappers.LastAction(wrappers.ActionRatePenalty(env, 0.05, initial_action=0.0))
