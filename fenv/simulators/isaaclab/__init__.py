"""Isaac Lab 3.x and 2.3: `launch` builds an env, and `task` makes a `Simulator` of it."""

import contextlib
import functools
import weakref
from collections.abc import Sequence
from typing import Any

from ...bridge.callback import lifetime, main_thread, transports
from ...bridge.env import from_simulator, refuse_unknown, split_options
from ...bridge.simulator import Simulator, closed_on_error
from ...env import Env
from .launch import build_env, kit_is_running, simulation_is_open
from .options import IsaacOptions
from .trainers import trainer_config

__all__ = ["from_isaaclab", "make", "trainer_config"]

ONE_SIMULATION = (
    "Isaac Lab holds one simulation per process, and one is open. Use that env for training and evaluation "
    "alike, or close it first, or give the new one a process of its own with num_workers=1."
)
_OWN_SETTINGS = "A task's own settings are in its config."  # Isaac Lab's envs accept any keyword, and ignore it
_HARMLESS_WRAPPERS = ("OrderEnforcing", "PassiveEnvChecker")

# By the id of Isaac Lab's env.
_open_simulators: weakref.WeakValueDictionary[int, Simulator] = weakref.WeakValueDictionary()


def make(name: str, /, **options: Any) -> Env:
    refuse_unknown(options, "Isaac Lab", IsaacOptions.__annotations__, _OWN_SETTINGS)
    own = IsaacOptions.among(options)
    ours, _ = split_options(options)
    lifetime.free_abandoned()
    # A simulation that is open could not stand in for this one, as it otherwise can for evaluation.
    if simulation_is_open() and (own.play or any(other.has_curriculum for other in _open_simulators.values())):
        ours["num_workers"] = ours.get("num_workers") or 1
    return from_simulator(functools.partial(_start, name, own), **ours)


def from_isaaclab(source: Any, log_keys: Sequence[str], main_thread: bool, **options: Any) -> Env:
    refuse_unknown(options, "from_isaaclab", ("log_keys", "main_thread"), _OWN_SETTINGS)
    if options.get("num_workers"):
        raise ValueError("This env lives in this process. Leave num_workers out, or use fenv.make('isaaclab/<task>').")
    env = _unwrapped(source)
    if id(env) in _open_simulators:
        raise ValueError("This Isaac Lab env is bridged already. Use the env that fenv returned for it.")

    def factory(_num_envs: int) -> Simulator:
        own = IsaacOptions(log_keys=log_keys, main_thread=main_thread, frame_skip=options.get("frame_skip", 1))
        simulator = _as_simulator(env, own)
        simulator._is_borrowed = True
        return simulator

    return from_simulator(factory, **{"num_envs": env.num_envs, **options})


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


def _start(name: str, options: IsaacOptions, num_envs: int) -> Simulator:
    if simulation_is_open():
        raise RuntimeError(ONE_SIMULATION)
    with contextlib.ExitStack() as app:
        env = build_env(name, options, num_envs, app)
        with closed_on_error(env):
            simulator = _as_simulator(_unwrapped(env), options)
        simulator.cleanup.push(app.pop_all())
    return simulator


def _as_simulator(env: Any, options: IsaacOptions) -> Any:
    from .task import IsaacTask, has_curriculum

    if options.frame_skip != 1 and has_curriculum(env):
        raise ValueError(
            "Isaac Lab cannot hold one env still, so under frame_skip an env that ends early is reset twice, and "
            "this task's curriculum would count that as a failed episode. Raise the config's decimation instead."
        )
    if transports.started_devices():
        transports.wait_for_calls()  # the warm-up wants the card to itself
    needed = bool(options.main_thread) or kit_is_running()
    build = functools.partial(IsaacTask, env, options, needed)
    _open_simulators[id(env)] = simulator = main_thread.call(build, required=needed)
    simulator.cleanup.callback(_open_simulators.pop, id(env))
    return simulator
