"""Agents for fenv's environments."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .agent import Agent, TrainState
    from .algorithms.distillation import Distillation
    from .algorithms.ppo import PPO
    from .algorithms.sac import SAC
    from .conformance import check_agent
    from .networks.actor import Actor
    from .networks.distributions import Normal
    from .registry import preset
    from .settings import setting
    from .storage.envs import load_env
    from .storage.export import export_onnx
    from .storage.policies import load_policy
    from .sweeps import Range, SweepResult, load_sweep, sweep
    from .training.fitting import Fit, fit
    from .training.running import StopTraining

__all__ = ["PPO", "SAC", "Actor", "Agent", "Distillation", "Fit", "Normal", "Range", "StopTraining", "SweepResult"]
__all__ += [
    "TrainState",
    "check_agent",
    "export_onnx",
    "fit",
    "load_env",
    "load_policy",
    "load_sweep",
    "preset",
    "setting",
    "sweep",
]

# Imported on first use, so that `fenv --help` need not wait for JAX.
_MODULES = {
    "agent": ("Agent", "TrainState"),
    "algorithms.ppo": ("PPO",),
    "algorithms.sac": ("SAC",),
    "algorithms.distillation": ("Distillation",),
    "conformance": ("check_agent",),
    "networks.actor": ("Actor",),
    "networks.distributions": ("Normal",),
    "registry": ("preset",),
    "settings": ("setting",),
    "storage.envs": ("load_env",),
    "storage.export": ("export_onnx",),
    "storage.policies": ("load_policy",),
    "sweeps": ("Range", "SweepResult", "load_sweep", "sweep"),
    "training.fitting": ("Fit", "fit"),
    "training.running": ("StopTraining",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
