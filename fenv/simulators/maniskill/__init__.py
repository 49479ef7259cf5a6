"""ManiSkill: one batched scene on CUDA, or one scene per env on the CPU."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch

from ... import spaces
from ...bridge import devices
from ...bridge.arrays import write
from ...bridge.env import from_simulator, split_options
from ...bridge.instances import Instances, split_rows
from ...bridge.simulator import Simulator
from ...bridge.spec import space_of_rows
from ...checks import suggest
from ...env import Env
from .. import gym_spaces, vulkan

MAX_CPU_ENVS = 512
_OBSERVATIONS = ("_last_obs", "_init_raw_obs")  # attributes of a task that are no part of its state

sapien = vulkan.import_sapien()  # here, so that in a worker too it comes before ManiSkill's own import


class Scene(Simulator):
    """One ManiSkill env with its own batch of torch tensors."""

    def __init__(self, task: Any, kwargs: dict[str, Any], ignore_terminations: bool, rewind: bool, num_envs: int):
        vulkan.require_device()
        self.env = task.make(num_envs=num_envs, **kwargs)
        self._rebuilds_scene = self.env.reconfiguration_freq != 0
        if num_envs > 1 and self._rebuilds_scene:
            self.env.close()
            raise ValueError("A batched scene cannot be rebuilt while some envs run on. Set reconfiguration_freq=0.")
        self._ignore_terminations = ignore_terminations
        # A seeded reset builds two generators per env, which is too slow for every episode of a large batch.
        self.reseeds_every_episode = rewind or num_envs == 1
        self.num_envs = num_envs
        self.torch_device = str(self.env.device)
        self.render_device = _render_gpu(self.env)
        self.max_episode_steps = task.max_episode_steps
        self.render_fps = float(self.env.control_freq)
        obs, info = self.env.reset(seed=0)
        self.observation_space = space_of_rows(obs)
        self.action_space = gym_spaces.action_space(self.env.single_action_space)
        info = {key: value for key, value in info.items() if _is_batched(value, num_envs)}
        self.info_space = spaces.Dict({key: space_of_rows(value) for key, value in info.items()})
        self.last_info = tuple(key for key, value in info.items() if value.dtype != torch.bool)
        # What a task keeps outside the physics: the step counter, goals, and flags such as "has touched the ball".
        own = vars(self.env).items()
        self._task_state = [name for name, value in own if _is_batched(value, num_envs) and name not in _OBSERVATIONS]

    def reset(self, seeds: np.ndarray) -> Any:
        return self.env.reset(seed=_seed_list(seeds, np.ones(self.num_envs, bool)))[0]

    def reset_rows(self, mask: np.ndarray, seeds: np.ndarray) -> Any:
        options = {"env_idx": torch.as_tensor(np.flatnonzero(mask), device=self.env.device)}
        seed_list = _seed_list(seeds, mask)
        # A partial reset also resets the controller targets of the envs that are still running.
        targets = {} if mask.all() else jax.tree.map(torch.clone, self.env.agent.get_controller_state())
        # Objects are placed with torch's global generator. Unseeded, NumPy's go on from the last full reset.
        with torch.random.fork_rng():
            torch.manual_seed(seed_list[0])
            obs, _ = self.env.reset(seed=seed_list if self.reseeds_every_episode else None, options=options)
        if jax.tree.leaves(targets):
            write(targets, self.env.agent.get_controller_state(), "controller state", mask)
            self.env.agent.set_controller_state(targets)
        return obs

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self._ignore_terminations:
            terminated = torch.zeros_like(terminated)
        return obs, reward, terminated, truncated, info

    def render(self) -> Any:
        return self.env.render_rgb_array()

    def snapshot(self) -> dict[str, Any]:
        if self._rebuilds_scene:
            raise NotImplementedError("this task rebuilds its scene between episodes, which no snapshot holds")
        return {"scene": self.env.get_state_dict(), "task": {name: vars(self.env)[name] for name in self._task_state}}

    def restore(self, snapshot: dict[str, Any]) -> None:
        if not self.env.gpu_sim_enabled:
            self._renew_physics()
        self.env.set_state_dict(snapshot["scene"])
        if "controller" in snapshot["scene"]:  # `set_state_dict` ignores the controller's targets
            self.env.agent.set_controller_state(snapshot["scene"]["controller"])
        for name, value in snapshot["task"].items():
            setattr(self.env, name, value.to(getattr(self.env, name).dtype))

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
        scene.sub_scenes[0], scene.px = new, physics

    def close(self) -> None:
        self.env.close()


def _render_gpu(env: Any) -> str | None:
    device = env.backend.render_device
    return f"cuda:{device.cuda_id}" if device is not None and device.is_cuda() and torch.cuda.is_available() else None


def _seed_list(seeds: np.ndarray, mask: np.ndarray) -> list[int]:
    """ManiSkill places the objects of every env by the first seed, so that one comes from a row being reset."""
    return [int(seeds[mask][0]), *seeds[1:].tolist()]


def _is_batched(value: Any, num_envs: int) -> bool:
    return torch.is_tensor(value) and value.shape[:1] == (num_envs,)


class _SceneInstance:
    """A scene of one env, as a member of a batch on the CPU."""

    def __init__(self, scene: Scene):
        self._scene = scene
        self.observation_space, self.action_space = scene.observation_space, scene.action_space
        self.info_space, self.last_info = scene.info_space, scene.last_info
        self.max_episode_steps, self.render_fps = scene.max_episode_steps, scene.render_fps

    def reset(self, seed: int, first: bool) -> Any:
        return self._scene.reset(np.array([seed]))

    def split_actions(self, batch: Any) -> Sequence[Any]:
        return [_as_batch(row) for row in split_rows(batch, len(jax.tree.leaves(batch)[0]))]

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        return self._scene.step(action)

    def render(self) -> np.ndarray:
        return self._scene.render()[0].cpu().numpy()

    def snapshot(self) -> Any:
        return jax.tree.map(lambda leaf: leaf[0].numpy(), self._scene.snapshot())

    def restore(self, snapshot: Any) -> None:
        self._scene.restore(_as_batch(snapshot))

    def close(self) -> None:
        self._scene.close()


def _as_batch(values: Any) -> Any:
    return jax.tree.map(lambda leaf: torch.from_numpy(leaf[None]), values)


def _cpu_batch(make_scene: Any, num_envs: int) -> Simulator:
    return make_scene(1) if num_envs == 1 else Instances(lambda: _SceneInstance(make_scene(1)), num_envs)


def _registered_tasks() -> dict[str, Any]:
    import mani_skill.envs  # noqa: F401
    from mani_skill.utils.registration import REGISTERED_ENVS

    return REGISTERED_ENVS


def _set_backend(keywords: dict[str, Any], part: str, engine: str, device: str | None) -> None:
    """Say `sim_device` or `render_device` in ManiSkill's words."""
    if device is None:
        return
    if f"{part}_backend" in keywords:
        raise ValueError(f"{part}_device and {part}_backend say the same thing. Give one of them.")
    keywords[f"{part}_backend"] = (
        f"{engine}_{devices.check_device(f'{part}_device', device, torch.cuda.device_count())}"
    )


def make(
    name: str,
    /,
    ignore_terminations: bool = False,
    sim_device: str | None = None,
    render_device: str | None = None,
    **options: Any,
) -> Env:
    tasks = _registered_tasks()
    if name not in tasks:
        raise ValueError(f"ManiSkill has no task {name!r}.{suggest(name, tasks)}")
    ours, theirs = split_options(options)
    theirs.setdefault("obs_mode", "state")
    _set_backend(theirs, "sim", "physx", sim_device)
    _set_backend(theirs, "render", "sapien", render_device)
    if theirs.get("sim_backend", "auto") == "auto":
        use_cuda = torch.cuda.is_available() and not ours.get("num_workers")
        theirs["sim_backend"] = "physx_cuda" if use_cuda else "physx_cpu"
    _, colon, gpu = theirs["sim_backend"].partition(":")
    theirs.setdefault("render_backend", f"gpu{colon}{gpu}" if torch.cuda.is_available() else "cpu")
    if "cpu" not in theirs["sim_backend"] or str(theirs["render_backend"]).startswith(("gpu", "cuda", "sapien_cuda")):
        devices.leave_memory_for("cuda")
    rewind = bool(ours.get("rewind"))
    make_scene = functools.partial(Scene, tasks[name], theirs, ignore_terminations, rewind)
    if "cpu" in theirs["sim_backend"]:
        if isinstance(ours["num_envs"], int) and ours["num_envs"] > MAX_CPU_ENVS:
            raise ValueError(
                f"num_envs is {ours['num_envs']}, but on the CPU each env is a scene of its own, and the limit "
                f"is {MAX_CPU_ENVS}. Use about 16 there, or a machine where torch sees a CUDA device."
            )
        return from_simulator(functools.partial(_cpu_batch, make_scene), **ours)
    if ours.get("num_workers"):
        raise ValueError("On CUDA, ManiSkill is one batched scene. Leave num_workers out, or use physx_cpu.")
    return from_simulator(make_scene, **ours)
