"""Envs by id."""

import functools
import importlib
import inspect
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax

from . import envs
from .checks import check_count, require_extra, suggest
from .env import Env, layers
from .envs.cartpole import CartPoleNoVelocity
from .envs.catch import Catch
from .struct import field_names, partition
from .suites.base import Loaded
from .wrappers import ActionRepeat, AutoReset, TimeLimit, Wrapper


class _Entry(NamedTuple):
    factory: Callable[..., Env]
    max_episode_steps: int | None


_ENTRIES: dict[str, _Entry] = {}
# For each env that a function has made, that call.
_CALLS: weakref.WeakKeyDictionary[Env, Any] = weakref.WeakKeyDictionary()
# The package that each extra installs. A back end's module has its extra's name.
_PACKAGES_OF_EXTRAS = {
    "brax": "brax",
    "envpool": "envpool",
    "gymnasium": "gymnasium",
    "gymnax": "gymnax",
    "jumanji": "jumanji",
    "maniskill": "mani_skill",
    "playground": "mujoco_playground",
}
_SUITES = ("brax/", "gymnax/", "jumanji/", "mujoco/", "playground/")


def register(
    env_id: str, factory: Callable[..., Env], *, max_episode_steps: int | None = None, replace: bool = False
) -> None:
    """Make `fenv.make(env_id, **options)` call `factory(**options)`.

    `make` adds the time limit and auto-reset to a native env. A factory with a `num_envs` parameter
    builds a simulator, and receives those options itself. An id that ends in a slash is a prefix:
    its factory receives the rest of the id as the first argument.
    """
    if not isinstance(env_id, str) or not env_id or not callable(factory):
        raise TypeError(f"register takes an id and a function or class, but got {env_id!r} and {factory!r}.")
    if env_id in _ENTRIES and not replace:
        raise ValueError(f"{env_id!r} is already registered. Choose another id, or pass replace=True.")
    _ENTRIES[env_id] = _Entry(factory, max_episode_steps)


def registered(suite: str | None = None) -> list[str]:
    """The registered ids and prefixes, or the ids of one suite, such as "brax/"."""
    if suite is None:
        return sorted(_ENTRIES, key=lambda env_id: (env_id.endswith("/"), env_id))
    prefix = f"{suite}".removesuffix("/") + "/"
    if prefix not in _SUITES:
        raise ValueError(f"Cannot list {suite!r}.{suggest(prefix, _SUITES)} The suites are {', '.join(_SUITES)}.")
    return sorted(prefix + name for name in _load_suite(prefix[:-1]).ids())


def make(env_id: str, **options: Any) -> Env:
    """Build an env with its time limit and auto-reset.

    Every env takes `num_envs`, `max_episode_steps` and `frame_skip`. Other keywords set a native env's
    physics, or go to the simulator.
    """
    factory, limit = _find(env_id)
    if limit is not None and options.get("max_episode_steps") is None:
        options["max_episode_steps"] = limit
    if "num_envs" in inspect.signature(factory).parameters:
        return factory(**options)
    return _with_episodes(env_id, functools.partial(_load_native, env_id, factory), **options)


def with_options(env: Env, options: dict[str, Any]) -> Env:
    """`env.replace(**options)`, except that a factory gets its own, since it may derive one value from another."""
    if call := _CALLS.get(env):
        parameters = inspect.signature(call).parameters
        takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        arguments, options = partition(options, options if takes_any else parameters)
        env = call(**arguments) if arguments else env
    if options and isinstance(env, Wrapper) and any(layer in _CALLS for layer in layers(env.env)):
        options, inner = partition(options, field_names(env))
        options["env"] = with_options(env.env, inner)
    return env.replace(**options) if options else env


def _find(env_id: str) -> _Entry:
    if not isinstance(env_id, str):
        raise TypeError(f"An id is a string such as 'CartPole-v1', but got {env_id!r}.")
    prefix, slash, name = env_id.partition("/")
    if env_id in _ENTRIES and not env_id.endswith("/"):
        return _ENTRIES[env_id]
    if name and (entry := _ENTRIES.get(prefix + slash)):
        return entry._replace(factory=functools.partial(entry.factory, name))
    prefixes = [known for known in registered() if known.endswith("/")]
    ids = [known for known in registered() if known not in prefixes]
    close = suggest(prefix + slash, prefixes) if name else suggest(env_id, ids)
    raise ValueError(
        f"Unknown env id {env_id!r}.{close} The ids are {', '.join(ids)}. "
        f"A simulator's or suite's own ids need its prefix: {', '.join(prefixes)}."
    )


def _load_native(env_id: str, factory: Any, max_episode_steps: int | None, /, **physics: Any) -> Loaded:
    if isinstance(factory, type) and issubclass(factory, Env):
        fields, others = partition(physics, field_names(factory))
        env = with_options(factory(**fields), others)  # the others may be its engine's
    else:
        env = factory(**physics)
        if not isinstance(env, Env):
            raise TypeError(f"The factory of {env_id} returned {env!r}, but must return a fenv.Env.")
        _CALLS[env] = functools.partial(factory, **physics)
    return Loaded(env, max_episode_steps)


def _with_episodes(
    name: str,
    load: Callable[..., Loaded],
    /,
    *,
    num_envs: int | None = None,
    num_workers: int = 0,
    max_episode_steps: int | None = None,
    frame_skip: int | None = None,
    last_info: tuple[str, ...] = (),
    sum_info: tuple[str, ...] = (),
    **options: Any,
) -> Env:
    """The JAX env that `load(max_episode_steps, **options)` gives, with its time limit, frame skip and auto-reset."""
    if num_workers != 0:
        raise ValueError(f"{name} runs inside JAX and has no workers. Leave num_workers={num_workers} out.")
    if not isinstance(max_episode_steps, jax.Array | None):
        max_episode_steps = check_count("max_episode_steps", max_episode_steps)
    env, limit, repeats = load(max_episode_steps, **options)
    if limit is not None:
        env = TimeLimit(env, limit)
    if frame_skip is not None:
        repeats = check_count("frame_skip", frame_skip)
    if repeats > 1:
        env = ActionRepeat(env, repeats, last_info, sum_info)
    if not env.auto_resets:
        return AutoReset(env, num_envs)
    if num_envs in (None, env.num_envs):
        return env
    if env.unwrapped.auto_resets:
        raise ValueError(f"{name} resets itself, so its factory needs a num_envs parameter to get {num_envs} envs.")
    return env.replace(default_batch=num_envs)


def _import_back_end(folder: str, name: str) -> ModuleType:
    """Only when it is used, since it imports its library."""
    if name in _PACKAGES_OF_EXTRAS:
        require_extra(_PACKAGES_OF_EXTRAS[name], extra=name)
    return importlib.import_module(f".{folder}.{name}", __package__)


_load_suite = functools.partial(_import_back_end, "suites")
_load_bridge = functools.partial(_import_back_end, "simulators")


def _make_from_suite(prefix: str, name: str, /, num_envs: int | None = None, **options: Any) -> Env:
    suite = _load_suite(prefix[:-1])
    if name not in suite.ids():
        close = suggest(name, suite.ids())
        raise ValueError(f"Unknown env id {prefix + name!r}.{close} `fenv list {prefix}` gives the ids.")
    return _with_episodes(prefix + name, functools.partial(suite.load, name), num_envs=num_envs, **options)


def _adopt(suite: str, options: dict[str, Any], *objects: Any) -> Env:
    return _with_episodes("This env", functools.partial(_load_suite(suite).adopt, *objects), **options)


def from_gymnax(env: Any, params: Any = None, **options: Any) -> Env:
    """Your own env with gymnax's interface, such as Craftax, with any wrappers. `params` default to its own.

    `options` are those that `make` takes for every env, as they are for the other libraries.
    """
    return _adopt("gymnax_like", options, env, params)


def from_brax(env: Any, **options: Any) -> Env:
    """Your own Brax env. Brax's training wrappers give way to fenv's, and any others stay."""
    return _adopt("brax", options, env)


def from_playground(env: Any, **options: Any) -> Env:
    """Your own MuJoCo Playground env. Its training wrappers give way to fenv's, and any others stay.

    `env` may also be a class or a function, which then finds the robots that come with the `playground` extra. `impl`
    is "mujoco", the default on a CPU, or "mjx" for the env's own.
    """
    return _adopt("playground", options, env)


def from_jumanji(env: Any, **options: Any) -> Env:
    """Your own Jumanji env. Its auto-reset and vmap wrappers give way to fenv's, and any others stay."""
    return _adopt("jumanji", options, env)


def _make_bridged(bridge: str, name: str, /, num_envs: int = 1, **options: Any) -> Env:
    if bridge == "gymnasium" and options.get("python") is not None:
        return _load_bridge("gym").make(name, "gymnasium", num_envs=num_envs, **options)
    return _load_bridge(bridge).make(name, num_envs=num_envs, **options)


def from_gymnasium(
    source: Any, num_envs: int | None = None, num_workers: int = 0, *, info_keys: Any = (), **options: Any
) -> Env:
    """Bridge a Python env with Gymnasium's interface.

    Env `i` is seeded with `fenv.bridge.seed_from_key(keys[i])` on `reset`, and its own generator goes on from there. An
    env that draws from the global generator of NumPy, Python or torch gets a private stream of it. `MultiBinary`
    becomes `MultiDiscrete`. With a mask, an observation that is no Dict becomes the part `observation`. `info` is zeros
    after `reset`.

    Args:
        source: A function or class that builds one env, or an existing `VectorEnv`.
        num_envs: The batch: by default a `VectorEnv`'s own, or 1.
        num_workers: How many processes host the batch; 0 is this one.
        info_keys: The `info` keys to pass on: a list of names, or a dict from each name to the value
            for steps that omit it. `success` is passed on unasked.
        **options: Those of `fenv.bridge.from_simulator`, and three more. The env's mask, if it has one, joins the
            observation: `action_mask` may name it, or be False. `reset_options` goes to every `reset`.
            `trial_steps` limits the trial that finds the env's mask, its success flag and its random generators.
    """
    return _load_bridge("gymnasium").from_gymnasium(source, num_envs, num_workers, info_keys=info_keys, **options)


def from_isaaclab(env: Any, *, log_keys: Any = (), main_thread: bool = False, **options: Any) -> Env:
    """Bridge an Isaac Lab env that is already built. It is closed with the result; Kit is left running.

    The task's own time limit still applies beside `max_episode_steps`. Gymnasium wrappers that could change
    observations are refused, so pass `env.unwrapped`.

    Args:
        env: A Direct or manager-based env, as `gymnasium.make` returns it.
        log_keys: Keys of `extras["log"]` that the task writes too seldom for a trial episode end to show.
        main_thread: Keep to the main thread even without Kit.
        **options: Those of `fenv.bridge.from_simulator`.
    """
    return _load_bridge("isaaclab").from_isaaclab(env, log_keys, main_thread, **options)


register("Acrobot-v1", envs.Acrobot, max_episode_steps=500)
register("CartPole-v1", envs.CartPole, max_episode_steps=500)
register("CartPoleNoVel-v1", CartPoleNoVelocity, max_episode_steps=500)
register("Catch-v0", Catch)
register("MountainCar-v0", envs.MountainCar, max_episode_steps=200)
register("MountainCarContinuous-v0", envs.MountainCarContinuous, max_episode_steps=999)
register("Pendulum-v1", envs.Pendulum, max_episode_steps=200)
for _bridge in ("envpool", "gym", "gymnasium", "isaacgym", "isaaclab", "maniskill"):
    register(f"{_bridge}/", functools.partial(_make_bridged, _bridge))
for _suite in _SUITES:
    register(_suite, functools.partial(_make_from_suite, _suite))
