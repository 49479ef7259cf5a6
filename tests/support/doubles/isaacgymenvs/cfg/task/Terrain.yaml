defaults:
  - AfterPhysics
  - _self_
name: Terrain
env:
  terrain:
    curriculum: true
