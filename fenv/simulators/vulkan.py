"""Finding the Vulkan device that ManiSkill needs, even for state observations."""

import ctypes
import importlib
import importlib.util
import json
import os
import shutil
import sys
import warnings
from pathlib import Path
from types import ModuleType

SOFTWARE_DRIVER = (
    "run `make vulkan` in your clone of fenv, or `micromamba create -p DIR -c conda-forge mesa-lavapipe` and set "
    "VK_ICD_FILENAMES to the lvp_icd.*.json in DIR/share/vulkan/icd.d. Debian 12's own lavapipe is too old."
)
NVIDIA_DRIVER = (
    "NVIDIA's Vulkan driver is the library libGLX_nvidia.so.0 and a file nvidia_icd.json that names it. In a "
    "container, start it with NVIDIA_DRIVER_CAPABILITIES=all. On Ubuntu and Colab, run `apt install libnvidia-gl-N`, "
    "where N is the driver's major version in nvidia-smi. If VK_ICD_FILENAMES is set, it must list that file."
)
_LOAD_ORDER = (
    "An undefined symbol means that the system's OpenGL was loaded first. Then make the ManiSkill env before MuJoCo "
    "draws, and unset MUJOCO_GL if you import mujoco or mani_skill before fenv does."
)
_VARIABLES = ("VK_ICD_FILENAMES", "VK_DRIVER_FILES")
_SYSTEM_FOLDERS = ("/usr/share/vulkan/icd.d", "/etc/vulkan/icd.d")


def import_sapien() -> ModuleType:
    """Load ManiSkill's engine, with the Vulkan drivers that this machine has, unless the user chose some."""
    if not any(map(os.environ.get, _VARIABLES)) and (files := driver_files()):
        os.environ["VK_ICD_FILENAMES"] = os.pathsep.join(map(str, files))
    _load_software_driver()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Failed to find system libvulkan")  # SAPIEN's own copy serves
        return importlib.import_module("sapien")


def driver_files() -> list[Path]:
    """NVIDIA's driver if there is such a GPU, then a software driver. Vulkan skips any that does not load."""
    prefixes = Path(sys.prefix, "vulkan"), Path(sys.prefix)  # `make vulkan`'s place, and conda's
    software = [path for prefix in prefixes for path in prefix.glob("share/vulkan/icd.d/lvp_icd*.json")]
    if not _has_nvidia_gpu():
        return software[:1]
    nvidia = [path for folder in _SYSTEM_FOLDERS for path in sorted(Path(folder).glob("nvidia_icd*.json"))]
    if not nvidia and (spec := importlib.util.find_spec("sapien")) and spec.origin:
        # A container often has the library without the file, of which SAPIEN ships a copy.
        nvidia = list(Path(spec.origin).parent.glob("vulkan_library/nvidia_icd.json"))
    return [*nvidia[:1], *software[:1]]


def require_device() -> None:
    sapien = import_sapien()
    try:
        sapien.render.RenderMaterial()
    except RuntimeError as error:
        advice = f"Get the software driver: {SOFTWARE_DRIVER}"
        if _has_nvidia_gpu():
            advice = f"{NVIDIA_DRIVER} For state observations a software driver will do: {SOFTWARE_DRIVER}"
        if cause := _load_software_driver():
            advice = f"The software driver does not load: {cause}. {_LOAD_ORDER} {advice}"
        chosen = "".join(f" with {name}={os.environ[name]}" for name in _VARIABLES if os.environ.get(name))
        raise RuntimeError(
            f"ManiSkill needs a Vulkan device, even for state observations, and found none{chosen}. {advice}"
        ) from error


def _load_software_driver() -> Exception | None:
    """Load it before ManiSkill imports MuJoCo, whose EGL brings older copies of the libraries that the driver needs."""
    files = [Path(file) for name in _VARIABLES for file in os.environ.get(name, "").split(os.pathsep)]
    for file in files:
        if file.match("lvp_icd*.json") and file.exists():
            try:
                library = json.loads(file.read_text())["ICD"]["library_path"]
                ctypes.CDLL(str(file.parent / library) if "/" in library else library)  # as Vulkan finds it
            except (OSError, ValueError, KeyError) as error:
                return error
    return None


def _has_nvidia_gpu() -> bool:
    return shutil.which("nvidia-smi") is not None
