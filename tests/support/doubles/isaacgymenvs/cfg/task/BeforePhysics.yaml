defaults:
  - AfterPhysics
  - _self_
name: BeforePhysics
