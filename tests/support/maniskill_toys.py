"""Tasks of one's own, as subclasses of ManiSkill's PushCube."""

import numpy as np
import torch

import fenv
from fenv.bridge.callback import handle
from fenv.simulators.vulkan import import_sapien

import_sapien()

from mani_skill.envs.tasks.tabletop.push_cube import PushCubeEnv  # noqa: E402
from mani_skill.utils.registration import register_env  # noqa: E402


def task(name="PushCube", num_envs=3, **options):
    return fenv.make(f"maniskill/{name}-v1", num_envs=num_envs, **options)


def simulator_of(env):
    return handle.find(env.handle_number)._host.simulator


@register_env("Uneven-v1", max_episode_steps=50)
class Uneven(PushCubeEnv):
    """Fails at the step whose first action is positive, so a test chooses which envs end."""

    def _initialize_episode(self, env_idx, options):
        super()._initialize_episode(env_idx, options)
        self.gives_up[env_idx] = False
        self.rebuilt_constant = torch.tensor([4.0, 5, 6], device=self.device)

    def _load_scene(self, options):
        super()._load_scene(options)
        self.gives_up = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        self.constant = torch.tensor([1.0, 2, 3], device=self.device)
        self.ones = torch.ones(3, device=self.device)

    def step(self, action):
        self.gives_up = action[:, 0] > 0
        return super().step(action)

    def evaluate(self):
        return super().evaluate() | {"fail": self.gives_up.clone()}


@register_env("Talkative-v1", max_episode_steps=50)
class Talkative(PushCubeEnv):
    """Reports terms in every usual way. All follow from the step count and the first action."""

    def evaluate(self):
        count = self.elapsed_steps.float()
        terms = {"r_reach": 2 * count, "log": {"reach": 3 * count, "arm": {"mean": count.mean()}, "scale": 0.5}}
        return super().evaluate() | terms | {"stage": {"far": count > 1, "where": count[:, None].repeat(1, 2)}}

    def compute_dense_reward(self, obs, action, info):
        info["r_ctrl"] = -action[:, 0]
        if self.elapsed_steps[0] != 2:
            info["log"]["sometimes"] = self.elapsed_steps.float()
        return super().compute_dense_reward(obs, action, info)


@register_env("Counting-v1", max_episode_steps=50)
class Counting(PushCubeEnv):
    """Its reward sums the first action, in each of the ways that `keeps` names."""

    def __init__(self, *args, keeps=("dict", "numpy", "pose", "number"), **kwargs):
        self.keeps = keeps
        super().__init__(*args, **kwargs)

    def _initialize_episode(self, env_idx, options):
        super()._initialize_episode(env_idx, options)
        self.sums = {"torch": [torch.zeros(self.num_envs, device=self.device)], "numpy": np.zeros(self.num_envs)}
        self.mark, self.total, self.history = self.obj.pose * self.obj.pose.inv(), 0, []

    def compute_normalized_dense_reward(self, obs, action, info):
        push = action[:, 0] + 0.25
        if "dict" in self.keeps:
            self.sums["torch"][0] += push
        if "numpy" in self.keeps:
            self.sums["numpy"] += push.cpu().numpy()
        if "pose" in self.keeps:
            self.mark.raw_pose[:, 0] += push
        if "number" in self.keeps:
            self.total += float(push[0])
        if "history" in self.keeps:
            self.history.append(push)
        in_numpy = torch.tensor(self.sums["numpy"], dtype=torch.float32, device=self.device)
        return self.sums["torch"][0] + in_numpy + self.mark.p[:, 0] + self.total


@register_env("Unruly-v1", max_episode_steps=50)
class Unruly(PushCubeEnv):
    def evaluate(self):
        late = {"late": self.elapsed_steps} if self.elapsed_steps[0] > 1 else {}
        return super().evaluate() | {"phase": "reach", "listed": [0.5] * self.num_envs} | late


@register_env("Shy-v1", max_episode_steps=50)
class Shy(PushCubeEnv):
    """Says nothing of success until its third step."""

    def evaluate(self):
        return {"success": self.elapsed_steps > 2} if self.elapsed_steps[0] > 2 else {}
