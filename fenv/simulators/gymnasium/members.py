"""The single envs inside a `VectorEnv`, and what they could hide from a run."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from ...bridge.arrays import is_tensor
from ...bridge.introspection import class_names, layers
from ..gym import training_aids
from ..gym.description import identify_env
from ..gym.options import EnvOptions
from ..gym.single_env import GymnasiumApi

_PASS_A_FACTORY = "Pass from_gymnasium a function that builds one env, with num_envs and any num_workers."


@contextlib.contextmanager
def one_env_of(base: Any) -> Iterator[Any]:
    """One of its single envs, or None if it has none. An AsyncVectorEnv's are out of reach, so one more is built."""
    if isinstance(base, AsyncVectorEnv):
        with contextlib.closing(base.env_fns[0]()) as spare:
            yield spare
    else:
        yield base.envs[0] if isinstance(base, SyncVectorEnv) else None


def check_wrappers(vector: Any, one: Any) -> None:
    """Refuse those that would leave a score wrong. The raw score is read only from envs that fenv builds."""
    chain = [*layers(vector), *layers(one)]
    training_aids.check_wrappers(chain)
    if changers := {name for layer in chain for name in class_names(layer)}.intersection(training_aids.SCORE_CHANGERS):
        raise ValueError(
            f"This VectorEnv has a {min(changers)} wrapper, so scores would not be the task's own. {_PASS_A_FACTORY} "
            "fenv then reports the raw score."
        )


def identify_vector(vector: Any, one: Any) -> dict[str, Any]:
    if one is None:
        return identify_env(vector)
    identity = identify_env(one.env if isinstance(one, _CopyLast) else one)
    return identity | {"layers": [*(type(layer).__name__ for layer in layers(vector)[:-1]), *identity["layers"]]}


def keep_final_observations(base: Any, one: Any) -> None:
    """In same-step mode, Gymnasium keeps the last observation without a copy, and a reset may write over it."""
    if isinstance(base, SyncVectorEnv):
        base.envs[:] = [env if isinstance(env, _CopyLast) else _CopyLast(env) for env in base.envs]
    elif one is not None and _reuses_buffer(one):
        raise ValueError(
            "The envs of this same-step AsyncVectorEnv reuse their observation's memory, so each reset overwrites the "
            f"final observation. {_PASS_A_FACTORY} Or have them return a copy."
        )


class _CopyLast(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return copy.deepcopy(obs) if terminated or truncated else obs, reward, terminated, truncated, info


def _reuses_buffer(env: Any) -> bool:
    (first,) = GymnasiumApi(env, EnvOptions()).trial_reset(0)
    last = env.step(first.action(env.action_space))[0]
    before = copy.deepcopy(last)
    start = env.reset(seed=1)[0]
    return share_memory(last, start) or not data_equivalence(before, last)


def share_memory(one: Any, other: Any) -> bool:
    def share(a: Any, b: Any) -> bool:
        if is_tensor(a) and is_tensor(b):
            return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)

    return any(map(share, jax.tree.leaves(one), jax.tree.leaves(other)))
