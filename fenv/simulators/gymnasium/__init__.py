"""Any Python env with Gymnasium's interface."""

import contextlib
import functools
import importlib
import importlib.util
import pickle
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.envs.registration import parse_env_id

from ...bridge.env import BRIDGE_OPTIONS, from_simulator, split_options
from ...bridge.instances import Instances
from ...checks import suggest
from ...env import Env
from .. import gym_spaces
from .vector import VectorSimulator

# Packages that register their ids when imported, by how those ids begin.
_REGISTRARS = {"MiniGrid-": "minigrid", "BabyAI-": "minigrid", "ALE/": "ale_py"}


class _GymInstance:
    last_info: tuple[str, ...] = ()
    max_episode_steps: int | None = None

    def __init__(self, env: Any, info: gym_spaces.ChosenInfo, is_first: bool):
        self._env, self._info, self._has_reset = env, info, False
        self._action_space = env.action_space
        self._read = gym_spaces.observation_reader(env.observation_space)
        self.observation_space = gym_spaces.observation_space(env.observation_space, notify=is_first)
        self.action_space = gym_spaces.action_space(env.action_space)
        self.info_space = info.space
        self.render_fps = float(getattr(env, "metadata", {}).get("render_fps") or 30)

    def reset(self, seed: int, first: bool) -> Any:
        # Seeded once, as Gymnasium intends: the env's own generator decides the later starts.
        result = self._env.reset(seed=seed) if first else self._env.reset()
        if not (isinstance(result, tuple) and len(result) == 2):
            raise _wrong_result(result, "reset", "obs, info")
        self._has_reset = True
        return self._read(result[0])

    def split_actions(self, batch: Any) -> Sequence[Any]:
        return _rows(gym_spaces.to_actions(self._action_space, batch))

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, reward, terminated, truncated, info = _step(self._env, action)
        return self._read(obs), reward, terminated, truncated, self._info.defaults and self._info.pick(info)

    def render(self) -> np.ndarray:
        if not self._has_reset:
            self.reset(0, True)
        base = getattr(self._env, "unwrapped", self._env)
        can_draw = "rgb_array" in getattr(base, "metadata", {}).get("render_modes", ())
        if can_draw and getattr(base, "render_mode", None) is None:
            base.render_mode = "rgb_array"
        if getattr(base, "render_mode", None) != "rgb_array":
            raise NotImplementedError(f"{base} cannot be drawn: it needs render_mode='rgb_array'.")
        return np.asarray(self._env.render())[..., :3]

    def close(self) -> None:
        _close(self._env)


def _rows(batch: Any) -> list[Any]:
    if isinstance(batch, dict):  # keeps the space's order of keys, which envs rely on
        return [dict(zip(batch, row, strict=True)) for row in _rows(tuple(batch.values()))]
    if isinstance(batch, tuple):
        return list(zip(*map(_rows, batch), strict=True))
    # Discrete actions go as Python ints: comparing a NumPy integer with an enum takes microseconds.
    return batch.tolist() if batch.ndim == 1 and batch.dtype.kind == "i" else list(batch)


def _step(env: Any, action: Any) -> Any:
    result = env.step(action)
    if result is None or len(result) != 5:
        raise _wrong_result(result, "step", "obs, reward, terminated, truncated, info")
    return result


def _wrong_result(result: Any, method: str, fields: str) -> TypeError:
    given = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
    return TypeError(f"The env's {method} returned {given}, but must return ({fields}), as in Gymnasium.")


def _close(env: Any) -> None:
    if hasattr(env, "close"):
        env.close()


def _build(factory: Callable[[], Any], info_keys: Any, num_envs: int) -> Instances:
    made: list[Any] = []

    def make_env() -> Any:
        env = factory()
        if isinstance(env, gymnasium.vector.VectorEnv):
            env.close()
            raise TypeError("The factory returned a VectorEnv. Pass that VectorEnv itself to from_gymnasium.")
        if not all(hasattr(env, name) for name in ("reset", "step", "observation_space", "action_space")):
            raise TypeError(f"The factory returned {env!r}, but must return a Gymnasium env.")
        if any(getattr(env, "unwrapped", env) is other for other in made[-1:]):
            raise ValueError("The factory returned the same env twice. It must build a new one on each call.")
        made.append(getattr(env, "unwrapped", env))
        return env

    def trial_info() -> Any:
        # On a spare env, so that those in the batch all have the same past.
        with contextlib.ExitStack() as stack:
            stack.callback(_close, env := make_env())
            made.clear()
            env.reset(seed=0)
            env.action_space.seed(0)
            return _step(env, env.action_space.sample())[4]

    info = gym_spaces.ChosenInfo(info_keys, trial_info)
    return Instances(lambda: _GymInstance(make_env(), info, is_first=len(made) == 1), num_envs)


def from_gymnasium(source: Any, num_envs: int | None, num_workers: int, info_keys: Any, **options: Any) -> Env:
    if unknown := sorted(set(options) - set(BRIDGE_OPTIONS)):
        raise TypeError(
            f"from_gymnasium has no option {unknown[0]!r}, only info_keys and {', '.join(BRIDGE_OPTIONS)}. "
            "Set the env's own options inside the factory."
        )
    if isinstance(source, gymnasium.vector.VectorEnv):
        if num_workers:
            raise ValueError("A VectorEnv lives in this process. Leave num_workers out, or pass a factory.")
        ends_early = options.get("max_episode_steps") is not None or options.get("frame_skip", 1) != 1
        batch = source.num_envs if num_envs is None else num_envs
        return from_simulator(lambda _: VectorSimulator(source, info_keys, ends_early), batch, **options)
    if not callable(source):
        raise TypeError(
            f"from_gymnasium takes a function that builds one env, or a VectorEnv, but got {source!r}. "
            "Write `lambda: gymnasium.make(...)`, or fenv.make('gymnasium/<id>')."
        )
    if num_workers:
        source = functools.partial(_with_registrations, source, _pickled_registrations())
    factory = functools.partial(_build, source, info_keys)
    return from_simulator(factory, 1 if num_envs is None else num_envs, num_workers, **options)


def _pickled_registrations() -> dict[str, bytes]:
    """This process's ids, of which a worker's Gymnasium knows only its own."""
    pickled = {}
    for env_id, spec in gymnasium.registry.items():
        with contextlib.suppress(Exception):  # an id that cannot travel matters only if it is used
            pickled[env_id] = cloudpickle.dumps(spec)
    return pickled


def _with_registrations(factory: Callable[[], Any], registrations: dict[str, bytes]) -> Any:
    """Call `factory`, registering the ids it turns out to need. Unpickling all would import their packages."""
    try:
        return factory()
    except gymnasium.error.Error as error:
        words = set(re.findall(r"[\w.-]+", str(error)))
        missing = [env_id for env_id in registrations if env_id not in gymnasium.registry]
        needed = [env_id for env_id in missing if words & set(parse_env_id(env_id)[:2])]
        if not needed:
            raise
    gymnasium.registry.update({env_id: pickle.loads(registrations[env_id]) for env_id in needed})
    warnings.filterwarnings("ignore", ".*Overriding environment")  # as its package is imported, it registers again
    return _with_registrations(factory, registrations)


def make(name: str, /, info_keys: Any = (), **options: Any) -> Env:
    ours, theirs = split_options(options)
    if ours.get("max_episode_steps") is not None:
        theirs["max_episode_steps"] = -1  # no limit of Gymnasium's own: the bridge applies the user's
    # The spec travels to the workers, so they can build ids that were registered only here.
    factory = functools.partial(gymnasium.make, _find_spec(name), disable_env_checker=True, **theirs)
    return from_simulator(functools.partial(_build, factory, info_keys), **ours)


def _find_spec(name: str) -> Any:
    module, _, env_id = name.rpartition(":")
    module = module or next((package for start, package in _REGISTRARS.items() if env_id.startswith(start)), "")
    if module and module not in sys.modules and env_id not in gymnasium.registry:
        if importlib.util.find_spec(module.partition(".")[0]) is None:
            install = f" Run: pip install {module}" if module in _REGISTRARS.values() else ""
            raise ModuleNotFoundError(f"gymnasium/{name} needs the {module} package.{install}", name=module)
        importlib.import_module(module)
    if env_id not in gymnasium.registry:
        raise ValueError(
            f"Gymnasium has no env {env_id!r}.{suggest(env_id, gymnasium.registry)} If importing a package "
            f"registers it, write 'gymnasium/<package>:{env_id}'."
        )
    return gymnasium.registry[env_id]
