"""Jumanji's envs, with dicts for observations and one mask flag for each value of each choice."""

import copy
import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import jumanji
import numpy as np

from ..env import TimeStep, read_through
from ..physics.numerics import physics_numerics
from ..physics.pictures import draw_figure
from ..spaces import Box, Discrete, MultiDiscrete, Space
from .base import NO_LIMIT, Loaded, SuiteEnv, info_of
from .layers import check_single_agent, copy_of, layers, rebuilt
from .options import build_once, check_options, keywords_of, refuse_download

_MASK = "action_mask"


@dataclasses.dataclass(frozen=True, eq=False)
class _Task:
    """`joint_sizes` is the shape of a mask over combinations of choices, which then become one choice."""

    env: Any
    limit: int | None
    action_space: Space
    joint_sizes: tuple[int, ...] | None


class JumanjiEnv(SuiteEnv):
    action_space = read_through("task.action_space")
    render_fps = 5.0

    def _observe(self, timestep: Any) -> Any:
        obs = _as_dicts(timestep.observation)
        return obs | {_MASK: obs[_MASK].ravel()} if self.task.joint_sizes else obs

    def start(self, key: jax.Array) -> tuple[Any, Any]:
        state, timestep = self.task.env.reset(key)
        return state, self._observe(timestep)

    def advance(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        if self.task.joint_sizes:
            action = jnp.stack(jnp.unravel_index(action, self.task.joint_sizes))
        state, timestep = self.task.env.step(state, action.astype(self.task.env.action_spec.dtype))
        info = info_of(timestep.extras or {})
        if jnp.ndim(timestep.reward):
            info["agent_rewards"] = timestep.reward
        has_future = jnp.any(timestep.discount != 0)
        flags = timestep.last() & ~has_future, timestep.last() & has_future
        return state, TimeStep.of(self._observe(timestep), jnp.sum(timestep.reward), *flags, info)

    def render(self, state: Any) -> jax.Array:
        bare = layers(self.task.env)[-1]
        viewers = {name: x for name, x in vars(bare).items() if isinstance(x, jumanji.viewer.MatplotlibViewer)}
        if not viewers:
            raise NotImplementedError(f"{self.name} has no Matplotlib viewer, so it cannot be drawn.")
        name, viewer = viewers.popitem()

        def paint(figure: Any, state: Any) -> None:
            # Jumanji's viewers open a window of their own, and several return no picture.
            offscreen: Any = copy.copy(viewer)
            offscreen._get_fig_ax = lambda *_, **style: (figure, _axes_for(bare, viewer, figure, style))
            offscreen._display = offscreen._clear_display = lambda *_: None
            copy_of(bare, **{name: offscreen}).render(state)

        return draw_figure(paint, state, max(viewer.figure_size))


def _axes_for(env: Any, viewer: Any, figure: Any, style: dict[str, Any]) -> Any:
    """Those that the viewer would find in its own window."""
    figure.set_facecolor(style.get("facecolor", "white"))
    if isinstance(env, jumanji.environments.RubiksCube):
        return figure.subplots(3, 2).ravel()
    axes = figure.add_subplot(projection="3d" if isinstance(env, jumanji.environments.BinPack) else None)
    if isinstance(env, jumanji.environments.SearchAndRescue):
        axes.set(xlim=(0, viewer.env_size[0]), ylim=(0, viewer.env_size[1]), xticks=[], yticks=[])
    return axes


def _as_dicts(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {name: _as_dicts(part) for name, part in value.items()} if isinstance(value, Mapping) else value


def _actions_of(env: Any) -> tuple[Space, tuple[int, ...] | None]:
    spec = env.action_spec
    if np.dtype(spec.dtype).kind == "f":
        return Box(getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf), spec.shape), None
    sizes = np.broadcast_to(np.asarray(spec.maximum) - np.asarray(spec.minimum) + 1, spec.shape)
    if not spec.shape:
        return Discrete(int(sizes), int(spec.minimum)), None
    # The spec of a mask is not always its shape.
    mask = getattr(jax.eval_shape(env.reset, jax.random.key(0))[1].observation, _MASK, None)
    if mask is not None and mask.shape == tuple(sizes.tolist()):
        return Discrete(mask.size), mask.shape
    if mask is not None and mask.shape[:-1] == spec.shape:
        sizes = np.minimum(sizes, mask.shape[-1])  # MultiCVRP declares a node too many
    return MultiDiscrete(sizes, np.asarray(spec.minimum)), None


def _without_time_limit(env: Any) -> Any:
    """Most tasks report a time-out as a termination, so it is left to `TimeLimit`."""
    endless = copy_of(env, time_limit=NO_LIMIT)
    if isinstance(env, jumanji.environments.SearchAndRescue):  # whose reward shrinks as the limit nears
        endless._reward_fn = lambda found, step, _: env._reward_fn(found, step, env.time_limit)
    return endless


def _build(name: str, **settings: Any) -> _Task:
    return _task_of(jumanji.make(name, **settings))


def _task_of(env: Any) -> _Task:
    limit = getattr(env, "time_limit", None)
    return _Task(env if limit is None else rebuilt(env, _without_time_limit), limit, *_actions_of(env))


def _has_sokoban_levels() -> bool:
    hub = importlib.import_module("huggingface_hub")
    return isinstance(hub.try_to_load_from_cache("InstaDeepAI/boxoban-levels", "unfiltered-train.npy"), str)


def ids() -> list[str]:
    return list(jumanji.registered_environments())


def load(name: str, max_episode_steps: int | None, /, **options: Any) -> Loaded:
    env_id = f"jumanji/{name}"
    keywords = keywords_of(jumanji.registration.load(jumanji.registration._REGISTRY[name].entry_point))
    check_options(env_id, options, keywords)
    if name == "Sokoban-v0" and options.get("generator") is None and not _has_sokoban_levels():
        refuse_download(env_id, "the Boxoban data set", f"import jumanji; jumanji.make({name!r})")
    if max_episode_steps and "time_limit" in keywords:  # which sizes some tasks' arrays
        options = options | {"time_limit": max_episode_steps}
    task = build_once(_build, name, **options)
    return Loaded(JumanjiEnv(env_id, task, {}), max_episode_steps or task.limit)


def adopt(env: Any, max_episode_steps: int | None) -> Loaded:
    def single(env: Any) -> Any:
        return rebuilt(env, without=("AutoResetWrapper", "VmapWrapper", "VmapAutoResetWrapper"))

    def pays_several(env: Any) -> bool:
        """A team with one reward is one agent with several choices."""
        return jax.eval_shape(single(env).reset, jax.random.key(0))[1].reward.size > 1

    with physics_numerics():
        check_single_agent(env, "from_jumanji", ("reset", "step", "action_spec"), pays_several)
        task = _task_of(single(env))
    if task.limit and max_episode_steps and max_episode_steps > task.limit:  # it sizes some tasks' arrays
        raise ValueError(
            f"max_episode_steps is above this env's time_limit, {task.limit}. Build it with the longer one."
        )
    return Loaded(JumanjiEnv(type(env.unwrapped).__name__, task, {}), max_episode_steps or task.limit)
