"""A stored run's policy."""

import os
from pathlib import Path
from typing import Any

import jax

import fenv
from fenv.spaces import Space

from ..agent import Agent, without_envs
from ..networks.actor import Actor
from ..registry import BUILT_IN, built_in
from ..settings import from_json
from . import checkpoints, runs
from .checkpoints import Checkpoint


def load_policy(
    run_dir: str | os.PathLike,
    deterministic: bool = True,
    *,
    best: bool = False,
    agent: type[Agent] | None = None,
    **code: Any,
) -> fenv.Policy:
    """The policy of a run's newest checkpoint, with its normalisers. The env's simulator is not needed.

    Args:
        run_dir: A run folder.
        deterministic: Take the likeliest action, rather than sampling.
        best: Take the policy that scored best in the periodic evaluations.
        agent: Your own class, if its policy is no `Actor`, or to explore as it does.
        **code: The settings that were your own code, such as `actor_encoder`. A run folder holds only their names.
    """
    run = runs.read(folder := Path(run_dir).expanduser())
    checkpoint = runs.newest_checkpoint(folder / (runs.BEST if best else runs.CHECKPOINTS), run.observation_space)
    if checkpoint is None and best:
        raise FileNotFoundError(f"{folder} has no best policy: that is kept only by training with --eval-every.")
    if checkpoint is None:
        raise FileNotFoundError(f"{folder} has no checkpoint: its training stopped before the first was saved.")
    return policy_in(run, checkpoint, deterministic, agent, code)


def policy_in(run: runs.Run, checkpoint: Checkpoint, deterministic: bool, agent: Any, code: dict) -> fenv.Policy:
    spaces, key = (run.observation_space, run.action_space), jax.random.key(0)
    shape = dict(run.policy or {})
    if (shape.pop("explores", True) or deterministic) and shape and agent is None:
        shape = from_json(shape, {name: value for name, value in code.items() if name in shape})
        actor = jax.eval_shape(lambda: Actor.create(key, *spaces, **shape))
        return checkpoints.from_arrays(checkpoint, {"policy": actor})["policy"].replace(deterministic=deterministic)
    learner = (agent or stored_agent(run))(**from_json(run.settings, code))
    state = jax.eval_shape(lambda: without_envs(learner.init(fenv.wrappers.AutoReset(_Blank(*spaces)), key)))
    return learner.policy(checkpoints.from_arrays(checkpoint, {"state": state})["state"], deterministic)


def stored_agent(run: runs.Run) -> type[Agent]:
    if run.agent not in BUILT_IN:
        raise ValueError(
            f"This run's agent is {run.agent!r}, and a run folder may not choose what is imported. "
            "If you trust it, name it again: agent=... in Python, or --agent MODULE:CLASS."
        )
    return built_in(run.agent)


class _Blank(fenv.Env):
    """An env that has a run's spaces and does nothing, from which an agent can work out its shapes."""

    observed: Space = fenv.static()
    acted: Space = fenv.static()
    observation_space = property(lambda self: self.observed)
    action_space = property(lambda self: self.acted)

    def reset(self, key: jax.Array) -> tuple[Any, fenv.TimeStep]:
        return key, fenv.TimeStep.of(self.observed.sample(key))

    def step(self, state: Any, action: Any) -> tuple[Any, fenv.TimeStep]:
        return self.reset(state)
