"""ManiSkill: one batched scene on CUDA, or one scene per env on the CPU."""

import functools
from typing import Any

from ...bridge import devices
from ...bridge.env import from_simulator, split_options
from ...checks import suggest
from ...env import Env
from . import backends
from .cpu_batch import cpu_batch
from .scene import Scene

MAX_CPU_ENVS = 512


def _registered_tasks() -> dict[str, Any]:
    import mani_skill.envs  # noqa: F401
    from mani_skill.utils.registration import REGISTERED_ENVS

    return REGISTERED_ENVS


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
    num_envs, has_workers = ours.get("num_envs", 1), bool(ours.get("num_workers"))
    theirs |= backends.choose(theirs, sim_device, render_device, is_batch=num_envs != 1 and not has_workers)
    if backends.is_cuda(theirs["sim_backend"]) or backends.is_cuda(theirs["render_backend"]):
        devices.leave_memory_for("cuda")
    make_scene = functools.partial(Scene, tasks[name], theirs, ignore_terminations, bool(ours.get("rewind")))
    if backends.is_cuda(theirs["sim_backend"]):
        if has_workers:
            raise ValueError("On CUDA, ManiSkill is one batched scene. Leave num_workers out, or use physx_cpu.")
        return from_simulator(make_scene, **ours)
    if isinstance(num_envs, int) and num_envs > MAX_CPU_ENVS:
        raise ValueError(
            f"num_envs is {num_envs}, but on the CPU each env is a scene of its own, and the limit "
            f"is {MAX_CPU_ENVS}. Use about 16 there, or a machine where torch sees a CUDA device."
        )
    return from_simulator(functools.partial(cpu_batch, make_scene), **ours)
