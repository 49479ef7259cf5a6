"""Isaac Lab 3.x and 2.3: `launch` builds an env, and `task` makes a `Simulator` of it."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ...bridge.callback import lifetime, main_thread, transports
from ...bridge.env import BRIDGE_OPTIONS, from_simulator
from ...bridge.simulator import Simulator
from ...env import Env
from ...wrappers.episodes import as_names
from .config import check_edits
from .launch import ConfigOptions, LaunchOptions, build_env, kit_is_running, simulation_is_open
from .trainers import trainer_config

__all__ = ["from_isaaclab", "make", "trainer_config"]

ONE_SIMULATION = (
    "Isaac Lab holds one simulation per process, and one is open. Use that env for training and evaluation "
    "alike, or close it first, or give the new one a process of its own with num_workers=1."
)
_HARMLESS_WRAPPERS = ("OrderEnforcing", "PassiveEnvChecker")

# By the id of Isaac Lab's env.
_open_simulators: weakref.WeakValueDictionary[int, Simulator] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class _TaskOptions:
    log_keys: tuple[str, ...]
    main_thread: bool
    skips_frames: bool
    clip_actions: float | None = None


def make(
    name: str,
    /,
    cfg: Any = None,
    presets: Sequence[str] = (),
    launch: Mapping[str, Any] | None = None,
    sim_device: str | None = None,
    render_device: str | None = None,
    log_keys: Sequence[str] = (),
    main_thread: bool = False,
    play: bool = False,
    clip_actions: float | None = None,
    **options: Any,
) -> Env:
    own = "cfg, presets, play, clip_actions, launch, sim_device, render_device, log_keys, main_thread"
    _check_options(options, own)
    lifetime.free_abandoned()
    check_edits(cfg)
    if play not in (True, False):
        raise TypeError(f"play is {play!r}, but must be True or False.")
    if clip_actions is not None and not (type(clip_actions) in (int, float) and clip_actions > 0):
        raise ValueError(f"clip_actions is {clip_actions!r}, but must be a positive number, or None.")
    launch_options = LaunchOptions.checked(name, presets, launch, sim_device, render_device)
    changes = ConfigOptions(cfg, play, options.get("max_episode_steps"))
    task_options = _TaskOptions(as_names(log_keys), main_thread, options.get("frame_skip", 1) != 1, clip_actions)
    # A simulation that is open could not stand in for this one, as it otherwise can for evaluation.
    if simulation_is_open() and (play or any(other.has_curriculum for other in _open_simulators.values())):
        options["num_workers"] = options.get("num_workers") or 1
    return from_simulator(functools.partial(_start, launch_options, changes, task_options), **options)


def from_isaaclab(source: Any, log_keys: Sequence[str], main_thread: bool, **options: Any) -> Env:
    _check_options(options, "log_keys, main_thread")
    if options.get("num_workers"):
        raise ValueError("This env lives in this process. Leave num_workers out, or use fenv.make('isaaclab/<task>').")
    env = _unwrapped(source)
    if id(env) in _open_simulators:
        raise ValueError("This Isaac Lab env is bridged already. Use the env that fenv returned for it.")

    def factory(_num_envs: int) -> Simulator:
        task_options = _TaskOptions(as_names(log_keys), main_thread, options.get("frame_skip", 1) != 1)
        simulator = _as_simulator(env, task_options, contextlib.ExitStack())
        simulator._is_borrowed = True
        return simulator

    return from_simulator(factory, **{"num_envs": env.num_envs, **options})


def _check_options(options: Mapping[str, Any], own: str) -> None:
    # Isaac Lab's envs accept any keyword and ignore it.
    if unknown := sorted(set(options) - set(BRIDGE_OPTIONS)):
        raise TypeError(
            f"Isaac Lab envs have no option {unknown[0]!r}, only {own}, {', '.join(BRIDGE_OPTIONS)}. "
            "A task's own settings are in its config."
        )


def _unwrapped(source: Any) -> Any:
    env = getattr(source, "unwrapped", None)
    if hasattr(env, "possible_agents"):
        raise ValueError("This task has several agents, and fenv takes one.")
    if not all(hasattr(env, name) for name in ("_reset_idx", "single_action_space", "episode_length_buf")):
        raise TypeError(f"Expected an Isaac Lab DirectRLEnv or ManagerBasedRLEnv, but got {source!r}.")
    while source is not env:
        if type(source).__name__ not in _HARMLESS_WRAPPERS:
            raise ValueError(
                f"This env is wrapped in {type(source).__name__}, which its final observations would bypass. "
                "Pass env.unwrapped, and use fenv's wrappers."
            )
        source = source.env
    return env


def _start(options: LaunchOptions, changes: ConfigOptions, task_options: _TaskOptions, num_envs: int) -> Simulator:
    if simulation_is_open():
        raise RuntimeError(ONE_SIMULATION)
    with contextlib.ExitStack() as app:
        env = build_env(options, changes, num_envs, app)
        try:
            simulator = _as_simulator(_unwrapped(env), task_options, cleanup := contextlib.ExitStack())
        except BaseException:
            env.close()
            raise
        cleanup.push(app.pop_all())
    simulator.render_device = options.render_device
    return simulator


def _as_simulator(env: Any, options: _TaskOptions, cleanup: contextlib.ExitStack) -> Simulator:
    from .task import IsaacTask, has_curriculum

    if options.skips_frames and has_curriculum(env):
        raise ValueError(
            "Isaac Lab cannot hold one env still, so under frame_skip an env that ends early is reset twice, and "
            "this task's curriculum would count that as a failed episode. Raise the config's decimation instead."
        )
    if transports.started_devices():
        transports.wait_for_calls()  # the warm-up wants the card to itself
    needed = bool(options.main_thread) or kit_is_running()
    build = functools.partial(IsaacTask, env, options.log_keys, options.clip_actions, needed, cleanup.close)
    _open_simulators[id(env)] = simulator = main_thread.call(build, required=needed)
    cleanup.callback(_open_simulators.pop, id(env))
    return simulator
