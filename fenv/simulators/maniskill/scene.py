"""One ManiSkill env, with its own batch of torch tensors, as a `Simulator`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch

from ...bridge import plain_spaces, streams
from ...bridge.arrays import own_copy, write
from ...bridge.simulator import Simulator, StepResult, closed_on_error
from ...bridge.spec import as_space, nearest_actions
from .. import vulkan
from ..gym.success import writes_success
from . import backends
from .backends import sapien
from .description import describe_task
from .info import TaskInfo
from .task_state import TaskState


class Scene(Simulator):
    def __init__(self, task: Any, kwargs: dict[str, Any], ignore_terminations: bool, rewind: bool, num_envs: int):
        if backends.is_cuda(kwargs["sim_backend"]):
            backends.enable_gpu_physx()
        vulkan.require_device()
        self.env = task.make(num_envs=num_envs, **kwargs)
        self.num_envs = num_envs
        self.max_episode_steps = task.max_episode_steps
        self._ignore_terminations = ignore_terminations
        # Seeding two generators for each env of a large batch takes time, and only a replay needs it.
        self.reseeds_every_episode = rewind or num_envs == 1
        with closed_on_error(self):
            self._inspect_task(rewind)

    def _inspect_task(self, rewind: bool) -> None:
        self._rebuilds_scene = self.env.reconfiguration_freq != 0
        if self.num_envs > 1 and self._rebuilds_scene:
            raise ValueError("A batched scene cannot be rebuilt while some envs run on. Set reconfiguration_freq=0.")
        self.torch_device = streams.pinned(str(self.env.device))
        self.render_device = _render_gpu(self.env)
        if self.env.gpu_sim_enabled:
            # SAPIEN orders PhysX and its cameras with this stream, whichever is torch's current one.
            self.cuda_stream = torch.cuda.default_stream(self.torch_device)
        self.render_fps = float(self.env.control_freq)
        self.action_space = as_space(plain_spaces.of_action(self.env.single_action_space))
        seeds = np.arange(self.num_envs)
        self.reset(seeds)
        obs, info = self._idle_step()  # a task reports its reward terms only on a step
        self.observation_space = plain_spaces.of_rows(obs)
        info = ({"success": False} if writes_success(self.env) else {}) | info
        self._info = TaskInfo(info, self.num_envs, self.env.device)
        self.info_space = self._info.space
        if rewind and not self._rebuilds_scene:
            self._task_state = TaskState(self.env, lambda: self.reset(self.num_envs + seeds), self._idle_step)

    def _idle_step(self) -> tuple[Any, dict[str, Any]]:
        idle = own_copy(nearest_actions(0, self.action_space, self.num_envs), self.torch_device)
        with torch.random.fork_rng():
            obs, *_, info = self.env.step(idle)
        return obs, info

    def reset(self, seeds: np.ndarray) -> Any:
        with self._seeding(np.arange(self.num_envs), seeds):
            return self.env.reset(seed=int(seeds[0]))[0]

    def reset_rows(self, mask: np.ndarray, seeds: np.ndarray) -> Any:
        return self.reset_rows_on_device(torch.as_tensor(mask, device=self.env.device), mask, seeds)

    def reset_rows_on_device(self, device_mask: Any, mask: np.ndarray, seeds: np.ndarray) -> Any:
        rows = np.flatnonzero(mask)
        # `nonzero` would wait for the GPU, to count the rows.
        options = {"env_idx": (~device_mask).byte().argsort(stable=True)[: len(rows)]}
        # A partial reset also resets the controller targets of the envs that are still running.
        targets = {} if mask.all() else jax.tree.map(torch.clone, self.env.agent.get_controller_state())
        # ManiSkill places the objects of all these envs with torch's generator, from one seed.
        with self._seeding(rows if self.reseeds_every_episode else rows[:0], seeds):
            obs, _ = self.env.reset(seed=int(seeds[rows[0]]), options=options)
        if jax.tree.leaves(targets):
            write(targets, self.env.agent.get_controller_state(), "controller state", device_mask)
            self.env.agent.set_controller_state(targets)
        return obs

    @contextlib.contextmanager
    def _seeding(self, rows: np.ndarray, seeds: np.ndarray) -> Iterator[None]:
        """Make a seeded reset seed NumPy's generators of `rows` alone, in place. The others go on as they were.

        ManiSkill's own methods build two new generators for every env, which takes over a second at 4,096 envs.
        """
        env = self.env

        def seed_rows(generators: Any) -> None:
            rngs = generators.rngs
            for row, seed in zip(rows.tolist(), seeds[rows].tolist(), strict=True):
                rngs[row].seed(seed)

        def set_main_rng(seed: int) -> None:
            seed_rows(env._batched_main_rng)
            if len(rows):
                env._main_seed = seeds.tolist()
                env._main_rng.seed(seed)

        def set_episode_rng(seed: Any, env_idx: Any) -> None:
            seed_rows(env._batched_episode_rng)
            env._episode_seed[rows] = seeds[rows]
            env._episode_seed[0] = np.ravel(seed)[0]  # the one that ManiSkill gives to torch
            if len(rows):
                env._episode_rng = env._batched_episode_rng.rngs[rows[0]]

        env._set_main_rng = set_main_rng
        env._set_episode_rng = set_episode_rng
        try:
            yield
        finally:
            del env._set_main_rng, env._set_episode_rng

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self._ignore_terminations:
            terminated = torch.zeros_like(terminated)
        return obs, reward, terminated, truncated, self._info.pick(info)

    def render(self) -> Any:
        if self.env.gpu_sim_enabled and self.render_device is None:
            raise NotImplementedError(f"This env cannot be drawn. {backends.NO_RENDERING_GPU}")
        return self.env.render_rgb_array()

    def snapshot(self) -> dict[str, Any]:
        if self._rebuilds_scene:
            raise NotImplementedError("this task rebuilds its scene between episodes, which no snapshot holds")
        return {"scene": self.env.get_state_dict(), "task": self._task_state.snapshot()}

    def restore(self, snapshot: dict[str, Any]) -> None:
        if not self.env.gpu_sim_enabled:
            self._renew_physics()
        self.env.set_state_dict(snapshot["scene"])
        if "controller" in snapshot["scene"]:  # `set_state_dict` ignores the controller's targets
            self.env.agent.set_controller_state(snapshot["scene"]["controller"])
        self._task_state.restore(snapshot["task"])

    def _renew_physics(self) -> None:
        """Move everything into a new PhysX scene.

        The order in which PhysX solves contacts depends on all that a scene has been through, and neither
        restoring poses nor adding the bodies again clears that.
        """
        scene = self.env.scene
        old = scene.sub_scenes[0]
        self.env._set_scene_config()  # it is global, and another env may have changed it
        physics = sapien.physx.PhysxCpuSystem()
        physics.timestep = old.physx_system.timestep
        new = sapien.Scene([physics, *([old.render_system] if scene.can_render() else [])])
        entities = list(old.entities)
        for entity in entities:
            old.remove_entity(entity)
        for entity in entities:
            new.add_entity(entity)
        scene.sub_scenes[0] = new
        scene.px = physics

    def task_copies(self) -> list[Any]:
        return [self.env]

    def describe(self) -> dict[str, Any]:
        return describe_task(self.env, as_space(self.observation_space).shape)

    def close(self) -> None:
        self.env.close()


def _render_gpu(env: Any) -> str | None:
    device = env.backend.render_device
    return f"cuda:{device.cuda_id}" if device is not None and device.is_cuda() and torch.cuda.is_available() else None
