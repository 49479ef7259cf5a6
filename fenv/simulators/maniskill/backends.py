"""Choosing where ManiSkill simulates and draws, and starting GPU PhysX."""

import zipfile
from pathlib import Path
from typing import Any

import torch

from ...bridge import devices, streams
from .. import vulkan

sapien = vulkan.import_sapien()  # here, so that in a worker too it comes before ManiSkill's own import

NO_RENDERING_GPU = f"Cameras on physx_cuda need a GPU that Vulkan can draw on. {vulkan.NVIDIA_DRIVER}"
_STATE_MODES = {"state", "state_dict", "none"}
_USE_THE_CPU = "To simulate on the CPU instead, set sim_device='cpu'."


def is_cuda(backend: str | None) -> bool:
    return str(backend).partition(":")[0] in ("gpu", "cuda", "physx_cuda", "sapien_cuda")


def choose(keywords: dict[str, Any], sim_device: str | None, render_device: str | None, is_batch: bool) -> dict:
    """ManiSkill's `sim_backend` and `render_backend`. Like ManiSkill, this puts a single env on the CPU."""
    sim = _given_backend(keywords, "sim", "physx", sim_device)
    if sim == "auto":
        sim = "physx_cuda" if is_batch and torch.cuda.is_available() else "physx_cpu"
    if is_cuda(sim) and not torch.cuda.is_available():
        raise ValueError(f"sim_backend is {sim!r}, but torch sees no CUDA device. Run fenv doctor. {_USE_THE_CPU}")
    render = _given_backend(keywords, "render", "sapien", render_device)
    if render == "auto":
        _, colon, index = sim.partition(":")
        # A CUDA scene draws on a GPU or not at all.
        render = f"gpu{colon}{index}" if _can_draw_on(f"cuda{colon}{index}") else "none" if is_cuda(sim) else "cpu"
    if is_cuda(sim) and not is_cuda(render) and not set(str(keywords["obs_mode"]).split("+")) <= _STATE_MODES:
        raise RuntimeError(f"obs_mode is {keywords['obs_mode']!r}. {NO_RENDERING_GPU} {_USE_THE_CPU}")
    if is_cuda(sim) and is_cuda(render) and _card(sim) != _card(render):
        raise ValueError(
            f"The physics is on {_card(sim)} and the renderer on {_card(render)}, but SAPIEN needs both on one card. "
            f"Set sim_device='{_card(render)}' and leave render_device out. JAX may have another card."
        )
    return {"sim_backend": sim, "render_backend": render}


def _card(backend: str) -> str | None:
    _, colon, index = backend.partition(":")
    return streams.pinned(f"cuda{colon}{index}")


def _given_backend(keywords: dict[str, Any], part: str, engine: str, device: str | None) -> Any:
    if device is None:
        return keywords.get(f"{part}_backend", "auto")
    if f"{part}_backend" in keywords:
        raise ValueError(f"{part}_device and {part}_backend say the same thing. Give one of them.")
    return f"{engine}_{devices.check_device(f'{part}_device', device, torch.cuda.device_count())}"


def _can_draw_on(gpu: str) -> bool:
    try:
        return torch.cuda.is_available() and sapien.Device(gpu).can_render()
    except RuntimeError:  # SAPIEN does not find it
        return False


def enable_gpu_physx() -> None:
    """What ManiSkill does before its first CUDA scene, with the cause and the fix of each way that it fails."""
    try:
        sapien.physx.enable_gpu()
    except RuntimeError as error:
        if "before any other code" not in str(error):
            raise
        raise RuntimeError(
            "This process has already used PhysX on the CPU, and GPU PhysX can only start before that. Make the "
            "CUDA env first, or call sapien.physx.enable_gpu() at the top of the program; in a notebook, restart the "
            "kernel. An env with num_envs=1 is on the CPU, unless it has sim_device='cuda'."
        ) from error
    except (OSError, zipfile.BadZipFile) as error:
        raise RuntimeError(f"{_library_advice(error)} {_USE_THE_CPU}") from error


def _library_advice(error: Exception) -> str:
    version = sapien.physx.version()
    folder = Path.home() / ".sapien" / "physx" / version
    if "libcuda.so" in str(error):
        return (
            f"GPU PhysX cannot load NVIDIA's driver ({error}). Containers often have only libcuda.so.1: add a link "
            "to it named libcuda.so, in a folder on LD_LIBRARY_PATH."
        )
    if any(folder.glob("*PhysXGpu*")):
        return f"GPU PhysX cannot be loaded ({error}). If its download was cut short, delete {folder} and try again."
    return (
        f"SAPIEN downloads GPU PhysX on first use, and that failed ({type(error).__name__}: {error}). On a machine "
        f"with a network, get linux-so.zip from https://github.com/sapien-sim/physx-precompiled/releases/tag/{version}"
        f" and unzip it into {folder} here."
    )
