"""Brax's envs, without its wrappers, which replay one start for ever."""

from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
import mujoco
import numpy as np
from brax import envs

from ..env import TimeStep
from ..physics.camera import draw_model
from .base import Loaded
from .brax_like import BraxLike, timestep_of, without_training_wrappers
from .layers import check_single_agent
from .options import build_once, check_options, keywords_of

_EPISODE_STEPS = 1000  # as brax.envs.create sets it
_BACKENDS = ("generalized", "mjx", "positional", "spring")
_SOLMIX = getattr(mujoco.MjModel, "geom_solmix", np.ones(1))


class BraxEnv(BraxLike):
    def start(self, key: jax.Array) -> tuple[Any, Any]:
        # Brax checks this field of every model, and MuJoCo 4.1 dropped it.
        with mock.patch.object(mujoco.MjModel, "geom_solmix", _SOLMIX, create=True):
            state = self.task.reset(key)
        return state, state.obs

    def advance(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        state = self.task.step(state, action)
        return state, timestep_of(state)

    def render(self, state: Any) -> jax.Array:
        if not hasattr(self.task, "sys"):
            raise NotImplementedError(f"{self.name} has no bodies, so it cannot be drawn.")
        return draw_model(self.task.sys.mj_model, SimpleNamespace(qpos=state.pipeline_state.q))

    @property
    def render_fps(self) -> float:
        if not hasattr(self.task, "sys"):
            return super().render_fps
        return 1 / float(np.asarray(self.task.sys.opt.timestep) * self.task._n_frames)


def ids() -> list[str]:
    return list(envs._envs)


def load(name: str, max_episode_steps: int | None, /, **options: Any) -> Loaded:
    env_id = f"brax/{name}"
    check_options(env_id, options, {*keywords_of(envs._envs[name]), "n_frames", "debug"})
    if options.get("backend", _BACKENDS[0]) not in _BACKENDS:
        raise ValueError(f"backend is {options['backend']!r}, but must be one of {list(_BACKENDS)}.")
    task = build_once(envs.get_environment, name, **options)
    return Loaded(BraxEnv(env_id, task, {}), max_episode_steps or _EPISODE_STEPS)


def adopt(env: Any, max_episode_steps: int | None) -> Loaded:
    check_single_agent(env, "from_brax", ("reset", "step", "action_size"))
    task, limit, repeat = without_training_wrappers(env, max_episode_steps)
    return Loaded(BraxEnv(type(env.unwrapped).__name__, task, {}), limit or _EPISODE_STEPS, repeat)
