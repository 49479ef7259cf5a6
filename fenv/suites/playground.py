"""MuJoCo Playground's envs, on real MuJoCo or on MJX."""

import contextlib
import io
import logging
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from mujoco_playground._src import registry

from ..checks import is_traced
from ..env import Env, TimeStep
from ..keys import with_unrolled_keys
from ..physics.camera import draw_model
from ..physics.numerics import physics_numerics
from ..struct import Struct, partition, static
from ..wrappers import RandomizePhysics
from .base import Loaded
from .brax_like import BraxLike, timestep_of, without_training_wrappers
from .layers import check_single_agent, layers
from .menagerie import packaged_robots
from .options import build_once, check_options
from .playground_mujoco import NeedsMjx, TaskPhysics, physics_of
from .playground_physics import changed_task, float_fields, for_state, for_step, misplacement, refusal

_IMPLS = ("mujoco", "mjx", "jax", "warp")


class PlaygroundEnv(BraxLike):
    """`params` holds only the fields of the MJX model that were changed. The rest compile as constants."""

    impl: str = static()  # "mujoco" or "mjx". It has the option's name, so that the option overrides a stored run's.

    # Playground's own wrappers carry these from one episode to the next, and its curricula rely on that.
    _kept_across_episodes = ("curriculum_id", "AutoResetWrapper_preserve_info")

    @property
    def on_mujoco(self) -> bool:
        return self.impl == "mujoco"

    def default_params(self) -> Mapping[str, Any]:
        return float_fields(self.task.mjx_model)

    def replace(self, **changes: Any) -> Self:
        env = super().replace(**changes)
        for path in changes:
            reason = None if self.on_mujoco else refusal(self.task, path)
            if reason := reason or misplacement(self.task, path, env.params[path]):
                raise TypeError(f"{self.name}'s {path} cannot change, since {reason}.")
        if self.on_mujoco and not is_traced(env.params):
            _physics_of(self.task).changed(env.params)  # which refuses now what a step would
        return env

    def start(self, key: jax.Array) -> tuple[Any, Any]:
        state = self._run(lambda task, key: task.reset(key), key)
        return state, state.obs

    def advance(self, state: Any, action: Any) -> tuple[Any, TimeStep]:
        def step(task: Any, state: Any) -> Any:
            before = dict(state.info)
            state = state if self.on_mujoco else state.replace(data=for_step(self.task, task, state.data))
            return _with_running_clock(task, task.step(state, action), before)

        state = self._run(step, state)
        return state, timestep_of(state)

    def _run(self, call: Callable[[Any, Any], Any], argument: Any) -> Any:
        """The state that `call(task, argument)` gives, with this env's engine and parameters."""
        if self.on_mujoco:
            return _physics_of(self.task).run(call, self.params, argument)
        changed = changed_task(self.task, self.params)
        state = call(changed, argument)
        return state.replace(data=for_state(self.task, changed, state.data))

    def render(self, state: Any) -> jax.Array:
        simulated = _physics_of(self.task).changed(self.params)[1] if self.on_mujoco else {}
        return draw_model(self.task.mj_model, state.data, self.params | simulated)

    @property
    def render_fps(self) -> float:
        return 1 / self.task.dt


def _physics_of(task: Any) -> TaskPhysics:
    return physics_of(task, jax.config.read("jax_enable_x64"))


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

    @jax.jit  # so that it is traced once, since some build a whole task
    def __call__(self, key: jax.Array) -> dict[str, jax.Array]:
        with physics_numerics(), packaged_robots():
            keys = with_unrolled_keys(key[None]) if jax.default_backend() == "cpu" else key[None]
            models, axes = self.randomizer(self.task.mjx_model, keys)
        drawn = dict(jax.tree.leaves_with_path(models))
        return {".".join(part.name for part in path): drawn[path][0] for path, _ in jax.tree.leaves_with_path(axes)}


def ids() -> list[str]:
    groups = registry.dm_control_suite, registry.locomotion, registry.manipulation
    return [name for group in groups for name in group.ALL_ENVS]


def mjx_impl(device: Any) -> str:
    """Warp needs CUDA, and is many times slower than JAX on a CPU."""
    return "warp" if str(device).startswith("cuda") else "jax"


def _check_impl(impl: Any, allowed: tuple[str, ...]) -> None:
    if impl not in (None, *allowed):
        raise ValueError(f"impl is {impl!r}, but must be one of {list(allowed)}.")


def _engine(name: str, task: Any, impl: str | None) -> str:
    """MuJoCo is the default on a CPU, for every task that can run on it."""
    if impl != "mujoco" and (impl or jax.default_backend() != "cpu"):
        return "mjx"
    try:
        _physics_of(task)
    except NeedsMjx as reason:
        if impl:
            raise ValueError(f"{name} cannot run on MuJoCo, since it {reason}. Use impl='mjx'.") from None
        logging.getLogger("fenv").warning(f"{name} runs on MJX, which is slow on a CPU, since it {reason}.")
        return "mjx"
    return "mujoco"


def _built(build: Callable, /, *arguments: Any, **options: Any) -> Any:
    with packaged_robots():
        return build(*arguments, **options)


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
    impl = options.pop("impl", None)
    config = flatten_dict(registry.get_default_config(name).to_dict(), sep=".")
    settings, params = partition(options, config)
    check_options(env_id, settings, config)
    has_choice = "impl" in config  # AeroCubeRotateZAxis has no Warp
    _check_impl(impl, _IMPLS if has_choice else _IMPLS[:-1])
    if has_choice:
        settings["impl"] = mjx_impl(jax.devices()[0]) if impl in (None, "mjx") else impl.replace("mujoco", "jax")
    if settings.get("vision"):
        raise ValueError(f"{env_id} draws vision for a fixed batch, but an env is one instance. Leave vision out.")

    # Some tasks show the agent how much of the episode is left.
    limit = max_episode_steps or config["episode_length"]
    task = build_once(_built, registry.load, name, config_overrides=settings | {"episode_length": limit})
    bare = PlaygroundEnv(env_id, task, {}, _engine(env_id, task, impl))
    check_options(env_id, params, [*config, "randomize", *bare.default_params()])
    env: Env = bare.replace(**params)
    if randomizer:
        env = RandomizePhysics(env, _DrawModel(task, randomizer))
    return Loaded(env, limit, config.get("action_repeat", 1))


def adopt(env: Any, max_episode_steps: int | None, impl: str | None = None) -> Loaded:
    _check_impl(impl, _IMPLS[:2])  # the env has chosen between JAX and Warp itself
    if isinstance(env, type) or (callable(env) and not hasattr(env, "step")):
        env = build_once(_built, env)
    check_single_agent(env, "from_playground", ("reset", "step", "action_size", "mjx_model"))
    task, limit, repeat = without_training_wrappers(env, max_episode_steps)
    bare = layers(env)[-1]
    config = getattr(bare, "_config", {})
    repeat = repeat if repeat > 1 else config.get("action_repeat", 1)
    name = type(bare).__name__
    adopted = PlaygroundEnv(name, task, {}, _engine(name, task, impl))
    return Loaded(adopted, limit or config.get("episode_length"), repeat)
