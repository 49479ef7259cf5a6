"""gymnax's envs, beneath its own auto-reset and time limit."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnax
import jax

from ..env import TimeStep
from ..physics.pictures import draw_figure
from ..struct import partition
from .base import NO_LIMIT, Loaded
from .gymnax_like import GymnaxLike, GymnaxState, Task, timestep_of, with_limit
from .options import build_once, check_options, keywords_of, refuse_download

if not hasattr(gymnax.environments.environment.Environment, "is_truncated"):
    raise ImportError("This gymnax cannot tell a time-out from an end. Run: pip install --no-deps gymnax==1.1.0")

_LIMIT = "max_steps_in_episode"
# gymnax stores these beside what they follow from, so they would go stale when that is swept.
_DERIVED: dict[str, dict[str, Callable]] = {
    "CartPole-v1": {
        "total_mass": lambda params: params.masscart + params.masspole,
        "polemass_length": lambda params: params.masspole * params.length,
    }
}
# Those of gymnax.visualize, by the end of the ids that each draws.
_PAINTERS = {
    "gym": ("Acrobot-v1", "CartPole-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0"),
    "minatar": ("-MinAtar", "Pong-misc"),
    "catch": ("Catch-bsuite",),
    "circle": ("PointRobot-misc",),
    "maze": ("MetaMaze-misc", "FourRooms-misc"),
}


class GymnaxEnv(GymnaxLike):
    """One of gymnax's own envs, which has no wrappers and keeps its two kinds of end apart."""

    def default_params(self) -> Mapping[str, Any]:
        return partition(super().default_params(), _DERIVED.get(self.task.env.name, {}))[1]

    def _suite_params(self) -> Any:
        params = super()._suite_params()
        derived = _DERIVED.get(self.task.env.name, {})
        return params.replace(**{name: derive(params) for name, derive in derived.items()})

    def _transition(self, key: jax.Array, state: Any, action: Any, params: Any) -> tuple[Any, TimeStep]:
        obs, state, reward, ended, info = self.task.env.step_env(key, state, action, params)
        # The time limit is left to `TimeLimit`, but an env may cut episodes short for reasons of its own.
        cut_short = self.task.env.is_truncated(state, with_limit(params, _LIMIT, NO_LIMIT))
        return state, timestep_of(obs, reward, ended, cut_short, info)

    def render(self, state: GymnaxState) -> jax.Array:
        kind = next((kind for kind, names in _PAINTERS.items() if self.task.env.name.endswith(names)), None)
        if kind is None:
            raise NotImplementedError(f"gymnax has no renderer for {self.name}, so it cannot be drawn.")
        paint = getattr(importlib.import_module(f"gymnax.visualize.vis_{kind}"), f"init_{kind}")
        values = state.inner, self._suite_params()
        return draw_figure(lambda figure, values: paint(figure.add_subplot(), self.task.env, *values), values, inches=5)

    @property
    def render_fps(self) -> float:
        return 20.0 if self.task.env.name in _PAINTERS["gym"] else 10.0


def _build(name: str, limit: int | None, **settings: Any) -> Task:
    env, defaults = gymnax.make(name, **settings)
    # Some tasks show the agent how much of the episode is left.
    return Task(env, with_limit(defaults, _LIMIT, limit))


def _has_mnist() -> bool:
    loader = importlib.import_module("gymnax.utils.load_mnist").load_mnist
    return len(list(Path(inspect.signature(loader).parameters["directory"].default).glob("*-ubyte.gz"))) >= 4


def ids() -> list[str]:
    return list(gymnax.registered_envs)


def load(name: str, max_episode_steps: int | None, /, **options: Any) -> Loaded:
    env_id = f"gymnax/{name}"
    if name == "MNISTBandit-bsuite" and not _has_mnist():
        refuse_download(env_id, "the MNIST data set", f"import gymnax; gymnax.make({name!r})")
    keywords = keywords_of(gymnax.registration._registry[name])
    settings, params = partition(options, keywords)
    task = build_once(_build, name, max_episode_steps, **settings)
    env = GymnaxEnv(env_id, task, {})
    check_options(env_id, options, [*keywords, *env.default_params()])
    return Loaded(env.replace(**{**env.default_params(), **params}), int(getattr(task.defaults, _LIMIT)))
