"""A module or folder for each simulator. Each is imported only when one of its ids is used.

**Gymnasium.** A short trial on a spare env finds what an env does not declare: its `info`, its mask and its random
generators. `trial_steps=0` turns it off. `success` and `is_success` are kept if the trial shows them or the env's
Python code writes them. A mask may come from `info` or from a method. `reset_options` goes to automatic resets too.
Parts of an observation that are not fixed-size arrays, such as MiniGrid's `mission`, are dropped with a notice. A
reward wrapper that is no training aid changes the reported score, unless it lies outside a `Monitor` or
`RecordEpisodeStatistics`. In an `AsyncVectorEnv`, the names that `call` and `set_attr` take may have no dots, and an
error in a method ends its workers.

**EnvPool.** Its dummy reset step never appears. It fixes seeds at creation, so `reset` builds a new pool. Its
`reward_clip` and `episodic_life` count as training aids.

**ManiSkill.** `info` holds every number that the task reports on a step. A warning names any value that cannot be kept,
or that the first step did not report. Under `frame_skip`, numbers keep their last value. A CUDA scene places the
objects of all envs that reset together from one of their seeds.

With `rewind`, a snapshot holds the scene, controller targets, seeds and the numbers that the task writes in a reset or
a first step, also inside arrays, dicts, lists and poses. A task is refused if it rebuilds its scene, if such a number
comes and goes, or if the envs of a CUDA scene share one. On the CPU, each step restores its snapshot into a new PhysX
scene. A CUDA scene cannot be renewed, so there a new episode's start depends on which rows reset with it.

**Isaac Lab** has no `render`, since it draws one viewport. It takes `sim_device`, `render_device` and these keywords:

- `cfg` is a dict from dotted paths to values, or a function that edits the config. The text `"None"` is `None`, and
  text that names code is refused. `seed`, 0 by default, decides what is drawn at start-up.
- `play` uses the task's play config, as in `fenv eval RUN --env-option play=true`.
- `clip_actions` clips actions to plus and minus this.
- `presets` names the task's presets on 3.x, such as `["newton_mjwarp"]`.
- `launch` holds the launcher's arguments. Camera tasks on 2.3 need `{"enable_cameras": True}`.
- `log_keys` names log keys that the task writes too seldom for a trial episode to show.
- `main_thread=True` keeps to the main thread even without Kit.

`final_obs` is observed just before Isaac Lab resets the env, without advancing the running envs' histories or filters.
That extra look draws noise of its own, and shows the commands of the step's start. A task that ends episodes without
calling `_reset_idx` or `_reset_envs_from_buffer` is refused. `max_episode_steps` sets `episode_length_s`, though many
tasks of 2.3 stop one step before it. With `is_finite_horizon`, reaching the limit is a termination.

`reset` seeds the global generators from the first env's key, and zeroes every step count. PPO's `stagger_episodes`
spreads the counts again. Under `frame_skip`, an env that ends early steps on unseen and is reset again. A curriculum
would count that reset, so a task with one refuses `frame_skip`, and takes a higher `decimation` instead.

The values of `info["log"]` are NaN unless fresh. What a reset logs goes to the envs that ended. In a sweep, those means
cover all members.
"""

from .trainers import TrainerConfig, trainer_config

__all__ = ["TrainerConfig", "trainer_config"]
