"""A double of Isaac Lab 2.3 under Kit, which cannot be installed without a GPU. It follows the 2.3.2 wheel.

Nothing but the launcher imports before the app is up, every call must be on the main thread, and the
env has no final observation to give.
"""

import dataclasses
import importlib.machinery
import importlib.util
import math
import threading
import types

import gymnasium
import numpy as np
import torch

TASK, PLAY_TASK, TASK_WITHOUT_PLAY = "Double-Counter-Direct-v0", "Double-Counter-Direct-Play-v0", "Double-Bare-v0"
TASKS = TASK, PLAY_TASK, TASK_WITHOUT_PLAY


def on_main_thread(event):
    assert threading.current_thread() is threading.main_thread(), f"{event} hangs off the main thread"
    Kit.events.append(event)


class Kit:
    events, arguments, simulation = [], None, None

    def __init__(self, arguments):
        on_main_thread("launch")
        assert not self.is_running(), "Kit starts once"
        Kit.arguments, self.app = arguments, self

    @staticmethod
    def is_running():
        return Kit.arguments is not None

    def close(self):
        on_main_thread("quit")


@dataclasses.dataclass
class Part:
    device: str = "cuda:0"
    dt: float = 0.1
    num_envs: int = 1


@dataclasses.dataclass
class Config:
    sim: Part = dataclasses.field(default_factory=Part)
    scene: Part = dataclasses.field(default_factory=Part)
    gains: dict = dataclasses.field(default_factory=lambda: {".*_joint": 1.0})
    span: tuple = (0, 1)
    seed: int | None = None
    decimation: int = 3
    episode_length_s: float = 1.45
    is_finite_horizon: bool = False
    observation_noise_model: bool = False
    resets_by_mask: bool = False
    use_curriculum: bool = False


class Counter(gymnasium.Env):
    """Observes its last two step counts, in a buffer that it shifts on every look. An action above 0.5 ends it."""

    single_action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    single_observation_space = gymnasium.spaces.Dict(policy=gymnasium.spaces.Box(-np.inf, np.inf, (2,)))
    observation_space, action_space = single_observation_space, single_action_space
    scene = types.SimpleNamespace(write_data_to_sim=lambda: None)
    sim = types.SimpleNamespace(forward=lambda: None)

    def __init__(self, cfg):
        on_main_thread("create")
        assert Kit.simulation is None
        Kit.simulation, self.cfg, self.extras = self, cfg, {}
        self.num_envs, self.device, self.step_dt = cfg.scene.num_envs, cfg.sim.device, cfg.sim.dt * cfg.decimation
        self.max_episode_length = math.ceil(cfg.episode_length_s / self.step_dt)
        self.count, self.frames = torch.zeros(self.num_envs), torch.zeros(self.num_envs, 2)
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long)
        self.terminated, self.truncated = torch.zeros(2, self.num_envs, dtype=torch.bool)

    def _observation_noise_model(self, obs):
        return obs + 0.25

    def _get_observations(self):
        self.frames[:, 0], self.frames[:, 1] = self.frames[:, 1].clone(), self.count
        return {"policy": self.frames, "critic": self.count[:, None]}

    def _reset_idx(self, env_ids):
        assert env_ids.dtype == torch.int64
        self.extras["log"] = {"length": self.count[env_ids].mean(), "note": "text"}
        self.count[env_ids], self.frames[env_ids], self.episode_length_buf[env_ids] = 0, 0, 0

    def reset(self, seed=None, options=None):
        on_main_thread("reset")
        self._reset_idx(torch.arange(self.num_envs))
        self.episode_length_buf[:] = torch.arange(self.num_envs)  # as the legged tasks spread their resets
        return self._get_observations(), self.extras

    def step(self, action):
        on_main_thread("step")
        self.count += 1
        self.episode_length_buf += 1
        self.extras["log"]["push"] = action.mean().item()
        if self.count.max() == 4:
            self.extras["log"]["rare"] = 7
        self.terminated[:], self.truncated[:] = action[:, 0] > 0.5, self.episode_length_buf >= self.max_episode_length
        if len(ids := (self.terminated | self.truncated).nonzero().flatten()):
            Counter._reset_idx(self, ids) if self.cfg.resets_by_mask else self._reset_idx(ids)
        obs = self._get_observations()
        if self.cfg.observation_noise_model:
            obs["policy"] = self._observation_noise_model(obs["policy"])
        return obs, torch.ones(self.num_envs), self.terminated, self.truncated, self.extras

    def close(self):
        on_main_thread("close")
        Kit.simulation = None


def parse_env_cfg(task_name, device="cuda:0", num_envs=None, use_fabric=None):
    return Config(Part(device=device), Part(num_envs=num_envs or 64), decimation=5 if task_name == PLAY_TASK else 3)


def load_cfg_from_registry(task_name, entry_point_key):
    return gymnasium.spec(task_name).kwargs[entry_point_key]


def after_launch(name):
    if name != "parse_env_cfg":
        raise AttributeError(name)
    assert Kit.is_running(), "the tasks were imported before Kit started"
    for task in set(TASKS) - set(gymnasium.registry):
        kwargs = {"env_cfg_entry_point": "", "rl_games_cfg_entry_point": {"params": {"seed": 42}}}
        gymnasium.register(task, lambda cfg, **_: Counter(cfg), disable_env_checker=True, kwargs=kwargs)
    return parse_env_cfg


def modules():
    """Entries for `sys.modules`, with Kit not yet started."""
    Kit.events, Kit.arguments, Kit.simulation = [], None, None
    contents = {
        "isaaclab": {},
        "isaaclab.app": {"AppLauncher": Kit},
        "isaaclab.sim": {"SimulationContext": types.SimpleNamespace(instance=lambda: Kit.simulation)},
        "isaaclab_tasks": {},
        "isaaclab_tasks.utils": {"__getattr__": after_launch, "load_cfg_from_registry": load_cfg_from_registry},
        "omni.kit.app": {"get_app": lambda: Kit},
    }
    made = {name: importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None)) for name in contents}
    for name, module in made.items():
        vars(module).update(contents[name])
    return made
