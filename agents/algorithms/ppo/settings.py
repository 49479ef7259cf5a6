"""PPO's settings, and the networks and minibatches that they describe."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import optax
from flax.core import FrozenDict

import fenv
from fenv.spaces import Space

from ...agent import Agent
from ...networks.actor import Actor
from ...networks.distributions import Normal
from ...networks.networks import ACTIVATIONS, Module, Network
from ...networks.observations import Roles
from ...settings import setting, settings_of
from .actor_critic import ActorCritic

_MAX_SIZE = 2**14
Keys = tuple[str, ...] | None


class PPOSettings(Agent):
    num_epochs: int = setting(4, "Passes over each update's steps.", low=1, resumable=True)
    num_minibatches: int = setting(4, "Gradient steps per pass.", low=1, resumable=True)
    hidden_sizes: tuple[int, ...] = setting((64, 64), "The layers of the actor and the critic.", low=1, high=_MAX_SIZE)
    activation: str = setting("tanh", "The function after each hidden layer.", choices=list(ACTIVATIONS))
    learning_rate: float = setting(3e-4, "The optimiser's step size.", low=0)
    anneal_learning_rate: bool = setting(True, "Lower the learning rate linearly to 0 at total_steps.")
    gamma: float = setting(0.99, "The discount.", low=0, high=1, perturb="complement")
    gae_lambda: float = setting(0.95, "The decay of the advantage estimate.", low=0, high=1, perturb="complement")
    clip_range: float = setting(0.2, "The probability ratio is clipped to within this of 1.", low=0)
    entropy_coef: float = setting(0.0, "The weight of the entropy bonus.", low=0)
    value_coef: float = setting(0.5, "The weight of half the critic's squared error.", low=0)
    max_grad_norm: float = setting(0.5, "Gradients are scaled down to this global norm.", low=0)
    target_kl: float = setting(math.inf, "An update stops once a minibatch's KL estimate is above this.", low=0)
    initial_log_std: float = setting(
        0.0, "The first noise of continuous actions, where -1 and 1 are the bounds.", low=-20, high=20, resumable=False
    )
    normalize_observations: bool = setting(True, "Standardise observations by running statistics.", resumable=False)
    normalize_rewards: bool = setting(True, "Divide rewards by the deviation of the running return.", resumable=False)
    bootstrap_terminations: bool = setting(False, "Bootstrap after a termination too, as ManiSkill's baseline does.")
    adaptive_kl: float = setting(0.0, "Adapt the learning rate to hold the KL near this. 0 is off.", low=0)
    memory_size: int = setting(0, "The size of a GRU in the actor and the critic. 0 is none.", low=0, high=_MAX_SIZE)
    sequence_length: int | None = setting(
        None, "The steps that a GRU's gradient flows back through. By default num_steps.", low=1, resumable=True
    )
    actor_keys: Keys = setting(None, "The parts of the observation that the actor sees.")
    critic_keys: Keys = setting(None, "The parts that the critic sees.")
    image_keys: Keys = setting(None, "The parts that go through a CNN. By default, images of 16 pixels or more.")
    mask_keys: Keys = setting(None, "The parts that say which discrete actions are allowed. By default action_mask.")
    raw_keys: tuple[str, ...] = setting((), "The parts that are never normalised.")
    actor_encoder: Module | None = setting(None, "A Flax module from a dict of inputs to the actor's features.")
    critic_encoder: Module | None = setting(None, "The same for the critic.")
    image_layout: Keys = setting(None, "The order of an image's axes: CHW, HWC, or KEY=CHW for one part.")
    critic_hidden_sizes: tuple[int, ...] | None = setting(None, "By default hidden_sizes.", low=1, high=_MAX_SIZE)
    share_encoder: bool = setting(False, "The critic uses the actor's encoder.", static=True)
    clip_range_vf: float = setting(math.inf, "The value is clipped to within this of the rollout's.", low=0)
    reward_scale: float = setting(1.0, "Rewards are multiplied by this, after any normalising.", low=0)
    actor_network: Module | None = setting(None, "A Flax module in place of the whole actor.")
    critic_network: Module | None = setting(None, "A Flax module in place of the whole critic.")
    distribution: type[Normal] | None = setting(None, "A subclass of fenv_agents.Normal, for continuous actions.")
    optimizer: Callable[[Any], optax.GradientTransformation] | None = setting(
        None, "A function from the learning rate to an optax optimiser. By default Adam."
    )
    schedules: Mapping[str, Callable[[Any], Any]] | None = setting(
        None, "For each setting named, a function from the progress (0 to 1) to a factor on its value.", resumable=True
    )

    presets = "ppo"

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

    @property
    def steps_per_sequence(self) -> int:
        """Minibatches are drawn as sequences. Without a memory, each is a single step."""
        return (self.sequence_length or self.num_steps) if self.memory_size else 1

    def batch_shape(self, env: fenv.Env, num_devices: int = 1) -> tuple[int, int]:
        num_steps, num_envs = super().batch_shape(env, num_devices)
        size, length = num_steps * num_envs, self.steps_per_sequence
        if num_steps % length:
            raise ValueError(f"sequence_length is {length}, but must divide num_steps, which is {num_steps}.")
        if (units := size // length) % self.num_minibatches or size < 2 * self.num_minibatches:
            fitting = [count for count in range(1, min(size // 2, 4096) + 1) if units % count == 0]
            closest = sorted(sorted(fitting, key=lambda count: abs(count - self.num_minibatches))[:3])
            advice = f"Set num_minibatches to one of {closest}" if closest else "Raise num_envs or num_steps"
            raise ValueError(
                f"A {'batch' if num_devices == 1 else 'share'} of {num_envs} envs x {num_steps} steps = {units} "
                f"{'samples' if length == 1 else 'sequences'} does not split into {self.num_minibatches} equal "
                f"minibatches of at least 2 samples. {advice}."
            )
        return num_steps, num_envs

    def resolve(self, env: fenv.Env) -> Self:
        return self.replace(**self.roles(env.observation_space, env.action_space).keys())

    def extra_params(self, env: fenv.Env, key: jax.Array) -> Any:
        """Override this to train more weights. A loss finds them in `model.extra`."""
        return ()

    def roles(self, observation_space: Space, action_space: Space) -> Roles:
        return jax.eval_shape(lambda: self.untrained_actor(jax.random.key(0), observation_space, action_space)).roles

    def untrained_actor(self, key: jax.Array, observation_space: Space, action_space: Space) -> Actor:
        names = ["hidden_sizes", "activation", "memory_size", "normalize_observations", "initial_log_std"]
        names += ["actor_keys", "critic_keys", "image_keys", "image_layout", "mask_keys", "raw_keys"]
        names += ["actor_encoder", "actor_network", "distribution"]
        return Actor.create(key, observation_space, action_space, **{n: getattr(self, n) for n in names})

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
