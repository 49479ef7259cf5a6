"""Other JAX libraries' environments. Each module has `ids` and `load`, and imports its library.

An env that you register with a suite appears under its prefix. Observation spaces are unbounded, since several envs
break the bounds that they declare. In your own env object, your wrappers stay, and the library's auto-reset, time limit
and `vmap` give way to fenv's.

**Playground.** In a dict of `state` and `privileged_state`, the actor sees the first and the critic the second.
`frame_skip` defaults to the task's `action_repeat`. `randomize` also takes a function as Playground writes them.

- On MuJoCo, as on MJX, a task's derived fields are a substep old after a step. Its state holds only the fields that it
  uses.
- `fenv.from_playground` takes your subclass, or a function that builds it. A task that calls more of MJX than
  `make_data`, `forward` and `step`, or reads its contacts, stays on MJX, and one line says why.
- A float field of the MJX model, such as `body_mass` or `opt.gravity`, becomes a leaf. The task then moves as if it had
  been compiled with that value, or the change is refused.
- A task's `info` starts afresh with each episode, except for `curriculum_id` and `AutoResetWrapper_preserve_info`.

**Brax.** Episodes last 1,000 steps.

**gymnax.** CartPole's `total_mass` and `polemass_length` follow from its other parameters. gymnax draws classic
control, which needs `pygame`, and MinAtar, Catch, Pong, PointRobot and the mazes.

**Jumanji.** Where the mask covers combinations of choices, as in BinPack and Tetris, the action is one `Discrete` over
all combinations, in row-major order. Where each agent has a reward, `reward` is their sum, and `info["agent_rewards"]`
holds the parts.
"""
