"""Finding the Vulkan device that ManiSkill needs, even for state observations."""

import importlib
import os
import shutil
import sys
import warnings
from pathlib import Path
from types import ModuleType

NO_DEVICE = (
    "ManiSkill needs a Vulkan device, even for state observations, and found none. With an NVIDIA GPU, "
    "install the driver's Vulkan part. Without one, get the software driver: run `make vulkan` in your "
    "clone of fenv, or `micromamba create -p DIR -c conda-forge mesa-lavapipe` and set VK_ICD_FILENAMES "
    "to the lvp_icd.*.json in DIR/share/vulkan/icd.d. Debian 12's own lavapipe is too old."
)


def import_sapien() -> ModuleType:
    """Load ManiSkill's engine. Without a GPU, point it at a software driver inside this Python environment."""
    if not (os.environ.get("VK_ICD_FILENAMES") or os.environ.get("VK_DRIVER_FILES") or shutil.which("nvidia-smi")):
        prefixes = Path(sys.prefix, "vulkan"), Path(sys.prefix)  # `make vulkan`'s place, and conda's
        drivers = [path for prefix in prefixes for path in prefix.glob("share/vulkan/icd.d/lvp_icd*.json")]
        if drivers:
            os.environ["VK_ICD_FILENAMES"] = str(drivers[0])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Failed to find system libvulkan")  # SAPIEN's own copy serves
        return importlib.import_module("sapien")


def require_device() -> None:
    sapien = import_sapien()
    try:
        sapien.render.RenderMaterial()
    except RuntimeError as error:
        raise RuntimeError(NO_DEVICE) from error
