"""fenv's envs for other trainers: Gymnasium, Stable-Baselines3, TorchRL and skrl.

Each adapter translates one trainer's contract into calls of a `batch.Batch`, which holds the state.
A trainer's library is imported only when its adapter is built.
"""

from typing import Any

from ..checks import require_extra
from ..env import Env

__all__ = ["register_gymnasium", "to_gymnasium", "to_sb3", "to_skrl", "to_torchrl"]


def to_gymnasium(
    env: Env, num_envs: int | None = None, *, autoreset_mode: Any = None, render_mode: str | None = None
) -> Any:
    """A `gymnasium.Env`, or a `VectorEnv` if `num_envs` is given or the env's own is above 1.

    Args:
        autoreset_mode: Of a `VectorEnv`: "SameStep" (the default), "NextStep" or "Disabled", or the
            `gymnasium.vector.AutoresetMode` of that value.
        render_mode: "rgb_array" or None.
    """
    require_extra("gymnasium", "gymnasium")
    from .gymnasium import adapt

    return adapt(env, num_envs, autoreset_mode, render_mode)


def register_gymnasium() -> list[str]:
    """Make each id of `fenv.registered()` known to `gymnasium.make` as "fenv/<id>", and list those names."""
    require_extra("gymnasium", "gymnasium")
    from .gymnasium_ids import register_all

    return register_all()


def to_sb3(env: Env, num_envs: int | None = None, *, action_bound: float | None = None) -> Any:
    """A Stable-Baselines3 `VecEnv`, inside a `VecMonitor`.

    Args:
        action_bound: Stands in for the infinite bounds of an action, which SB3 refuses.
    """
    require_extra("stable_baselines3", "sb3")
    from .sb3 import adapt

    return adapt(env, num_envs, action_bound)


def to_torchrl(env: Env, num_envs: int | None = None, *, device: Any = None, from_pixels: bool = False) -> Any:
    """A TorchRL `EnvBase` of batch size `[num_envs]`.

    Args:
        device: The torch device of the trainer's tensors. By default, the one that JAX is on.
        from_pixels: Add each env's picture as "pixels", which `VideoRecorder` reads.
    """
    require_extra("torchrl", "torchrl")
    from .torchrl import TorchRLEnv

    return TorchRLEnv(env, num_envs, device, from_pixels)


def to_skrl(env: Env, num_envs: int | None = None, *, framework: str = "torch", device: Any = None) -> Any:
    """An skrl `Wrapper`, to hand to a trainer as it is.

    Args:
        framework: "torch" or "jax".
        device: The trainer's device, in that framework. By default, the one that the env runs on.
    """
    require_extra("skrl", "skrl")
    from .skrl import adapt

    return adapt(env, num_envs, framework, device)
