"""The one merge of settings and env options: a preset's or a stored run's, under those given."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import fenv

from ..agent import Agent
from ..checks import suggest
from ..presets import Preset
from ..registry import NATIVE, built_in, preset_of
from ..settings import from_json, own_defaults, settings_of
from ..storage import envs, migrations, policies, resuming, runs
from ..storage.checkpoints import Checkpoint
from ..storage.config import RunConfig
from ..storage.history import RunAt
from ..storage.transfer import Source, inherited_settings


class Start(NamedTuple):
    """`origin` says where the rest came from, as fields of `RunConfig`."""

    agent: Agent
    env: fenv.Env | str
    env_options: dict[str, Any]
    origin: dict[str, Any]

    @property
    def env_id(self) -> str:
        return self.env if isinstance(self.env, str) else ""

    def num_envs(self, simulated: int | None = None) -> int:
        """The agent's. An env that is already built has a batch of its own, or a share of `simulated` envs."""
        own = None if isinstance(self.env, str) else simulated or self.env.num_envs
        return self.agent.num_envs or own or self.agent.default_num_envs

    def open(self, stack: contextlib.ExitStack, num_envs: int) -> fenv.Env:
        if isinstance(self.env, str):
            return self.adjusted(stack.enter_context(fenv.make(self.env, num_envs=num_envs, **self.env_options)))
        return self.adjusted(self.env)

    def adjusted(self, env: fenv.Env) -> fenv.Env:
        """An env of this run, with the wrappers' defaults that the run began with."""
        return migrations.former_env(env) if self.origin.get("idles_at_first") else env


def merged(
    agent: Agent | type[Agent] | str | None,
    env: fenv.Env | str | None,
    settings: Mapping[str, Any] | None,
    env_options: Mapping[str, Any] | None,
    preset: str | None,
    stored: RunConfig | None = None,
    checkpoint: Checkpoint | None = None,
    source: Source | None = None,
) -> Start:
    """An agent that is already built has all its settings, so no preset applies to it.

    `stored` is the run that is resumed, whose `checkpoint` holds any teacher. `source` is one to start a new run from.
    """
    kind, given = class_of(agent, stored, source), dict(settings or {})
    env = envs.env_id_of(stored, None, "as the env") if stored and not env else env
    options = checked_options(env, env_options)
    check_settings(given, [kind])
    assert env is not None
    built = vars(agent) if isinstance(agent, Agent) else {}
    teachers, records = _teachers(kind, built | given, stored, checkpoint)
    given |= teachers
    origin = {"teachers": records, "idles_at_first": bool(stored and stored.idles_at_first)}
    if stored and isinstance(env, str):
        options = envs.env_options_of(stored, env, options)

    if isinstance(agent, Agent):
        if preset:
            raise TypeError(f"preset is {preset!r}, but the agent has its settings. Give its name, such as 'ppo'.")
        agent = agent.replace(**given)
        return Start(resuming.with_saved_settings(agent, stored) if stored else agent, env, options, origin)
    if stored:
        if preset:
            _check_preset(stored, preset, preset_of(kind, preset, None, options))
        return Start(kind(**from_json(_kept_settings(stored, kind), given)), env, options, origin)

    if source and (unused := [name for name in given if name.startswith("initial_")]):
        raise ValueError(f"{unused[0]} has no effect with init_from, which brings the run's. Leave it out.")
    env_id = env if isinstance(env, str) else ""
    num_envs = given.get("num_envs") if isinstance(env, str) else given.get("num_envs") or env.num_envs
    found = preset_of(kind, preset or env_id, None, options | {"num_envs": num_envs})
    if env_id and (not preset or _takes_options_of(env_id, preset)):
        options = found.env_options | options
    batch: dict[str, Any] = {"num_envs": num_envs} if num_envs else {}
    shapes = inherited_settings(source.run) if source else {}
    inherited = {name: value for name, value in shapes.items() if name in settings_of(kind)}
    agent = kind(**found.settings | batch | inherited | given)
    return Start(agent, env, options, origin | {"preset": found.source, "not_carried_over": found.not_carried_over})


def check_settings(names: Iterable[str], kinds: Iterable[type[Agent]]) -> None:
    known = {name for kind in kinds for name in settings_of(kind)}
    for name in set(names) - known:
        raise TypeError(f"The agent has no setting {name!r}.{suggest(name, known)}")


def _kept_settings(stored: RunConfig, kind: type[Agent]) -> dict[str, Any]:
    """Without those that the run took from a default which the user has edited since."""
    now = own_defaults(kind)
    before = now if stored.defaults is None else stored.defaults
    edited = {name for name in now.keys() | before.keys() if now.get(name) != before.get(name)}
    known = {name: value for name, value in stored.settings.items() if name in settings_of(kind)}
    return {name: x for name, x in known.items() if name not in edited or before.get(name) not in (None, x)}


def _check_preset(stored: RunConfig, preset: str, found: Preset) -> None:
    """What a run says of its preset depends on the device and on fenv's version, but it names the same task."""
    task = preset.rpartition("/")[2]
    if stored.preset and stored.preset.startswith("a guess:") and found.source.startswith("a guess:"):
        return  # these name none
    if stored.preset and found.source != stored.preset and task not in re.split(r"[\s,/]", stored.preset):
        raise ValueError(
            f"Cannot resume: the preset was {stored.preset!r}, and is now {found.source!r}. "
            "Leave it out to go on, or train into a new folder."
        )


def checked_options(env: Any, options: Mapping[str, Any] | None) -> dict[str, Any]:
    if env is None or env == "":
        raise ValueError("No env was given, and no run to resume. Name one, such as CartPole-v1; see `fenv list`.")
    if not isinstance(env, fenv.Env | str):
        raise TypeError(f"Expected a fenv.Env or an id such as 'CartPole-v1', got {env!r}.")
    if options and not isinstance(env, str):
        raise TypeError("env_options go to fenv.make, but this env is already made. Give its id, or leave them out.")
    if "num_envs" in (options or {}):
        raise ValueError("num_envs is not among env_options. Set it on the agent.")
    return dict(options or {})


def class_of(agent: Any, stored: RunConfig | None, source: Source | None = None) -> type[Agent]:
    if agent is None and stored:
        return policies.stored_agent(stored)
    if agent is None:  # SAC's weights fit no other agent
        return built_in("sac" if source and source.run.agent == "sac" else "ppo")
    kind = built_in(agent.lower()) if isinstance(agent, str) else agent if isinstance(agent, type) else type(agent)
    if not issubclass(kind, Agent):
        raise TypeError(f"Expected an agent such as PPO() and then an env, but got {agent!r} first.")
    return kind


def _teachers(
    kind: type[Agent], given: Mapping[str, Any], stored: RunConfig | None, checkpoint: Checkpoint | None
) -> tuple[dict[str, fenv.Policy], dict[str, dict[str, Any]]]:
    """The settings that are policies, where a folder names them or the stored run has them, and a record of each."""
    teachers, records = {}, {}
    for name in (name for name, one in settings_of(kind).items() if one.kind is fenv.Policy):
        path = Path(given[name]).expanduser() if isinstance(given.get(name), str | os.PathLike) else None
        former = stored.teachers.get(name, {}).get("run") if stored else None
        has_moved = (
            path and former and path.resolve() == Path(former).resolve() and not runs.exists(RunAt.parse(path).folder)
        )
        if stored and former and (has_moved or given.get(name) is None):
            teachers[name], records[name] = policies.teacher_of(stored, name, checkpoint)
        elif path:
            teachers[name], records[name] = policies.teacher_at(RunAt.parse(path.absolute()))
    return teachers, records


def _takes_options_of(env: str, other: str) -> bool:
    """A borrowed preset's env options suit the same simulator, or your own wrapper of it."""
    prefix = env.rpartition("/")[0]
    return other.startswith(f"{prefix}/") or not (prefix or env.startswith(NATIVE))
