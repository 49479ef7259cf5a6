"""Start here: what every learner is, and the parts of an update that all of them share."""

import abc
import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fenv
from fenv.spaces import Box, Space

from . import memory
from .episodes import EpisodeTotals, StepReport, update_episode_stats
from .keys import match_key_type, to_fast_key
from .networks.actor import Actor, actor_in
from .reductions import AxisName, device_key, num_devices
from .settings import setting, settings_of
from .validity import Guarded, checked_step

Metrics = dict[str, jax.Array]
_MAX_BATCH, _MAX_UPDATES = 2**26, 2**31 - 1
_BOOKKEEPING_BYTES = 52  # of a step: its reward, flags, targets and episode totals


class TrainState(fenv.Struct):
    """The part of an agent's state that the training loop understands. Subclass it to add what the agent learns.

    `rollout`, `episodes` and `buffer` have a row for each env. They are split over devices, and never copied
    between the members of a population.
    """

    rollout: Any
    episodes: EpisodeTotals
    key: jax.Array
    update_count: jax.Array
    buffer: Any = dataclasses.field(default=None, kw_only=True)


class Trajectory(fenv.Steps):
    """`Steps`, with finite numbers in place of invalid ones. Leave the steps that are not `valid` out of a loss."""

    valid: jax.Array = dataclasses.field(kw_only=True)


class Agent(fenv.Struct, abc.ABC):
    """A pytree of settings, with `init`, `update` and `policy`. Declare each setting with `setting`.

    `axis_name` is no setting. In a data-parallel run it names the devices' axis, and otherwise it is None.
    """

    total_steps: int = setting(500_000, "Env steps to train for, rounded down to whole updates.", low=1, resumable=True)
    num_envs: int | None = setting(
        None, "Envs stepped together. By default the env's own batch, or the agent's.", low=1
    )
    num_steps: int = setting(32, "Steps of each env per update.", low=1)
    _: dataclasses.KW_ONLY
    stagger_episodes: bool = setting(
        False, "Cut each env's first episode at a random step, so that time-outs do not coincide.", static=True
    )
    axis_name: AxisName = fenv.static(default=None)

    presets: ClassVar[str | None] = None  # whose published settings `fenv train` starts from
    default_num_envs: ClassVar[int] = 64
    not_transferred: ClassVar[tuple[str, ...]] = ("optimizer",)  # the fields of the state that `init_from` leaves fresh
    critic_fields: ClassVar[tuple[str, ...]] = ()  # those that hold a `Network`'s weights over `critic_keys`

    @abc.abstractmethod
    def init(self, env: fenv.Env, key: jax.Array) -> Any:
        """A `TrainState` with untrained networks. `start` gives its common fields."""

    @abc.abstractmethod
    def update(self, env: fenv.Env, state: Any) -> tuple[Any, Metrics]:
        """`collect` one batch of steps, and learn. The metrics are scalars, and include those of `collect`."""

    @abc.abstractmethod
    def policy(self, state: Any, deterministic: bool = True) -> fenv.Policy:
        """The policy so far. It takes raw observations, and gives actions that the env accepts."""

    def __init_subclass__(cls, **options: Any) -> None:
        # A subclass that only changes a default keeps the rest of the declaration.
        for name, inherited in cls.__dataclass_fields__.items():  # type: ignore[attr-defined]
            if inherited.metadata and name in vars(cls) and not isinstance(vars(cls)[name], dataclasses.Field):
                field = copy.copy(inherited)
                field.default = vars(cls)[name]
                cls.__annotations__.setdefault(name, inherited.type)
                setattr(cls, name, field)
        super().__init_subclass__(**options)

    def __post_init__(self) -> None:
        vars(self).update({name: one.checked(getattr(self, name)) for name, one in settings_of(type(self)).items()})

    def train(self, env: fenv.Env, key: jax.Array) -> tuple[Any, Metrics]:
        """Train from scratch, as one scan of `update`. Each metric has one value per update."""
        count, batch = self.num_updates(env), math.prod(self.batch_shape(env))
        state, metrics = jax.lax.scan(lambda state, _: self.update(env, state), self.init(env, key), length=count)
        dtype = jnp.int32 if count * batch < 2**31 else jnp.float32
        return state, metrics | {"env_steps": batch * jnp.arange(1, count + 1, dtype=dtype)}

    def resolve(self, env: fenv.Env) -> Self:
        """A copy with automatic settings spelt out. Runs store this, so that later defaults cannot change them."""
        _check_actions(env.action_space)
        return self

    def transferring(self, has: Callable[[str], bool]) -> Self:
        """The settings for a run that starts from another. `has` tells whether that one's state had a field."""
        return self

    def batch_shape(self, env: fenv.Env, num_devices: int = 1) -> tuple[int, int]:
        """`(num_steps, num_envs)` of one update's steps in `env`, on each of `num_devices` devices."""
        num_envs, left_over = divmod(self.num_envs or env.num_envs or self.default_num_envs, num_devices)
        if left_over:
            raise ValueError(
                f"{num_envs * num_devices + left_over} envs do not split over {num_devices} devices. "
                f"Set num_envs to a multiple, such as {(num_envs + 1) * num_devices}."
            )
        if self.num_steps * num_envs > _MAX_BATCH:
            raise ValueError(
                f"A batch of {num_envs} envs x {self.num_steps} steps is above the limit of {_MAX_BATCH:,} samples. "
                "Lower num_envs or num_steps."
            )
        return self.num_steps, num_envs

    def num_updates(self, env: fenv.Env) -> int:
        batch = math.prod(self.batch_shape(env))
        if self.total_steps // batch > _MAX_UPDATES:
            raise ValueError(f"total_steps is {self.total_steps:,}, but the limit is {_MAX_UPDATES * batch:,}.")
        return max(1, self.total_steps // batch)

    def progress(self, env: fenv.Env, state: TrainState) -> jax.Array:
        """The share of the updates that are done, from 0 to 1."""
        return jnp.minimum(state.update_count.astype(jnp.float32) / self.num_updates(env), 1)

    def memory_needed(self, env: fenv.Env, key: jax.Array) -> dict[str, int]:
        """Bytes on one device, by purpose. Extend this for large networks or a buffer. Only `key`'s kind matters."""
        num_steps, num_envs = self.batch_shape(env, num_devices(self.axis_name))
        env_state, timestep = jax.eval_shape(lambda key: env.reset(key), key)
        return {
            "the rollout": num_steps * num_envs * (2 * memory.size_of(timestep.obs) + _BOOKKEEPING_BYTES),
            "the envs": num_envs * memory.size_of((env_state, timestep)),
        }

    def start(self, env: fenv.Env, policy: fenv.Policy, key: jax.Array) -> dict[str, Any]:
        """Reset the envs for `policy`, and return the fields of `TrainState`. Give it the key that `init` got."""
        _, num_envs = self.batch_shape(env, num_devices(self.axis_name))
        _check_actions(env.action_space)
        memory.check_fits(self.memory_needed(env, key))
        *_, reset_key, next_key = jax.random.split(to_fast_key(key), 4)
        first = env.staggered() if self.stagger_episodes else env
        return {
            "rollout": fenv.start_rollout(
                first, policy, match_key_type(key, device_key(reset_key, self.axis_name)), num_envs
            ),
            "episodes": EpisodeTotals.zeros(num_envs)._replace(partial=jnp.full(num_envs, first is not env)),
            "key": match_key_type(key, next_key),
            "update_count": jnp.zeros((), jnp.int32),
        }

    def collect(
        self, env: fenv.Env, state: Any, policy: fenv.Policy, keep: Callable[[Trajectory], Any] = lambda step: step
    ) -> tuple[Any, Any, Metrics]:
        """Play `num_steps` steps in every env. Returns the next state, the `Trajectory` and the episode metrics.

        This advances the state's `key` and `update_count`. `keep` maps one env's single step to what is stored.
        """

        def record(step: fenv.Steps) -> tuple[Any, StepReport]:
            if actor := actor_in(policy):
                self._check_mask(actor, step.info)
            step, valid = checked_step(step, env.observation_space, policy)
            return keep(Trajectory(**vars(step), valid=valid)), StepReport.of(step, valid)

        next_key, act_key, _ = jax.random.split(to_fast_key(state.key), 3)
        rollout, (trajectory, reports) = fenv.continue_rollout(
            env, Guarded(policy, env), device_key(act_key, self.axis_name), state.rollout, self.num_steps, keep=record
        )
        episodes, metrics = update_episode_stats(state.episodes, reports, self.axis_name)
        if env.is_pure and env.device is None:  # a simulator's envs cannot be reset singly from here
            key = match_key_type(state.key, device_key(jax.random.fold_in(next_key, 0), self.axis_name))
            restart = functools.partial(_restart_diverged, env, policy, key)
            rollout, episodes = jax.lax.cond(episodes.diverged.any(), restart, lambda *same: same, rollout, episodes)
        common = {"key": match_key_type(state.key, next_key), "update_count": state.update_count + 1}
        return state.replace(rollout=rollout, episodes=episodes, **common), trajectory, metrics

    def _check_mask(self, actor: Actor, info: dict[str, Any]) -> None:
        is_unread = "action_mask" in info and actor.head.choice_sizes and not actor.roles.mask
        if is_unread and getattr(self, "mask_keys", None) is None:
            raise ValueError(
                'The env gives info["action_mask"], but a policy sees only the observation, and would take forbidden '
                'actions. Make the observation a Dict with a part "action_mask", or set mask_keys=() to ignore it.'
            )

    def update_key(self, state: TrainState) -> jax.Array:
        """A key for the agent's own draws, such as shuffling. It differs between updates, and between devices."""
        return device_key(jax.random.split(to_fast_key(state.key), 3)[2], self.axis_name)

    def gradient_step(
        self, optimizer: optax.GradientTransformation, gradients: Any, params: Any, optimizer_state: Any
    ) -> tuple[Any, Any, jax.Array]:
        """Average `gradients` over the devices and apply them, unless that would leave a weight not finite.

        Returns the weights, the optimiser's state, and whether the step was dropped. Report the count of dropped
        steps as the metric `nonfinite_gradients`.
        """
        gradients = gradients if self.axis_name is None else jax.lax.pmean(gradients, self.axis_name)
        updates, next_state = optimizer.update(gradients, optimizer_state, params)
        next_params = optax.apply_updates(params, updates)
        is_finite = jnp.isfinite(sum(jnp.vdot(leaf, leaf) for leaf in jax.tree.leaves(next_params)))
        params, optimizer_state = optax.tree.where(is_finite, (next_params, next_state), (params, optimizer_state))
        return params, optimizer_state, ~is_finite


def _check_actions(space: Space) -> None:
    for box in jax.tree.leaves(space.tree()):
        if isinstance(box, Box) and not any(isinstance(bound, jax.core.Tracer) for bound in (box.low, box.high)):
            is_fixed = np.equal(box.low, box.high)
            if (stuck := np.flatnonzero(is_fixed & (is_fixed.all() | np.equal(box.low, 0)))).size:
                raise ValueError(
                    f"The action space {box} leaves entries {stuck.tolist()} no room, since low equals high. MuJoCo "
                    "gives (0, 0) for an actuator without a ctrlrange: set one, or give the Box bounds of your own."
                )


def _restart_diverged(env: fenv.Env, policy: fenv.Policy, key: jax.Array, rollout: Any, episodes: EpisodeTotals) -> Any:
    fresh = fenv.start_rollout(env, policy, key, len(episodes.length)), EpisodeTotals.zeros(len(episodes.length))
    return jax.vmap(optax.tree.where)(episodes.diverged, fresh, (rollout, episodes))


def first_timestep(env: fenv.Env) -> fenv.TimeStep:
    """Its shapes alone."""
    return jax.eval_shape(lambda: env.reset(jax.random.key(0))[1])


def envs_in(state: Any) -> dict[str, Any]:
    """The fields that have a row for each env."""
    return {name: getattr(state, name) for name in ("rollout", "episodes", "buffer")}


def without_envs(state: Any) -> Any:
    """What was learnt."""
    return state.replace(**dict.fromkeys(envs_in(state)))
