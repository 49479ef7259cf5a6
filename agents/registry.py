"""Agents by name, and the settings that each starts from on a task."""

import pkgutil
import re
from typing import Any

import fenv

from .agent import Agent
from .presets import Preset, preset_for
from .settings import settings_of

NO_PRESET = "none"
BUILT_IN = {"ppo": "fenv_agents:PPO", "sac": "fenv_agents:SAC", "distill": "fenv_agents:Distillation"}
NATIVE = (*fenv.envs.__all__, "Catch")  # how the ids of fenv's own envs begin


def name_of(agent_class: type) -> str:
    """What `--agent` takes, and a run folder stores."""
    path = f"{agent_class.__module__}:{agent_class.__qualname__}"
    return {target: name for name, target in BUILT_IN.items()}.get(re.sub(r"\.[\w.]+:", ":", path), path)


def built_in(name: str) -> type[Agent]:
    if name not in BUILT_IN:
        raise ValueError(f"There is no agent {name!r}. Give one of {list(BUILT_IN)}, or your own as MODULE:CLASS.")
    return pkgutil.resolve_name(BUILT_IN[name])


def preset_of(agent_class: type[Agent], env_id: str, device: str | None, env_options: dict[str, Any]) -> Preset:
    if env_id == NO_PRESET:
        return Preset({}, {}, "those given, with no preset")
    if agent_class.presets is None:
        return Preset({}, {}, f"the defaults of {agent_class.__name__}")
    found = preset_for(env_id, device, env_options, agent_class.presets)
    # A default that a subclass has changed is its author's choice.
    own, base = settings_of(agent_class), settings_of(built_in(agent_class.presets))
    return found._replace(settings={k: v for k, v in found.settings.items() if own[k].default == base[k].default})


def preset(
    env_id: str, device: str | None = None, *, agent: str | type[Agent] = "ppo", **env_options: Any
) -> tuple[Any, dict[str, Any]]:
    """The agent and the keywords for `fenv.make` that `fenv train` would use.

    Args:
        env_id: The task.
        device: "cpu" or "cuda". By default, wherever `fenv.make` would run the task.
        agent: A name such as "ppo", or a subclass of `Agent`.
        **env_options: Your own keywords for `fenv.make`. Some, such as ManiSkill's `obs_mode`, change the settings.
    """
    agent_class = built_in(agent) if isinstance(agent, str) else agent
    found = preset_of(agent_class, env_id, device, env_options)
    if env_options and env_id.startswith(NATIVE) and env_id in fenv.registered():
        # So that a misspelt keyword is not taken for an option.
        fenv.make(env_id, **env_options).close()
    sized = {"num_envs": env_options.pop("num_envs")} if "num_envs" in env_options else {}
    return agent_class(**found.settings | sized), found.env_options | env_options
