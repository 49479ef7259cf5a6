"""A batch on the CPU, where ManiSkill has one env per scene."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from ...bridge.instances import Instances, split_rows
from ...bridge.simulator import Simulator
from .scene import Scene


def cpu_batch(make_scene: Callable[[int], Scene], num_envs: int) -> Simulator:
    return make_scene(1) if num_envs == 1 else _Scenes(lambda: _SceneInstance(make_scene(1)), num_envs)


class _Scenes(Instances):
    def task_copies(self) -> list[Any]:
        return [instance.scene.env for instance in self.instances]

    def describe(self) -> dict[str, Any]:
        return self.instances[0].scene.describe()


class _SceneInstance:
    """A scene of one env, as a member of a batch on the CPU."""

    def __init__(self, scene: Scene):
        self.scene = scene
        self.observation_space, self.action_space = scene.observation_space, scene.action_space
        self.info_space = scene.info_space
        self.max_episode_steps, self.render_fps = scene.max_episode_steps, scene.render_fps

    def reset(self, seed: int, first: bool) -> Any:
        return self.scene.reset(np.array([seed]))

    def split_actions(self, batch: Any) -> Sequence[Any]:
        return [_as_batch(row) for row in split_rows(batch, len(jax.tree.leaves(batch)[0]))]

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        return self.scene.step(action)

    def render(self) -> np.ndarray:
        return self.scene.render()[0].cpu().numpy()

    def snapshot(self) -> Any:
        return jax.tree.map(lambda leaf: leaf[0].numpy(), self.scene.snapshot())

    def restore(self, snapshot: Any) -> None:
        self.scene.restore(_as_batch(snapshot))

    def close(self) -> None:
        self.scene.close()


def _as_batch(values: Any) -> Any:
    return jax.tree.map(lambda leaf: torch.from_numpy(leaf[None]), values)
