"""Any Python env with Gymnasium's interface."""

import contextlib
import functools
import importlib
import importlib.util
import pickle
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import parse_env_id

from ...bridge.env import from_simulator, refuse_unknown, split_options
from ...checks import suggest
from ...env import Env
from ..gym.batch import GymBatch
from ..gym.options import ENV_OPTIONS, EnvOptions
from ..gym.single_env import make_env
from .vector import VectorSimulator

# Packages that register their ids when imported, by how those ids begin.
_REGISTRARS = {"MiniGrid-": "minigrid", "BabyAI-": "minigrid", "ALE/": "ale_py"}


def from_gymnasium(source: Any, num_envs: int | None, num_workers: int, **options: Any) -> Env:
    refuse_unknown(options, "from_gymnasium", ENV_OPTIONS, "Set the env's own options inside the factory.")
    env_options = EnvOptions.taken_from(options)
    if isinstance(source, gymnasium.vector.VectorEnv):
        if num_workers:
            raise ValueError("A VectorEnv lives in this process. Leave num_workers out, or pass a factory.")
        ends_early = options.get("max_episode_steps") is not None or options.get("frame_skip", 1) != 1
        batch = source.num_envs if num_envs is None else num_envs
        return from_simulator(lambda _: VectorSimulator(source, env_options, ends_early), batch, **options)
    if not callable(source):
        raise TypeError(
            f"from_gymnasium takes a function that builds one env, or a VectorEnv, but got {source!r}. "
            "Write `lambda: gymnasium.make(...)`, or fenv.make('gymnasium/<id>')."
        )
    if num_workers:
        source = functools.partial(_with_registrations, source, _pickled_registrations())
    factory = functools.partial(GymBatch, source, env_options)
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


def make(name: str, /, **options: Any) -> Env:
    env_options = EnvOptions.taken_from(options)
    ours, theirs = split_options(options)
    if ours.get("max_episode_steps") is not None:
        theirs["max_episode_steps"] = -1  # no limit of Gymnasium's own: the bridge applies the user's
    # The spec travels to the workers, so they can build ids that were registered only here.
    factory = functools.partial(make_env, gymnasium.make, _find_spec(name), {"disable_env_checker": True, **theirs})
    return from_simulator(functools.partial(GymBatch, factory, env_options), **ours)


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
