"""An IsaacGymEnvs task, whichever way it times its resets.

Most tasks return an episode's last observation, and reset during the next step, before or after its
physics. Some reset within the step that ends it. Here all give the last observation, and then the new start.
"""

from __future__ import annotations

import importlib
import inspect
import random
import warnings
from typing import Any
from unittest import mock

import numpy as np

from ...bridge.arrays import by_path, to_numpy
from ...bridge.plain_spaces import box, dict_of
from ...bridge.simulator import Simulator, StepResult
from ..gym.info import scalars_in
from .isaacgym_config import composed


def make(num_envs: int, task: str, sim_device: str, render_device: str | None, limit: int | None, cfg: dict) -> Any:
    pipeline = "cpu" if sim_device == "cpu" else "gpu"
    with composed(task, f"num_envs={num_envs}", f"sim_device={sim_device}", f"pipeline={pipeline}") as config:
        import isaacgymenvs
        from omegaconf import OmegaConf

        config.task.env.numEnvs = num_envs
        for path, value in cfg.items():
            if OmegaConf.select(config.task, path, default=KeyError) is KeyError:
                raise ValueError(
                    f"The config of {task} has no setting {path!r}. Paths start as in its file: 'env.envSpacing'."
                )
            OmegaConf.update(config.task, path, value)
        _seed(0)  # for what is drawn once, at start-up: `make` takes a seed, but never uses it
        env = isaacgymenvs.make(
            seed=0,
            task=task,
            num_envs=num_envs,
            sim_device=sim_device,
            rl_device=sim_device,
            graphics_device_id=int((render_device or sim_device).partition(":")[2] or 0),
            headless=True,
            force_render=False,
            cfg=config,
        )
    if limit is not None:
        env.max_episode_length = limit + 1  # tasks end one step before it
    # Every task declares actions from -1 to 1, but it is rl_games that clips them, unless told not to.
    is_bounded = OmegaConf.select(config, "train.params.config.clip_actions", default=True)
    return IsaacGymTask(env, task, is_bounded, _has_curriculum(OmegaConf.to_container(config.task)))


def _has_curriculum(task_config: dict[str, Any]) -> bool:
    """Whether a setting named for one is on, or the domain randomisation grows with the steps taken."""
    names = [path for path, value in by_path(task_config) if value]
    is_scheduled = "task/randomize" in names and any(name.endswith("/schedule") for name in names)
    return is_scheduled or any("curriculum" in name.lower() for name in names)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    importlib.import_module("torch").manual_seed(seed)


def _check_supported(env: Any, name: str) -> None:
    if getattr(env, "num_agents", 1) != 1 or not hasattr(env, "compute_observations"):
        raise ValueError(f"fenv needs a task of one agent with a compute_observations method, unlike {name}.")
    with mock.patch.object(env, "step") as step:
        env.reset()
    if step.called:  # as in the Dextreme tasks
        raise ValueError(
            f"{name} is not supported: its reset method steps every env, so fenv cannot observe one env's new start "
            "without moving the others."
        )


class IsaacGymTask(Simulator):
    sparse_info = ("log",)

    def __init__(self, env: Any, name: str, has_bounded_actions: bool, has_curriculum: bool):
        _check_supported(env, name)
        self._torch = importlib.import_module("torch")
        self._env = env
        self._name = name
        self._reset_idx = env.reset_idx
        self.num_envs = env.num_envs
        self.has_curriculum = has_curriculum
        # The hand tasks also want to know whose goals to redraw.
        self._takes_goals = "goal_env_ids" in inspect.signature(env.reset_idx).parameters
        self.torch_device = env.device
        self.render_fps = 1 / (env.dt * env.control_freq_inv)
        bound = 1 if has_bounded_actions else np.inf
        self.action_space = box([env.num_acts], low=-bound, high=bound)
        if env.device == "cpu":
            self._generator = self._torch.default_generator
        else:
            self._generator = self._torch.cuda.default_generators[self._torch.device(env.device).index]
        self._before_reset: Any = None
        self._rng_state_at_reset: Any = None
        self._restarted = np.zeros(env.num_envs, bool)
        # One step with every env flagged shows the timing: a reset before the physics leaves a count of 1.
        env.reset_buf[:] = 1
        with mock.patch.object(env, "reset_idx", wraps=self._reset_idx) as spy:
            self._obs = self._groups(env.step(env.zero_actions())[0])
        self._resets_before_physics = spy.called and bool((env.progress_buf == 1).all())
        self.observation_space = dict_of({name: box(group.shape[1:]) for name, group in self._obs.items()})
        # Some numbers are reported only on an episode's last step.
        env.reset_buf[:] = 0
        env.progress_buf[:] = env.max_episode_length - 2
        env.step(env.zero_actions())
        self._log_keys = sorted(self._scalars())
        self._seen_keys = set(self._log_keys)
        self.info_space = dict_of({"log": dict_of({key: box(()) for key in self._log_keys})})

    def _scalars(self) -> dict[str, Any]:
        return scalars_in({key: value for key, value in self._env.extras.items() if key != "time_outs"}, self.num_envs)

    def _log(self) -> dict[str, np.ndarray]:
        scalars = self._scalars()
        for key in scalars.keys() - self._seen_keys:
            self._seen_keys.add(key)
            warnings.warn(f"The task logged {key!r} only after its trial steps, so it is dropped.", stacklevel=1)
        means = {key: to_numpy(scalars.get(key, np.nan)).mean() for key in self._log_keys}
        return {key: np.full(self.num_envs, mean) for key, mean in means.items()}

    def _groups(self, obs: dict[str, Any]) -> dict[str, np.ndarray]:
        names = {"obs": "policy", "states": "critic"}
        return {names.get(name, name): to_numpy(group).copy() for name, group in obs.items()}

    def _observe(self) -> dict[str, np.ndarray]:
        env = self._env
        env.compute_observations()
        if env.dr_randomizations.get("observations"):
            env.obs_buf = env.dr_randomizations["observations"]["noise_lambda"](env.obs_buf)
        return self._groups(env.reset())  # which clips the buffers, and resets nothing

    def reset(self, seeds: np.ndarray) -> Any:
        _seed(int(seeds[0]))
        self._restarted[:] = False
        return super().reset(seeds)

    def reset_rows(self, mask: np.ndarray, seeds: np.ndarray) -> Any:
        waiting = mask & ~self._restarted
        if waiting.any():
            rows = self._torch.as_tensor(np.flatnonzero(waiting), device=self.torch_device)
            self._env.reset_buf[rows] = 1  # domain randomisation redraws the flagged envs alone
            self._rng_state_at_reset = self._generator.get_state()
            self._reset_idx(*[rows] * (1 + self._takes_goals))
            self._env.reset_buf[rows] = int(self._resets_before_physics)
            self._env.progress_buf[rows] = 0
            for name, group in self._observe().items():
                self._obs[name][waiting] = group[waiting]
        return self._obs

    def task_copies(self) -> list[Any]:
        return [self._env]

    def describe(self) -> dict[str, Any]:
        joints = getattr(self._env, "dof_names", None)
        return {"control_hz": float(self.render_fps), **({"joints": list(joints)} if joints else {})}

    def stagger(self, fractions: np.ndarray) -> None:
        if self._name.startswith(("Factory", "IndustReal")):
            raise ValueError(f"{self._name} resets all its envs together, so its episodes cannot be staggered.")
        elapsed = (fractions * (self._env.max_episode_length - 1)).astype(np.int64)
        self._env.progress_buf[:] = self._torch.as_tensor(elapsed, device=self.torch_device)

    def step(self, action: Any) -> StepResult:
        env = self._env
        self._before_reset = None
        reset_idx = self._repeat_reset if self._resets_before_physics else self._observe_and_reset
        with mock.patch.object(env, "reset_idx", reset_idx):
            obs, reward, done, _ = env.step(action)
        self._obs = last_obs = self._groups(obs)
        done = to_numpy(done) != 0
        progress = to_numpy(env.progress_buf)
        # Left standing, a flag would spend the next step on a reset.
        env.reset_buf[:] = 0
        self._restarted = done & (progress == 0) & (self._before_reset is not None)
        if self._restarted.any():
            final, progress = self._before_reset
            last_obs = {name: group.copy() for name, group in self._obs.items()}
            for name, group in last_obs.items():
                group[self._restarted] = final[name][self._restarted]
        # extras["time_outs"] is computed after such a reset has zeroed the count, and is then never true.
        truncated = done & (progress >= env.max_episode_length - 1)
        return last_obs, reward, done & ~truncated, truncated, {"log": self._log()}

    def _observe_and_reset(self, *args: Any, **kwargs: Any) -> Any:
        if self._before_reset is None:
            self._before_reset = self._observe(), to_numpy(self._env.progress_buf).copy()
        return self._reset_idx(*args, **kwargs)

    def _repeat_reset(self, *args: Any, **kwargs: Any) -> Any:
        """Draw the start that `reset_rows` showed, again.

        Such tasks hand a reset to the physics themselves, merged with new goals: of several such calls
        in one step, Isaac Gym may keep only the last. So ours served only to show the start.
        """
        generator_state = self._generator.get_state()
        progress = self._env.progress_buf.clone()
        self._generator.set_state(self._rng_state_at_reset)
        try:
            return self._reset_idx(*args, **kwargs)
        finally:
            self._generator.set_state(generator_state)
            self._env.progress_buf[:] = progress  # which `stagger` may have set
