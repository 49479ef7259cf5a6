"""Starting Isaac Lab 3.x or 2.3. Kit must be up before most imports, torch's included, so they are made late."""

import atexit
import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ...bridge import devices
from ...bridge.callback import handle, main_thread, transports
from ...bridge.env import BRIDGE_OPTIONS, from_simulator
from ...bridge.simulator import Simulator
from ...checks import suggest
from ...env import Env
from ...wrappers.episodes import as_names
from . import config as isaac_config

NOT_INSTALLED = (
    "This needs Isaac Lab 2.3 or 3.x in the same Python environment. Install fenv into Isaac Lab's own, or run "
    "`make isaac` in your clone of fenv for one that needs no GPU."
)
ONE_SIMULATION = (
    "Isaac Lab holds one simulation per process, and one is open. Use that env for training and evaluation "
    "alike, or close it first, or give the new one a process of its own with num_workers=1."
)
_HARMLESS_WRAPPERS = ("OrderEnforcing", "PassiveEnvChecker")

# Kit cannot start twice, and ends the process when it closes. So whatever launched it is kept until exit.
_kit_launchers: list[Any] = []
_bridged: set[int] = set()


@dataclasses.dataclass(frozen=True)
class _Request:
    task: str
    cfg: Any
    presets: tuple[str, ...]
    launch: Mapping[str, Any]
    sim_device: str | None
    render_device: str | None
    max_episode_steps: int | None
    log_keys: tuple[str, ...]
    main_thread: bool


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
    **options: Any,
) -> Env:
    _check_options(options, "cfg, presets, launch, sim_device, render_device, log_keys, main_thread")
    isaac_config.check_edits(cfg)
    if not all(isinstance(preset, str) and preset.isidentifier() for preset in as_names(presets)):
        raise ValueError(f"presets is {presets!r}, but must list names, such as ['newton_mjwarp'].")
    if not isinstance(launch or {}, Mapping):
        raise TypeError(f"launch is {launch!r}, but must be a dict, such as {{'enable_cameras': True}}.")
    sim_device = sim_device and devices.check_device("sim_device", sim_device)
    render_device = render_device and devices.check_device("render_device", render_device)
    if render_device == "cpu":
        raise ValueError("render_device is 'cpu', but Isaac Lab draws on a GPU. Use 'cuda:N', or leave it out.")
    if importlib.util.find_spec("isaaclab") is None:
        raise ModuleNotFoundError(NOT_INSTALLED, name="isaaclab")
    limit, keys = options.get("max_episode_steps"), as_names(log_keys)
    request = _Request(name, cfg, as_names(presets), launch or {}, sim_device, render_device, limit, keys, main_thread)
    return from_simulator(functools.partial(_start, request), **options)


def from_isaaclab(source: Any, log_keys: Sequence[str], main_thread: bool, **options: Any) -> Env:
    _check_options(options, "log_keys, main_thread")
    if options.get("num_workers"):
        raise ValueError("This env lives in this process. Leave num_workers out, or use fenv.make('isaaclab/<task>').")
    env = _unwrapped(source)
    if id(env) in _bridged:
        raise ValueError("This Isaac Lab env is bridged already. Use the env that fenv returned for it.")

    def adopt(_num_envs: int) -> Simulator:
        return _adopt(env, as_names(log_keys), main_thread, contextlib.ExitStack())

    return from_simulator(adopt, **{"num_envs": env.num_envs, **options})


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


def _kit_is_running() -> bool:
    try:
        return bool(sys.modules["omni.kit.app"].get_app().is_running())
    except Exception:  # not imported, or imported and not started
        return False


def _start(request: _Request, num_envs: int) -> Simulator:
    context = getattr(sys.modules.get("isaaclab.sim"), "SimulationContext", None)
    if context is not None and context.instance() is not None:
        raise RuntimeError(ONE_SIMULATION)
    is_3 = hasattr(importlib.import_module("isaaclab.app"), "launch_simulation")
    with contextlib.ExitStack() as stack:
        config = _launch_3(request, num_envs, stack) if is_3 else _launch_2(request, num_envs)
        built = importlib.import_module("gymnasium").make(request.task.rpartition(":")[2], cfg=config)
        try:
            simulator = _adopt(_unwrapped(built), request.log_keys, request.main_thread, keep := contextlib.ExitStack())
        except BaseException:
            built.close()
            raise
        keep.push(stack.pop_all())
    simulator.render_device = request.render_device
    return simulator


def _adopt(env: Any, log_keys: Sequence[str], on_main_thread: bool, cleanup: contextlib.ExitStack) -> Simulator:
    from .task import IsaacTask

    if transports.started_devices():
        transports.wait_for_calls()  # the warm-up wants the card to itself
    needed = bool(on_main_thread) or _kit_is_running()
    task = main_thread.call(lambda: IsaacTask(env, log_keys, needed, cleanup.close), required=needed)
    _bridged.add(id(env))
    cleanup.callback(_bridged.discard, id(env))
    return task


def _launch_3(request: _Request, num_envs: int, stack: contextlib.ExitStack) -> Any:
    """3.x reads the config first, and starts Kit only if that needs it."""
    import torch
    from isaaclab.app import launch_simulation

    gpus = torch.cuda.device_count()
    device = devices.check_device("sim_device", request.sim_device or ("cuda" if gpus else "cpu"), gpus)
    render_device = request.render_device and devices.check_device("render_device", request.render_device, gpus)
    devices.leave_memory_for(device, render_device)
    overrides = [f"presets={','.join(request.presets)}"] if request.presets else []
    config = _config(request, device, num_envs, overrides=overrides)
    arguments = _launcher_arguments(request, config.sim.device, "--/renderer/multiGpu/activeCudaGpus={},")
    had_kit = _kit_is_running()
    stack.enter_context(launch_simulation(config, arguments))
    if _kit_is_running() and not had_kit:
        _keep_kit(stack.pop_all())
    return config


def _launch_2(request: _Request, num_envs: int) -> Any:
    """2.3 always needs Kit, and its tasks cannot be imported until that runs."""
    if request.presets:
        raise ValueError("Presets need Isaac Lab 3. Leave presets out, and edit the config with cfg=.")
    device = request.sim_device or "cuda:0"
    devices.leave_memory_for("cuda")  # Kit uses the GPU even for physics on the CPU
    if not _kit_is_running():
        from isaaclab.app import AppLauncher

        arguments = {"headless": True, **_launcher_arguments(request, device, "--/renderer/activeGpu={}")}
        app = main_thread.call(lambda: AppLauncher(arguments).app)
        # Closing exits with status 0, which must not hide an uncaught error.
        atexit.register(lambda: hasattr(sys, "last_value") or app.close())
        _keep_kit(app)
    return _config(request, device, num_envs)


def _keep_kit(launcher: Any) -> None:
    _kit_launchers.append(launcher)
    atexit.register(handle.close_all)  # last in, first out: envs close before Kit does


def _launcher_arguments(request: _Request, device: str, render_flag: str) -> dict[str, Any]:
    arguments = {"device": device, **request.launch}
    if request.render_device:
        flag = render_flag.format(request.render_device.partition(":")[2])
        arguments["kit_args"] = f"{arguments.get('kit_args', '')} {flag}".strip()
    return arguments


def _config(request: _Request, device: str, num_envs: int, **parsing: Any) -> Any:
    import gymnasium
    from isaaclab_tasks.utils import parse_env_cfg

    package, _, task = request.task.rpartition(":")
    if package:
        importlib.import_module(package)
    tasks = [name for name, spec in gymnasium.registry.items() if "env_cfg_entry_point" in spec.kwargs]
    if task not in tasks:
        raise ValueError(
            f"Isaac Lab has no task {task!r}.{suggest(task, tasks)} If importing a package registers it, "
            f"write 'isaaclab/<package>:{task}'."
        )
    config = parse_env_cfg(task, device=device, num_envs=num_envs, **parsing)
    if config.seed is None:
        config.seed = 0  # what is drawn once, at start-up, would otherwise differ from run to run
    config = isaac_config.edited(config, request.cfg)
    if config.scene.num_envs != num_envs:
        raise ValueError(f"cfg changes the batch. Leave that out, and pass num_envs={config.scene.num_envs}.")
    if request.max_episode_steps is not None:
        # The task's own limit, so that its logs count time-outs. It rounds up, so stay just below.
        config.episode_length_s = (request.max_episode_steps - 1e-6) * config.sim.dt * config.decimation
    return config
