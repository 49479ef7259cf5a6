"""Starting Isaac Lab 3.x or 2.3. Kit must be up before most imports, torch's included, so they are made late."""

import atexit
import contextlib
import importlib
import importlib.util
import re
import sys
from typing import Any

from ...bridge import devices
from ...bridge.callback import handle, main_thread
from ...checks import suggest
from .options import IsaacOptions, edited

NOT_INSTALLED = (
    "This needs Isaac Lab 2.3 or 3.x in the same Python environment. Install fenv into Isaac Lab's own, or run "
    "`make isaac` in your clone of fenv for one that needs no GPU."
)

# Kit cannot start twice, and ends the process when it closes. So whatever launched it is kept until exit.
_kit_launchers: list[Any] = []


def is_version_3() -> bool:
    return hasattr(importlib.import_module("isaaclab.app"), "launch_simulation")


def preset_keywords(options: IsaacOptions) -> dict[str, list[str]]:
    """The keyword with which 3.x's config loaders take presets."""
    if not is_version_3():
        return {}
    return {"overrides": [f"presets={','.join(options.presets)}"] if options.presets else []}


def kit_is_running() -> bool:
    try:
        return bool(sys.modules["omni.kit.app"].get_app().is_running())
    except Exception:  # not imported, or imported and not started
        return False


def simulation_is_open() -> bool:
    context = getattr(sys.modules.get("isaaclab.sim"), "SimulationContext", None)
    return context is not None and context.instance() is not None


def import_tasks(name: str, options: IsaacOptions) -> tuple[str, str]:
    """Do what must come before a config can be read. Returns the task's id, and the device of its physics."""
    if importlib.util.find_spec("isaaclab") is None:
        raise ModuleNotFoundError(NOT_INSTALLED, name="isaaclab")
    device = _choose_device(options) if is_version_3() else _start_kit_2(options)
    import gymnasium
    from isaaclab_tasks.utils import parse_env_cfg  # noqa: F401  (it registers the tasks)

    package, _, task = name.rpartition(":")
    if package:
        importlib.import_module(package)
    tasks = [spec.id for spec in gymnasium.registry.values() if "env_cfg_entry_point" in spec.kwargs]
    if task not in tasks:
        raise ValueError(
            f"Isaac Lab has no task {task!r}.{suggest(task, tasks)} If importing a package registers it, "
            f"write 'isaaclab/<package>:{task}'."
        )
    return task, device


def build_env(name: str, options: IsaacOptions, num_envs: int, cleanup: contextlib.ExitStack) -> Any:
    """Start the app, and return what `gymnasium.make` does. Closing `cleanup` stops what can start again."""
    task, device = import_tasks(name, options)
    task, config = _load_config(task, options, device, num_envs)
    if is_version_3():  # it reads the config first, and starts Kit only if that needs it
        from isaaclab.app import launch_simulation

        arguments = _launcher_arguments(options, config.sim.device, "--/renderer/multiGpu/activeCudaGpus={},")
        had_kit = kit_is_running()
        cleanup.enter_context(launch_simulation(config, arguments))
        if kit_is_running() and not had_kit:
            _keep_kit(cleanup.pop_all())
    return importlib.import_module("gymnasium").make(task, cfg=config)


def _choose_device(options: IsaacOptions) -> str:
    import torch

    gpus = torch.cuda.device_count()
    device = devices.check_device("sim_device", options.sim_device or ("cuda" if gpus else "cpu"), gpus)
    render_device = options.render_device and devices.check_device("render_device", options.render_device, gpus)
    devices.leave_memory_for(device, render_device)
    return device


def _start_kit_2(options: IsaacOptions) -> str:
    """2.3 always needs Kit, and its tasks cannot be imported until that runs. Returns the device."""
    if options.presets:
        raise ValueError("Presets need Isaac Lab 3. Leave presets out, and edit the config with cfg=.")
    device = options.sim_device or "cuda:0"
    devices.leave_memory_for("cuda")  # Kit uses the GPU even for physics on the CPU
    if not kit_is_running():
        from isaaclab.app import AppLauncher

        arguments = {"headless": True, **_launcher_arguments(options, device, "--/renderer/activeGpu={}")}
        app = main_thread.call(lambda: AppLauncher(arguments).app)
        # Closing exits with status 0, which must not hide an uncaught error.
        atexit.register(lambda: hasattr(sys, "last_value") or app.close())
        _keep_kit(app)
    return device


def _keep_kit(launcher: Any) -> None:
    _kit_launchers.append(launcher)
    atexit.register(handle.close_all)  # last in, first out: envs close before Kit does


def _launcher_arguments(options: IsaacOptions, device: str, render_flag: str) -> dict[str, Any]:
    arguments = {"device": device, **(options.launch or {})}
    if options.render_device:
        flag = render_flag.format(options.render_device.partition(":")[2])
        arguments["kit_args"] = f"{arguments.get('kit_args', '')} {flag}".strip()
    return arguments


def _load_config(task: str, options: IsaacOptions, device: str, num_envs: int) -> Any:
    """The id to build, and its config. A play config is another id before 3.0, and a method of the config since."""
    import gymnasium
    from isaaclab_tasks.utils import parse_env_cfg

    if options.play and (play_id := re.sub(r"(-v\d+)?$", r"-Play\1", task, count=1)) in gymnasium.registry:
        task = play_id
    config = parse_env_cfg(task, device=device, num_envs=num_envs, **preset_keywords(options))
    if options.play and "Play" not in task.split("-"):
        if not hasattr(config, "play_mode"):
            raise ValueError(f"{task} has no play config: no id {play_id}, and no play_mode method. Leave play out.")
        config.play_mode()
        config.scene.num_envs = num_envs  # which play_mode caps, for the sake of a viewer
    if config.seed is None:
        config.seed = 0  # what is drawn once, at start-up, would otherwise differ from run to run
    config = edited(config, options.cfg)
    if config.scene.num_envs != num_envs:
        raise ValueError(f"cfg changes the batch. Leave that out, and pass num_envs={config.scene.num_envs}.")
    if options.max_episode_steps is not None:
        # The task's own limit, so that its logs count time-outs. It rounds up, so stay just below.
        config.episode_length_s = (options.max_episode_steps - 1e-6) * config.sim.dt * config.decimation
    return task, config
