<mujoco model="arm">
  <compiler angle="radian"/>
  <option timestep="0.01"/>
  <visual>
    <headlight ambient="0.4 0.4 0.4" diffuse="0.4 0.4 0.4"/>
    <quality shadowsize="1024"/>
  </visual>

  <default>
    <joint axis="0 1 0" damping="3" armature="0.02"/>
    <geom type="capsule" rgba="0.93 0.55 0.2 1" contype="0" conaffinity="0"/>
    <position kp="40" forcerange="-12 12" inheritrange="1"/>
  </default>

  <asset>
    <texture type="skybox" builtin="flat" rgb1="0.96 0.96 0.97" rgb2="0.96 0.96 0.97" width="16" height="16"/>
  </asset>

  <worldbody>
    <light pos="0.3 -0.5 2" dir="-0.1 0.25 -1" diffuse="0.4 0.4 0.4"/>
    <camera name="track" pos="0.85 -0.85 0.7" xyaxes="0.8 0.6 0 -0.24 0.32 0.92"/>
    <geom name="table" type="plane" size="0.7 0.7 0.01" rgba="0.8 0.82 0.85 1"/>
    <geom name="base" type="cylinder" size="0.07 0.025" pos="0 0 0.025" rgba="0.2 0.22 0.26 1"/>
    <body name="turret" pos="0 0 0.05">
      <joint name="yaw" axis="0 0 1" range="-1.6 1.6"/>
      <geom fromto="0 0 0 0 0 0.1" size="0.04" mass="0.6" rgba="0.2 0.22 0.26 1"/>
      <body name="upper_arm" pos="0 0 0.1">
        <joint name="shoulder" range="-0.8 1.5"/>
        <geom fromto="0 0 0 0 0 0.28" size="0.028" mass="0.5"/>
        <body name="forearm" pos="0 0 0.28">
          <joint name="elbow" range="0 2.6"/>
          <geom type="sphere" size="0.036" mass="0.1" rgba="0.2 0.22 0.26 1"/>
          <geom fromto="0 0 0 0 0 0.26" size="0.02" mass="0.3"/>
          <site name="tip" pos="0 0 0.28" size="0.016" rgba="0.2 0.22 0.26 1"/>
        </body>
      </body>
    </body>
    <body name="target" mocap="true" pos="0.3 0 0.3">
      <geom type="sphere" size="0.03" rgba="0.15 0.7 0.4 0.6"/>
    </body>
  </worldbody>

  <actuator>
    <position name="yaw" joint="yaw"/>
    <position name="shoulder" joint="shoulder"/>
    <position name="elbow" joint="elbow"/>
  </actuator>
</mujoco>
