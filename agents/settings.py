"""PPO's hyperparameters, and the values that each may take."""

import math
from typing import Any

import jax
import numpy as np

import fenv

from .networks import ACTIVATIONS

DEFAULT_NUM_ENVS = 64
MAX_BATCH = 2**26
MAX_HIDDEN_SIZE = 2**14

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
        activation: "tanh" or "relu".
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

    def __post_init__(self) -> None:
        if self.target_kl is None:
            object.__setattr__(self, "target_kl", math.inf)
        super().__post_init__()
        counts = ["total_steps", "num_steps", "num_epochs", "num_minibatches"]
        counts += [] if self.num_envs is None else ["num_envs"]
        tidied: dict[str, Any] = {name: _count(name, getattr(self, name), 2**53) for name in counts}
        if not isinstance(self.hidden_sizes, tuple | list):
            raise TypeError(f"hidden_sizes is {self.hidden_sizes!r}, but must be a tuple such as (64, 64).")
        tidied["hidden_sizes"] = tuple(_count("A hidden size", size, MAX_HIDDEN_SIZE) for size in self.hidden_sizes)
        for name, value in tidied.items():
            object.__setattr__(self, name, value)
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"activation is {self.activation!r}, but must be one of {list(ACTIVATIONS)}.")
        for name in _SWITCHES:
            value = getattr(self, name)
            if not isinstance(value, bool | np.bool_ | np.ndarray | jax.Array):
                raise TypeError(f"{name} is {value!r}, but must be True or False.")
        for name, (low, high) in _RANGES.items():
            _check_range(name, getattr(self, name), low, high)

    def batch_shape(self, env: fenv.Env) -> tuple[int, int]:
        """`(num_steps, num_envs)` of one update's experience in `env`."""
        num_envs = self.num_envs or env.num_envs or DEFAULT_NUM_ENVS
        size = self.num_steps * num_envs
        batch = f"A batch of {num_envs} envs x {self.num_steps} steps = {size} samples"
        if size > MAX_BATCH:
            raise ValueError(f"{batch} is above the limit of {MAX_BATCH:,}. Lower num_envs or num_steps.")
        if size % self.num_minibatches or size < 2 * self.num_minibatches:
            fitting = [count for count in range(1, min(size // 2, 4096) + 1) if size % count == 0]
            closest = sorted(sorted(fitting, key=lambda count: abs(count - self.num_minibatches))[:3])
            advice = f"Set num_minibatches to one of {closest}" if closest else "Raise num_envs or num_steps"
            raise ValueError(
                f"{batch} does not split into {self.num_minibatches} equal minibatches of at least 2. {advice}."
            )
        return self.num_steps, num_envs

    def num_updates(self, env: fenv.Env) -> int:
        return max(1, self.total_steps // math.prod(self.batch_shape(env)))


def _count(name: str, value: Any, most: int) -> int:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} sets a shape, so it cannot be traced or swept with vmap. Loop over it instead.")
    is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    if not (is_number and 1 <= value <= most and value == int(value)):
        raise ValueError(f"{name} is {value!r}, but must be a whole number from 1 to {most:,}.")
    return int(value)


def _check_range(name: str, value: Any, low: float, high: float) -> None:
    if isinstance(value, jax.core.Tracer):
        return
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or not np.all((low <= array) & (array <= high)):
        raise ValueError(f"{name} is {value!r}, but must be a number from {low} to {high}.")
