defaults:
  - AfterPhysics
  - _self_
name: Dextreme
