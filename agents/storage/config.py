"""`RunConfig`: all that is known of a run, as config.json holds it."""

import json
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, TypedDict

import jax
import numpy as np

import fenv
from fenv.spaces import Space

from ..agent import Agent
from ..networks.actor import Actor
from ..registry import name_of
from ..settings import own_defaults, settings_of, to_json
from . import identity, migrations
from .credentials import without_credentials
from .identity import UNKNOWN, Differences, Identity

FORMAT_VERSION = 4
_SPACES = ("observation_space", "action_space")
_IDENTITIES = ("env_identity", "agent_identity", "eval_identity")
_TAKE_MASKS = ("gymnasium/", "gym/", "envpool/")


class Reporting(TypedDict, total=False):
    """The keywords of `fit` that do not change what is learnt. `eval_env` is an id."""

    eval_every: int | None
    keep_every: int | None
    record_every: int | None
    eval_episodes: int
    eval_env: str | None
    eval_env_options: dict[str, Any]
    checkpoint_seconds: float
    tensorboard: bool


class RunConfig(NamedTuple):
    """Plain data, in which code is only a name.

    Attributes:
        env_id: Empty if the env was built by hand.
        policy: The keywords of `Actor.create`, if the policy is one, and whether it `explores`.
        metadata: The user's own. fenv never reads it.
        changes: For each resume that changed something, the `env_steps` by then and the `former` values.
        env_description: The env's `describe()`.
        eval_identity: Of the env that the run is scored in, if that is another.
        teachers: For each setting that is a policy, a checksum of its `weights`. If a folder named it, that `run`,
            and what builds its `Actor`.
        init_from: The `run` that it started from, at so many `env_steps`, and a checksum of those `weights`.
        curriculum: Its `name`, digests of its `source` and its code, and the env steps between calls, as `every`.
        defaults: Those that the user's own class of agent gave its settings.
        preset: Where the settings came from.
        kept_defaults: The `env_options` that only keep what was the default when the run began.
        idles_at_first: Before format 4, wrappers took the action before an episode's first to be zero.
        may_be_a_subclass: Formats 1 and 2 call every agent "ppo".
    """

    agent: str
    settings: dict[str, Any]
    policy: dict[str, Any] | None
    observation_space: Space
    action_space: Space
    env_description: dict[str, Any]
    teachers: dict[str, dict[str, Any]]
    env_id: str = ""
    env_options: dict[str, Any] = {}
    seed: int = 0
    reporting: Reporting = {}
    metadata: dict[str, Any] = {}
    changes: list[dict[str, Any]] = []
    env_identity: Identity = UNKNOWN
    agent_identity: Identity = UNKNOWN
    eval_identity: Identity | None = None
    init_from: dict[str, Any] | None = None
    curriculum: dict[str, Any] | None = None
    defaults: dict[str, Any] | None = None
    preset: str | None = None
    not_carried_over: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    diverged: bool = False
    kept_defaults: tuple[str, ...] = ()
    idles_at_first: bool = False
    may_be_a_subclass: bool = False

    @classmethod
    def of(cls, agent: Agent, env: fenv.Env, state: Any, **given: Any) -> Self:
        """Only the shapes of `state` matter, and `given` has more fields. This resets a simulator, and plays in it."""
        declared = settings_of(type(agent))
        greedy, exploring = jax.eval_shape(lambda state: (agent.policy(state), agent.policy(state, False)), state)
        policy = _shape_of(greedy, exploring)
        records = given.pop("teachers", {})
        teachers = {
            name: records.get(name, {}) | {"weights": identity.weights_of(getattr(agent, name))}
            for name, one in declared.items()
            if one.kind is fenv.Policy and getattr(agent, name) is not None
        }
        return cls(
            agent=name_of(type(agent)),
            settings={name: to_json(getattr(agent, name)) for name in declared},
            policy=policy,
            observation_space=env.observation_space,
            action_space=env.action_space,
            env_description=description_of(env),
            teachers=teachers,
            env_identity=identity.of_env(env, policy),
            agent_identity=identity.of_agent(agent, env, greedy),
            defaults=own_defaults(type(agent)),
            **given,
        )

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        if (version := config["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"its format_version is {version!r}, and this fenv reads to {FORMAT_VERSION}. Upgrade fenv"
            )
        config = cls._field_defaults | migrations.current_config(config)
        config |= {name: fenv.spaces.from_json(config[name]) for name in _SPACES}
        config |= {name: Identity(**config[name]) for name in _IDENTITIES if isinstance(config[name], dict)}
        config["reporting"] = {k: v for k, v in config["reporting"].items() if k in Reporting.__annotations__}
        kinds = {"env_id": str, "seed": int, "agent": str}
        kinds |= dict.fromkeys(("not_carried_over", "imports", "kept_defaults"), tuple)
        kinds |= dict.fromkeys(("env_options", "settings", "metadata", "env_description", "teachers"), dict)
        return cls(*(kinds.get(name, lambda value: value)(config[name]) for name in cls._fields))

    def config(self) -> dict[str, Any]:
        spaces = {name: getattr(self, name).to_json() for name in _SPACES}
        identities = {name: getattr(self, name) and getattr(self, name)._asdict() for name in _IDENTITIES}
        fields = self._asdict() | spaces | identities
        return {"format_version": FORMAT_VERSION, **fields}

    @property
    def has_former_defaults(self) -> bool:
        return bool(self.kept_defaults) or self.idles_at_first

    @property
    def is_env_known(self) -> bool:
        return bool(self.env_id or self.env_identity.setup)

    @property
    def names_eval_env(self) -> bool:
        return bool(self.reporting.get("eval_env") or self.reporting.get("eval_env_options"))

    @property
    def is_scored_apart(self) -> bool:
        return self.names_eval_env or self.eval_identity is not None

    @property
    def sources(self) -> dict[str, Any]:
        """The records of what it learnt from, beside its env."""
        return self.teachers | {"init_from": self.init_from, "curriculum": self.curriculum}

    def as_scored(self) -> Self:
        """With its evaluation env in the place of its training env."""
        if not self.names_eval_env:
            return self
        return self._replace(
            env_id=self.reporting.get("eval_env") or self.env_id,
            env_options=evaluation_options(self.reporting, self.env_id, self.env_options),
            env_identity=self.eval_identity or UNKNOWN,
            curriculum=None,
        )

    def description(self) -> dict[str, Any]:
        """What an export says about the task."""
        return ({"env_id": self.env_id, "env_options": self.env_options} if self.env_id else {}) | self.env_description

    def task_differences(self, other: "RunConfig") -> Differences:
        """Between the envs that the two were scored in, apart from their ids and options."""
        mine, theirs = (run.eval_identity or run.env_identity for run in (self, other))
        levels = [None if run.is_scored_apart else run.curriculum for run in (self, other)]
        changed = _of_env(mine.differences(theirs)) | _of_source("at the last level of", *levels)
        # Older formats do not say what a hand-built env was, so it cannot be taken for one of today's.
        if not (self.env_id or other.env_id) and self.is_env_known != other.is_env_known:
            changed["env recorded"] = self.is_env_known, other.is_env_known
        return changed

    def training_differences(self, other: "RunConfig") -> Differences:
        """In what the two were trained on and by, apart from their ids, options and settings."""
        changed = _of_env(self.env_identity.differences(other.env_identity))
        changed |= self.agent_identity.differences(other.agent_identity)
        for name, source in self.sources.items():
            changed |= _of_source(name, source, other.sources.get(name))
        return changed


def _of_env(changed: Differences) -> Differences:
    return {name if pair == identity.EDITED else f"env.{name}": pair for name, pair in changed.items()}


def _of_source(name: str, one: dict[str, Any] | None, other: dict[str, Any] | None) -> Differences:
    """A folder may move, so weights decide where both are known."""
    if one is None or other is None:
        is_same = one is other
    else:
        known = {key for key in one.keys() & other.keys() if key == "every" or (one[key] and other[key])}
        is_same = all(one[key] == other[key] for key in known & {"weights"} or known - {"env_steps"})
    first, second = (source and source_label(source) for source in (one, other))
    return {} if is_same else {name: (first, "another" if first == second else second)}


def source_label(source: dict[str, Any]) -> str:
    return source.get("run") or source.get("name") or "unnamed"


def _shape_of(greedy: fenv.Policy, exploring: fenv.Policy) -> dict[str, Any] | None:
    if type(greedy) is not Actor:
        return None
    return {name: to_json(value) for name, value in greedy.config().items()} | {"explores": type(exploring) is Actor}


def evaluation_options(reporting: Reporting, env_id: str, env_options: dict[str, Any]) -> dict[str, Any]:
    """Another id gets none of the training env's options, except that a Python env's mask is part of its space."""
    if (eval_id := reporting.get("eval_env")) and eval_id != env_id:
        kept = {"action_mask"} if eval_id.startswith(_TAKE_MASKS) else set()
        env_options = {name: env_options[name] for name in kept & env_options.keys()}
    return env_options | reporting.get("eval_env_options", {})


def description_of(env: fenv.Env) -> dict[str, Any]:
    """Training does not depend on it, and an env may have a `describe` that means something else."""
    try:
        return json.loads(json.dumps(dict(fenv.run(env.describe)), default=lambda value: np.asarray(value).tolist()))
    except Exception as error:
        warnings.warn(f"An export will not describe this env, since describe() raised {error!r}.", stacklevel=1)
        return {}


def stored_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The number of workers belongs to the machine, not to the run."""
    own = {name: value for name, value in (options or {}).items() if name != "num_workers"}
    return without_credentials(as_json(own, "env_options"))


def as_json(values: Mapping[str, Any] | None, name: str) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(dict(values or {})))
    except TypeError as error:
        advice = " Build the env, and pass that." * name.endswith("options")
        raise TypeError(f"{name} must be stored as JSON, but: {error}.{advice}") from None
