"""skrl's `Wrapper`, for its torch and its JAX trainers."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from skrl import config

from ..env import Env
from ..spaces import from_tree
from ..wrappers.observations import _MapObservation
from .batch import Batch, success_at_end
from .layouts import VectorAction, ZeroBased
from .numpy_values import gymnasium_space

# As Isaac Lab and MuJoCo Playground name their groups.
_CRITIC_GROUPS = ("critic", "privileged_state")
_SIDES = ("observations", "states")


@functools.cache
def wrapper_class(framework: str) -> type:
    """The base is chosen late, so that skrl's JAX trainers need no torch."""
    base = importlib.import_module(f"skrl.envs.wrappers.{framework}").Wrapper
    _hook_trainers(importlib.import_module(f"skrl.trainers.{framework}").Trainer)
    return type("SkrlWrapper", (_Wrapper, base), {})


def _hook_trainers(trainer_class: Any) -> None:
    """Have the agents of a trainer on one of our envs value a time-out at the observation that it ended on.

    skrl records the observation that it acts on next, and its env never meets its agents. Only a trainer has both.
    """
    init = trainer_class.__init__

    @functools.wraps(init)
    def init_and_connect(trainer: Any, **arguments: Any) -> None:
        init(trainer, **arguments)
        if isinstance(trainer.env, _Wrapper):
            agents = trainer.agents if trainer.num_simultaneous_agents > 1 else [trainer.agents]
            for agent, scope in zip(agents, trainer.scopes, strict=True):
                agent.record_transition = functools.partial(_record_final, agent, slice(*scope))
                if hasattr(agent.cfg, "time_limit_bootstrap"):  # without it, advantages run on into the next episode
                    agent.cfg.time_limit_bootstrap = True

    trainer_class.__init__ = init_and_connect


def _record_final(agent: Any, rows: slice, *, infos: Any, **transition: Any) -> None:
    finals = {f"next_{side}": infos[f"final_{side}"][rows] for side in _SIDES if f"final_{side}" in infos}
    type(agent).record_transition(agent, infos=infos, **transition | finals)


def _split(obs: Any) -> dict[str, Any]:
    """The part for the policy, and the privileged part or None. It takes values or their spaces."""
    if not isinstance(obs, dict):
        return {"observations": obs, "states": None}
    privileged = next((obs[name] for name in _CRITIC_GROUPS if name in obs), None)
    others = {name: part for name, part in obs.items() if name not in _CRITIC_GROUPS}
    if "policy" in obs:
        others = obs["policy"]
    elif privileged is not None and len(others) == 1:
        (others,) = others.values()
    elif not others:
        others = obs
    return {"observations": others, "states": privileged}


class _SplitVectors(_MapObservation):
    """Each side of `_split` as skrl flattens it: dict keys sorted, and a choice as its index."""

    def _map(self, obs: Any) -> dict[str, jax.Array]:
        return {
            side: jnp.concatenate([leaf.ravel().astype(jnp.float32) for leaf in jax.tree.leaves(part)])
            for side, part in _split(obs).items()
            if part is not None
        }


class _Wrapper:
    """Plain attributes replace the base's properties."""

    num_agents = 1
    num_envs: Any = None
    device: Any = None
    observation_space: Any = None
    state_space: Any = None
    action_space: Any = None

    def __init__(self, env: Env, num_envs: int | None, framework: str, device: Any):
        self._env = self._unwrapped = env = ZeroBased(env)  # where the base looks for other attributes
        self._batch = Batch(VectorAction(_SplitVectors(env)), num_envs)
        self.num_envs = self._batch.num_envs
        self._is_seeded = False
        self._in_torch = framework == "torch"
        if self._in_torch:
            from . import tensors

            self.device = tensors.trainer_device(device, self._batch.device)
            self._give: Any = tensors.to_torch
            self._take: Any = tensors.to_jax
        else:
            self.device = _jax_device(device or self._batch.device)
            self._give = jax.device_put
            self._take = _own_array
        sides = _split(env.observation_space.tree())
        self.observation_space = gymnasium_space(from_tree(sides["observations"]))
        self.state_space = None if sides["states"] is None else gymnasium_space(from_tree(sides["states"]))
        self.action_space = gymnasium_space(env.action_space)

    def reset(self) -> tuple[Any, dict[str, Any]]:
        seed = config.torch.key if self._in_torch else int(jax.random.key_data(config.jax.key)[-1])
        self._batch.reset(None if self._is_seeded else self._batch.spread(seed))
        self._is_seeded = True
        return self._give(self._shown()["observations"], self.device), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self.num_envs == 1:
            self._batch.require_reset_after_end()
        timestep = self._batch.step(self._take(actions, self._batch.device))
        info = timestep.info | {f"final_{side}": part for side, part in timestep.final_obs.items()}
        if (success := success_at_end(timestep.info)) is not None and self._batch.ended.any():
            info["episode"] = {"success_at_end": np.float32(success[self._batch.ended].mean())}
        columns = _as_columns(timestep.reward, timestep.terminated, timestep.truncated, self._in_torch)
        return self._give((self._shown()["observations"], *columns, info), self.device)

    def state(self) -> Any:
        return self._give(self._shown().get("states"), self.device)

    def render(self, *_: Any, **__: Any) -> np.ndarray:
        """uint8 `[num_envs, height, width, 3]`."""
        return self._batch.render(endings=self.num_envs == 1)

    def close(self) -> None:
        self._batch.env.close()

    def _shown(self) -> dict[str, jax.Array]:
        """skrl resets a single env itself, so that one can show its final observation."""
        timestep = self._batch.timestep
        return timestep.final_obs if self.num_envs == 1 else timestep.obs


@functools.partial(jax.jit, static_argnums=3)
def _as_columns(reward: jax.Array, terminated: jax.Array, truncated: jax.Array, in_torch: bool) -> tuple:
    dtype = bool if in_torch else np.int8
    return reward[:, None], terminated[:, None].astype(dtype), truncated[:, None].astype(dtype)


def _jax_device(wanted: Any) -> Any:
    if not isinstance(wanted, str):
        return wanted
    platform, _, index = wanted.partition(":")
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError):
        raise ValueError(f"device is {wanted!r}, but JAX has {jax.local_devices()}. Choose one, or 'cpu'.") from None


def _own_array(actions: Any, device: Any) -> jax.Array:
    return jax.device_put(actions if isinstance(actions, jax.Array) else np.array(actions), device)
