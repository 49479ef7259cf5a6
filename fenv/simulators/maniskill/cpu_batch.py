"""A batch on the CPU, where ManiSkill has one env per scene."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
import torch

from ...bridge.instances import Instances, common, split_rows
from ...bridge.simulator import Simulator
from .scene import Scene


def cpu_batch(make_scene: Callable[[int], Scene], num_envs: int) -> Simulator:
    return make_scene(1) if num_envs == 1 else _Scenes(make_scene, num_envs)


@contextlib.contextmanager
def _collecting_once() -> Iterator[None]:
    """ManiSkill collects all garbage for each scene that it builds or closes, which takes longer than the scene."""
    with mock.patch("mani_skill.envs.sapien_env.gc"):
        yield
    gc.collect()


class _Scenes(Instances):
    def __init__(self, make_scene: Callable[[int], Scene], num_envs: int):
        with _collecting_once(), contextlib.ExitStack() as opened:
            self._scenes = [opened.enter_context(contextlib.closing(make_scene(1))) for _ in range(num_envs)]
            for name in ("observation_space", "action_space", "info_space", "max_episode_steps", "render_fps"):
                setattr(self, name, common(name, (getattr(scene, name) for scene in self._scenes)))
            self._open = opened.pop_all()
        super().__init__([_SceneInstance(scene) for scene in self._scenes])

    def split_actions(self, batch: Any) -> Sequence[Any]:
        """Each scene takes a batch of one, in torch."""
        return jax.tree.map(lambda leaf: torch.from_numpy(leaf[None]), split_rows(batch, self.num_envs))

    def snapshot(self) -> Any:
        snapshots = self._for_each(range(self.num_envs), lambda row: self._scenes[row].snapshot())
        return jax.tree.map(lambda *rows: np.concatenate(rows), *snapshots)

    def restore(self, snapshot: Any) -> None:
        snapshots = self.split_actions(snapshot)
        self._for_each(range(self.num_envs), lambda row: self._scenes[row].restore(snapshots[row]))

    def task_copies(self) -> list[Any]:
        return [scene.env for scene in self._scenes]

    def describe(self) -> dict[str, Any]:
        return self._scenes[0].describe()

    def close(self) -> None:
        with _collecting_once():
            self._open.close()


class _SceneInstance:
    def __init__(self, scene: Scene):
        self._scene = scene
        self.step = scene.step

    def reset(self, seed: int, first: bool) -> Any:
        return self._scene.reset(np.array([seed]))

    def render(self) -> np.ndarray:
        return self._scene.render()[0].cpu().numpy()
