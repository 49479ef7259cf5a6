defaults:
  - task: AfterPhysics
  - _self_
num_envs: 2
sim_device: cuda:0
pipeline: gpu
