defaults:
  - AfterPhysics
  - _self_
name: SameStep
