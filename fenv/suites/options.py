"""Checking a suite's keywords, and building each task only once."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NoReturn

import jax
import numpy as np

from ..checks import suggest
from ..keys import is_typed
from ..physics.numerics import physics_numerics

_OUR_NAMES = {
    "episode_length": "max_episode_steps",
    "max_steps_in_episode": "max_episode_steps",
    "time_limit": "max_episode_steps",
    "action_repeat": "frame_skip",
    "batch_size": "num_envs",
}


def keywords_of(factory: Callable) -> list[str]:
    parameters = inspect.signature(factory).parameters.values()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]


def check_options(env_id: str, options: Mapping[str, Any], known: Collection[str]) -> None:
    allowed = sorted(set(known) - set(_OUR_NAMES))
    for name in options:
        if name in _OUR_NAMES:
            raise TypeError(f"{env_id} takes no {name}. Write {_OUR_NAMES[name]}={options[name]!r}, as for any env.")
        if name not in allowed:
            raise TypeError(f"{env_id} has no setting {name!r}.{suggest(name, allowed)} Its settings are {allowed}.")


def refuse_download(env_id: str, what: str, program: str) -> NoReturn:
    raise FileNotFoundError(
        f"{env_id} needs {what}, which is not on this machine, and fenv downloads nothing. "
        f'To fetch it once, run: {sys.executable} -c "{program}"'
    )


@dataclasses.dataclass(frozen=True)
class _Call:
    fingerprint: Hashable
    run: Callable[[], Any] = dataclasses.field(compare=False)


def _fingerprint(leaf: Any) -> tuple:
    if isinstance(leaf, np.ndarray | jax.Array):
        array = np.asarray(jax.random.key_data(leaf) if isinstance(leaf, jax.Array) and is_typed(leaf) else leaf)
        return str(leaf.dtype), array.shape, array.tobytes()
    return type(leaf), leaf if isinstance(leaf, Hashable) else id(leaf)


@functools.lru_cache(maxsize=64)
def _result_of(call: _Call) -> Any:
    # A task that is first built under jit must not keep that trace's tracers.
    with jax.ensure_compile_time_eval(), physics_numerics():
        return call.run()


def build_once(build: Callable, /, *arguments: Any, **options: Any) -> Any:
    """Equal arguments give the very same task, so that their envs share one compilation."""
    leaves, structure = jax.tree.flatten((arguments, options))
    fingerprint = build, structure, tuple(map(_fingerprint, leaves)), jax.config.read("jax_enable_x64")
    return _result_of(_Call(fingerprint, functools.partial(build, *arguments, **options)))
