"""fenv's envs for other trainers: Gymnasium, Stable-Baselines3, TorchRL, skrl, and those of gymnax and Brax.

An adapter for a stateful trainer translates its contract into calls of a `batch.Batch`, which holds the state.
A trainer's library is imported only when its adapter is built.
"""

from typing import Any

from ..checks import require_extra
from ..env import Env
from ..wrappers.episodes import require_auto_reset

__all__ = ["register_gymnasium", "to_brax", "to_gymnasium", "to_gymnax", "to_sb3", "to_skrl", "to_torchrl"]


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


def to_gymnax(env: Env, *, allow_simulator: bool = False) -> tuple[Any, Any]:
    """A gymnax env and its params, for Rejax and PureJaxRL. `step` returns what the installed gymnax's does.

    Args:
        allow_simulator: Say that the trainer steps only one batch, of the simulator's size, and evaluates nothing.
    """
    require_auto_reset(env)
    if env.device and not allow_simulator:
        raise ValueError(
            "This env is a stateful simulator. Rejax's evaluator resets a batch of its own and replays finished "
            "states, which would break the training episodes. Replace the trainer's eval_callback, give it "
            f"num_envs={env.num_envs}, and pass allow_simulator=True."
        )
    require_extra("gymnax", "gymnax")
    from .gymnax import GymnaxAdapter

    return (adapter := GymnaxAdapter(env)), adapter.default_params


def to_brax(env: Env) -> Any:
    """A Brax env, for Brax's trainers. Actions from -1 to 1 are scaled to the env's bounds."""
    require_auto_reset(env)
    if env.device:
        raise ValueError(
            "This env is a stateful simulator. Brax's trainers restart an episode by selecting an old state, and "
            "evaluate in a second batch, neither of which a simulator can do. Use fenv_agents, to_sb3 or to_gymnax."
        )
    require_extra("brax", "brax")
    from .brax import BraxAdapter

    return BraxAdapter(env)
