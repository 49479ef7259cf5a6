"""A three-joint arm that moves its tip to a target. Start from this file for a robot of your own."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import fenv
from fenv.physics import Data, MuJoCo
from fenv.spaces import Box

OBSERVATION = {"joint_position": 3, "joint_velocity": 3, "tip_to_target": 3}


def load_arm() -> MuJoCo:
    return MuJoCo.from_xml_path(Path(__file__).with_name("arm.xml"))


class ArmReach(fenv.Env):
    """An action of 1 puts a joint's position target `action_scale` radians ahead of the joint."""

    physics: MuJoCo = dataclasses.field(default_factory=load_arm)
    goal_radius: float = 0.03
    action_scale: float = 0.3
    substeps: int = fenv.static(default=4)

    observation_space = Box(-jnp.inf, jnp.inf, (sum(OBSERVATION.values()),))

    @property
    def action_space(self) -> Box:
        return Box(-1, 1, (self.physics.nu,))

    @property
    def render_fps(self) -> float:
        return 1 / (self.physics.timestep * self.substeps)

    def reset(self, key: jax.Array) -> tuple[Data, fenv.TimeStep]:
        pose_key, target_key = jax.random.split(fenv.fast_key(key))
        qpos = Box([-0.5, -0.3, 0.8], [0.5, 0.5, 1.6]).sample(pose_key)
        target = Box([0.15, -0.28, 0.08], [0.38, 0.28, 0.4]).sample(target_key)
        data = self.physics.make_data(qpos, mocap_pos=target[None])
        return data, self._report(data).replace(reward=jnp.float32(0))

    def step(self, data: Data, action: Any) -> tuple[Data, fenv.TimeStep]:
        ctrl = data.qpos + self.action_scale * jnp.clip(action, -1, 1)
        data = self.physics.step(data, ctrl, self.substeps)
        return data, self._report(data)

    def _report(self, data: Data) -> fenv.TimeStep:
        offset = data.body("target").xpos - data.site("tip").xpos
        distance = jnp.linalg.norm(offset)
        obs = jnp.concatenate([data.qpos, data.qvel, offset], dtype=jnp.float32)
        reward = jnp.exp(-distance / 0.05) - distance  # the first term pays for the last centimetres
        return fenv.TimeStep.of(obs, reward, info={"success": distance < self.goal_radius})

    def render(self, data: Data) -> jax.Array:
        return self.physics.render(data)

    def describe(self) -> dict[str, Any]:
        meaning = "position target in radians = joint_position + offset + scale * action"
        action = {"meaning": meaning, "offset": [0.0] * 3, "scale": [float(self.action_scale)] * 3}
        return super().describe() | {"observation": {"obs": list(OBSERVATION.items())}, "action": action}
