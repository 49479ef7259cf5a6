"""PPO's hyperparameters, and the values that each may take."""

import math
from typing import Any

import jax
import numpy as np

import fenv
from fenv.spaces import Space

from ..checks import check_count
from ..policy.actions import ActionHead
from ..policy.actor import Actor
from ..policy.networks import ACTIVATIONS, Module, Network
from ..policy.observations import Roles

DEFAULT_NUM_ENVS = 64
MAX_BATCH = 2**26
MAX_HIDDEN_SIZE = 2**14
MAX_UPDATES = 2**31 - 1

WHOLE_NUMBERS = (
    "total_steps",
    "num_envs",
    "num_steps",
    "num_epochs",
    "num_minibatches",
    "memory_size",
    "sequence_length",
)
KEY_LISTS = ("actor_keys", "critic_keys", "image_keys", "mask_keys", "raw_keys")
ENCODERS = ("actor_encoder", "critic_encoder")
_SWITCHES = ("anneal_learning_rate", "normalize_observations", "normalize_rewards", "bootstrap_terminations")
_RANGES = {
    "learning_rate": (0, math.inf),
    "gamma": (0, 1),
    "gae_lambda": (0, 1),
    "clip_range": (0, math.inf),
    "entropy_coef": (0, math.inf),
    "value_coef": (0, math.inf),
    "max_grad_norm": (0, math.inf),
    "target_kl": (0, math.inf),
    "initial_log_std": (-20, 20),
    "adaptive_kl": (0, math.inf),
}


class Settings(fenv.Struct):
    """Whatever sets no shape is a leaf, so a new value needs no new compilation and `vmap` can sweep it.

    Attributes:
        total_steps: Env steps to train for, rounded down to whole updates (at least one).
        num_envs: Envs stepped together. By default the env's own batch, or 64.
        num_steps: Steps of each env per update.
        num_epochs: Passes over each update's experience.
        num_minibatches: Gradient steps per pass.
        hidden_sizes: The layers of the actor, and of the separate critic.
        activation: "tanh", "relu" or "elu".
        learning_rate: Adam's step size.
        anneal_learning_rate: Lower the learning rate linearly to 0 at total_steps.
        gamma: The discount.
        gae_lambda: The decay of the advantage estimate.
        clip_range: How far the probability ratio may move from 1 and still be rewarded.
        entropy_coef: The weight of the entropy bonus.
        value_coef: The weight of half the critic's squared error.
        max_grad_norm: Gradients are scaled down to this global norm.
        target_kl: An update stops once a minibatch's KL estimate is above this.
        initial_log_std: The first noise of continuous actions, where -1 and 1 are the bounds.
        normalize_observations: Standardise observations by running statistics.
        normalize_rewards: Scale rewards by the running deviation of their discounted sum.
        bootstrap_terminations: Value the final observation after a termination too, as ManiSkill does.
        adaptive_kl: Raise and lower the learning rate to hold the KL near this, in place of annealing. 0 is off.
        memory_size: The size of a GRU in the actor, and of one in the critic. 0 is no memory.
        sequence_length: The steps that a memory's gradient reaches back over. By default num_steps.
        actor_keys: The parts of the observation that the actor sees. By default "policy", or all but the critic's.
        critic_keys: Those that the critic sees. By default "critic" or "privileged_state", or else all.
        image_keys: Those that go through a CNN. By default, images of at least 16 pixels a side.
        mask_keys: Those that say which discrete actions are allowed. By default "action_mask".
        raw_keys: Those that are never normalised.
        actor_encoder: A Flax module in place of the actor's encoders: from a dict of inputs to one vector.
        critic_encoder: The same for the critic.
    """

    total_steps: int = fenv.static(default=500_000)
    num_envs: int | None = fenv.static(default=None)
    num_steps: int = fenv.static(default=32)
    num_epochs: int = fenv.static(default=4)
    num_minibatches: int = fenv.static(default=4)
    hidden_sizes: tuple[int, ...] = fenv.static(default=(64, 64))
    activation: str = fenv.static(default="tanh")
    learning_rate: float = 3e-4
    anneal_learning_rate: bool = True
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip_range: float = 0.2
    entropy_coef: float = 0.0
    value_coef: float = 0.5
    max_grad_norm: float = 0.5
    target_kl: float = math.inf
    initial_log_std: float = 0.0
    normalize_observations: bool = True
    normalize_rewards: bool = True
    bootstrap_terminations: bool = False
    adaptive_kl: float = 0.0
    memory_size: int = fenv.static(default=0)
    sequence_length: int | None = fenv.static(default=None)
    actor_keys: tuple[str, ...] | None = fenv.static(default=None)
    critic_keys: tuple[str, ...] | None = fenv.static(default=None)
    image_keys: tuple[str, ...] | None = fenv.static(default=None)
    mask_keys: tuple[str, ...] | None = fenv.static(default=None)
    raw_keys: tuple[str, ...] = fenv.static(default=())
    actor_encoder: Module | None = fenv.static(default=None)
    critic_encoder: Module | None = fenv.static(default=None)

    def __post_init__(self) -> None:
        if self.target_kl is None:
            object.__setattr__(self, "target_kl", math.inf)
        super().__post_init__()
        counts = ["total_steps", "num_steps", "num_epochs", "num_minibatches"]
        counts += [name for name in ("num_envs", "sequence_length") if getattr(self, name) is not None]
        tidied: dict[str, Any] = {name: check_count(name, getattr(self, name), most=2**53) for name in counts}
        if not isinstance(self.hidden_sizes, tuple | list):
            raise TypeError(f"hidden_sizes is {self.hidden_sizes!r}, but must be a tuple such as (64, 64).")
        tidied["hidden_sizes"] = tuple(check_count("A hidden size", n, most=MAX_HIDDEN_SIZE) for n in self.hidden_sizes)
        tidied["memory_size"] = check_count("memory_size", self.memory_size, most=MAX_HIDDEN_SIZE, least=0)
        tidied |= {name: _keys(name, getattr(self, name)) for name in KEY_LISTS}
        tidied["raw_keys"] = tidied["raw_keys"] or ()
        for name, value in tidied.items():
            object.__setattr__(self, name, value)
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"activation is {self.activation!r}, but must be one of {list(ACTIVATIONS)}.")
        for name in ENCODERS:
            if not isinstance(getattr(self, name), Module | None):
                raise TypeError(f"{name} is {getattr(self, name)!r}, but must be an instance of a flax.linen.Module.")
        for name in _SWITCHES:
            value = getattr(self, name)
            if not isinstance(value, bool | np.bool_ | np.ndarray | jax.Array):
                raise TypeError(f"{name} is {value!r}, but must be True or False.")
        for name, (low, high) in _RANGES.items():
            _check_range(name, getattr(self, name), low, high)
        if isinstance(self.adaptive_kl, float) and self.adaptive_kl and self.num_epochs * self.num_minibatches == 1:
            raise ValueError(
                "adaptive_kl needs at least 2 gradient steps an update. Raise num_epochs or num_minibatches."
            )

    def batch_shape(self, env: fenv.Env, num_devices: int = 1) -> tuple[int, int]:
        """`(num_steps, num_envs)` of one update's experience in `env`, on each of `num_devices` devices."""
        num_envs, left_over = divmod(self.num_envs or env.num_envs or DEFAULT_NUM_ENVS, num_devices)
        if left_over:
            raise ValueError(
                f"{num_envs * num_devices + left_over} envs do not split over {num_devices} devices. "
                f"Set num_envs to a multiple, such as {(num_envs + 1) * num_devices}."
            )
        size, length = self.num_steps * num_envs, self.steps_per_sequence
        batch = f"A {'batch' if num_devices == 1 else 'share'} of {num_envs} envs x {self.num_steps} steps"
        if size > MAX_BATCH:
            raise ValueError(
                f"{batch} = {size} samples is above the limit of {MAX_BATCH:,}. Lower num_envs or num_steps."
            )
        if self.num_steps % length:
            raise ValueError(f"sequence_length is {length}, but must divide num_steps, which is {self.num_steps}.")
        units = size // length
        if units % self.num_minibatches or size < 2 * self.num_minibatches:
            fitting = [count for count in range(1, min(size // 2, 4096) + 1) if units % count == 0]
            closest = sorted(sorted(fitting, key=lambda count: abs(count - self.num_minibatches))[:3])
            advice = f"Set num_minibatches to one of {closest}" if closest else "Raise num_envs or num_steps"
            raise ValueError(
                f"{batch} = {units} {'samples' if length == 1 else 'sequences'} does not split into "
                f"{self.num_minibatches} equal minibatches of at least 2 samples. {advice}."
            )
        return self.num_steps, num_envs

    @property
    def steps_per_sequence(self) -> int:
        """Minibatches are drawn as sequences. Without a memory, each is a single step."""
        return (self.sequence_length or self.num_steps) if self.memory_size else 1

    def num_updates(self, env: fenv.Env) -> int:
        batch = math.prod(self.batch_shape(env))
        if self.total_steps // batch > MAX_UPDATES:
            raise ValueError(f"total_steps is {self.total_steps:,}, but the limit is {MAX_UPDATES * batch:,}.")
        return max(1, self.total_steps // batch)

    def roles(self, observation_space: Space, action_space: Space) -> Roles:
        return Roles.assign(
            observation_space,
            sum(ActionHead.for_space(action_space).choice_sizes),
            actor=self.actor_keys,
            critic=self.critic_keys,
            images=self.image_keys,
            mask=self.mask_keys,
            raw=self.raw_keys,
        )

    def untrained_actor(self, key: jax.Array, observation_space: Space, action_space: Space) -> Actor:
        head, roles = ActionHead.for_space(action_space), self.roles(observation_space, action_space)
        # A small output layer starts every action near equally likely.
        network = self.network(roles.actor, self.actor_encoder, head.num_outputs, gain=0.01)
        return Actor.untrained(key, network, roles, head, self.normalize_observations, self.initial_log_std)

    def network(self, inputs: tuple[str, ...], encoder: Module | None, outputs: int, gain: float) -> Network:
        return Network(inputs, encoder, self.memory_size, self.hidden_sizes, self.activation, outputs, gain)


def _keys(name: str, value: Any) -> tuple[str, ...] | None:
    if value is None or isinstance(value, str):
        return value if value is None else (value,)
    if not (isinstance(value, tuple | list) and all(isinstance(key, str) for key in value)):
        raise TypeError(f"{name} is {value!r}, but must be a list of keys, such as ('rgb', 'state').")
    return tuple(value)


def _check_range(name: str, value: Any, low: float, high: float) -> None:
    if isinstance(value, jax.core.Tracer):
        return
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or not np.all((low <= array) & (array <= high)):
        raise ValueError(f"{name} is {value!r}, but must be a number from {low} to {high}.")
