"""gymnax's envs, beneath its own auto-reset and time limit."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from ..checks import import_extra
from ..env import TimeStep
from .base import NO_LIMIT, Loaded
from .gymnax_like import GymnaxLike, GymnaxState, Task, leaves_of, timestep_of
from .options import build_once, check_options, keywords_of, refuse_download
from .pictures import draw_figure

gymnax = import_extra("gymnax", "gymnax")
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
        return _free_params(self.task)

    def _suite_params(self) -> Any:
        params = super()._suite_params()
        derived = _DERIVED.get(self.task.env.name, {})
        return params.replace(**{name: derive(params) for name, derive in derived.items()})

    def start(self, key: jax.Array) -> tuple[GymnaxState, Any]:
        key, start_key = jax.random.split(key)
        obs, inner = self.task.env.reset_env(start_key, self._suite_params())
        return GymnaxState(inner, key), obs

    def advance(self, state: GymnaxState, action: Any) -> tuple[GymnaxState, TimeStep]:
        key, step_key = jax.random.split(state.key)
        params = self._suite_params()
        obs, inner, reward, ended, info = self.task.env.step_env(step_key, state.inner, action, params)
        # The time limit is left to `TimeLimit`, but an env may cut episodes short for reasons of its own.
        cut_short = self.task.env.is_truncated(inner, params.replace(**{_LIMIT: NO_LIMIT}))
        return GymnaxState(inner, key), timestep_of(obs, reward, ended, cut_short, info)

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


def _free_params(task: Task) -> dict[str, Any]:
    return {name: value for name, value in leaves_of(task).items() if name not in _DERIVED.get(task.env.name, {})}


def _build(name: str, limit: int | None, **settings: Any) -> Task:
    env, defaults = gymnax.make(name, **settings)
    # Some tasks show the agent how much of the episode is left.
    limit = type(getattr(defaults, _LIMIT))(limit or getattr(defaults, _LIMIT))
    return Task(env, defaults.replace(**{_LIMIT: limit}))


def _has_mnist() -> bool:
    loader = importlib.import_module("gymnax.utils.load_mnist").load_mnist
    return len(list(Path(inspect.signature(loader).parameters["directory"].default).glob("*-ubyte.gz"))) >= 4


def ids() -> list[str]:
    return list(gymnax.registered_envs)


def load(name: str, max_episode_steps: int | None, options: dict[str, Any]) -> Loaded:
    env_id = f"gymnax/{name}"
    if name == "MNISTBandit-bsuite" and not _has_mnist():
        refuse_download(env_id, "the MNIST data set", f"import gymnax; gymnax.make({name!r})")
    keywords = keywords_of(gymnax.registration._registry[name])
    task = build_once(_build, name, max_episode_steps, **{key: options[key] for key in options if key in keywords})
    env = GymnaxEnv(env_id, task, _free_params(task))
    check_options(env_id, options, [*keywords, *env.params])
    env = env.replace(**{key: value for key, value in options.items() if key not in keywords})
    return Loaded(env, int(getattr(task.defaults, _LIMIT)))
