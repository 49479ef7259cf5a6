"""MuJoCo Playground's envs, on MJX."""

import contextlib
import io
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from mujoco_playground._src import registry

from ..env import Env, TimeStep
from ..physics.camera import draw_model
from ..physics.numerics import physics_numerics
from ..struct import Struct, partition, static
from ..wrappers import RandomizePhysics
from .base import Loaded
from .brax_like import BraxLike, timestep_of, without_training_wrappers
from .layers import check_single_agent, layers
from .options import build_once, check_options, refuse_download
from .playground_physics import changed_task, float_fields, for_state, for_step, refusal

_IMPLS = ("jax", "warp")
_FETCH_ROBOTS = "from mujoco_playground._src import mjx_env; mjx_env.ensure_menagerie_exists()"


class PlaygroundEnv(BraxLike):
    """`params` holds only the fields of the MJX model that were changed. The rest compile as constants."""

    # Playground's own wrappers carry these from one episode to the next, and its curricula rely on that.
    _kept_across_episodes = ("curriculum_id", "AutoResetWrapper_preserve_info")

    def default_params(self) -> Mapping[str, Any]:
        return float_fields(self.task.mjx_model)

    def replace(self, **changes: Any) -> Self:
        env = super().replace(**changes)
        for path in changes:
            if reason := refusal(self.task, path, env.params[path]):
                raise TypeError(f"{self.name}'s {path} cannot change, since {reason}.")
        return env

    def start(self, key: jax.Array) -> tuple[Any, Any]:
        changed = changed_task(self.task, self.params)
        state = changed.reset(key)
        return state.replace(data=for_state(self.task, changed, state.data)), state.obs

    def advance(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        changed = changed_task(self.task, self.params)
        before = dict(state.info)
        state = changed.step(state.replace(data=for_step(self.task, changed, state.data)), action)
        state = _with_running_clock(changed, state, before)
        return state.replace(data=for_state(self.task, changed, state.data)), timestep_of(state)

    def render(self, state: Any) -> jax.Array:
        return draw_model(self.task.mj_model, state.data, self.params)

    @property
    def render_fps(self) -> float:
        return 1 / self.task.dt


def _with_running_clock(task: Any, state: Any, info_before: dict[str, Any]) -> Any:
    """Some tasks zero their own step count as an episode ends, for a wrapper that never calls `reset`."""
    if "_steps" not in info_before:
        return state
    state = state.replace(info=state.info | {"_steps": info_before["_steps"] + task._config.action_repeat})
    observes_clock = isinstance(task, registry.manipulation.aloha_handover.HandOver)
    return state.replace(obs=task._get_obs(state.data, state.info)) if observes_clock else state


class _DrawModel(Struct):
    """One draw of a Playground randomiser, which is written for a batch, as `RandomizePhysics` takes it."""

    task: Any = static()
    randomizer: Callable = static()

    def __call__(self, key: jax.Array) -> dict[str, jax.Array]:
        with physics_numerics():
            models, axes = self.randomizer(self.task.mjx_model, key[None])
        drawn = dict(jax.tree.leaves_with_path(models))
        return {".".join(part.name for part in path): drawn[path][0] for path, _ in jax.tree.leaves_with_path(axes)}


def ids() -> list[str]:
    groups = registry.dm_control_suite, registry.locomotion, registry.manipulation
    return [name for group in groups for name in group.ALL_ENVS]


def default_impl(device: Any) -> str:
    """Warp needs CUDA, and is many times slower than JAX on a CPU."""
    return "warp" if str(device).startswith("cuda") else "jax"


def _randomizer_of(name: str) -> Callable | None:
    with contextlib.redirect_stdout(io.StringIO()):  # it prints where there is none
        return registry.get_domain_randomizer(name)


def _choose_randomizer(name: str, randomize: Any) -> Callable | None:
    if callable(randomize):
        return randomize
    if not isinstance(randomize, bool | np.bool_):
        raise TypeError(f"randomize is {randomize!r}, but must be True, False or a function (model, keys).")
    randomizer = _randomizer_of(name) if randomize else None
    if randomize and randomizer is None:
        raise ValueError(
            f"playground/{name} has no domain randomiser. Pass your own function as randomize=, or choose "
            f"one of {[other for other in ids() if _randomizer_of(other)]}."
        )
    return randomizer


def load(name: str, max_episode_steps: int | None, /, **options: Any) -> Loaded:
    env_id = f"playground/{name}"
    options = flatten_dict(options, sep=".")
    randomizer = _choose_randomizer(name, options.pop("randomize", False))
    config = flatten_dict(registry.get_default_config(name).to_dict(), sep=".")
    settings, params = partition(options, config)
    check_options(env_id, settings, config)
    if "impl" in config:  # AeroCubeRotateZAxis offers no choice
        impl = settings.setdefault("impl", default_impl(jax.devices()[0]))
        if impl not in _IMPLS:
            raise ValueError(f"impl is {impl!r}, but must be one of {list(_IMPLS)}.")
    if settings.get("vision"):
        raise ValueError(f"{env_id} draws vision for a fixed batch, but an env is one instance. Leave vision out.")
    if name not in registry.dm_control_suite.ALL_ENVS and not registry.mjx_env.MENAGERIE_PATH.exists():
        refuse_download(env_id, "MuJoCo Menagerie", _FETCH_ROBOTS)

    # Some tasks show the agent how much of the episode is left.
    limit = max_episode_steps or config["episode_length"]
    task = build_once(registry.load, name, config_overrides=settings | {"episode_length": limit})
    bare = PlaygroundEnv(env_id, task, {})
    check_options(env_id, params, [*config, "randomize", *bare.default_params()])
    env: Env = bare.replace(**params)
    if randomizer:
        env = RandomizePhysics(env, _DrawModel(task, randomizer))
    return Loaded(env, limit, config.get("action_repeat", 1))


def adopt(env: Any, max_episode_steps: int | None) -> Loaded:
    check_single_agent(env, "from_playground", ("reset", "step", "action_size", "mjx_model"))
    task, limit, repeat = without_training_wrappers(env, max_episode_steps)
    bare = layers(env)[-1]
    config = getattr(bare, "_config", {})
    repeat = repeat if repeat > 1 else config.get("action_repeat", 1)
    return Loaded(PlaygroundEnv(type(bare).__name__, task, {}), limit or config.get("episode_length"), repeat)
