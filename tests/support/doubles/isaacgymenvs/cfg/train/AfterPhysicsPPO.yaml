params:
  algo: { name: a2c_continuous }
  network:
    space: { continuous: { sigma_init: { val: -1 } } }
    mlp: { units: [64, 32], activation: selu }
  config:
    num_actors: ${....task.env.numEnvs}
    max_epochs: ${....max_iterations}
    horizon_length: 24
    minibatch_size: 16384
    mini_epochs: 5
    learning_rate: 3e-4
    lr_schedule: linear
    gamma: 0.99
    tau: 0.9
    e_clip: 0.1
    clip_value: true
    critic_coef: 2
    entropy_coef: 0.0
    bounds_loss_coef: 0.0001
    grad_norm: 1.0
    normalize_input: true
    reward_shaper: { scale_value: 0.01 }
