"""fenv's envs for other trainers: Gymnasium, Stable-Baselines3, TorchRL, skrl, and those of gymnax and Brax.

An adapter for a stateful trainer translates its contract into calls of a `batch.Batch`, which holds the state.
A trainer's library is imported only when its adapter is built.

Closing an adapter closes its env. Every array that a trainer receives is its own copy, and torch tensors cross by
DLPack.

An env has already restarted when it reports an end. Where the trainer expects the final observation and then resets,
the adapter shows `final_obs`, and answers the reset with the episode that is waiting. No step is lost or added.

On a simulator, rows that TorchRL holds still run on unseen, and cannot be stepped until every env is reset. An
episode's final picture is the last one that was drawn of it.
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

    `reset(seed=s)` gives row `i` the key `jax.random.key(s + i)`, and fixes later unseeded resets too. `reset_mask`
    works in every mode. If `info` has `success`, it gains `is_success`.

    Args:
        autoreset_mode: Of a `VectorEnv`: "SameStep" (the default), "NextStep" or "Disabled", or the
            `gymnasium.vector.AutoresetMode` of that value.
        render_mode: "rgb_array" or None.
    """
    require_auto_reset(env)
    require_extra("gymnasium", "gymnasium")
    from .gymnasium import GymnasiumEnv, GymnasiumVectorEnv

    if num_envs is not None or (env.num_envs or 1) > 1:
        return GymnasiumVectorEnv(env, num_envs, autoreset_mode or "SameStep", render_mode)
    if autoreset_mode is not None:
        raise ValueError("autoreset_mode is for a VectorEnv. Pass num_envs too, or leave it out.")
    return GymnasiumEnv(env, render_mode)


def register_gymnasium() -> list[str]:
    """Make each id of `fenv.registered()` known to `gymnasium.make` as "fenv/<id>", and list those names.

    Keywords go to `fenv.make`, but `max_episode_steps` is Gymnasium's, and counts calls of `step`. `make_vec` defaults
    to next-step mode. An id under a prefix goes through `to_gymnasium` instead.
    """
    require_extra("gymnasium", "gymnasium")
    from .gymnasium import register_all

    return register_all()


def to_sb3(env: Env, num_envs: int | None = None, *, action_bound: float | None = None) -> Any:
    """A Stable-Baselines3 `VecEnv`, inside a `VecMonitor`.

    It reports `terminal_observation`, `TimeLimit.truncated` and `is_success`. `set_attr` and `env_method` are refused:
    call the fenv env's own.

    - A nested observation becomes one Dict, with keys such as "sensor_data/base_camera/rgb". Images stay uint8.
    - Discrete spaces count from 0, as they do for TorchRL and skrl.
    - A nested action becomes one Box or MultiDiscrete, with dict keys sorted. A mix of the two is refused.

    Args:
        action_bound: Stands in for the infinite bounds of an action, which SB3 refuses. By default 100,
            with a warning, since SAC and TD3 explore the whole range.
    """
    require_auto_reset(env)
    require_extra("stable_baselines3", "sb3")
    from stable_baselines3.common.vec_env import VecMonitor

    from .sb3 import SB3VecEnv

    # SB3 adds the monitor, which its episode logs need, only to envs that are not vectorised yet.
    return VecMonitor(SB3VecEnv(env, num_envs, action_bound))


def to_torchrl(env: Env, num_envs: int | None = None, *, device: Any = None, from_pixels: bool = False) -> Any:
    """A TorchRL `EnvBase` of batch size `[num_envs]`.

    Its keys are observation, info, action, reward, terminated, truncated and done. They nest as the spaces do, and a
    tuple's places are "0", "1" and so on. Choices are indices, and a Box with an infinite bound is `Unbounded`.
    `set_seed` takes effect at the next reset of every env. A simulator's final "pixels" are a step old, so learn from
    its camera observations instead.

    Args:
        device: The torch device of the trainer's tensors. By default, the one that JAX is on.
        from_pixels: Add each env's picture as "pixels", which `VideoRecorder` reads.
    """
    require_auto_reset(env)
    require_extra("torchrl", "torchrl")
    from .torchrl import TorchRLEnv

    return TorchRLEnv(env, num_envs, device, from_pixels)


def to_skrl(env: Env, num_envs: int | None = None, *, framework: str = "torch", device: Any = None) -> Any:
    """An skrl `Wrapper`, to hand to a trainer as it is.

    Observations are float32 vectors in skrl's layout. The policy sees the group `policy` or `state`, and `state()`
    gives `critic` or `privileged_state`. The first reset follows `skrl.utils.set_seed`. `info` has `final_observations`
    and `final_states`, and where episodes end, their mean `success_at_end` under `episode`. A trainer that is given
    this env records those as the next ones, and turns its agents' `time_limit_bootstrap` on.

    Args:
        framework: "torch" or "jax".
        device: The trainer's device, in that framework. By default, the one that the env runs on.
    """
    if framework not in ("torch", "jax"):
        raise ValueError(f"framework is {framework!r}, but must be 'torch' or 'jax'.")
    require_auto_reset(env)
    require_extra("skrl", "skrl")
    require_extra(framework, "skrl")
    from .skrl import wrapper_class

    return wrapper_class(framework)(env, num_envs, framework, device)


def to_gymnax(env: Env, *, allow_simulator: bool = False) -> tuple[Any, Any]:
    """A gymnax env and its params, for Rejax and PureJaxRL. `step` returns what the installed gymnax's does.

    `info` always has `terminated`, `truncated` and `final_observation`. `params.env` is the fenv env, whose physics can
    be replaced and swept. An observation that is no Box is flattened.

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
    """A Brax env, for Brax's trainers. Actions from -1 to 1 are scaled to the env's bounds.

    Episodes start afresh under Brax's wrappers, and the env's time limit is a truncation. The groups `policy` and
    `critic` become `state` and `privileged_state`.
    """
    require_auto_reset(env)
    if env.device:
        raise ValueError(
            "This env is a stateful simulator. Brax's trainers restart an episode by selecting an old state, and "
            "evaluate in a second batch, neither of which a simulator can do. Use fenv_agents, to_sb3 or to_gymnax."
        )
    require_extra("brax", "brax")
    from .brax import BraxAdapter

    return BraxAdapter(env)
