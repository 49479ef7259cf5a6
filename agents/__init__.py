"""Agents for fenv's environments."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .ppo import PPO
    from .storage.export import export_onnx
    from .storage.runs import load_policy
    from .sweeps import Range, SweepResult, sweep
    from .training.fitting import Fit, fit

__all__ = ["PPO", "Fit", "Range", "SweepResult", "export_onnx", "fit", "load_policy", "sweep"]

# Imported on first use, so that `fenv --help` need not wait for JAX.
_HOMES = {
    "ppo": ("PPO",),
    "storage.export": ("export_onnx",),
    "storage.runs": ("load_policy",),
    "sweeps": ("Range", "SweepResult", "sweep"),
    "training.fitting": ("Fit", "fit"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f".{home}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
