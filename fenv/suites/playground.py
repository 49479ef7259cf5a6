"""MuJoCo Playground's envs, on MJX."""

import contextlib
import io
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np

from ..checks import import_extra
from ..env import Env, TimeStep
from ..physics.model import describe_model
from ..physics.numerics import physics_numerics
from ..spaces import Box, Space
from ..struct import Struct, static
from ..wrappers import RandomizePhysics
from .base import Loaded, SuiteEnv, info_of, without_training_wrappers
from .layers import check_single_agent, layers
from .old_clip import allow_old_clip
from .options import build_once, check_options, refuse_download

registry = import_extra("mujoco_playground._src.registry", "playground")  # first, so that its extra is the one named

from .playground_physics import changed_task, float_fields, for_state, for_step, refusal  # noqa: E402

allow_old_clip("mujoco_playground._src.manipulation.leap_hand.reorient")
allow_old_clip("mujoco_playground._src.manipulation.franka_emika_panda_robotiq.push_cube")

_IMPLS = ("jax", "warp")
_FETCH_ROBOTS = "from mujoco_playground._src import mjx_env; mjx_env.ensure_menagerie_exists()"


class PlaygroundEnv(SuiteEnv):
    """`params` holds only the fields of the MJX model that were changed. The rest compile as constants."""

    # Playground's own wrappers carry these from one episode to the next, and its curricula rely on that.
    _kept_across_episodes = ("curriculum_id", "AutoResetWrapper_preserve_info")

    @property
    def action_space(self) -> Space:
        return Box(-1, 1, (self.task.action_size,))

    def default_params(self) -> Mapping[str, Any]:
        return float_fields(self.task.mjx_model)

    def replace(self, **changes: Any) -> Self:
        env = super().replace(**changes)
        for path in changes:
            if reason := refusal(self.task, path, env.params[path]):
                raise TypeError(f"{self.name}'s {path} cannot change, since {reason}.")
        return env

    def start(self, key: jax.Array) -> tuple[Any, Any]:
        state = changed_task(self.task, self.params).reset(key)
        return state.replace(data=for_state(self.task, self.params, state.data)), state.obs

    def advance(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        task, before = changed_task(self.task, self.params), dict(state.info)
        state = task.step(state.replace(data=for_step(self.task, self.params, state.data)), action)
        state = _with_running_clock(task, state, before)
        timestep = TimeStep.of(state.obs, state.reward, state.done, info=info_of(state.metrics))
        return state.replace(data=for_state(self.task, self.params, state.data)), timestep

    def render(self, state: Any) -> jax.Array:
        from ..physics.camera import draw_model

        pose = {name: getattr(state.data, name) for name in ("qpos", "mocap_pos", "mocap_quat")}
        return draw_model(self.task.mj_model, pose)

    @property
    def render_fps(self) -> float:
        return 1 / self.task.dt

    def describe(self) -> dict[str, Any]:
        model = getattr(self.task, "mj_model", None)
        return {} if model is None else describe_model(model) | {"control_hz": float(self.render_fps)}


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


def default_impl(platform: str, device_kind: str) -> str:
    """Warp needs CUDA, and is many times slower than JAX on a CPU."""
    return "warp" if platform == "gpu" and "nvidia" in device_kind.lower() else "jax"


def _dotted(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= _dotted(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def _randomizer_of(name: str) -> Callable | None:
    with contextlib.redirect_stdout(io.StringIO()):  # it prints where there is none
        return registry.get_domain_randomizer(name)


def _choose_randomizer(name: str, randomize: Any) -> Callable | None:
    if callable(randomize):
        return randomize
    if not isinstance(randomize, bool | np.bool_):
        raise TypeError(f"randomize is {randomize!r}, but must be True, False or a function (model, keys).")
    if randomize and _randomizer_of(name) is None:
        raise ValueError(
            f"playground/{name} has no domain randomiser. Pass your own function as randomize=, or choose "
            f"one of {[other for other in ids() if _randomizer_of(other)]}."
        )
    return _randomizer_of(name) if randomize else None


def load(name: str, max_episode_steps: int | None, options: dict[str, Any]) -> Loaded:
    env_id, options = f"playground/{name}", _dotted(options)
    randomizer = _choose_randomizer(name, options.pop("randomize", False))
    config = _dotted(registry.get_default_config(name).to_dict())
    settings = {key: value for key, value in options.items() if key in config}
    check_options(env_id, settings, config)
    if "impl" in config:  # AeroCubeRotateZAxis offers no choice
        settings.setdefault("impl", default_impl(jax.default_backend(), jax.devices()[0].device_kind))
    if "impl" in settings and settings["impl"] not in _IMPLS:
        raise ValueError(f"impl is {settings['impl']!r}, but must be one of {list(_IMPLS)}.")
    if settings.get("vision"):
        raise ValueError(f"{env_id} draws vision for a fixed batch, but an env is one instance. Leave vision out.")
    if name not in registry.dm_control_suite.ALL_ENVS and not registry.mjx_env.MENAGERIE_PATH.exists():
        refuse_download(env_id, "MuJoCo Menagerie", _FETCH_ROBOTS)

    # Some tasks show the agent how much of the episode is left.
    limit = max_episode_steps or config["episode_length"]
    task = build_once(registry.load, name, config_overrides=settings | {"episode_length": limit})
    bare = PlaygroundEnv(env_id, task, {})
    params = {key: value for key, value in options.items() if key not in config}
    check_options(env_id, params, [*config, "randomize", *bare.default_params()])
    env: Env = bare.replace(**params)
    if randomizer:
        env = RandomizePhysics(env, _DrawModel(task, randomizer))
    return Loaded(env, limit, config.get("action_repeat", 1))


def adopt(env: Any, max_episode_steps: int | None) -> Loaded:
    check_single_agent(env, "from_playground", ("reset", "step", "action_size", "mjx_model"))
    task, limit, repeat = without_training_wrappers(env, max_episode_steps)
    config = getattr(layers(env)[-1], "_config", {})
    repeat = repeat if repeat > 1 else config.get("action_repeat", 1)
    return Loaded(
        PlaygroundEnv(type(layers(env)[-1]).__name__, task, {}), limit or config.get("episode_length"), repeat
    )
