"""PPO's settings, and the networks and minibatches that they describe."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import optax
from flax.core import FrozenDict

import fenv

from ...networks.distributions import Normal
from ...networks.networks import Module, Network
from ...settings import setting, settings_of
from ..common import Keys, MinibatchAgent, shared
from .actor_critic import ActorCritic

_WARMUP_UPDATES = 10


class PPOSettings(MinibatchAgent):
    num_epochs: int = shared("num_epochs")
    num_minibatches: int = shared("num_minibatches")
    hidden_sizes: tuple[int, ...] = shared("hidden_sizes")
    activation: str = shared("activation")
    learning_rate: float = shared("learning_rate")
    anneal_learning_rate: bool = shared("anneal_learning_rate")
    gamma: float = shared("gamma")
    gae_lambda: float = setting(0.95, "The decay of the advantage estimate.", low=0, high=1, perturb="complement")
    clip_range: float = setting(0.2, "The probability ratio is clipped to within this of 1.", low=0)
    entropy_coef: float = setting(0.0, "The weight of the entropy bonus.", low=0)
    value_coef: float = setting(0.5, "The weight of half the critic's squared error.", low=0)
    max_grad_norm: float = shared("max_grad_norm")
    target_kl: float = setting(math.inf, "An update stops once a minibatch's KL estimate is above this.", low=0)
    initial_log_std: float = shared("initial_log_std")
    normalize_observations: bool = shared("normalize_observations")
    normalize_rewards: bool = setting(True, "Divide rewards by the deviation of the running return.", resumable=False)
    bootstrap_terminations: bool = shared("bootstrap_terminations")
    adaptive_kl: float = setting(0.0, "Adapt the learning rate to hold the KL near this. 0 is off.", low=0)
    memory_size: int = shared("memory_size")
    sequence_length: int | None = shared("sequence_length")
    actor_keys: Keys = shared("actor_keys")
    critic_keys: Keys = shared("critic_keys")
    image_keys: Keys = shared("image_keys")
    mask_keys: Keys = shared("mask_keys")
    raw_keys: tuple[str, ...] = shared("raw_keys")
    actor_encoder: Module | None = shared("actor_encoder")
    critic_encoder: Module | None = shared("critic_encoder")
    image_layout: Keys = shared("image_layout")
    critic_hidden_sizes: tuple[int, ...] | None = shared("critic_hidden_sizes")
    share_encoder: bool = setting(False, "The critic uses the actor's encoder.", static=True)
    clip_range_vf: float = setting(math.inf, "The value is clipped to within this of the rollout's.", low=0)
    reward_scale: float = shared("reward_scale")
    actor_network: Module | None = shared("actor_network")
    critic_network: Module | None = setting(None, "A Flax module in place of the whole critic.")
    distribution: type[Normal] | None = shared("distribution")
    optimizer: Callable[[Any], optax.GradientTransformation] | None = setting(
        None, "A function from the learning rate to an optax optimiser. By default Adam."
    )
    schedules: Mapping[str, Callable[[Any], Any]] | None = setting(
        None, "For each setting named, a function from the progress (0 to 1) to a factor on its value.", resumable=True
    )
    critic_warmup: int | None = setting(
        None, "Updates in which only the critic learns. By default 10 after a policy that has none, or else 0.", low=0
    )

    presets = "ppo"
    not_transferred = ("optimizer", "rate_scale", "largest_return", "rare_rewards")
    critic_fields = ("critic",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.adaptive_kl, float) and self.adaptive_kl and self.num_epochs * self.num_minibatches == 1:
            raise ValueError("adaptive_kl needs at least 2 gradient steps. Raise num_epochs or num_minibatches.")
        if isinstance(self.optimizer, tuple):
            raise TypeError("optimizer is already built, but must be a function such as optax.rmsprop.")
        if self.schedules is not None:
            allowed = [name for name, one in settings_of(type(self)).items() if one.may_evolve]
            if not (isinstance(self.schedules, Mapping) and set(self.schedules) <= set(allowed)):
                raise ValueError(f"schedules is {self.schedules!r}, but must be a dict with keys among {allowed}.")
            vars(self)["schedules"] = FrozenDict(self.schedules)  # a static field must be hashable

    def transferring(self, has: Callable[[str], bool]) -> Self:
        automatic = self.critic_warmup is None and not has("critic")
        return self.replace(critic_warmup=_WARMUP_UPDATES) if automatic else self

    def extra_params(self, env: fenv.Env, key: jax.Array) -> Any:
        """Override this to train more weights. A loss finds them in `model.extra`."""
        return ()

    def _model(self, env: fenv.Env, key: jax.Array, critic_key: jax.Array) -> ActorCritic:
        actor = self.untrained_actor(key, env.observation_space, env.action_space)
        if not actor.roles.critic:
            raise ValueError("critic_keys is empty, but the critic must see some of the observation.")
        sizes = self.hidden_sizes if self.critic_hidden_sizes is None else self.critic_hidden_sizes
        own: dict[str, Any] = {"encoder": self.critic_encoder, "module": self.critic_network}
        if self.share_encoder and (any(own.values()) or self.actor_network):
            raise ValueError("share_encoder cannot be combined with critic_encoder, critic_network or actor_network.")
        network = Network(actor.roles.critic, 1, 1.0, sizes, self.activation, memory_size=self.memory_size, **own)
        extra = self.extra_params(env, jax.random.fold_in(critic_key, 0))
        return ActorCritic.create(critic_key, actor, network, self.share_encoder, extra)
