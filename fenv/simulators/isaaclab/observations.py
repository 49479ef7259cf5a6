"""Observing an Isaac Lab env between two of its own observations, without changing what it sees later."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import jax
import torch

from ...bridge.arrays import where_rows
from ...bridge.introspection import class_names

# Isaac Lab's classes that advance whenever they are given an observation.
_MEMORIES = {"CircularBuffer", "DelayBuffer", "ModifierBase", "NoiseModel"}
_SEARCH_DEPTH = 3


def observer(env: Any) -> Any:
    """A function that returns what `env` would observe if its step ended now.

    Isaac Lab's own `compute_final_obs` is absent from 2.3, leaves the newest frame out of histories, and
    advances filters and frame stacks twice for the envs that run on. This advances them, and winds them back,
    except for the envs in `starting`, a mask of those whose first observation this is.
    """
    manager = getattr(env, "observation_manager", None)
    if manager is None:
        owners = [env]
    else:
        owners = [manager, *(term.func for group in manager._group_obs_class_term_cfgs.values() for term in group)]
    holders = {id(holder): holder for owner in owners for holder in (owner, *_memories(owner, _SEARCH_DEPTH))}

    def observe(starting: torch.Tensor | None = None) -> Any:
        with _wound_back(list(holders.values()), starting):
            obs = _observe_direct(env) if manager is None else manager.compute(update_history=True)
            return jax.tree.map(torch.clone, obs)

    return observe


def _observe_direct(env: Any) -> Any:
    if hasattr(env, "_compute_observations"):
        return env._compute_observations()
    obs = env._get_observations()  # 2.3 adds the noise inside `step`
    if env.cfg.observation_noise_model:
        obs = {**obs, "policy": env._observation_noise_model(obs["policy"])}
    return obs


def _memories(owner: Any, depth: int) -> Iterator[Any]:
    if class_names(owner) & _MEMORIES:
        yield owner
        depth = max(depth, 1)  # a delay keeps a buffer of its own
    if depth and not isinstance(owner, type | types.ModuleType):
        parts = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
        for part in owner if isinstance(owner, list) else list(parts.values()):
            yield from _memories(part, depth - 1)


@contextlib.contextmanager
def _wound_back(holders: list[Any], starting: torch.Tensor | None) -> Iterator[None]:
    """Afterwards, each holder's attributes are what they were, and so are the contents of its tensors."""
    attributes = [dict(vars(holder)) for holder in holders]
    copies = [{name: (x._version, x.clone()) for name, x in saved.items() if _is_writable(x)} for saved in attributes]
    try:
        yield
    finally:
        writes = []
        for holder, saved, tensors in zip(holders, attributes, copies, strict=True):
            for name, (version, copy) in tensors.items():
                old = saved[name]
                new = vars(holder).get(name)
                axis = _env_axis(holder, name)
                # Only those that torch saw change: the others may be views that the physics has refreshed.
                if old._version != version:
                    writes.append((old, _with_rows(copy, old, starting, axis)))
                if starting is not None and torch.is_tensor(new) and new.data_ptr() != old.data_ptr():
                    saved[name] = _with_rows(copy, new, starting, axis)
            vars(holder).update(saved)
        for tensor, values in writes:
            tensor.copy_(values)


def _env_axis(holder: Any, name: str) -> int:
    """A CircularBuffer has time first, unless it stacks frames."""
    is_ring = name == "_buffer" and "CircularBuffer" in class_names(holder)
    return int(is_ring and getattr(holder, "_stack_dim_internal", None) is None)


def _with_rows(old: torch.Tensor, new: torch.Tensor, rows: torch.Tensor | None, axis: int) -> torch.Tensor:
    if rows is None or old.shape != new.shape or old.shape[axis : axis + 1] != rows.shape:
        return old
    return where_rows(rows, new, old, axis)


def _is_writable(value: Any) -> bool:
    return torch.is_tensor(value) and not (value.is_inference() or value.requires_grad or 0 in value.stride())
