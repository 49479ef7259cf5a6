"""skrl's `Wrapper`, for its torch and its JAX trainers."""

import abc
import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from skrl import config

from ..checks import require_extra
from ..env import Env, TimeStep
from ..spaces import from_tree
from ..wrappers.episodes import require_auto_reset
from ..wrappers.observations import _MapObservation
from .batch import Batch, success_at_end
from .layouts import VectorAction, ZeroBased
from .numpy_values import gymnasium_space

# As Isaac Lab and MuJoCo Playground name their groups.
_ACTOR_GROUP, _CRITIC_GROUPS = "policy", ("critic", "privileged_state")
_SIDES = ("observations", "states")


def adapt(env: Env, num_envs: int | None, framework: str, device: Any) -> Any:
    if framework not in _WRAPPERS:
        raise ValueError(f"framework is {framework!r}, but must be one of {list(_WRAPPERS)}.")
    require_extra(framework, "skrl")
    require_auto_reset(env)
    return _wrapper_class(framework)(ZeroBased(env), num_envs, device)


@functools.cache
def _wrapper_class(framework: str) -> type:
    """The base is chosen late, so that skrl's JAX trainers need no torch."""
    base = importlib.import_module(f"skrl.envs.wrappers.{framework}").Wrapper
    _hook_trainers(importlib.import_module(f"skrl.trainers.{framework}").Trainer)
    return type("SkrlWrapper", (_WRAPPERS[framework], base), {})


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
    if _ACTOR_GROUP in obs:
        return {"observations": obs[_ACTOR_GROUP], "states": privileged}
    if privileged is not None and len(others) == 1:
        return {"observations": next(iter(others.values())), "states": privileged}
    return {"observations": others or obs, "states": privileged}


class _SplitVectors(_MapObservation):
    """Each side of `_split` as skrl flattens it: dict keys sorted, and a choice as its index."""

    def _map(self, obs: Any) -> dict[str, jax.Array]:
        return {
            side: jnp.concatenate([leaf.ravel().astype(jnp.float32) for leaf in jax.tree.leaves(part)])
            for side, part in _split(obs).items()
            if part is not None
        }


class _Wrapper(abc.ABC):
    """All that does not depend on the framework. Plain attributes replace the base's properties."""

    num_agents = 1
    num_envs: Any = None
    device: Any = None
    observation_space: Any = None
    state_space: Any = None
    action_space: Any = None
    _flag_dtype: type

    def __init__(self, env: Env, num_envs: int | None, device: Any):
        self._env = self._unwrapped = env  # where the base looks for other attributes
        self._batch = Batch(VectorAction(_SplitVectors(env)), num_envs)
        self._is_seeded = False
        self.num_envs, self.device = self._batch.num_envs, self._choose_device(device)
        sides = _split(env.observation_space.tree())
        self.observation_space = gymnasium_space(from_tree(sides["observations"]))
        self.state_space = None if sides["states"] is None else gymnasium_space(from_tree(sides["states"]))
        self.action_space = gymnasium_space(env.action_space)

    def reset(self) -> tuple[Any, dict[str, Any]]:
        self._batch.reset(None if self._is_seeded else self._batch.spread(self._seed()))
        self._is_seeded = True
        return self._give(self._shown()["observations"]), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self.num_envs == 1:
            self._batch.require_reset_after_end()
        timestep = self._batch.step(self._take(actions))
        info = timestep.info | {f"final_{side}": part for side, part in timestep.final_obs.items()}
        if (success := success_at_end(timestep.info)) is not None and self._batch.ended.any():
            info["episode"] = {"success_at_end": np.float32(success[self._batch.ended].mean())}
        observations, columns, info = self._give((self._shown()["observations"], self._columns(timestep), info))
        return observations, *columns, info

    def state(self) -> Any:
        return self._give(self._shown().get("states"))

    def render(self, *_: Any, **__: Any) -> np.ndarray:
        """uint8 `[num_envs, height, width, 3]`."""
        return self._batch.render(endings=self.num_envs == 1)

    def close(self) -> None:
        self._batch.env.close()

    def _shown(self) -> dict[str, jax.Array]:
        """skrl resets a single env itself, so that one can show its final observation."""
        timestep = self._batch.timestep
        return timestep.final_obs if self.num_envs == 1 else timestep.obs

    def _columns(self, timestep: TimeStep) -> tuple[jax.Array, ...]:
        return _as_columns(timestep.reward, timestep.terminated, timestep.truncated, self._flag_dtype)

    @abc.abstractmethod
    def _choose_device(self, wanted: Any) -> Any: ...

    @abc.abstractmethod
    def _seed(self) -> int:
        """What `skrl.utils.set_seed` was given."""

    @abc.abstractmethod
    def _give(self, tree: Any) -> Any: ...

    @abc.abstractmethod
    def _take(self, actions: Any) -> jax.Array: ...


@functools.partial(jax.jit, static_argnums=3)
def _as_columns(reward: jax.Array, terminated: jax.Array, truncated: jax.Array, dtype: type) -> tuple[jax.Array, ...]:
    return reward[:, None], terminated[:, None].astype(dtype), truncated[:, None].astype(dtype)


class _TorchWrapper(_Wrapper):
    _flag_dtype = np.bool_

    def _choose_device(self, wanted: Any) -> Any:
        from .tensors import trainer_device

        return trainer_device(wanted, self._batch.device)

    def _seed(self) -> int:
        return config.torch.key

    def _give(self, tree: Any) -> Any:
        from .tensors import to_torch

        return to_torch(tree, self.device)

    def _take(self, actions: Any) -> jax.Array:
        from .tensors import to_jax

        return to_jax(actions, self._batch.device)


class _JaxWrapper(_Wrapper):
    _flag_dtype = np.int8

    def _choose_device(self, wanted: Any) -> Any:
        if not isinstance(wanted, str):
            return self._batch.device if wanted is None else wanted
        platform, _, index = wanted.partition(":")
        try:
            return jax.local_devices(backend=platform)[int(index or 0)]
        except (RuntimeError, IndexError, ValueError):
            raise ValueError(
                f"device is {wanted!r}, but JAX has {jax.local_devices()}. Choose one, or 'cpu'."
            ) from None

    def _seed(self) -> int:
        return int(jax.random.key_data(config.jax.key)[-1])

    def _give(self, tree: Any) -> Any:
        return jax.device_put(tree, self.device)

    def _take(self, actions: Any) -> jax.Array:
        return jax.device_put(actions if isinstance(actions, jax.Array) else np.array(actions), self._batch.device)


_WRAPPERS = {"torch": _TorchWrapper, "jax": _JaxWrapper}
