defaults:
  - task: AfterPhysics
  - train: ${task}PPO
  - _self_
num_envs: 4096
max_iterations: 100
sim_device: cuda:0
pipeline: gpu
