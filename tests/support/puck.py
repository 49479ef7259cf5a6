"""A MuJoCo task whose log tells what the viewer did to it. Nothing moves the puck but a push."""

import dataclasses

import jax
import jax.numpy as jnp

import fenv
from fenv.physics import Data, MuJoCo
from fenv.spaces import Box

XML = """
<mujoco>
  <option timestep="0.02" gravity="0 0 0"/>
  <visual><quality shadowsize="64"/></visual>
  <worldbody>
    <geom type="plane" size="1 1 0.1" contype="0" conaffinity="0" rgba="0 0 1 1"/>
    <body pos="0 0 0.3">
      <freejoint name="free"/><geom name="puck" type="box" size="0.2 0.2 0.2" mass="3" rgba="1 0 0 1"/>
    </body>
    <camera name="sky" pos="0 0 5" xyaxes="1 0 0 0 -1 0"/>
  </worldbody>
  <actuator><motor joint="free" gear="0 0 0 0 0 0"/></actuator>
</mujoco>"""


class State(fenv.Struct):
    data: Data
    command: jax.Array


class Puck(fenv.Env):
    physics: MuJoCo = dataclasses.field(default_factory=lambda: MuJoCo.from_xml_string(XML))

    observation_space = Box(-1, 1, (3,))
    action_space = Box(-1, 1, (1,))

    def reset(self, key):
        command = Box([-1, -0.5, -1], [1, 0.5, 1]).sample(key)
        return State(self.physics.make_data(), command), fenv.TimeStep.of(command)

    def step(self, state, action):
        data = self.physics.step(state.data, action)
        log = {"speed": jnp.linalg.norm(data.qvel[:3]), "<b>asked</b>": state.command[0], "action": action[0]}
        return state.replace(data=data), fenv.TimeStep.of(state.command, action[0], info={"log": log})

    def render(self, state):
        return self.physics.render(state.data)

    @property
    def render_fps(self):
        return 50.0
