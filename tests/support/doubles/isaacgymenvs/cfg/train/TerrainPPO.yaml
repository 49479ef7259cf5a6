defaults:
  - AfterPhysicsPPO
  - _self_
params:
  config:
    clip_actions: false
