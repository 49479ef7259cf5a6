"""Agents for fenv's environments."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .export import export_onnx
    from .fitting import Fit, fit
    from .ppo import PPO
    from .runs import load_policy
    from .sweeps import Range, SweepResult, sweep

__all__ = ["PPO", "Fit", "Range", "SweepResult", "export_onnx", "fit", "load_policy", "sweep"]

# Imported on first use, so that `fenv --help` need not wait for JAX.
_HOMES = {"PPO": "ppo", "Fit": "fitting", "fit": "fitting", "load_policy": "runs", "export_onnx": "export"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES.get(name, 'sweeps')}", __name__), name)


def __dir__() -> list[str]:
    return __all__
