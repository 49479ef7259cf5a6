"""Envs as the runs of formats 1 to 3 were trained in them."""

import copy

import jax
import numpy as np

import fenv
from fenv.wrappers import ActionDelay, ActionRatePenalty, Wrapper


def former_env(env: fenv.Env) -> fenv.Env:
    """The action before an episode's first was zero. A delay gave the nearest action that its space allows."""
    if not isinstance(env, Wrapper):
        return env
    changes, parts = {"env": former_env(env.env)}, env.action_space.tree()
    if isinstance(env, ActionDelay) and env.initial_action is None:
        nearest = jax.tree.map(lambda part: np.full(part.shape, np.clip(0, part.low, part.high), part.dtype), parts)
        changes["initial_action"] = env.action_space.cast(nearest, "initial_action")
    # A first choice cost the same whichever it was.
    has_choices = not all(isinstance(part, fenv.spaces.Box) for part in jax.tree.leaves(parts))
    if isinstance(env, ActionRatePenalty) and env.initial_action is None and not has_choices:
        zeros = jax.tree.map(lambda part: np.zeros(part.shape, part.dtype), parts)
        changes["initial_action"] = env.action_space.cast(zeros, "initial_action")
    if all(value is getattr(env, name) for name, value in changes.items()):
        return env
    vars(env := copy.copy(env)).update(changes)
    return env
