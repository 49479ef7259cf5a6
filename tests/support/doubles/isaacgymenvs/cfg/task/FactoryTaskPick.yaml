defaults:
  - AfterPhysics
  - _self_
name: FactoryTaskPick
