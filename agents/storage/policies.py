"""A stored run's policy."""

import os
import warnings
from typing import Any

import jax

import fenv
from fenv.spaces import Space

from ..agent import Agent, without_envs
from ..checks import suggest
from ..networks.actor import Actor
from ..registry import BUILT_IN, built_in
from ..settings import from_json
from . import runs
from .checkpoints import Checkpoint
from .config import RunConfig
from .history import RunAt
from .identity import Blank, of_policy


def load_policy(
    run_dir: str | os.PathLike,
    deterministic: bool = True,
    *,
    step: int | str | None = None,
    best: bool = False,
    agent: type[Agent] | None = None,
    **code: Any,
) -> fenv.Policy:
    """The policy of a run's newest checkpoint, with its normalisers. The env's simulator is not needed.

    Args:
        run_dir: A run folder, or one of its policies as "RUN@STEP" or "RUN@best".
        deterministic: Take the likeliest action, rather than sampling.
        step: Take the policy after so many env steps, which `keep_every` has kept.
        best: Take the policy that scored best in the periodic evaluations.
        agent: Your own class, if its policy is no `Actor`, or to explore as it does.
        **code: The settings that were your own code, such as `actor_encoder`. A run folder holds only their names.
            A warning says so if that code has changed.
    """
    named = RunAt.parse(run_dir, step, best)
    run = runs.read(named.folder)
    return policy_in(run, named.checkpoint(run), deterministic, agent, code)


def policy_in(run: RunConfig, checkpoint: Checkpoint, deterministic: bool, agent: Any, code: dict) -> fenv.Policy:
    check_keywords(run, code)
    spaces, key = (run.observation_space, run.action_space), jax.random.key(0)
    if run.policy and (run.policy.get("explores", True) or deterministic) and agent is None:
        greedy = checkpoint.read("policy", _actor_shapes(run.policy, *spaces, code))
        policy = greedy.replace(deterministic=deterministic)
    else:
        learner = (agent or stored_agent(run))(**from_json(run.settings, code))
        state = jax.eval_shape(lambda: without_envs(learner.init(fenv.wrappers.AutoReset(Blank(*spaces)), key)))
        state = checkpoint.read("state", state)
        greedy, policy = learner.policy(state), learner.policy(state, deterministic)
    if (code or agent) and (edits := run.agent_identity.edits(of_policy(greedy, spaces[0], code.values()))):
        warnings.warn(f"Since this run was trained, {' and '.join(edits)} changed.", stacklevel=3)
    return policy


def check_keywords(run: RunConfig, code: dict[str, Any]) -> None:
    """Beyond its own, a function that loads a policy takes only the settings that were code."""
    allowed = [name for name, value in ((run.policy or {}) | run.settings).items() if isinstance(value, dict)]
    for name in (name for name, value in code.items() if name not in allowed):
        if code[name] is not None or name not in run.settings:
            known = (
                f"This run's own code is {allowed}." if allowed else "This run had no code of its own to give again."
            )
            raise TypeError(
                f"Unexpected keyword {name!r}.{suggest(name, [*allowed, 'step', 'best', 'deterministic'])} {known}"
            )


def _actor_shapes(shape: dict[str, Any], observations: Space, actions: Space, code: dict[str, Any]) -> Actor:
    shape = {name: value for name, value in shape.items() if name != "explores"}
    shape = from_json(shape, {name: value for name, value in code.items() if name in shape})
    return jax.eval_shape(lambda: Actor.create(jax.random.key(0), observations, actions, **shape))


def teacher_at(named: RunAt) -> tuple[fenv.Policy, dict[str, Any]]:
    """A run's policy, and what another run must record to read its own copy of it."""
    config = runs.read(named.folder).config()
    record = {name: config[name] for name in ("policy", "observation_space", "action_space")}
    return load_policy(named.folder, step=named.step), {"run": os.path.normpath(str(named))} | record


def teacher_of(run: RunConfig, name: str, checkpoint: Checkpoint | None) -> tuple[fenv.Policy, dict[str, Any]]:
    """The teacher that `run` learnt from: its checkpoint's copy, or before the first, that of the teacher's folder."""
    record = run.teachers[name]
    if checkpoint and record.get("policy"):
        spaces = (fenv.spaces.from_json(record[key]) for key in ("observation_space", "action_space"))
        teacher: Any = _actor_shapes(record["policy"], next(spaces), next(spaces), {})
    elif runs.exists((named := RunAt.parse(record["run"])).folder):
        teacher, record = teacher_at(named)
    else:
        raise FileNotFoundError(f"This run's {name} was in {record['run']}, which has moved. Give its folder again.")
    return checkpoint.read(f"state.{name}", teacher) if checkpoint else teacher, record


def stored_agent(run: RunConfig) -> type[Agent]:
    if run.agent not in BUILT_IN:
        raise ValueError(
            f"This run's agent is {run.agent!r}, and a run folder may not choose what is imported. "
            "If you trust it, name it again: agent=... in Python, or --agent MODULE:CLASS."
        )
    return built_in(run.agent)
