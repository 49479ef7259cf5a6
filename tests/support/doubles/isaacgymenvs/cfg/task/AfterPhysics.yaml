name: AfterPhysics
env:
  numEnvs: ${num_envs}
  episodeLength: 6
  clipObservations: 100.0
sim:
  pipeline: ${pipeline}
